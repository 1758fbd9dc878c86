"""The `emsim sar` command."""

import cmath
import json
import math
from pathlib import Path
from typing import Any

import click

from emsim.cli.options import device_option, path_type, sample_option, scene_argument, settings_option
from emsim.cli.value_lists import parse_sweep_values
from emsim.core.errors import InputError

_EXIT_STATUSES = {"fail": 4, "inconclusive": 5}


def _parse_excitation(text: str) -> str | list[complex]:
    """Parse --excitation: worst, each, or one AMPLITUDE@DEGREES for each port."""
    if text.lower() in ("worst", "each"):
        return text.lower()
    try:
        port_terms = [term.partition("@") for term in text.split(",")]
        return [
            cmath.rect(float(amplitude), math.radians(float(phase_deg or 0))) for amplitude, _, phase_deg in port_terms
        ]
    except ValueError as error:
        remedy = "Write worst, each, or amplitudes such as 1,0.5@90."
        raise InputError("--excitation", f"cannot read '{text}'", remedy) from error


def _parse_source(text: str) -> dict[str, float]:
    try:
        port, frequency_ghz, incident_mw = text.split(":")
        return {"port": int(port), "frequency_ghz": float(frequency_ghz), "incident_mw": float(incident_mw)}
    except ValueError as error:
        raise InputError("--source", f"cannot read '{text}'", "Write it as PORT:GHZ:MW, such as 1:2.45:10.") from error


