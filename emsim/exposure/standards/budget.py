"""An uncertainty budget, combined as in IEC/IEEE 62704-1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import hypot, inf, isfinite, sqrt

COVERAGE_FACTOR = 2
"""The factor k that expands a standard uncertainty to a confidence of about 95 %."""
RECTANGULAR_DIVISOR = sqrt(3)
"""The ratio of the bound of a rectangular distribution to its standard deviation."""


class Term(Enum):
    """A source of uncertainty. Its value is its JSON key."""

    MESH = "mesh"
    POSITION = "position"
    BOUNDARIES = "boundaries"
    RUN_LENGTH = "run_length"
    POWER_BALANCE = "power_balance"
    TISSUE = "tissue"
    INTERPOLATION = "interpolation"
    DEVICE = "device"


@dataclass(frozen=True)
class Budget:
    """The bounds on the errors of a value, all as fractions of that value."""

    bounds: Mapping[Term, float] = field(default_factory=dict)
    excess: float = 0
    """A known one-sided error: the amount by which averaging cubes beside a cut in the phantom exceed the value."""

    @property
    def standard_uncertainty(self) -> float:
        """u = √(Σ b² / 3) over the bounds b, which are taken as independent and rectangular."""
        return hypot(*self.bounds.values()) / RECTANGULAR_DIVISOR if Term.MESH in self.bounds else inf

    @property
    def expanded_uncertainty(self) -> float:
        """U = k·u + `excess`. It is infinite without a bound on the mesh error."""
        return COVERAGE_FACTOR * self.standard_uncertainty + self.excess

    def scale_to(self, expanded_uncertainty: float) -> "Budget":
        """Return the budget with all its terms scaled by one factor, so that they give `expanded_uncertainty`."""
        factor = expanded_uncertainty / self.expanded_uncertainty if isfinite(expanded_uncertainty) else 1
        return Budget({term: factor * bound for term, bound in self.bounds.items()}, factor * self.excess)


def average_budgets(budgets: Sequence[Budget], values: Sequence[float]) -> Budget:
    """Return the budget of the sum of `values`, whose errors are fully correlated within each term."""
    weighted_budgets = [(value / (sum(values) or 1), budget) for value, budget in zip(values, budgets, strict=True)]
    bounds = {
        term: sum(weight * budget.bounds[term] for weight, budget in weighted_budgets)
        for term in Term
        if all(term in budget.bounds for budget in budgets)
    }
    return Budget(bounds, sum(weight * budget.excess for weight, budget in weighted_budgets))
