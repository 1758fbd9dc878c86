"""The data comes from exact series or from a finer mesh than the inversion uses, and has noise."""

import numpy as np
import pytest
from scipy.special import hankel2

import emsim
from emsim.core.constants import EPSILON_0
from emsim.core.errors import InputError
from emsim.imaging.inversion import planning
from emsim.imaging.inversion.contrast_source import GreenOperator
from emsim.imaging.inversion.domain import build_cube
from emsim.imaging.inversion.methods import Task, solve_task
from emsim.imaging.inversion.problem_2d import Problem2D
from emsim.imaging.inversion.scans import Scan
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.scene.solution import ignore_progress
from emsim.verification.exact.cylinders import compute_cylinder_scattering
from emsim.workflows.image import image
from tests.support import fresnel_files
from tests.support.fresnel_files import compute_ring_positions


def build_scan(radii_mm, permittivities, frequency_ghz, center_mm, receiver_count=16, snr_db=30):
    """Layered cylinders, with the background's permittivity last."""
    receivers_mm, transmitters_mm = compute_ring_positions(receiver_count, 100), compute_ring_positions(16, 100)
    positions_m = [(positions_mm - center_mm) / 1e3 for positions_mm in (transmitters_mm, receivers_mm)]
    s = compute_cylinder_scattering(np.divide(radii_mm, 1e3), permittivities, frequency_ghz * 1e9, *positions_m)
    noise = np.random.default_rng(1).normal(size=(*s.shape, 2)) @ [1, 1j]
    s = s + noise * np.linalg.norm(s) / np.linalg.norm(noise) / 10 ** (snr_db / 20)
    background = np.array(permittivities[-1:], complex)
    return Scan(np.array([frequency_ghz * 1e9]), s[None, None], receivers_mm, transmitters_mm, background)


def invert_scan(scan, center_mm, method="gauss-newton", regulariser="total-variation"):
    """Return each voxel's distance from `center_mm`, its permittivity, and the relative residual."""
    radius_mm, noise_fraction = planning.estimate_scatterer_extent(scan)
    domain = planning.build_disc(scan, radius_mm, radius_mm / 12)
    task = Task(scan, domain, scan.frequencies_hz[0], regulariser, False, noise_fraction)
    change, residual = solve_task(task, method, ignore_progress)
    return np.linalg.norm(domain.points_mm - center_mm, axis=1), scan.background[0] + change[domain.support], residual


@pytest.mark.parametrize(
    ("radius_mm", "permittivities", "frequency_ghz"),
    [(28, (3.2, 1), 4.5), (36, (45 - 14j, 1), 0.9), (45, (6 - 1j, 23 - 15j), 1.2)],
)
def test_a_strong_scatterer_is_recovered_from_one_frequency(radius_mm, permittivities, frequency_ghz):
    scan = build_scan([radius_mm], permittivities, frequency_ghz, (-8, 5))
    distances_mm, actual, residual = invert_scan(scan, (-8, 5))
    contrast = abs(permittivities[0] - permittivities[1])
    assert abs(actual[distances_mm < 0.7 * radius_mm].mean() - permittivities[0]) < 0.1 * contrast
    assert abs(actual[distances_mm > 1.25 * radius_mm].mean() - permittivities[1]) < 0.1 * contrast
    assert residual < 0.05
    assert actual.real.min() >= 1 - 1e-9
    assert actual.imag.max() <= 1e-9


@pytest.mark.parametrize(
    ("method", "regulariser"),
    [("born", "smoothness"), ("gauss-newton", "tikhonov"), ("contrast-source", "total-variation")],
)
def test_each_method_recovers_a_weak_scatterer(method, regulariser):
    distances_mm, actual, _ = invert_scan(build_scan([30], (1.1, 1), 3, (10, 0)), (10, 0), method, regulariser)
    assert actual[distances_mm < 22].mean() == pytest.approx(1.1, abs=0.015)
    assert actual[distances_mm > 45].mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("seed", range(1000, 1004))
def test_the_estimated_disc_holds_the_scatterer_and_gives_the_noise(seed):
    rng = np.random.default_rng(seed)
    radius_mm, center_mm, snr_db = rng.uniform(10, 30), rng.uniform(-15, 15, 2), rng.uniform(15, 30)
    permittivities = rng.uniform(2, 30), rng.choice([1, 10 - 2j])
    scan = build_scan([radius_mm], permittivities, rng.uniform(1, 3), center_mm, 32, snr_db)
    extent = planning.estimate_scatterer_extent(scan)
    assert 1 < extent.radius / (radius_mm + np.linalg.norm(center_mm)) < 3.5
    assert extent.noise_fraction == pytest.approx(10 ** (-snr_db / 20), rel=0.2)


