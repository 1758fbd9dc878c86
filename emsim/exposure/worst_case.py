"""The worst case over the assessments of several placements or anatomies."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from emsim.exposure.assessment import Assessment, Variant
from emsim.exposure.standards.limits import Quantity
from emsim.exposure.standards.verdict import ExposureMetric, LimitCheck, select_max_metric


def merge_assessments(results: Iterable[tuple[str, dict[str, Any], Assessment]]) -> Assessment:
    """Return the worst of `results`, which are the name, the varied values and the assessment of each variant.

    Each check, peak and exemption is the worst over the variants. The maps are those of the deciding variant, which
    has the worst verdict and then the lowest compliant power. Only those maps are kept in memory.
    """
    variants, merged, deciding_severity = list[Variant](), None, (-1, 0.0, 0.0)
    for name, values, assessment in results:
        variants.append(_create_variant(name, values, assessment))
        previous = merged or assessment
        merged = previous
        if (severity := max(check.severity for check in assessment.checks)) > deciding_severity:
            merged, deciding_severity = replace(assessment, deciding_index=len(variants) - 1), severity
        hottest = max(previous, assessment, key=lambda item: item.peak_temperature_rise_c or 0)
        merged = replace(
            merged,
            temperature=hottest.temperature,
            temperature_history=hottest.temperature_history,
            exemptions=[
                min(pair, key=lambda item: (item.threshold_mw or 0) / (item.mean_power_mw or 1))
                for pair in zip(previous.exemptions, assessment.exemptions, strict=False)
            ],
            source_ratios={
                standard: max(ratios, assessment.source_ratios[standard], key=sum)
                for standard, ratios in previous.source_ratios.items()
            },
        )
    assert merged
    metrics = {
        quantity: select_max_metric([variant.metrics[quantity] for variant in variants if quantity in variant.metrics])
        for quantity in Quantity
    }
    worst_checks: dict[tuple[str, str], LimitCheck] = {}
    for check in (check for variant in variants for check in variant.checks):
        key = check.limit.standard, check.limit.key
        worst_checks[key] = max(worst_checks.get(key, check), check, key=lambda item: item.severity)
    return replace(
        merged,
        checks=list(worst_checks.values()),
        metrics={quantity: metric for quantity, metric in metrics.items() if metric},
        variants=tuple(variants),
    )


def _create_variant(name: str, values: dict[str, Any], assessment: Assessment) -> Variant:
    def rename_case(metric: ExposureMetric) -> ExposureMetric:
        return replace(metric, case=f"{name}, {metric.case}")

    checks = [
        replace(check, metrics={reference: rename_case(metric) for reference, metric in check.metrics.items()})
        for check in assessment.checks
    ]
    metrics = {quantity: rename_case(metric) for quantity, metric in assessment.metrics.items()}
    return Variant(name, values, checks, metrics, assessment.peak_temperature_rise_c)
