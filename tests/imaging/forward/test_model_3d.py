"""The 3D forward model against the Mie series, `emsim.simulate` and finite differences."""

import numpy as np
import pytest

import emsim
from emsim.core.constants import EPSILON_0
from emsim.fdtd.solver.continuous_excitation import ContinuousExcitation
from emsim.verification.current_elements import SOURCE_IMPEDANCE_OHM, create_element_port
from emsim.verification.exact import CurrentElement, compute_sphere_z21
from tests.imaging.forward.test_model_2d import compute_relative_error, draw_maps

LIQUID = {"permittivity": 6, "poles": [{"delta": 6, "tau_ps": 50}], "conductivity_s_m": 0.4, "tissue": False}
SCENE = emsim.Scene(
    solver="fdtd",
    accuracy="draft",
    background="liquid",
    materials={"liquid": LIQUID},
    frequencies={"values_ghz": [1.5, 2]},
    ports=[{"start_mm": (-14, 0, -3), "end_mm": (-14, 0, 3), "floating": True, "impedance_ohm": 300}],
    mesh={"cell_mm": 3},
)
DIPOLE = {"kind": "dipole", "length_mm": 20, "radius_mm": 1, "gap_mm": 4}
PATCH = {"kind": "patch", "length_mm": 12, "width_mm": 12, "margin_mm": 3, "offset_mm": 3, "thickness_mm": 3}
ROTATING = {"kind": "rotating", "antenna": DIPOLE, "radius_mm": 18, "center_mm": (0, 0, 0), "relative": True}
SCENE_CHANGES = {
    "views-and-objects": {
        "ports": [],
        "array": ROTATING | {"transmitter_deg": [0, 90], "receiver_deg": [180]},
        "objects": [{"shape": "sphere", "material": "muscle", "center_mm": (6, 6, 8), "radius_mm": 6}],
    },
    "antenna-in-grid": {"ports": [], "antennas": [{"design": PATCH, "center_mm": (1, 0, -4), "embedded": True}]},
    "complex-reference": {"ports": [SCENE.ports[0].replace(reactance_ohm=150)]},
    "wave-port": {
        "ports": [],
        "background": "air",
        "frequencies": {"values_ghz": [5, 5.5]},
        "mesh": {"cell_mm": 2.5, "margin_mm": 5},
        "antennas": [
            {
                "design": {"kind": "open-waveguide", "width_mm": 40, "height_mm": 15, "length_mm": 25, "wall_mm": 2.5},
                "center_mm": (0, 0, -10),
            }
        ],
    },
}


def create_model(scene=SCENE, **options):
    return emsim.ForwardModel(scene, (4, 3, 4), (4, 5, 4), threads=1, max_permittivity=25, **options)


def draw_weak_maps(*batch_shape):
    return np.array(draw_maps((*batch_shape, 4, 3, 4))) / 2


def check_jacobian(model):
    maps, rng = draw_weak_maps(), np.random.default_rng(1)
    jacobian = model.build_jacobian(*maps)
    change = rng.uniform(-0.5, 1, maps.shape) * np.reshape([0.3, 0.03], (2, 1, 1, 1))  # well above the rounding error
    upper, lower = model(*np.stack([maps + change, maps - change], axis=1))
    assert compute_relative_error(jacobian @ change.ravel(), (upper - lower).ravel() / 2) < 3e-3
    x, y = (rng.normal(size=(size, 2)) @ [1, 1j] for size in jacobian.shape[::-1])
    assert np.vdot(y, jacobian @ x) == pytest.approx(np.vdot(jacobian.H @ y, x), rel=1e-10)


@pytest.mark.parametrize("name", SCENE_CHANGES)
def test_jacobian_matches_finite_differences_and_passes_the_dot_product_test(name):
    check_jacobian(create_model(SCENE.replace(**SCENE_CHANGES[name])))


@pytest.mark.slow
def test_jacobian_holds_for_an_antenna_in_a_subgrid(monkeypatch):
    monkeypatch.setattr("emsim.fdtd.subgrid.planning.MIN_PLAIN_UPDATE_COUNT", 0)
    monkeypatch.setattr("emsim.fdtd.subgrid.planning.MIN_SPEEDUP", 0)
    antenna = {"design": DIPOLE | {"length_mm": 12, "radius_mm": 0.2, "gap_mm": 1}, "center_mm": (-30, 0, 0)}
    liquid = {"permittivity": 20, "conductivity_s_m": 0.1}  # little loss, so that the echo is well above the rounding
    model = create_model(SCENE.replace(ports=[], antennas=[antenna], materials={"liquid": liquid}, mesh={}))
    assert model._solver._meshes[0].model.subgrids
    check_jacobian(model)


def test_per_frequency_maps_and_their_gradients_are_independent():
    torch = pytest.importorskip("torch")
    model, maps = create_model(), draw_weak_maps(2).astype(np.float32)
    tensor = torch.tensor(maps, requires_grad=True)
    s = model(*tensor, per_frequency=True)
    assert s.dtype == torch.complex64 and s.shape == (1, 2, 1, 1)
    constant_s = model(*maps)  # a batch of two samples, which hold at both frequencies
    np.testing.assert_allclose(s.detach().numpy()[0], constant_s[[0, 1], 0, [0, 1]], rtol=1e-6)
    s[0, 1].imag.sum().backward()
    assert not tensor.grad[:, 0].any()
    change = np.sign(tensor.grad[:, 1].numpy()) * np.reshape([0.1, 0.01], (2, 1, 1, 1))
    upper, lower = (model(*(maps[:, 1] + sign * change))[0, 1, 0, 0].imag for sign in (1, -1))
    assert np.vdot(tensor.grad[:, 1].numpy(), change) == pytest.approx((upper - lower) / 2, rel=3e-3)


