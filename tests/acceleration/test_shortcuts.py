"""Shared backgrounds, calibration and interpolated sweeps, against full solves."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emsim
from emsim.acceleration import audit, cache
from emsim.simulation.simulator import Simulator
from tests.support.scenes import SMALL_BALL_SETTINGS, compute_relative_error, create_current_element

pytestmark = pytest.mark.slow

SMALL_SETTINGS = SMALL_BALL_SETTINGS | {"calibration": ["twin"]}


def solve_with_peers(recipe, index, simulator):
    return simulator.simulate(recipe.draw(index)[0], peers=lambda: recipe.list_peer_scenes(index))


def get_tumour_signal(result):
    return result.s - result.references["twin"]


@pytest.fixture(scope="module")
def ball_cohort(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("backgrounds")
    return emsim.load_recipe("ball-3d", SMALL_SETTINGS), Simulator(backgrounds=cache_directory), cache_directory


def test_unaudited_samples_are_within_5_percent(ball_cohort):
    recipe, simulator, _ = ball_cohort
    for index in (101, 103):
        perturbation_result = solve_with_peers(recipe, index, simulator)
        full_result = simulator.simulate(recipe.draw(index)[0])
        assert np.array_equal(perturbation_result.references["twin"], full_result.references["twin"])
        assert 0 < compute_relative_error(get_tumour_signal(perturbation_result), get_tumour_signal(full_result)) < 0.05
        assert 0 < perturbation_result.quality["audit_error"] < 0.05 and not perturbation_result.quality["under_noise"]
        assert full_result.quality["noise_floor"] < 0.02 * np.abs(get_tumour_signal(full_result)).max()


def test_quality_metrics_are_independent_of_label(ball_cohort):
    healthy_result, tumour_result = (solve_with_peers(ball_cohort[0], index, ball_cohort[1]) for index in (0, 1))
    assert (
        not get_tumour_signal(healthy_result).any()
        and get_tumour_signal(tumour_result).any()
        and not healthy_result.quality["under_noise"]
    )
    for name in ("cells", "steps", "time_step_s", "audit_error", "local_reach_m", "convergence"):
        assert healthy_result.quality[name] == tumour_result.quality[name]


def test_superficial_tumour_under_patch_matches_full_solve():
    patch = {"kind": "patch", "length_mm": 12, "width_mm": 12, "margin_mm": 2, "offset_mm": 4}
    recipe = emsim.Recipe(
        solver="fdtd", frequencies={"start_ghz": 2, "stop_ghz": 4, "count": 7}, accuracy="draft", calibration=["twin"],
        phantom={"kind": "slab", "size_mm": [24, 24], "depth_mm": 16}, antennas=[{"design": patch, "standoff_mm": 0}],
        tumours=[{"diameter_mm": 8, "center_mm": [{"uniform": [-4, 4]}, {"uniform": [-4, 4]}, -6.001]}],
    )  # fmt: skip
    simulator = Simulator()
    perturbation_result, full_result = solve_with_peers(recipe, 99, simulator), simulator.simulate(recipe.draw(99)[0])
    assert (
        np.isfinite(perturbation_result.quality["local_reach_m"])
        and compute_relative_error(get_tumour_signal(perturbation_result), get_tumour_signal(full_result)) < 0.05
    )


def test_failed_audit_increases_padding_then_uses_full_solve(ball_cohort, monkeypatch):
    recipe, simulator, _ = ball_cohort
    default_result = solve_with_peers(recipe, 1, simulator)
    monkeypatch.setattr(audit, "_PADDING_WAVELENGTHS", (1e-3, 0.6))
    widened_result = solve_with_peers(recipe, 1, Simulator())
    assert widened_result.quality["local_reach_m"] > default_result.quality["local_reach_m"]
    monkeypatch.setattr(audit, "_PADDING_WAVELENGTHS", (1e-3,))
    monkeypatch.setattr(audit, "MAX_SIGNAL_ERROR", audit._TARGET_ERROR)  # which this padding has just missed
    monkeypatch.setattr(audit, "_MAX_COST_FRACTION", 0)  # a subdomain that spans the body would pass
    fallback_result = solve_with_peers(recipe, 1, Simulator())
    assert np.isinf(fallback_result.quality["local_reach_m"])
    assert np.array_equal(fallback_result.s, simulator.simulate(recipe.draw(1)[0]).s)


def test_evicted_recordings_are_recomputed_bit_identically(ball_cohort, monkeypatch):
    recipe, simulator, cache_directory = ball_cohort
    expected = solve_with_peers(recipe, 3, simulator)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    cache.evict_recordings(cache_directory, cache_directory / "another", 0)
    assert not list(cache_directory.glob("*/*.tape"))
    assert np.array_equal(solve_with_peers(recipe, 3, simulator).s, expected.s)


def test_workers_split_jobs_and_take_over_expired_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_HEARTBEAT_INTERVAL_S", 0.05)
    monkeypatch.setattr(cache, "_LEASE_TIMEOUT_S", 1.0)
    (tmp_path / "0.claim").touch()
    created_paths = []

    def create_job(path):
        return lambda: (created_paths.append(path), time.sleep(0.2), path.touch())

    jobs = {path: create_job(path) for path in (tmp_path / f"{n}.npz" for n in range(5))}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: cache.create_missing_files(jobs, lambda: None), range(3)))
    assert set(created_paths) == set(jobs) and all(created_paths.count(path) == 1 for path in list(jobs)[1:])


def test_non_blocking_worker_skips_leased_files(tmp_path):
    leased_path, unleased_path = tmp_path / "0.done", tmp_path / "1.done"
    leased_path.with_suffix(".claim").touch()
    cache.create_missing_files({leased_path: leased_path.touch, unleased_path: unleased_path.touch}, None)
    assert unleased_path.exists() and not leased_path.exists()


def test_dataset_is_independent_of_worker_count_and_deletes_cache(ball_cohort, tmp_path):
    recipe, simulator, _ = ball_cohort
    with emsim.generate(recipe, tmp_path, count=4, workers=2) as dataset:
        assert np.array_equal(dataset.s[3][0], solve_with_peers(recipe, 3, simulator).s)
        assert np.array_equal(dataset.s_twin[3], dataset.s[0]) and dataset.quality["audit_error"][0] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["dataset.h5"]


def test_signal_under_noise_floor_is_flagged():
    brine = {"permittivity": 10, "conductivity_s_m": 25, "tissue": True}
    settings = {"materials.fat-median": brine, "tumours": [{"diameter_mm": 6, "center_mm": [0, 0, 0]}]}
    result = emsim.simulate(
        emsim.load_scene(
            "ball-3d", SMALL_SETTINGS | settings | {"array.count": 1, "frequencies.stop_ghz": 1.5}, sample=0
        )
    )
    assert result.labels["tumour_present"] and result.quality["under_noise"]


def test_empty_reference_cancels_mesh_error():
    """A tissue with the liquid's properties scatters nothing, although it changes the mesh."""
    liquid_matched_tissue = {"permittivity": 10, "conductivity_s_m": 0.1, "tissue": True}
    settings = SMALL_SETTINGS | {
        "materials.skin": liquid_matched_tissue,
        "materials.fat-median": liquid_matched_tissue,
        "calibration": ["empty"],
    }
    result = emsim.simulate(emsim.load_scene("ball-3d", settings, sample=0))
    assert np.abs(result.s - result.references["empty"]).max() < 1e-5
    tissue_result = emsim.simulate(emsim.load_scene("ball-3d", SMALL_SETTINGS | {"calibration": ["empty"]}, sample=0))
    assert np.abs(tissue_result.references["empty"] - result.s).max() < 0.03 < np.abs(tissue_result.s - result.s).max()


