"""Random conductors and cuts, and the electrical connectivity of the resulting metal edges."""

import numpy as np
import trimesh
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

import emsim
from emsim.fdtd.conductors.metal_edges import discretise_metal
from emsim.fdtd.grid import UNIT_STEPS, get_edge_nodes, get_transverse_axes
from emsim.fdtd.mesh.generation import make_grid
from emsim.geometry.pose import build_rotation_matrix
from emsim.simulation.expansion import expand_scene

HALF_LENGTH_MM = 8
CONDUCTOR_KINDS = (
    "sheet", "foil", "solid", "lossy", "wire", "tilted-wire", "thick-wire", "cylinder", "plate", "tilted-plate",
    "tilted-foil", "bent-plate", "stl", "two-sheets",
)  # fmt: skip
CUT_KINDS = ("box", "polygon", "cylinder", "ellipsoid", "sphere", "stl", "voxels")
MESH_KINDS = ("automatic", "cell", "lines")


def make_box(material, min_mm, max_mm, **options):
    return emsim.Box(material=material, min_mm=tuple(min_mm), max_mm=tuple(max_mm), **options)


def make_prism(material, size, rotation_deg=(0, 0, 0), offset=(0, 0, 0), **options):
    """Return a box of `size` centred on the origin, rotated by `rotation_deg` and then translated by `offset`."""
    x, y, z = np.divide(size, 2)
    return emsim.Polygon(
        material=material, points_mm=[(-x, -y), (x, -y), (x, y), (-x, y)], span_mm=(-z, z),
        rotation_deg=tuple(rotation_deg), offset_mm=tuple(offset), **options,
    )  # fmt: skip


def make_stl_box(material, size, rotation_deg, offset, path):
    trimesh.creation.box(size).export(path)
    return emsim.MeshObject(
        material=material, path=path, unit="mm", rotation_deg=tuple(rotation_deg), offset_mm=tuple(offset)
    )


def make_scene(objects, **options):
    materials = {"substrate": {"permittivity": 4.3}, "brass": {"permittivity": 1, "conductivity_s_m": 1.5e7}}
    defaults = {"frequencies": {"values_ghz": [3]}, "accuracy": "draft", "materials": materials}
    return emsim.Scene(solver="fdtd", objects=objects, **defaults | options)


def make_uniform_lines(step_mm, offset=(0, 0, 0), half_size_mm=11):
    lines = step_mm * np.arange(-round(half_size_mm / step_mm), round(half_size_mm / step_mm) + 1)
    return {f"{axis}_mm": lines + shift for axis, shift in zip("xyz", offset, strict=True)}


def discretise_scene_metal(scene):
    layout = expand_scene(scene).layout
    grid = make_grid(layout)
    return grid, discretise_metal(layout.bodies, grid, layout.ports.values(), layout.symmetry.get_walls_by_axis())


