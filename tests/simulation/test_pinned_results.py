"""Results change only together with the numerics version, which decides whether a dataset can be resumed."""

import pytest

from emsim.datasets.storage.versions import NUMERICS_VERSIONS
from tests.support.pinned_results import RECIPE_FACTORIES, list_changed_arrays, load_pinned_arrays, solve_pinned_recipe

REMEDY = "If that is intended, raise the solver's NUMERICS_VERSIONS and store the results again (see CONTRIBUTING.md)."


@pytest.mark.parametrize("name", RECIPE_FACTORIES)
def test_result_matches_pinned_arrays(name):
    assert not list_changed_arrays(solve_pinned_recipe(name)[1], load_pinned_arrays(name)), REMEDY


def test_pinned_results_have_the_current_numerics_versions():
    assert load_pinned_arrays("versions") == NUMERICS_VERSIONS, REMEDY