def test_2d_calibration_references_match_separate_solves():
    scene = emsim.load_scene("tumour-maps", {"calibration": ["twin", "empty"]}, sample=5)
    healthy_scene = scene.replace(tumours=[tumour.replace(present=False) for tumour in scene.tumours])
    result = emsim.simulate(scene)
    assert result.labels["tumour_present"] and not result.references["empty"].any()
    assert compute_relative_error(
        result.references["twin"], emsim.simulate(healthy_scene).s
    ) < 0.02 * compute_relative_error(result.references["twin"], result.s)


@pytest.mark.parametrize("seed", range(3))
def test_interpolated_sweep_matches_direct_solves(seed):
    rng = np.random.default_rng(seed)
    rod = emsim.Circle(material="rod", center_mm=rng.uniform(-5, 5, 2), radius_mm=rng.uniform(10, 16))
    probes = [{"transmitters_mm": [(300, 0)], "receivers_mm": [(0, 70)]}, {"count": 6, "radius_mm": 70}][seed > 0]
    scene = emsim.Scene(
        solver="mom", accuracy="draft", frequencies={"start_ghz": 1, "stop_ghz": 9, "count": 401},
        objects=[rod], probes=probes,
        materials={"rod": {"permittivity": rng.uniform(4, 12), "conductivity_s_m": 0.02 * seed}},
    )  # fmt: skip
    interpolated_result, direct_result = emsim.simulate(scene), emsim.simulate(scene.replace(shortcuts=False))
    errors = np.linalg.norm(interpolated_result.s - direct_result.s, axis=(1, 2)) / np.linalg.norm(
        direct_result.s, axis=(1, 2)
    )
    assert (
        errors.max() < 2e-3
        and interpolated_result.quality["solved_frequencies"] < 120 < direct_result.quality["solved_frequencies"]
    )


