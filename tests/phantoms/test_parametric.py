"""Parametric 3D phantoms and lymph nodes."""

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import emsim
from emsim import Tissue
from emsim.datasets.recipes.splits import assign_splits
from emsim.fdtd.model import discretise_layout
from emsim.geometry.surface import Surface
from emsim.phantoms.lesions.node_shapes import NodeShape, build_node_faces, measure_node
from emsim.phantoms.lesions.nodes import build_node_surface, create_parent_shape
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import compute_labels
from tests.support.scenes import create_current_element, create_liquid_scene

SMALL_BREAST = {"kind": "synthetic-breast", "diameters_mm": (60, 50), "height_mm": 30}


def compute_material_volumes(phantom, cell_mm):
    scene = create_liquid_scene(
        phantom=phantom, frequencies={"values_ghz": [0.5]}, mesh={"cell_mm": cell_mm, "margin_mm": 5}
    )
    return emsim.info(scene)["volumes_mm3"]


def test_layered_volumes_match_exact_values_at_ten_cells_per_radius():
    hemisphere_volumes = {
        name: 2 / 3 * np.pi * radius**3 for name, radius in (("skin", 50), ("breast-fat", 48), ("breast-gland", 40))
    }
    shell_volumes = dict(zip(hemisphere_volumes, -np.diff([*hemisphere_volumes.values(), 0]), strict=True))
    assert compute_material_volumes({"kind": "hemisphere"}, 4) == pytest.approx(shell_volumes, rel=0.01)
    # A wedge of 90° of the slice |x| < 15, less the cylinder of radius 13.
    wedge_volumes = [np.pi / 4 * (30 * (radius**2 - 13**2) - 2 * 15**3 / 3) for radius in (50, 48, 40)]
    sector_volumes = compute_material_volumes({"kind": "hemisphere", "sector": {}}, 1.3)
    assert list(sector_volumes.values()) == pytest.approx(-np.diff([*wedge_volumes, 0]), rel=0.01)
    assert list(compute_material_volumes({"kind": "slab"}, 3).values()) == pytest.approx([3200, 12800, 32000], rel=1e-6)
    cap_volumes = [np.pi * height**2 * (radius - height / 3) for radius, height in ((20, 15), (18, 13), (10, 5))]
    curved_slab_volumes = compute_material_volumes(
        {"kind": "slab", "radius_mm": 20, "depth_mm": 15, "size_mm": (50, 50)}, 1
    )
    assert list(curved_slab_volumes.values()) == pytest.approx(-np.diff([*cap_volumes, 0]), rel=0.01)
    frustum_volumes = compute_material_volumes({"kind": "axilla-frustum", "hollow_depth_mm": 0}, 6)
    assert frustum_volumes["axilla-fat"] == pytest.approx(np.pi * 50 * (130**2 + 130 * 60 + 60**2), rel=0.01)


@pytest.mark.parametrize("cell_mm", [1, 3.1, 7])
@pytest.mark.parametrize(
    "phantom",
    [
        SMALL_BREAST,
        SMALL_BREAST | {"rotation_deg": (0, 0, 30), "resample_mm": 1.2},
        {"kind": "slab", "radius_mm": 25, "size_mm": (60, 60), "depth_mm": 55, "skin_mm": 0.8},
    ],
)
def test_skin_has_no_holes_on_any_mesh(phantom, cell_mm):
    """No path of skin-free edges connects the exterior to the interior."""
    materials = {name: {"permittivity": 1, "conductivity_s_m": 0} for name in emsim.MATERIALS} | {
        "skin": {"permittivity": 1, "conductivity_s_m": 0.01}
    }
    scene = create_liquid_scene(
        phantom=phantom, background="air", materials=materials, mesh={"cell_mm": cell_mm, "margin_mm": 12}
    )
    model = discretise_layout(expand_scene(scene).layout)
    lattice = np.zeros(2 * np.array(model.grid.shape), bool)
    lattice[::2, ::2, ::2] = True
    for axis, (i, j, k) in enumerate(np.eye(3, dtype=int)):
        lattice[i::2, j::2, k::2] = model.media.get_terms(axis, *np.indices(model.grid.shape))[..., 1] < 1e-5
    component_labels, _ = ndimage.label(lattice)
    interior_index = 2 * model.grid.find_nearest_nodes(np.array([0, 0, -25 if phantom["kind"] == "slab" else -5]))
    assert component_labels[tuple(interior_index)] != component_labels[0, 0, -2]
    assert np.sum(component_labels == component_labels[tuple(interior_index)]) > 7


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, 2**40), st.floats(40, 90), st.floats(20, 50), st.floats(1.2, 3))
def test_synthetic_breast_has_closed_skin_and_gland_increasing_with_density_class(
    seed, diameter_mm, height_mm, skin_mm
):
    gland_voxel_counts = []
    for density_class in (1, 2, 3, 4):
        phantom = emsim.SyntheticBreast(
            density_class=density_class, seed=seed, diameters_mm=(diameter_mm, 60), height_mm=height_mm, skin_mm=skin_mm
        )
        layout = expand_scene(create_liquid_scene(phantom=phantom, tumours=[{"diameter_mm": 6, "seed": seed}])).layout
        tissue = layout.tissue_classes[layout.rasterise_materials(*[np.arange(-60, 60, 0.8)] * 3)]
        assert set(np.unique(tissue[ndimage.binary_dilation(tissue == 0)])) == {Tissue.BACKGROUND, Tissue.SKIN}
        assert (tissue[:, :, 0] == Tissue.MUSCLE).all()
        assert 0.8 * np.flatnonzero(tissue.any(axis=(0, 1)))[-1] - 60 == pytest.approx(height_mm / 2, abs=1.7)
        gland_voxel_counts.append(np.isin(tissue, [Tissue.GLAND, Tissue.TRANSITIONAL]).sum())
    assert gland_voxel_counts == sorted(gland_voxel_counts)
    component_sizes = np.bincount(ndimage.label(np.isin(tissue, [Tissue.GLAND, Tissue.TRANSITIONAL]))[0].ravel())[1:]
    assert component_sizes.max() > 0.9 * component_sizes.sum()


