"""The two-grid iteration against a dense solve of the fine system."""

import numpy as np
import pytest

import emsim
from emsim.mom import scattering
from emsim.mom.scattering import solve_scattering
from emsim.mom.system import Scatterer
from emsim.mom.two_grid import solve_on_two_grids
from tests.support.dense_solver import solve_dense_scattering
from tests.support.scenes import compute_relative_error

PROBE_COUNT = 9


def create_scatterer(seed, max_permittivity=30):
    """Return a disc of 1 mm pixels with random lossy permittivities at 4 GHz. One probe lies inside it."""
    rng, x, wavenumber = np.random.default_rng(seed), np.arange(34.0) - 16.5, 0.084
    permittivities = rng.uniform(3, max_permittivity, (17, 17)).repeat(2, 0).repeat(2, 1) * (1 - 0.2j)
    contrast = wavenumber**2 * (permittivities - 1) * (np.hypot(x[:, None], x) < 16)
    probes = np.column_stack([(z := 40 * np.exp(2j * np.pi * rng.random(PROBE_COUNT))).real, z.imag])
    probes[0] = 3, 2
    return Scatterer(contrast, x, x, complex(wavenumber), probes)


def solve_dense(scatterer, receivers, transmitters):
    probes = scatterer.probes[transmitters], scatterer.probes[receivers]
    return solve_dense_scattering(scatterer.contrast, scatterer.x, scatterer.y, scatterer.wavenumber, *probes)


@pytest.mark.parametrize(
    ("seed", "factor", "receiver_count", "transmitter_count"), [(0, 2, 9, 3), (1, 3, 2, 9), (2, 3, 9, 9)]
)
def test_error_estimate_bounds_error(seed, factor, receiver_count, transmitter_count):
    scatterer, receivers, transmitters = create_scatterer(seed), np.arange(receiver_count), np.arange(transmitter_count)
    coupling = solve_on_two_grids(scatterer, receivers, transmitters, 1e-6, factor)
    assert coupling.error <= 1e-6
    assert compute_relative_error(coupling.matrix, solve_dense(scatterer, receivers, transmitters)) < 2e-6
    shared_block = coupling.matrix[: min(coupling.matrix.shape), : min(coupling.matrix.shape)]
    assert np.array_equal(shared_block, shared_block.T)


def test_unresolved_coarse_lattice_falls_back_on_fine_iteration():
    scatterer, indices = create_scatterer(3, max_permittivity=150), np.arange(PROBE_COUNT)
    assert solve_on_two_grids(scatterer, indices, indices, 1e-6, 10).error > 1e-6
    coupling = solve_scattering(scatterer, indices, indices, 1e-6, coarsening_factor=10)
    assert compute_relative_error(coupling.matrix, solve_dense(scatterer, indices, indices)) < 2e-6


def test_large_scene_uses_two_grids_only_with_shortcuts(monkeypatch):
    factors = []

    def record_factor(*arguments):
        factors.append(arguments[-1])
        return solve_on_two_grids(*arguments)

    monkeypatch.setattr(scattering, "solve_on_two_grids", record_factor)
    scene = emsim.Scene(
        solver="mom",
        frequencies={"values_ghz": [2]},
        objects=[emsim.Circle(material="muscle", center_mm=(0, 0), radius_mm=25)],
        probes={"count": 3, "radius_mm": 60},
        mesh={"cell_mm": 0.4},
    )
    actual, expected = (emsim.simulate(scene.replace(shortcuts=shortcuts)).s for shortcuts in (True, False))
    assert factors == [4]
    assert compute_relative_error(actual, expected) < 2e-6
