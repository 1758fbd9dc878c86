"""Compares accelerated solves with full ones on seeded random recipes. Arguments: the first seed, and the seed count.

Each error is given as a fraction of its stated bound. A full 3D solve stops when its twin has settled, which can cut
off a faint echo. So a recipe that exceeds the bound is compared again with longer full solves, and the exit status is
1 if it still does.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.random_recipes import compare_with_full_solves, draw_random_recipe

SAMPLE_INDICES = range(100, 104)  # the audit sees none of them
LONG_STEP_COUNT = 8000  # several times what a port of these recipes takes to settle


def search_recipes(first_seed=50, seed_count=30):
    is_failed = False
    for dimensions in (2, 3):
        errors = []
        for seed in range(first_seed, first_seed + seed_count):
            recipe = draw_random_recipe(seed, dimensions)
            outcomes = list(compare_with_full_solves(recipe, SAMPLE_INDICES))
            errors += [error for error, is_accelerated in outcomes if is_accelerated]
            if (worst_error := max(outcomes)[0]) > 1:
                mesh_keys = {"steps": LONG_STEP_COUNT} if dimensions == 3 else {}
                long_error = max(compare_with_full_solves(recipe, SAMPLE_INDICES, **mesh_keys))[0]
                print(f"{dimensions}D, seed {seed}: {worst_error:.2f}, and {long_error:.2f} beside longer solves")
                is_failed |= long_error > 1
        print(
            f"{dimensions}D: {len(errors)} of {seed_count * len(SAMPLE_INDICES)} samples were accelerated; "
            f"median {np.median(errors):.3f} and worst {max(errors):.2f} of the bound",
            flush=True,
        )
    return int(is_failed)


if __name__ == "__main__":
    sys.exit(search_recipes(*map(int, sys.argv[1:])))
