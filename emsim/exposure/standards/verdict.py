"""The verdict (pass, fail or inconclusive) from an exposure metric, its uncertainty and a limit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import log10
from typing import Literal

from emsim.exposure.standards.budget import Budget, average_budgets
from emsim.exposure.standards.limits import Limit

Verdict = Literal["pass", "fail", "inconclusive"]
VERDICTS_BY_SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "fail")
PowerReference = Literal["incident", "accepted"]
POWER_REFERENCES: tuple[PowerReference, ...] = ("incident", "accepted")


@dataclass(frozen=True)
class ExposureMetric:
    """The maximum of a quantity over a frequency range, for 1 W of a reference power."""

    value: float
    budget: Budget
    frequency_hz: float
    position_mm: tuple[float, ...]
    side_mm: float
    case: str
    amplitudes: tuple[complex, ...]
    inconclusive_reasons: tuple[str, ...]

    @property
    def relative_error(self) -> float:
        """The expanded uncertainty as a fraction of `value`. It is infinite without a second mesh."""
        return self.budget.expanded_uncertainty

    @property
    def upper_bound(self) -> float:
        return self.value * (1 + self.relative_error) if self.value else 0.0

    def scale_value(self, factor: float) -> "ExposureMetric":
        return replace(self, value=self.value * factor)


def select_max_metric(metrics: Sequence[ExposureMetric]) -> ExposureMetric | None:
    """Return the largest of `metrics`, with a budget and reasons that cover all those which reach half of it."""
    if not metrics:
        return None
    max_metric = max(metrics, key=lambda metric: metric.value)
    significant_metrics = [metric for metric in metrics if metric.value >= max_metric.value / 2]
    budget, bounding_metric = max_metric.budget, max(significant_metrics, key=lambda metric: metric.upper_bound)
    if bounding_metric.upper_bound > max_metric.upper_bound:
        budget = bounding_metric.budget.scale_to(bounding_metric.upper_bound / max_metric.value - 1)
    reasons = merge_reasons(metric.inconclusive_reasons for metric in significant_metrics)
    return replace(max_metric, budget=budget, inconclusive_reasons=reasons)


def add_metrics(metrics: Sequence[ExposureMetric]) -> ExposureMetric:
    """Return the sum of `metrics`, at the position of the largest. Their errors are taken as fully correlated."""
    return replace(
        max(metrics, key=lambda metric: metric.value),
        value=sum(metric.value for metric in metrics),
        budget=average_budgets([metric.budget for metric in metrics], [metric.value for metric in metrics]),
        inconclusive_reasons=merge_reasons(metric.inconclusive_reasons for metric in metrics),
    )


def merge_reasons(reason_lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason for reasons in reason_lists for reason in reasons))


@dataclass(frozen=True)
class LimitCheck:
    """The comparison of one quantity with one limit."""

    limit: Limit
    metrics: dict[PowerReference, ExposureMetric]
    """The metric for each power reference, in the unit of the limit and with the source's on-time applied."""
    power_w: float | None
    reference: PowerReference

    @property
    def metric(self) -> ExposureMetric:
        return self.metrics[self.reference]

    @property
    def value(self) -> float:
        return self.metric.value * (1 if self.power_w is None else self.power_w)

    @property
    def margin_db(self) -> float | None:
        """10·log10(limit / value), which is positive below the limit."""
        return 10 * log10(self.limit.value / self.value) if self.power_w and self.value else None

    @property
    def severity(self) -> tuple[int, float, float]:
        """A key that orders checks by their verdict, and then by the power at which they reach their limits."""
        rank = VERDICTS_BY_SEVERITY.index(self.verdict or ("inconclusive" if self.inconclusive_reasons else "pass"))
        return rank, self.metric.upper_bound / self.limit.value, self.metric.value / self.limit.value

    @property
    def inconclusive_reasons(self) -> tuple[str, ...]:
        is_within_error = self.power_w and abs(self.limit.value - self.value) <= self.metric.relative_error * self.value
        return self.metric.inconclusive_reasons or (
            ("the margin is inside the numerical error",) if is_within_error else ()
        )

    @property
    def verdict(self) -> Verdict | None:
        if self.power_w is None:
            return None
        return "inconclusive" if self.inconclusive_reasons else "pass" if self.value < self.limit.value else "fail"

    def compute_max_power_w(self, reference: PowerReference) -> float | None:
        """Return the power at which the metric's upper bound meets the limit, or None if the metric is inconclusive."""
        metric = self.metrics.get(reference)
        return (
            self.limit.value / metric.upper_bound
            if metric and metric.value and not metric.inconclusive_reasons
            else None
        )


def combine_verdicts(checks: Iterable[LimitCheck]) -> Verdict | None:
    """Return the worst verdict of `checks`."""
    verdicts = {check.verdict for check in checks}
    return next((verdict for verdict in reversed(VERDICTS_BY_SEVERITY) if verdict in verdicts), None)


def compute_compliant_power_w(checks: Iterable[LimitCheck], reference: PowerReference) -> float | None:
    """Return the largest power that passes all `checks`, or None if it is unknown for any of them."""
    powers_w = [check.compute_max_power_w(reference) for check in checks]
    return None if None in powers_w else min(filter(None, powers_w), default=None)