def test_the_jacobian_of_interpolated_receivers_matches_differences_and_its_adjoint():
    scan = build_scan([20], (2, 1), 2, (0, 0), receiver_count=90)
    scan.s[..., :30, ::2] = np.nan
    problem, rng = Problem2D(scan, domain := planning.build_disc(scan, 30, 3)), np.random.default_rng(0)
    permittivity, change = 2 + rng.random((2, 1, len(domain.points_mm))) * [[[1 - 0.2j]], [[0.01]]]
    change = (change - 2) * (1 - 1j)
    before, fit, after = (problem.fit_permittivity(permittivity + sign * change, range(1))[0] for sign in (-1, 0, 1))
    actual = fit.apply_jacobian(change[0])
    assert fit.receiver_fields.shape[1] < 30
    assert np.linalg.norm((after.residual - before.residual) / 2 - actual) < 0.02 * np.linalg.norm(actual)
    assert np.vdot(fit.residual, actual) == pytest.approx(np.vdot(fit.apply_adjoint(fit.residual), change), rel=1e-4)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_green_operator_gives_the_field_of_a_gaussian_current(dimensions):
    domain, k, width_mm = build_cube(np.zeros(dimensions), 40, 2), 0.15 - 0.02j, 2.5
    distances_mm = np.linalg.norm(domain.points_mm, axis=1)
    currents = np.zeros((1 if dimensions == 2 else 3, len(distances_mm)), np.complex64)
    currents[0] = np.exp(-0.5 * (distances_mm / width_mm) ** 2) / (2 * np.pi * width_mm**2) ** (dimensions / 2)
    actual, phases = GreenOperator(domain, 1, k).radiate_currents(currents)[0], k * distances_mm
    if dimensions == 2:
        expected = hankel2(0, phases) / 4j
    else:
        near, squared_cosines = 1j / phases + 1 / phases**2, (domain.points_mm[:, 0] / distances_mm) ** 2
        expected = np.exp(-1j * phases) / (4 * np.pi * distances_mm) * (1 - near - (1 - 3 * near) * squared_cosines)
    is_outside = distances_mm > 15
    np.testing.assert_allclose(actual[is_outside], expected[is_outside] * np.exp(-((k * width_mm) ** 2) / 2), 0.01)


@pytest.fixture(scope="module")
def result():
    """Fat with a tumour, in a lossy liquid. S is the total field."""
    scene = emsim.load_scene(
        {
            "solver": "mom",
            "frequencies": {"values_ghz": [0.8, 1.6]},
            "background": "liquid",
            "materials": {"liquid": {"permittivity": 12, "conductivity_s_m": 0.2}},
            "objects": [
                {"shape": "ellipse", "material": "fat-median", "center_mm": [30, 0], "radii_mm": [40, 30]},
                {"shape": "circle", "material": "tumour", "center_mm": [45, 5], "radius_mm": 11},
            ],
            "probes": {
                "count": 14,
                "radius_mm": 62,
                "center_mm": [30, 0],
                "receiver_count": 15,
                "receiver_radius_mm": 60,
            },
            "field": "total",
            "labels": {"size_mm": [160, 160], "shape": [80, 80]},
            "mesh": {"cell_mm": 1.5},
        }
    )
    result = emsim.simulate(scene)
    result.s[...] += 0.001 * (np.random.default_rng(0).normal(size=(*result.s.shape, 2)) @ [1, 1j])
    return result


@pytest.mark.parametrize("prior", [None, "outline"])
def test_a_dispersive_tumour_has_its_position_and_its_properties(result, prior):
    images = image(result, prior=prior, workers=1, voxel_mm=4)
    x_mm, y_mm = np.meshgrid(images["x"] * 1e3, images["y"] * 1e3, indexing="ij")
    actual = images["permittivity"][0] - 1j * images["conductivity_s_m"][0] / (2 * np.pi * 1.2e9 * EPSILON_0)
    for name, (center_x_mm, center_y_mm), tolerance in (("tumour", (45, 5), 6), ("fat-median", (10, 0), 1)):
        expected = BUILT_IN_MATERIALS[name].compute_permittivity(np.array([1.2e9]))[0]
        assert abs(actual[np.hypot(x_mm - center_x_mm, y_mm - center_y_mm) < 7].mean() - expected) < tolerance
    np.testing.assert_allclose(images["peak_position_m"][0], [0.045, 0.005], atol=0.002)
    if prior:
        assert (images["permittivity"][0][np.abs(y_mm) > 36] == 12).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regulariser": "total-variatio"}, "Did you mean 'total-variation'"),
        ({"frequencies_ghz": [1.3]}, "The nearest is 1.6"),
        ({"voxel_mm": 0.1}, "the limit is 256"),
        ({"voxel_mm": 20}, "under 5 voxels"),
        ({"prior": "missing.npy"}, "missing.npy"),
    ],
)
def test_an_invalid_option_is_refused(result, options, message):
    with pytest.raises(InputError, match=message):
        image(result, **options)


def test_a_sample_without_a_scatterer_gives_the_background(result):
    images = image(emsim.simulate(result.scene.replace(objects=[], field="scattered")))
    assert (images["permittivity"] == 12).all()
    np.testing.assert_allclose(images["conductivity_s_m"], 0.2, 1e-6)


def compute_mean_permittivity(images, center_m, radius_m):
    distances_m = np.hypot(images["x"][:, None] - center_m[0], images["y"] - center_m[1])
    return images["permittivity"][0][distances_m < radius_m].mean()


def test_import_and_image_recover_a_rod_from_a_fresnel_file(cli, tmp_path):
    (tmp_path / "rod.exp").write_text(fresnel_files.format_fresnel_file(8, [4], receiver_step=10)[0])
    cli("import", "rod.exp", "-o", "rod")
    assert "gauss-newton" in cli("image", "rod", "-o", "rod.npz")
    with np.load(tmp_path / "rod.npz") as file:
        images = dict(file)
    assert compute_mean_permittivity(images, fresnel_files.ROD_CENTER_M, 0.011) == pytest.approx(3, abs=0.15)
    np.testing.assert_allclose(images["peak_position_m"][0], fresnel_files.ROD_CENTER_M, atol=0.001)


@pytest.mark.slow
def test_the_measured_rod_and_foam_have_their_stated_permittivities(cli, reference_data):
    cli("import", reference_data / "fresnel/FoamDielIntTM.exp", "-o", "target")
    images = image("target", workers=1)
    assert compute_mean_permittivity(images, (-0.005, 0), 0.01) == pytest.approx(3, abs=0.3)
    assert compute_mean_permittivity(images, (0.024, 0), 0.01) == pytest.approx(1.45, abs=0.15)
