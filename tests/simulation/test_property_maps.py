"""Property maps and seeded values, as labels and as stored arrays."""

import h5py
import numpy as np
import pytest
from scipy.constants import epsilon_0

import emsim
from emsim.datasets.execution.samples import solve_sample
from emsim.simulation.expansion import expand_scene
from emsim.simulation.labels import collect_seeded_values, compute_label_axes, compute_labels
from emsim.simulation.simulator import Simulator

SETUP_2D = {
    "solver": "mom",
    "accuracy": "draft",
    "frequencies": {"values_ghz": [1]},
    "probes": {"count": 4, "radius_mm": 120},
}
DEBYE = {"permittivity": 4, "conductivity_s_m": 0.2, "poles": [{"delta": 30, "tau_ps": 40}]}


def compute_debye_properties(frequencies_ghz):
    omega = 2e9 * np.pi * np.array(frequencies_ghz)
    omega_tau = omega * 40e-12
    return 4 + 30 / (1 + omega_tau**2), 0.2 + omega * epsilon_0 * 30 * omega_tau / (1 + omega_tau**2)


@pytest.mark.parametrize("axis_count", [2, 3])
def test_maps_equal_the_debye_equation_inside_a_box(axis_count):
    setup = SETUP_2D if axis_count == 2 else {"solver": "fdtd", "frequencies": {"values_ghz": [1, 2]}}
    box = emsim.Box(material="gel", min_mm=(2, -8, -4)[:axis_count], max_mm=(10, 0, 2)[:axis_count])
    grid = {"size_mm": (24, 20, 12)[:axis_count], "shape": (12, 10, 6)[:axis_count], "property_maps_ghz": [3, 0.5]}
    labels = compute_labels(expand_scene(emsim.Scene(**setup, materials={"gel": DEBYE}, objects=[box], labels=grid)))
    is_inside = np.zeros(grid["shape"], bool)
    is_inside[(slice(7, 11), slice(1, 5), slice(1, 4))[:axis_count]] = True
    for name, inside_values, outside_value in zip(
        ("permittivity", "conductivity_s_m"), compute_debye_properties([3, 0.5]), (1, 0), strict=True
    ):
        expected = [np.where(is_inside, value, outside_value) for value in inside_values]
        assert labels[name].dtype == np.float32
        np.testing.assert_allclose(labels[name], expected, rtol=1e-6)


def test_default_grid_of_a_pixel_map_returns_that_map():
    permittivity, conductivity_s_m = np.random.default_rng(0).uniform(1, 3, (2, 6, 9))
    pixels = emsim.Voxels(permittivity=permittivity, conductivity_s_m=conductivity_s_m, voxel_mm=2, center_mm=(5, 1))
    labels = compute_labels(expand_scene(emsim.Scene(**SETUP_2D, objects=[pixels], labels={"property_maps_ghz": 2})))
    np.testing.assert_allclose(labels["permittivity"], [permittivity], rtol=1e-6)
    np.testing.assert_allclose(labels["conductivity_s_m"], [conductivity_s_m], rtol=1e-6)


def test_default_grid_of_a_recipe_contains_every_drawn_object():
    circle = {"shape": "circle", "material": "fat-median", "radius_mm": {"uniform": [5, 20]}}
    circle["center_mm"] = [{"uniform": [0, 25]}, 0]
    recipe = emsim.Recipe(**SETUP_2D, objects=[circle], labels={"property_maps_ghz": [1]}).add_label_grid()
    assert recipe.draw(3)[0].labels.size_mm == (90, 90) and recipe.draw(3)[0].labels.shape == (64, 64)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"property_maps_ghz": [1, 1]}, "labels.property_maps_ghz: lists a frequency twice"),
        ({"size_mm": [20, 20]}, "labels.shape: is missing"),
        ({"property_maps_ghz": [5]}, "outside the table of materials.gel, which covers only 0.5-2 GHz"),
    ],
)
def test_invalid_maps_are_rejected(labels, message):
    table = {"frequencies_ghz": [0.5, 2], "permittivity": [9, 8], "conductivity_s_m": [0, 0.1]}
    circle = emsim.Circle(material="gel", center_mm=(0, 0), radius_mm=9)
    scene = emsim.Scene(**SETUP_2D, materials={"gel": {"table": table}}, objects=[circle])
    with pytest.raises(emsim.InputError, match=message):
        emsim.simulate(scene, settings={"labels": labels})


def test_stored_maps_are_compressed_and_every_array_has_a_unit(tmp_path):
    scene = emsim.Scene(**SETUP_2D, phantom={"kind": "breast-slice"}, labels={"property_maps_ghz": [1, 3]})
    emsim.simulate(scene, tmp_path / "result.h5")
    with h5py.File(tmp_path / "result.h5") as file:
        units = {}
        file.visititems(
            lambda name, item: units.update({name: item.attrs["units"]}) if isinstance(item, h5py.Dataset) else None
        )
        maps = file["labels/conductivity_s_m"]
        assert [dimension[0].name for dimension in maps.dims] == ["/sample", "/property_frequency", "/x", "/y"]
        assert maps.id.get_storage_size() < maps.nbytes / 4 and file["property_frequency"][:].tolist() == [1e9, 3e9]
    expected_units = {"labels/conductivity_s_m": "S m-1", "labels/permittivity": "1", "s": "1", "x": "m"}
    expected_units |= {"property_frequency": "Hz", "parameters/phantom.diameters_mm": "mm", "quality/pixel_m": "m"}
    assert units.items() >= expected_units.items()


@pytest.mark.parametrize("index", range(3))
def test_seeded_values_describe_the_simulated_slice(index):
    recipe = emsim.Recipe(**SETUP_2D, phantom={"kind": "breast-slice"}, tumours=[{"length_mm": 16, "ratios": [3, 1]}])
    row = solve_sample(recipe, index, Simulator(1)).row
    axes_mm = compute_label_axes(expand_scene(recipe.draw(index)[0]))
    points_mm = np.stack(np.meshgrid(*axes_mm, indexing="ij"), axis=-1)

    cosine, sine = (function(np.radians(row["parameters/phantom.rotation_deg"])) for function in (np.cos, np.sin))
    offsets_mm = points_mm[row["labels/tissue"] > 0] - row["parameters/phantom.center_mm"]
    local_points_mm = offsets_mm @ [[cosine, -sine], [sine, cosine]]
    for half_widths_mm in (local_points_mm.max(axis=0), -local_points_mm.min(axis=0)):
        gaps_mm = row["parameters/phantom.diameters_mm"] / 2 - half_widths_mm
        assert np.all((gaps_mm > -1e-3) & (gaps_mm < 150 / 108))  # the outermost pixel centre is within one pixel
    angle_rad = np.radians(row["parameters/tumour_rotation_deg"][0])
    long_axis = np.linalg.eigh(np.cov(points_mm[row["labels/tumour_mask"]].T))[1][:, 1]
    assert abs(long_axis @ [np.cos(angle_rad), np.sin(angle_rad)]) > 0.99


def test_synthetic_breast_reports_its_seeded_values():
    phantom = {"kind": "synthetic-breast", "diameters_mm": [30, 30], "height_mm": 15, "scale": 2}
    first, second = (
        collect_seeded_values(
            emsim.Scene(solver="fdtd", frequencies={"values_ghz": [1]}, phantom=phantom | {"seed": n})
        )
        for n in (1, 2)
    )
    assert (
        first["phantom.nipple_mm"].shape == (3,) and first["phantom.gland_fraction"] != second["phantom.gland_fraction"]
    )
