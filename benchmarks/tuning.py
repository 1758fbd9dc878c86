"""Compares the search of `emsim tune` with SciPy's differential evolution, on random circuit models of antennas.

The models take no time, so the figure is the number of simulations. Each response has noise of 0.005, which stands for
the change of the mesh between runs.

    python benchmarks/tuning.py [--quick] [--first-seed N]
"""

import argparse
from itertools import islice

import numpy as np
from scipy.optimize import differential_evolution

from emsim.workflows.match_search import MatchSearch, create_initial_points

FREQUENCIES_HZ = np.linspace(1.8e9, 3.2e9, 141)
MAX_RUN_COUNT = 60
GOAL = 10 ** (-30 / 20)


def create_inverted_f(rng):
    """A lossy open line in parallel with a shorted one, behind a feed inductance. Q is 15 to 80."""
    quality, length, impedance = rng.uniform(15, 80), rng.uniform(0.85, 1.15), rng.uniform(60, 150)

    def compute_impedance(x):
        gamma = (1j + 0.5 / quality) * np.pi / 2 * FREQUENCIES_HZ / 2.45e9 * length / (1 + 0.1 * x[2])
        arm, stub = 0.7 + 0.6 * x[0], 0.02 + 0.3 * x[1]
        admittance = np.tanh(gamma * (arm - stub)) + 1 / np.tanh(gamma * stub)
        return impedance * (1.3 - 0.6 * x[2]) / admittance + 20j * FREQUENCIES_HZ / 2.45e9

    return 3, (2.45e9, 2.45e9), compute_impedance


def create_loaded_dipole(rng):
    """A series resonance whose length is varied."""
    quality, length, resistance = rng.uniform(5, 60), rng.uniform(0.8, 1.2), rng.uniform(35, 70)

    def compute_impedance(x):
        ratio = FREQUENCIES_HZ / 2.45e9 * length * (0.6 + 0.8 * x[0])
        return resistance * (ratio**2 + 1j * quality * (ratio - 1 / ratio))

    return 1, (2.44e9, 2.46e9), compute_impedance


def create_coupled_resonators(rng):
    """A parallel resonance behind a series one, which match a band together."""
    quality, first_length, second_length = rng.uniform(8, 16), *rng.uniform(0.9, 1.1, 2)

    def compute_impedance(x):
        first = FREQUENCIES_HZ / 2.45e9 * first_length * (0.8 + 0.4 * x[0])
        second = FREQUENCIES_HZ / 2.45e9 * second_length * (0.8 + 0.4 * x[1])
        parallel = (20 + 150 * x[2] ** 2) / (1 + 1j * quality * (first - 1 / first))
        return parallel + 2 + 1j * (100 + 900 * x[3]) * (second - 1 / second)

    return 4, (2.35e9, 2.55e9), compute_impedance


def run_trial(create_model, seed):
    """Return the best worst-case magnitude after each run, for emsim's search and for differential evolution."""
    rng = np.random.default_rng(seed)
    dimension, (low_hz, high_hz), compute_impedance = create_model(rng)
    in_band = (low_hz - 1 <= FREQUENCIES_HZ) & (high_hz + 1 >= FREQUENCIES_HZ)

    def simulate(point):
        impedance = compute_impedance(point)
        return ((impedance - 50) / (impedance + 50) * (1 + 0.005 * complex(*rng.normal(size=2))))[None]

    search = MatchSearch(FREQUENCIES_HZ, in_band, GOAL)
    for point in create_initial_points(np.full(dimension, 0.5)):
        search.add_run(point, simulate(point))
    for point in islice(search.iterate_points(), MAX_RUN_COUNT - len(search.points)):
        search.add_run(point, simulate(point))
    peer_costs = []

    def compute_cost(point):
        peer_costs.append(np.abs(simulate(point)[:, in_band]).max())
        return peer_costs[-1]

    size = max(6, 4 * dimension)
    options = {"maxiter": MAX_RUN_COUNT // size - 1, "tol": 0, "polish": False, "updating": "deferred", "seed": seed}
    differential_evolution(compute_cost, [(0, 1)] * dimension, init=rng.random((size, dimension)), **options)
    return np.minimum.accumulate(search.compute_costs()), np.minimum.accumulate(peer_costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Use 10 models of each kind, and not 40.")
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + (10 if options.quick else 40))
    print("model, method: models matched to -10 dB; median runs; median and worst final reflection in dB")
    for create_model in (create_loaded_dipole, create_inverted_f, create_coupled_resonators):
        trials = [run_trial(create_model, seed) for seed in seeds]
        for method, histories in zip(("emsim", "differential evolution"), zip(*trials, strict=True), strict=True):
            final_db = 20 * np.log10([history[-1] for history in histories])
            print(
                f"{create_model.__name__.removeprefix('create_')}, {method}: {np.sum(final_db < -10)}/{len(seeds)}; "
                f"{np.median(list(map(len, histories))):g}; {np.median(final_db):.1f}, {final_db.max():.1f}"
            )


if __name__ == "__main__":
    main()
