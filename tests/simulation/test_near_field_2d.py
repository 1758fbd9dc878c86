"""The recorded field of a 2D scene, in results and in datasets."""

import numpy as np
import pytest
from scipy.special import hankel2

import emsim
from emsim.verification.exact.cylinders import compute_cylinder_scattering
from emsim.verification.exact.free_space import compute_wavenumber
from tests.support.scenes import compute_relative_error

SCENE = emsim.Scene(
    solver="mom",
    frequencies={"values_ghz": [2, 3]},
    materials={"rod": {"permittivity": 6}},
    objects=[emsim.Circle(material="rod", center_mm=(0, 0), radius_mm=20)],
    probes={"count": 3, "radius_mm": 60},
)
FIELDS = {"frequencies_ghz": [2.5, 3], "min_mm": [-45, -30], "max_mm": [45, 40], "step_mm": 5}


def test_stored_field_matches_exact_cylinder(tmp_path):
    result = emsim.simulate(SCENE.replace(fields=FIELDS), tmp_path / "rod.h5")
    assert np.array_equal(result.s, emsim.simulate(SCENE).s)
    with emsim.open_dataset(tmp_path / "rod.h5") as dataset:
        ez, x_m, y_m = dataset.fields["ez"][0, 0], dataset.file["field_x_m"][:], dataset.file["field_y_m"][:]
    assert np.array_equal(ez, result.fields["ez"]) and ez.shape == (3, 2, 19, 15)
    points_m = np.stack(np.meshgrid(x_m, y_m, indexing="ij"), axis=-1)
    is_outside, sources_m = np.linalg.norm(points_m, axis=-1) > 0.02, result.geometry["transmitter_position_m"]
    distances_m = np.linalg.norm(points_m[is_outside][:, None] - sources_m, axis=-1)
    for index, frequency_hz in enumerate((2.5e9, 3e9)):
        scattered = ez[:, index, is_outside].T - hankel2(0, compute_wavenumber(1, frequency_hz) * distances_m)
        expected = compute_cylinder_scattering([0.02], [6, 1], frequency_hz, sources_m, points_m[is_outside])
        assert compute_relative_error(scattered, expected) < 1e-3


@pytest.mark.parametrize(("radius_mm", "half_size_mm", "point_count"), [(60, 70, 141), (1670, 1760, 221)])
def test_default_square_holds_the_probes(radius_mm, half_size_mm, point_count):
    x_mm, y_mm = emsim.Fields(frequencies_ghz=[3]).compute_2d_axes_mm(emsim.Probes(count=3, radius_mm=radius_mm))
    assert (x_mm[0], y_mm[-1], len(x_mm)) == (-half_size_mm, half_size_mm, point_count)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"min_mm": [0, 0, 0], "max_mm": [1, 1, 1]}, "fields.min_mm: has 3"), ({"sar": True}, "fields.sar: belongs to")],
)
def test_3d_keys_are_rejected(overrides, message):
    with pytest.raises(emsim.InputError, match=message):
        emsim.load_scene(SCENE, {"fields": FIELDS | overrides})