def test_ellipsoidal_tumour_matches_angle_depth_and_length():
    tumour = {"length_mm": 12, "ratios": (0.5, 1, 0.75), "angle_deg": 30, "depth_mm": 14}
    grid = {"size_mm": (16, 16, 16), "shape": (80, 80, 80), "center_mm": (0, 18, 31)}
    labels = compute_labels(
        expand_scene(create_liquid_scene(phantom={"kind": "hemisphere"}, tumours=[tumour], labels=grid))
    )
    assert labels["tumour_center_m"][0] * 1e3 == pytest.approx([0, 18, 18 * 3**0.5])
    assert (np.ptp(np.argwhere(labels["tumour_mask"]), axis=0) + 1) * 0.2 == pytest.approx([6, 12, 9], abs=0.21)
    assert labels["tumour_diameter_m"][0] * 1e3 == pytest.approx((6 * 12 * 9) ** (1 / 3))
    expanded_slab = expand_scene(
        create_liquid_scene(phantom={"kind": "slab"}, tumours=[{"diameter_mm": 5, "depth_mm": 9}])
    )
    assert expanded_slab.tumours[0].center_mm == (0, 0, -9)
    with pytest.raises(emsim.EmsimError, match="does not fit"):
        expand_scene(create_liquid_scene(phantom={"kind": "hemisphere"}, tumours=[tumour | {"depth_mm": 6}]))


@pytest.mark.slow
def test_standard_nodes_match_published_criteria_and_statistics():
    nodes = [build_node_surface(emsim.LymphNode(model=model)) for model in range(80)]
    assert len({create_parent_shape(parent) for *_, parent in nodes}) == 28
    for model, (vertices, dimensions, parent) in enumerate(nodes):
        assert trimesh.Trimesh(vertices, build_node_faces(), process=False).is_volume
        rotated_dimensions = measure_node(vertices)
        assert (rotated_dimensions.long_mm, rotated_dimensions.short_mm) == pytest.approx(
            (dimensions.long_mm, dimensions.short_mm)
        )
        assert dimensions.has_metastatic_size == model % 2 == parent % 2
        assert dimensions.hilum_mm < 0.2 if model % 2 else dimensions.hilum_mm > 0.2 * dimensions.short_mm
    published_statistics = [
        ((14.1, 5.1, 2.9), (5, 3, 1.1), (26, 10, 6.7)),
        ((14.8, 11.8, 1.3), (10, 10, 1), (20, 18, 1.6)),
    ]
    for metastatic, (means, minima, maxima) in enumerate(published_statistics):
        sizes = np.array(
            [(node.long_mm, node.short_mm, node.long_mm / node.short_mm) for _, node, _ in nodes[metastatic::2]]
        )
        assert (sizes >= minima).all() and (sizes <= maxima).all()
        assert sizes.mean(axis=0) == pytest.approx(means, rel=0.04)