@pytest.mark.slow
def test_s_is_smooth_where_the_length_of_the_run_changes(monkeypatch):
    step_counts, compute_spectra = set(), ContinuousExcitation.compute_spectra

    def record_step_count(excitation, *arguments):
        spectra = compute_spectra(excitation, *arguments)
        step_counts.add(excitation.step_count)
        return spectra

    monkeypatch.setattr(ContinuousExcitation, "compute_spectra", record_step_count)
    monkeypatch.setattr("emsim.imaging.forward.fdtd_solver._TOLERANCE", 0.03)  # magnifies the effect of the run's end
    model = create_model(SCENE.replace(background="air", mesh={"cell_mm": 4, "margin_mm": 8}), center_mm=(-6, 0, 0))
    s = model(60, np.linspace(0.2, 0.23, 10)[:, None, None, None] * np.ones(model.grid_shape))[:, 0, :, 0, 0]
    assert len(step_counts) > 2
    assert np.abs(np.diff(s, 2, axis=0)).max() < 0.1 * np.abs(np.diff(s, axis=0)).max()


@pytest.mark.slow
def test_aligned_maps_give_the_s_of_simulate_on_the_same_mesh():
    lines_mm = np.arange(-18, 19, 2.0).tolist()
    scene = SCENE.replace(
        ports=[],
        antennas=[{"design": DIPOLE, "center_mm": (x_mm, 0, 0)} for x_mm in (-14, 14)],
        materials={"liquid": LIQUID, "block": {"permittivity": 30, "conductivity_s_m": 0.8}},
        mesh={"x_mm": lines_mm, "y_mm": lines_mm, "z_mm": lines_mm},
        accuracy="normal",
    )
    block = {"shape": "box", "material": "block", "min_mm": (-8, -8, -4), "max_mm": (8, 8, 8)}
    empty_s, expected = (emsim.simulate(scene.replace(objects=objects), threads=1).s for objects in ([], [block]))
    model = emsim.ForwardModel(scene.replace(objects=[block]), (4, 4, 4), 4, threads=1, max_permittivity=35)
    background = model.background_permittivity[:, None, None, None] * np.ones(model.grid_shape)
    s = model.solve(np.where(model.axes_mm[2] > -4, model.compute_complex_permittivity(30, 0.8), background))
    assert compute_relative_error(s[..., 1, 0], expected[..., 1, 0]) < 2e-3  # S11 also depends on the time step
    assert compute_relative_error(s - model.solve(background), expected - empty_s) < 3e-3


def compute_sphere_error(voxel_count):
    """Return the error of the part of Z21 that a sphere scatters, with the mean permittivity in each voxel."""
    elements = [
        CurrentElement(np.array([x_m, y_m, 0]), np.array([0, 0, 4e-3])) for x_m, y_m in ((-0.018, 0), (0.016, 0.008))
    ]
    scene = SCENE.replace(
        materials={"liquid": {"permittivity": 10, "conductivity_s_m": 0.3}},
        ports=[create_element_port(element) for element in elements],
        accuracy="normal",
        mesh={"cell_mm": 2, "margin_mm": 6},
    )
    model = emsim.ForwardModel(scene, (voxel_count,) * 3, 24 / voxel_count, threads=1, max_permittivity=20)
    points_mm = np.linspace(-12, 12, 16 * voxel_count + 1)[1::2]
    is_inside = sum(np.ix_(*[points_mm**2] * 3)) < 12**2
    fractions = is_inside.reshape((voxel_count, 8) * 3).mean(axis=(1, 3, 5))
    s = model(10 + 10 * fractions, 0.3 + 0.3 * fractions) - model(10, 0.3)
    expected_ohm = []
    for frequency_hz in model.frequencies_hz:
        background = 10 - 0.3j / (2 * np.pi * frequency_hz * EPSILON_0)
        with_sphere, without_sphere = (
            compute_sphere_z21([0.012], [factor * background, background], frequency_hz, *elements) for factor in (2, 1)
        )
        expected_ohm.append(with_sphere - without_sphere)
    return compute_relative_error(s[0, :, 1, 0] * SOURCE_IMPEDANCE_OHM / 2, expected_ohm)


def test_sphere_agrees_with_the_mie_series():
    assert compute_sphere_error(6) < 0.02


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"ports": []}, {}, "no port"),
        ({"ports": [], "plane_wave": {}, "background": "air"}, {}, "plane_wave"),
        ({"mesh": {"min_mm": (-30, -5, -30), "max_mm": (30, 30, 30)}}, {}, "beyond the domain"),
        (SCENE_CHANGES["wave-port"], {"center_mm": (0, 0, -35)}, "would change its mode"),
    ],
)
def test_unsuitable_scenes_are_rejected(changes, options, message):
    with pytest.raises(emsim.InputError, match=message):
        create_model(SCENE.replace(**changes), **options)


def test_active_maps_and_unconverged_runs_are_errors():
    with pytest.raises(emsim.InputError, match="conductivity_s_m"):
        create_model().solve(np.full((4, 3, 4), 5 + 1j))
    with pytest.raises(emsim.ConvergenceError, match=r"mesh\.max_steps"):
        create_model(SCENE.replace(background="air", mesh={"cell_mm": 3, "max_steps": 500}))(60, 0)