def _parse_varied_values(texts: tuple[str, ...]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for key, items in map(parse_sweep_values, texts):
        if values.setdefault(key, items) is not items:
            raise InputError(key, "is varied more than once", "Give each key once, with all of its values.")
    return values


def _make_choice_type(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command()
@scene_argument
@click.option(
    "--frequency-ghz",
    type=float,
    multiple=True,
    help="A frequency to assess. May be repeated.  [default: the band's worst]",
)
@click.option("--incident-mw", type=float, help="The total power incident on the ports.")
@click.option("--accepted-mw", type=float, help="The total power that the ports accept, instead of --incident-mw.")
@click.option("--incident-w-m2", type=float, help="The power density of a plane wave.")
@click.option("--duty-cycle", type=float, help="The fraction of the time for which the source is on.  [default: 1]")
@click.option(
    "--burst-duration-s",
    type=float,
    help="The longest time for which the source is on. ICNIRP and IEEE need it with a duty cycle.",
)
@click.option(
    "--dwell-s",
    type=float,
    multiple=True,
    help="The ports and views transmit in turn, each for this time. Give it once, or once for each port.",
)
@click.option("--sweep-duration-s", type=float, help="The source steps through the frequencies once in this time.")
@click.option(
    "--source",
    "sources",
    multiple=True,
    metavar="PORT:GHZ:MW",
    help="The port, frequency and incident power of one of several sources that are on together. May be repeated.",
)
@click.option(
    "--population",
    type=_make_choice_type("public", "occupational"),
    help="The population whose limits apply.  [default: public]",
)
@click.option(
    "--region",
    type=_make_choice_type("trunk", "limb", "extremity", "ear"),
    help="The part of the body. An extremity is a hand, wrist, foot or ankle, and the trunk includes the head.  "
    "[default: trunk]",
)
@click.option(
    "--standard",
    "standards",
    type=_make_choice_type("fcc", "icnirp", "ieee"),
    multiple=True,
    help="A standard to check. May be repeated.  [default: all]",
)
@click.option("--body-mass-kg", type=float, help="The mass of the whole body. Whole-body SAR is assessed only with it.")
@click.option(
    "--excitation",
    default="worst",
    show_default=True,
    help="The `worst` combination of the ports, `each` port alone, or AMPLITUDE@DEGREES for each port: 1,0.5@90.",
)
@click.option(
    "--second-mesh/--no-second-mesh",
    default=True,
    help="Whether to solve the further runs of the uncertainty budget, which the verdict requires.",
)
@click.option(
    "--tissue-tolerance",
    type=float,
    help="The relative tolerance of the tissue's permittivity and conductivity.  [default: 0.05]",
)
@click.option(
    "--position-tolerance-mm",
    type=float,
    help="The tolerance of the distance from the device to the body.  [default: half a cell, at most 0.5]",
)
@click.option("--device-tolerance", type=float, help="The relative misfit of the device model's SAR to a measurement.")
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B,C|FIRST:LAST:COUNT",
    help="Find the worst case over these values of a variable, a key path, or a placement key such as standoff_mm, "
    "tilt_deg or angle_deg. May be repeated.",
)
@click.option("--count", type=click.IntRange(1), help="Find the worst case over this many samples of a recipe.")
@click.option("--temperature", is_flag=True, help="Also compute the temperature rise.")
@click.option(
    "--heat-transfer-w-m2k", type=float, help="The heat transfer coefficient of the body's surface.  [default: 10]"
)
@click.option("--heating-duration-s", type=float, help="The duration of the exposure, for the rise over time.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-o", "--output", type=path_type, help="Also write JSON to this file.")
@click.option("--report", type=path_type, help="Write a self-contained .html report.")
@click.option("--vtk", type=path_type, help="Write the SAR maps to a .vtr or .vtk file.")
@settings_option
@sample_option
@click.option("--threads", type=click.IntRange(1, 1024), help="The thread count of the solver.  [default: all cores]")
@device_option
def sar(
    scene: str,
    as_json: bool,
    excitation: str,
    standards: tuple[str, ...],
    sources: tuple[str, ...],
    vary: tuple[str, ...],
    **options: Any,
) -> None:
    """Assess exposure against FCC, ICNIRP and IEEE limits, and find the largest compliant power.

    The exit status is 0 for pass, 4 for fail and 5 for inconclusive.
    """
    from emsim.cli.terminal import open_progress_bar, print_summary
    from emsim.workflows.sar import sar as run_assessment

    with open_progress_bar(Path(scene).stem) as progress:
        assessment = run_assessment(
            scene,
            excitation=_parse_excitation(excitation),
            standards=standards or None,
            sources=list(map(_parse_source, sources)),
            vary=_parse_varied_values(vary),
            progress=lambda fraction: progress(fraction, 1),
            **options,
        )
    if as_json:
        click.echo(json.dumps(assessment.facts(), indent=2))
    else:
        print_summary(_format_summary(assessment.facts()))
    raise SystemExit(
        _EXIT_STATUSES.get(assessment.verdict or ("inconclusive" if assessment.inconclusive_reasons else ""), 0)
    )


def _format_summary(assessment_json: dict[str, Any]) -> dict[str, Any]:
    """Return the nested text summary of `Assessment.facts()` for the terminal."""

    def format_peak(name: str, peak: dict[str, Any]) -> str:
        error_text = "" if peak["relative_error"] is None else f" ± {peak['relative_error']:.0%}"
        inconclusive_note = " (in doubt)" * bool(peak["doubts"])
        position_text = ", ".join(f"{round(coordinate_mm, 1) + 0:g}" for coordinate_mm in peak["position_mm"])
        location = f"{peak['frequency_ghz']:.4g} GHz" + ("" if name == "absorbed_w" else f", ({position_text}) mm")
        return f"{peak['value']:.4g}{error_text} at {location}, {peak['case']}{inconclusive_note}"

    summary = {
        f"for {assessment_json['values_are_for']}": {
            name: format_peak(name, peak) for name, peak in assessment_json["peaks"].items()
        }
    }
    if temperature := assessment_json.get("temperature"):
        rises = summary["temperature rise, °C"] = {"steady state": f"{temperature['peak_c']:.3g}"}
        if transient := temperature["transient"]:
            rises["highest over time"] = f"{transient['peak_c']:.3g} at {transient['peak_time_s']:.4g} s"
    if worst_case := assessment_json.get("worst_case"):
        summary[f"over {len(worst_case['variants'])} variants"] = {
            key: "{min:.4g} to {max:.4g}, with a median of {median:.4g}".format(**statistics)
            for key, statistics in worst_case["distribution"].items()
        } | {"decided by": worst_case["variants"][worst_case["deciding_index"]]["name"]}
    for name, standard in assessment_json["standards"].items():
        rows = summary[name.upper()] = {}
        for check in standard["checks"]:
            margin_text = (
                "" if check["margin_db"] is None else f", margin {check['margin_db']:+.1f} dB: {check['verdict']}"
            )
            rows[check["quantity"]] = f"{check['value']:.4g} against {check['limit']:g}{margin_text}"
        if standard["source_ratios"]:
            rows["total exposure ratio"] = f"{standard['total_exposure_ratio']:.3g}"
        rows["largest power"] = _format_powers(standard["largest_power"])
    footer = {"largest compliant power": _format_powers(assessment_json["largest_power"])}
    if exemption := next((item for item in assessment_json["exemptions"] if item["applies"]), None):
        gain_text = f", up to a gain of {exemption['max_gain_dbi']:.1f} dBi" if exemption["max_gain_dbi"] else ""
        footer["FCC exemption"] = exemption["rule"] + gain_text
    if "body_mass_kg" not in assessment_json["conditions"]:
        footer["whole-body SAR"] = "not judged; give --body-mass-kg"
    footer |= {"in doubt because": "; ".join(assessment_json["doubts"])} if assessment_json["doubts"] else {}
    if any("truncated phantom" in reason for reason in assessment_json["doubts"]):
        footer["remedy"] = "enlarge the phantom, its crop or mesh.margin_mm; for a whole body, give --body-mass-kg"
    footer |= (
        {"a power is unknown because": "; ".join(assessment_json["other_doubts"])}
        if assessment_json["other_doubts"]
        else {}
    )
    return summary | footer | {"verdict": assessment_json["verdict"] or "none, since no power was given"}


def _format_powers(powers: dict[str, float | None]) -> str:
    if "incident_w_m2" in powers:
        return f"{powers['incident_w_m2']:.4g} W/m²" if powers["incident_w_m2"] else "unknown"
    return "; ".join(
        f"{name} {powers[f'{name}_mw']:.4g} mW ({powers[f'{name}_dbm']:.1f} dBm)"
        if powers[f"{name}_mw"]
        else f"{name} unknown"
        for name in ("incident", "accepted")
    )