def test_dry_run_estimates_dataset_size(cli, tmp_path):
    summary = dict(
        line.split(maxsplit=1)
        for line in cli("generate", "tumour-maps", "--count", 100, "--dry-run").splitlines()
        if " " in line.strip()
    )
    cli("generate", "tumour-maps", "--count", 100, "-o", "made")
    assert 1e9 * float(summary["dataset_gb"]) == pytest.approx((tmp_path / "made/dataset.h5").stat().st_size, rel=0.3)
    assert int(summary["seconds"]) > 0


def test_empty_reference_requires_tissue_flag():
    settings = SMALL_SETTINGS | {
        "materials.skin": {"permittivity": 30, "conductivity_s_m": 1},
        "calibration": ["empty"],
    }
    with pytest.raises(emsim.EmsimError, match="whether it is tissue"):
        emsim.info("ball-3d", settings=settings)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([0.02, 0.01], (0, 0.02)),
        ([0.085, 0.085, 0.087, 0.033], (3, 0.033)),
        ([0.04, 0.06, 0.07, 0.036], (0, 0.04)),
        ([0.06, 0.055, 0.07, np.inf], (-1, 0)),
    ],
)
def test_audit_selects_smallest_acceptable_padding(errors, expected):
    assert audit.select_padding(range(len(errors)), errors.__getitem__) == expected


def test_body_spanning_subdomain_includes_surface_reflection(monkeypatch):
    """A ball of lossless fat in air focuses the wave back onto its centre."""
    recipe = emsim.Recipe(
        solver="fdtd", frequencies={"start_ghz": 1.2, "stop_ghz": 2.2, "count": 7}, accuracy="draft",
        materials={"fat": {"permittivity": 8, "conductivity_s_m": 0.05}}, calibration=["twin"],
        objects=[emsim.Sphere(material="fat", center_mm=(0, 0, 0), radius_mm=45)],
        tumours=[{"diameter_mm": 16, "center_mm": [{"uniform": [-2, 2]}, 0, 0]}],
        ports=[create_current_element((60, 0, 0), "z", 4)],
    )  # fmt: skip
    monkeypatch.setattr(audit, "_PADDING_WAVELENGTHS", (0.25,))
    monkeypatch.setattr(audit, "_MAX_COST_FRACTION", 2)
    perturbation_result, full_result = solve_with_peers(recipe, 99, Simulator()), emsim.simulate(recipe.draw(99)[0])
    assert (
        perturbation_result.quality["local_spans_body"]
        and compute_relative_error(get_tumour_signal(perturbation_result), get_tumour_signal(full_result)) < 0.05
    )
