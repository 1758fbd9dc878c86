import numpy as np
import pytest

import emsim
from emsim.workflows.image import image

pytestmark = pytest.mark.slow

BALL_CENTER_MM = (6, -4, 2)


@pytest.fixture(scope="module")
def result():
    """A ball between six current elements in a lossy liquid, on finer cells than the inversion uses, with noise."""
    ports = [
        {"start_mm": (x_mm, y_mm, z_mm - 4), "end_mm": (x_mm, y_mm, z_mm + 4), "floating": True}
        for x_mm, y_mm, z_mm in [(24, 0, 8), (16, 24, -8), (-16, 24, 8), (-24, 0, -8), (-16, -24, 8), (16, -24, -8)]
    ]
    materials = {"liquid": (15, 0.5, False), "ball": (22, 0.5, True)}
    scene = {
        "solver": "fdtd",
        "accuracy": "draft",
        "frequencies": {"values_ghz": [1, 1.4]},
        "background": "liquid",
        "materials": {
            name: dict(zip(("permittivity", "conductivity_s_m", "tissue"), values, strict=True))
            for name, values in materials.items()
        },
        "objects": [{"shape": "sphere", "material": "ball", "center_mm": BALL_CENTER_MM, "radius_mm": 11}],
        "ports": ports,
        "mesh": {"cell_mm": 2.7},
        "calibration": ["empty"],
    }
    result = emsim.simulate(emsim.load_scene(scene))
    signal = np.abs(result.s - result.references["empty"]).mean()
    result.s[...] += 0.03 * signal * (np.random.default_rng(0).normal(size=(*result.s.shape, 2)) @ [1, 1j])
    return result


def test_gauss_newton_locates_a_ball(result):
    images = image(result, method="gauss-newton", voxel_mm=4, workers=1)
    assert np.linalg.norm(images["peak_position_m"][0] * 1e3 - BALL_CENTER_MM) < 4
    assert 19 < images["permittivity"].max() < 25
    assert images["relative_residual"][0] < 0.1