def test_node_dimensions_match_analytic_shapes():
    dimensions = measure_node(NodeShape(a=0, c=0).compute_vertices() * [4, 3, 10])
    assert (dimensions.long_mm, dimensions.short_mm, dimensions.hilum_mm) == pytest.approx(
        (20, 6, 0), rel=3e-3, abs=1e-9
    )
    # The hull spans a narrow indentation in a unit sphere slightly below the sphere's radius.
    assert 0.4 < measure_node(NodeShape(a=0, c=0.5, d=0.12).compute_vertices()).hilum_mm < 0.5


@pytest.mark.parametrize(
    ("shape", "message"),
    [({"a": 1.5}, "a: gives no solid"), ({"c": 1}, "c: gives no solid"), ({"d": 2}, "step"), ({"b": 0.1}, "spikes")],
)
def test_degenerate_node_shape_is_rejected(shape, message):
    with pytest.raises(emsim.EmsimError, match=message):
        emsim.load_scene("lymph-node", {"nodes[0].shape": shape})


@pytest.mark.parametrize("plane", [1, 2, 3, 4])
def test_frustum_site_depths_match_published_range(plane):
    expanded = expand_scene(emsim.load_scene("axilla-frustum", {"phantom.plane": plane}))
    offsets_mm = np.arange(-60.0, 61)
    for site in expanded.anatomy.node_sites_mm:
        background_offsets_mm = (
            np.argwhere(expanded.layout.rasterise_materials(*(site[:, None] + offsets_mm)) == 0) - 60
        )
        assert 29 <= np.linalg.norm(background_offsets_mm, axis=1).min() <= 46
    assert np.linalg.norm(np.diff(expanded.anatomy.node_sites_mm, axis=0), axis=1) == pytest.approx(25, abs=2.5)
    ray_mm = np.arange(0, 140.0)
    hollow_side_count, opposite_side_count = (
        np.trace(expanded.layout.rasterise_materials(coordinates_mm, coordinates_mm, np.zeros(1))[..., 0] > 0)
        for coordinates_mm in (ray_mm, -ray_mm[::-1])
    )
    assert (opposite_side_count - hollow_side_count) * 2**0.5 == pytest.approx(18, abs=2.5)
    assert compute_labels(expanded)["node_metastatic"].tolist() == [False, True]


@pytest.mark.slow
def test_node_dataset_uses_one_mesh_and_groups_by_parent(tmp_path):
    tables = create_liquid_scene(
        background="axilla-fat", ports=[create_current_element((0, 0, 22), "x")], accuracy="draft"
    ).model_dump(exclude={"nodes"})
    recipe = emsim.Recipe(nodes=[{"model": {"values": list(range(80))}}], **tables)
    assert np.array_equal(assign_splits(recipe)[0], [node % 2 + node // 2 % 14 * 2 for node in range(80)])
    with emsim.generate(recipe, tmp_path, count=4) as dataset:
        assert dataset.labels["node_metastatic"][:, 0].tolist() == [False, True, False, True]
        assert all(len(set(dataset.quality[name])) == 1 for name in ("cells", "steps", "time_step_s"))
        assert len(set(dataset.s[:, 0, -1, 0, 0])) == 4


def test_phantom_preset_loads_with_overrides(tmp_path):
    path = tmp_path / "scene.toml"
    path.write_text('solver = "fdtd"\nfrequencies.values_ghz = [1]\nphantom = { preset = "axilla-frustum", plane = 4 }')
    scene = emsim.load_scene(path)
    assert (scene.phantom.plane, scene.materials[scene.phantom.material].permittivity) == (4, 8)
    with pytest.raises(emsim.EmsimError, match="'hemisphere'"):
        emsim.load_scene(path, {"phantom.preset": "hemispere"})


@pytest.mark.parametrize("point_count", [1, 7, 3000])
def test_surface_containment_matches_for_scattered_and_grid_points(point_count):
    torus, rng = trimesh.creation.torus(10, 4), np.random.default_rng(point_count)
    surface, axes = Surface(torus.vertices, torus.faces), [np.arange(-15.0, 16)] * 2 + [np.arange(-4.5, 5)]
    grid_indices = rng.integers(0, [31, 31, 10], (point_count, 3))
    points = np.column_stack([axis[indices] for axis, indices in zip(axes, grid_indices.T, strict=True)])
    assert np.array_equal(surface.sample_material_indices(points), surface.rasterise_mask(*axes)[*grid_indices.T])
    depth_mm = 4 - np.hypot(np.hypot(*points.T[:2]) - 10, points[:, 2])
    assert np.array_equal(
        surface.sample_material_indices(points)[abs(depth_mm) > 0.2], depth_mm[abs(depth_mm) > 0.2] > 0
    )