def find_components(grid, metal):
    """Return the position and the connected component of every node that has a metal edge."""
    shape = np.add(grid.shape, 1)
    options = np.ravel_multi_index(tuple(np.moveaxis(get_edge_nodes(np.argwhere(metal.edges)), -1, 0)), shape)
    options, pairs = np.unique(options, return_inverse=True)
    graph = sparse.coo_array((np.ones(pairs.size // 2), pairs.reshape(2, -1)), (len(options),) * 2)
    return grid.get_node_positions(np.column_stack(np.unravel_index(options, shape))), connected_components(
        graph, directed=False
    )[1]


def has_metal_path(grid, metal, first_point, second_point):
    """Test whether metal edges join the metal nodes that are nearest to the two points."""
    points, components = find_components(grid, metal)
    first_index, second_index = (
        np.linalg.norm(points - point, axis=1).argmin() for point in (first_point, second_point)
    )
    return components[first_index] == components[second_index]


def draw_conductor(kind, rng, directory):
    """Return the objects of a bar through the origin, at most 3 mm wide, and the unit vector along it."""
    is_tilted = kind.startswith("tilted") or kind in ("bent-plate", "cylinder", "stl")
    angles_deg = rng.uniform(-180, 180, 3) * is_tilted
    direction, length_mm, width_mm = build_rotation_matrix(angles_deg)[:, 0], 2 * HALF_LENGTH_MM, rng.uniform(2.4, 3)
    endpoint_options = {"start_mm": tuple(-HALF_LENGTH_MM * direction), "end_mm": tuple(HALF_LENGTH_MM * direction)}
    size = np.array([length_mm, width_mm, {"solid": 2, "stl": 2.4}.get(kind, 0.035 * kind.endswith(("foil", "lossy")))])
    if kind.endswith("wire"):
        objects = [emsim.Wire(**endpoint_options, radius_mm=1.3 if kind == "thick-wire" else rng.uniform(0.05, 0.25))]
    elif kind == "cylinder":
        objects = [emsim.Cylinder(material="metal", **endpoint_options, radius_mm=1.4)]
    elif kind == "stl":
        objects = [make_stl_box("metal", size, angles_deg, (0, 0, 0), directory / "bar.stl")]
    elif kind.endswith("plate") or kind == "tilted-foil":
        objects = [make_prism("metal", size, angles_deg, bend_radius_mm=40 if kind == "bent-plate" else None)]
    elif kind == "two-sheets":  # they overlap near the cut
        first_end, second_start = np.sort(rng.uniform(-1.2, 1.2, 2))[::-1]
        objects = [
            make_box("metal", -size / 2, (first_end, width_mm / 2, 0)),
            make_box("metal", (second_start, -width_mm / 2, 0), size / 2),
        ]
    else:
        objects = [make_box("brass" if kind == "lossy" else "metal", -size / 2, size / 2)]
    return objects, direction


def draw_cut(kind, rng, direction, directory):
    """Return a dielectric, 3 µm to 1.5 mm wide, that severs any bar of `draw_conductor` along `direction`."""
    width_mm, centre = np.exp(rng.uniform(np.log(0.003), np.log(1.5))), rng.uniform(-0.5, 0.5, 3)
    material = rng.choice(["air", "substrate"]).item()
    if kind in ("box", "voxels"):
        size = np.where(np.arange(3) == np.abs(direction).argmax(), width_mm, 11)
        if kind == "box":
            return make_box(material, centre - size / 2, centre + size / 2)
        labels = np.pad(np.ones((1, 1, 1), int), 1)
        return emsim.Voxels(labels=labels, materials={1: material}, voxel_mm=tuple(size), center_mm=tuple(centre))
    if kind == "sphere":
        return emsim.Sphere(material=material, center_mm=tuple(centre / 2), radius_mm=rng.uniform(2.5, 3))
    normal = direction + rng.uniform(-0.4, 0.4, 3)
    normal /= np.linalg.norm(normal)
    if kind == "cylinder":
        start, end = centre - width_mm / 2 * normal, centre + width_mm / 2 * normal
        return emsim.Cylinder(material=material, start_mm=tuple(start), end_mm=tuple(end), radius_mm=5)
    thin_axis = rng.integers(3)
    orientation = (
        Rotation.from_rotvec(rng.uniform(0, 7) * normal) * Rotation.align_vectors(normal, np.eye(3)[thin_axis])[0]
    )
    size, angles_deg = np.where(np.arange(3) == thin_axis, width_mm, 10), orientation.as_euler("xyz", degrees=True)
    if kind == "ellipsoid":
        return emsim.Ellipsoid(
            material=material, center_mm=tuple(centre), radii_mm=tuple(size / 2), rotation_deg=tuple(angles_deg)
        )
    if kind == "polygon":
        return make_prism(material, size, angles_deg, centre)
    return make_stl_box(material, size, angles_deg, centre, directory / "cut.stl")


def draw_mesh(kind, rng):
    if kind == "lines":
        return make_uniform_lines(rng.uniform(0.5, 0.8), rng.uniform(-0.4, 0.4, 3))
    return {"margin_mm": 2} | ({"cell_mm": rng.uniform(0.5, 0.8)} if kind == "cell" else {})


def is_enclosed(grid, metal, point):
    """Test whether closed metal faces, with all four edges, separate the cell at `point` from the outer boundary."""
    cell_indices = np.arange(grid.cell_count).reshape(grid.shape)
    cell_pairs = []
    for normal_axis in range(3):
        u_axis, v_axis = get_transverse_axes(normal_axis)
        nodes = np.argwhere(np.ones(grid.shape - UNIT_STEPS[normal_axis])) + UNIT_STEPS[normal_axis]
        side_masks = [
            metal.edges[i, *(nodes + shift * UNIT_STEPS[j]).T]
            for i, j in ((u_axis, v_axis), (v_axis, u_axis))
            for shift in (0, 1)
        ]
        open_faces = nodes[~np.all(side_masks, axis=0)]
        cell_pairs.append([cell_indices[*open_faces.T], cell_indices[*(open_faces - UNIT_STEPS[normal_axis]).T]])
    graph_edges = np.concatenate(cell_pairs, axis=1)
    graph = sparse.coo_array((np.ones(graph_edges.shape[1]), graph_edges), (grid.cell_count,) * 2)
    components = connected_components(graph, directed=False)[1]
    return components[cell_indices[*grid.find_nearest_nodes(np.asarray(point, float))]] != components[0]
