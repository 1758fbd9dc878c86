"""The 2D forward model against exact series, `emsim.simulate` and finite differences."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import emsim
from emsim.core.constants import EPSILON_0
from emsim.verification.exact.cylinders import compute_cylinder_scattering

SCENE = emsim.Scene(
    solver="mom",
    background="liquid",
    materials={"liquid": {"permittivity": 10, "poles": [{"delta": 8, "tau_ps": 60}], "conductivity_s_m": 0.1}},
    frequencies={"values_ghz": [0.8, 1.5]},
    probes={"count": 5, "radius_mm": 60, "receiver_count": 7, "receiver_radius_mm": 50},
)


def draw_maps(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(3, 50, shape), rng.uniform(0.1, 1.5, shape)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_cylinder_converges_to_the_exact_series():
    probes, errors = SCENE.probes, []
    for count in (16, 32, 64):
        model = emsim.ForwardModel(SCENE, (count, count), 48 / count, center_mm=(1, -2), max_permittivity=30)
        x, y = (np.add.outer(axis, np.linspace(-7, 7, 8) / 16 * 48 / count) for axis in model.axes_mm)
        fractions = (np.hypot(x[:, None, :, None], y[:, None]) < 20).mean(axis=(2, 3))
        background, inner = model.background_permittivity, 30 - 0.5j / (2 * np.pi * EPSILON_0 * model.frequencies_hz)
        s = model.solve(background[:, None, None] + (inner - background)[:, None, None] * fractions)
        positions_m = probes.get_transmitter_positions_mm() / 1e3, probes.get_receiver_positions_mm() / 1e3
        expected = [
            compute_cylinder_scattering([0.02], permittivities, frequency_hz, *positions_m)
            for *permittivities, frequency_hz in zip(inner, background, model.frequencies_hz, strict=True)
        ]
        errors.append(compute_relative_error(s[0], expected))
    assert errors[2] < 2e-3 and errors[0] > 3 * errors[1] > 9 * errors[2]


def test_s_equals_that_of_simulate_with_other_objects_and_the_total_field():
    permittivity, conductivity = draw_maps((9, 6))
    objects = [
        {"shape": "circle", "material": "muscle", "center_mm": [18, 8], "radius_mm": 9},  # partly in the grid
        {"shape": "circle", "material": "fat", "center_mm": [0, 0], "radius_mm": 3},  # replaced by the maps
    ]
    scene = SCENE.replace(objects=objects, field="total")
    pixels = {"shape": "pixels", "permittivity": permittivity, "conductivity_s_m": conductivity, "voxel_mm": (3, 4)}
    expected = emsim.simulate(scene.replace(objects=[objects[0], pixels], accuracy="fine")).s
    direct_field = emsim.simulate(scene.replace(objects=[])).s
    s = emsim.ForwardModel(scene, (9, 6), (3, 4))(permittivity, conductivity)
    assert compute_relative_error(s - direct_field, expected - direct_field) < 3e-3


@pytest.mark.parametrize(
    ("shape", "voxel_mm", "per_frequency"),
    [((3, 2), 2, False), ((10, 12), (5, 4), True), ((50, 44), 1, False), ((20, 20), 6, False)],
    ids=["direct", "one-grid", "two-grids", "probes-inside"],
)
def test_jacobian_matches_finite_differences_and_passes_the_dot_product_test(shape, voxel_mm, per_frequency):
    model = emsim.ForwardModel(SCENE.replace(accuracy="draft" if voxel_mm == 6 else "normal"), shape, voxel_mm)
    map_shape = (2,) * per_frequency + shape
    maps, rng = np.array(draw_maps(map_shape)), np.random.default_rng(1)
    jacobian = model.build_jacobian(*maps, per_frequency=per_frequency)
    change = rng.normal(size=maps.shape) * np.reshape([1e-2, 1e-3], (2, *[1] * len(map_shape)))
    upper, lower = (model(*(maps + sign * change), per_frequency=per_frequency) for sign in (1, -1))
    assert compute_relative_error(jacobian @ change.ravel(), (upper - lower).ravel() / 2) < 1e-4
    x, y = (rng.normal(size=(size, 2)) @ [1, 1j] for size in jacobian.shape[::-1])
    assert np.vdot(y, jacobian @ x) == pytest.approx(np.vdot(jacobian.H @ y, x), rel=1e-10)


def test_linearisation_agrees_with_its_rows_and_voxel_fields():
    model = emsim.ForwardModel(SCENE, (20, 20), 1.5)
    permittivity = model.compute_complex_permittivity(np.linspace(5, 40, 400).reshape(20, 20), 0.3)
    linearisation = model.linearise(permittivity[[1]], [1])
    np.testing.assert_allclose(linearisation.s, model.solve(permittivity)[:, [1]])
    rows = linearisation.compute_rows(0, 0, *np.indices((7, 5)).reshape(2, -1))
    change, residual = (np.random.default_rng(0).normal(size=(size, 2)) @ [1, 1j] for size in (400, 35))
    np.testing.assert_allclose(linearisation.apply(change.reshape(1, 20, 20)).ravel(), rows @ change)
    np.testing.assert_allclose(
        linearisation.apply_adjoint(residual.reshape(1, 1, 7, 5)).ravel(), rows.conj().T @ residual
    )
    products = np.einsum("rcv,tcv->rtv", *linearisation.compute_voxel_fields(0, 0))
    assert compute_relative_error(products.reshape(35, -1), rows) < 1e-2


def test_batches_broadcast_and_keep_their_precision():
    model = emsim.ForwardModel(SCENE, (6, 5), 3)
    permittivity, conductivity = draw_maps((2, 3, 6, 5))
    s = model(permittivity, conductivity[0])
    assert s.shape == (2, 3, 1, 2, 7, 5) and s.dtype == np.complex128
    np.testing.assert_array_equal(s[1, 2], pickle.loads(pickle.dumps(model))(permittivity[1, 2], conductivity[0, 2]))
    single = model(permittivity.astype(np.float32), conductivity[0].astype(np.float32))
    assert single.dtype == np.complex64 and compute_relative_error(single, s) < 1e-5
    assert model(np.float32(permittivity[0, 0]), 0.2).dtype == np.complex64
    assert model(permittivity[:0], 0).shape == (0, 3, 1, 2, 7, 5)


def test_background_maps_give_no_signal_and_the_born_gradient():
    model = emsim.ForwardModel(SCENE.replace(background="air"), (4, 4), 2)
    assert not model(1, 0).any()
    difference = (model(1.001, 0) - model(0.999, 0)).ravel() / 0.002
    assert compute_relative_error(model.build_jacobian(1, 0) @ np.repeat([1, 0], 16), difference) < 1e-6


@pytest.mark.parametrize(
    ("permittivity", "conductivity", "message"),
    [
        (np.ones((4, 3)), 0, r"permittivity: has the shape \(4, 3\)"),
        (np.ones((2, 3, 4)), np.ones((5, 3, 4)), "the same batch axes"),
        (np.full((3, 4), np.nan), 0, r"permittivity\[0, 0\]: is nan"),
        (np.zeros((3, 4)), 0, "at least 1"),
        (2, -np.eye(3, 4)[::-1], r"conductivity_s_m\[0, 2\]: is -1"),
        (np.ones((3, 4), complex), 0, "real numbers"),
        ([[1, 2], [3]], 0, "rectangular"),
        (2, 1e4, "raise max_permittivity"),
    ],
)
def test_invalid_maps_are_rejected(permittivity, conductivity, message):
    with pytest.raises(emsim.InputError, match=message):
        emsim.ForwardModel(SCENE, (3, 4), 2)(permittivity, conductivity)


@pytest.mark.parametrize(
    "arguments",
    [
        {"grid_shape": (4, 4, 4)},
        {"grid_shape": (4, 0)},
        {"grid_shape": (4, 2.5)},
        {"grid_shape": (10**6, 10**6)},
        {"voxel_mm": -1},
        {"voxel_mm": "big"},
        {"center_mm": (0, np.nan)},
        {"max_permittivity": 0},
    ],
    ids=str,
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(emsim.InputError, match=next(iter(arguments))):
        emsim.ForwardModel(SCENE, **{"grid_shape": (4, 4), "voxel_mm": 2} | arguments)


def test_torch_gradients_pass_gradcheck():
    torch = pytest.importorskip("torch")
    model = emsim.ForwardModel(SCENE.replace(probes={"count": 2, "radius_mm": 40}), (2, 3), 2)
    permittivity, conductivity = (torch.tensor(values, requires_grad=True) for values in draw_maps((2, 2, 3)))
    assert torch.autograd.gradcheck(model, (permittivity, conductivity[0]))
    assert torch.autograd.gradcheck(lambda *maps: model(*maps, per_frequency=True), (permittivity, conductivity))
    single = permittivity.detach().float().requires_grad_()
    s = model(single, 0.5)
    s.abs().sum().backward()
    assert s.dtype == torch.complex64 and single.grad.dtype == torch.float32 and single.grad.all()


@pytest.mark.slow
def test_numpy_use_needs_no_torch():
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import emsim
        scene = emsim.Scene(solver="mom", frequencies={"values_ghz": [1]}, probes={"count": 2, "radius_mm": 40})
        print(emsim.ForwardModel(scene, (2, 2), 2).build_jacobian(5, 0.1).shape)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "(4, 8)"
