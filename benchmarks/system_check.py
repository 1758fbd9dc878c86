"""Compares the scene `sar-system-check` with the IT'IS Foundation's targets for a dipole under a flat phantom.

A reference dipole is matched at its nominal spacing, so there the target's forward power is the accepted power. At the
other spacings the mismatch is part of the target, and the incident power is used.
"""

import argparse
import csv
import json
import os
from pathlib import Path

import numpy as np

import emsim
from emsim.exposure.standards.limits import Quantity

TARGETS_PATH = Path(os.environ.get("EMSIM_REFERENCE_DATA", "../shared/data")) / "sar/dipole_flat_phantom_targets.csv"
DEVELOPMENT_ROWS = {(900, 15), (1450, 10), (1950, 10), (2450, 10), (4200, 10), (5800, 10)}
"""The rows whose results were known when the scene's rule was chosen."""


def get_nominal_spacing_mm(frequency_mhz):
    return 15 if frequency_mhz < 1000 else 10


def read_targets():
    """Return the 1 g and 10 g targets in W/kg per W, by frequency in MHz and spacing in mm."""
    with TARGETS_PATH.open() as file:
        return {
            (int(row["frequency_mhz"]), int(row["spacing_mm"])): [float(row[f"sar_{g}g_per_w"]) for g in (1, 10)]
            for row in csv.DictReader(file)
        }


def solve_row(frequency_mhz, spacing_mm, thread_count):
    """Return the peak 1 g and 10 g SAR in W/kg per W, for each power reference."""
    settings = {"frequency_mhz": frequency_mhz, "spacing_mm": spacing_mm}
    result = emsim.sar("sar-system-check", settings=settings, second_mesh=False, threads=thread_count)
    metrics = {check.limit.quantity: check.metrics for check in result.checks}
    return {
        reference: [metrics[quantity][reference].value for quantity in (Quantity.SAR_1G, Quantity.SAR_10G)]
        for reference in ("incident", "accepted")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="MHZ/MM, or `all`. The default is each nominal spacing from 835 MHz.")
    parser.add_argument("--quick", action="store_true", help="Solve only 4600/10.")
    parser.add_argument("--results", type=Path, help="A JSON file that keeps the solved rows, for resuming.")
    parser.add_argument("--threads", type=int)
    arguments, targets = parser.parse_args(), read_targets()
    rows = [row for row in targets if row[0] >= 835 and row[1] == get_nominal_spacing_mm(row[0])]
    if names := ["4600/10"] if arguments.quick else arguments.rows:
        rows = list(targets) if names == ["all"] else [tuple(map(int, name.split("/"))) for name in names]
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    errors_by_group = {}
    print("| MHz | Spacing, mm | Used in development | Accepted | Target | emsim | Error, % |\n" + "|---" * 7 + "|")
    for row in rows:
        if (name := "{}/{}".format(*row)) not in results:
            results[name] = solve_row(*row, arguments.threads)
            if arguments.results:
                arguments.results.write_text(json.dumps(results))
        is_nominal, is_development = row[1] == get_nominal_spacing_mm(row[0]), row in DEVELOPMENT_ROWS
        values = results[name]["accepted" if is_nominal else "incident"]
        errors_percent = 100 * (np.divide(values, targets[row]) - 1)
        groups = ["all rows", "nominal spacing" if is_nominal else "other spacings"]
        for group in groups + [f"{group}, not used in development" for group in groups] * (not is_development):
            errors_by_group.setdefault(group, []).append(np.abs(errors_percent))
        accepted_percent = 100 * results[name]["incident"][0] / results[name]["accepted"][0]
        cells = [*row, "Yes" if is_development else "No", f"{accepted_percent:.0f} %"]
        cells += ["{:.3g}, {:.3g}".format(*pair) for pair in (targets[row], values)]
        print("|", " | ".join(map(str, cells)), "| {:+.1f}, {:+.1f} |".format(*errors_percent), flush=True)
    for group, errors in sorted(errors_by_group.items()):
        print(f"{group} ({len(errors)}): median error {np.median(errors):.1f} %, worst {np.max(errors):.1f} %")


if __name__ == "__main__":
    main()
