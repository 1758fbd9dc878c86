"""Searches random scenes with passive resonators for a verdict of "pass" that a much longer run overturns.

Each scene's result is stored in the output directory, so an interrupted search resumes.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from emsim.core.files import write_atomically

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.resonator_scenes import compare_with_reference


def load_or_compute_result(seed, output_directory):
    path = output_directory / f"{seed}.json"
    if not path.exists():
        start_s = time.process_time()
        result = compare_with_reference(seed) | {"cpu_s": time.process_time() - start_s}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/exposure-search"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = []
    for seed in range(arguments.count):
        results.append(result := load_or_compute_result(seed, arguments.output))
        lines = (
            f"{check['verdict']}, {check['value'] / check['reference_value'] - 1:+.2%} {'; '.join(check['doubts'])}"
            for check in result["checks"]
        )
        print(f"{seed:3} {result['description']:32}", *(f"{line:24}" for line in lines), flush=True)
    checks = [check for result in results for check in result["checks"]]
    pass_count = sum(check["verdict"] == "pass" for check in checks)
    errors = [check["value"] / check["reference_value"] - 1 for check in checks if not check["doubts"]]
    inconclusive_count = sum(any(check["doubts"] for check in result["checks"]) for result in results)
    resonant_count = sum(result["checks"][0]["peak_to_median"] > 2 for result in results)
    length_ratios = [result["reference_steps"] / result["steps"] for result in results]
    print(
        f"{pass_count} of {len(checks)} verdicts are a pass that the reference overturns.\n"
        f"{inconclusive_count} scenes are in doubt. Other peaks differ by {min(errors):+.2%} to {max(errors):+.2%}.\n"
        f"In {resonant_count} scenes the peak 1 g SAR is over twice the band's median.\n"
        f"The reference runs are {min(length_ratios):.1f} to {max(length_ratios):.1f} times as long."
        f" CPU time: {sum(result['cpu_s'] for result in results) / 60:.1f} min."
    )
    return int(pass_count > 0)


if __name__ == "__main__":
    sys.exit(main())
