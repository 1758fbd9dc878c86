"""What subgrids save and what they change, beside the same scene on one mesh.

Arguments select measurements: times, tilt, accuracy, stability and costs. `times` scales a few blocks of steps to the
shortest run of all ports, and adds the set-up, since the plain solves of the large jobs take hours.
"""

import argparse
import time
from dataclasses import replace

import numpy as np

import emsim
from emsim.fdtd.kernels.cpu_stepper import CpuStepper
from emsim.fdtd.model import discretise_layout
from emsim.fdtd.solver.scattering import count_min_steps, solve_model
from emsim.fdtd.subgrid import planning
from emsim.fdtd.subgrid.discretisation import discretise_cheapest
from emsim.fdtd.subgrid.kernel import couple_substep
from emsim.fdtd.subgrid.stepper import open_port_stepper
from emsim.simulation.expansion import expand_scene
from emsim.verification.cases import REPORTING_SEEDS
from emsim.verification.subgrids import draw_subgrid_cavity, draw_subgrid_scene, measure_subgrid_levels

TIMED_UPDATE_COUNT = 2e8


def create_ring_scene(count=16):
    """Return thin monopoles on small ground planes around a ball in a lossy liquid."""
    return emsim.Scene(
        solver="fdtd",
        accuracy="draft",
        background="bath",
        frequencies={"start_ghz": 0.9, "stop_ghz": 1.5, "count": 4},
        materials={"bath": {"permittivity": 22, "conductivity_s_m": 1.2, "tissue": False}},
        objects=[{"shape": "sphere", "material": "fat", "center_mm": (0, 0, 10), "radius_mm": 50}],
        array={
            "kind": "ring",
            "count": count,
            "radius_mm": 76,
            "center_mm": (0, 0, 0),
            "antenna": {"kind": "monopole", "length_mm": 34, "ground_mm": 4, "radius_mm": 0.5},
        },
    )


def create_patch_scene(angle_deg, accuracy):
    patch = {"kind": "patch", "length_mm": 12, "width_mm": 14, "margin_mm": 2, "offset_mm": 3}
    return emsim.Scene(
        solver="fdtd",
        accuracy=accuracy,
        frequencies={"start_ghz": 3, "stop_ghz": 7, "count": 5},
        phantom={"kind": "hemisphere"},
        antennas=[{"design": patch, "standoff_mm": 0.5, "angle_deg": angle_deg, "azimuth_deg": 0.7 * angle_deg}],
    )


def measure_cpu_seconds(function, repeat_count=1):
    durations_s = []
    for _ in range(repeat_count):
        start_s = time.process_time()
        function()
        durations_s.append(time.process_time() - start_s)
    return min(durations_s)


def estimate_solve_seconds(scene, discretise):
    """Return the CPU seconds of the shortest run of all ports with its set-up, and a description of the mesh."""
    start_s = time.process_time()
    model = discretise(expand_scene(scene).layout)
    stepper, gains, _ = open_port_stepper(model, 1)
    setup_s, step_count = time.process_time() - start_s, int(np.clip(TIMED_UPDATE_COUNT / model.update_count, 16, 512))
    with stepper:
        stepper.reset_state(gains[0])
        stepper.advance_steps(np.zeros((1, 1)))
        step_s = measure_cpu_seconds(lambda: stepper.advance_steps(np.zeros((step_count, 1)))) / step_count
    description = f"{model.cell_count / 1e6:.2f} M cells, {len(model.subgrids)} subgrids, {model.step_s * 1e12:.3g} ps"
    return setup_s + step_s * count_min_steps(model) * len(model.sources), description


def print_times(is_quick):
    size = "quick" if is_quick else "paper"
    scenes = {
        "ring of monopoles": create_ring_scene(),
        "conformal-array": emsim.load_recipe("conformal-array", size=size),
    }
    if not is_quick:
        scenes["metasurface"] = emsim.load_recipe("metasurface", size=size)
    for name, source in scenes.items():
        scene = source.draw(0)[0] if isinstance(source, emsim.Recipe) else source
        (plain_s, plain), (subgrid_s, chosen) = (
            estimate_solve_seconds(scene, discretise) for discretise in (discretise_layout, discretise_cheapest)
        )
        print(f"{name}: {plain_s / subgrid_s:.1f}× cheaper; {plain_s:.0f} s ({plain}), {subgrid_s:.0f} s ({chosen})")


def print_tilt_ratio(is_quick):
    for discretise in (discretise_layout, discretise_cheapest):
        aligned_s, tilted_s = (
            estimate_solve_seconds(create_patch_scene(angle_deg, "draft" if is_quick else "normal"), discretise)[0]
            for angle_deg in (0, 30)
        )
        print(f"{discretise.__name__}: a tilted patch costs {tilted_s / aligned_s:.2f} times an aligned one")


def print_errors(is_quick):
    """Compare both methods with one mesh at the next higher accuracy."""
    planning.MIN_SPEEDUP = planning.MIN_PLAIN_UPDATE_COUNT = 0
    accuracy, reference_accuracy = ("draft", "normal") if is_quick else ("normal", "fine")
    for seed in [1004] if is_quick else REPORTING_SEEDS[:6]:
        scene = draw_subgrid_scene(seed)
        layout = expand_scene(scene.replace(accuracy=accuracy)).layout
        expected = solve_model(discretise_layout(replace(layout, accuracy=reference_accuracy)), 2).s
        for discretise in (discretise_layout, discretise_cheapest):
            solution = solve_model(discretise(layout), 2)
            errors = np.linalg.norm(solution.s - expected, axis=0) / np.linalg.norm(expected, axis=0)
            print(
                f"seed {seed} ({scene.description}), {solution.quality['subgrids']} subgrids: "
                f"S11 {errors[0, 0]:.2%}, S21 {errors[1, 0]:.2%}, reciprocity {solution.quality['reciprocity']:.1g}"
            )


def print_growth(is_quick):
    step_count = 10_000 if is_quick else 1_000_000
    for seed in REPORTING_SEEDS[:4]:
        levels = measure_subgrid_levels(draw_subgrid_cavity(seed), step_count)
        print(f"seed {seed}: after {step_count:,} coarse steps, the rms field is × {levels[-1] / levels[0]:.3g}")


def print_costs(is_quick):
    """Measure the constants of `emsim/fdtd/subgrid/cost.py`."""
    model = discretise_cheapest(expand_scene(create_patch_scene(30, "normal")).layout)
    stepper = open_port_stepper(model, 1)[0]
    with stepper, CpuStepper(stepper.constants, 1) as plain:
        update_s, streamed_s = (
            measure_cpu_seconds(lambda count=count: plain.advance_time_block(np.zeros((count, 1))), 2) / count
            for count in (32, 1)
        )
        run, cell_s = stepper.runs[0], update_s / model.grid.cell_count
        arrays = run.stepper.state.fields, run.stepper.state.couplings.ravel(), stepper.state.fields
        interface_s = measure_cpu_seconds(lambda: couple_substep(run.interface, run.interface_state, *arrays), 20)
    print(f"a streamed cell costs {streamed_s / update_s:.1f} updates of {cell_s * 1e9:.2f} ns")
    print(f"an interface edge costs {interface_s / len(run.interface.fine_masses) / cell_s:.1f} updates")


MEASUREMENTS = {
    "times": print_times,
    "tilt": print_tilt_ratio,
    "stability": print_growth,
    "accuracy": print_errors,
    "costs": print_costs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(MEASUREMENTS), help="the default is times and tilt")
    parser.add_argument("--quick", action="store_true", help="use small jobs and short runs")
    arguments = parser.parse_args()
    estimate_solve_seconds(draw_subgrid_scene(0).replace(accuracy="draft"), discretise_layout)  # loads the kernels
    measure_subgrid_levels(draw_subgrid_cavity(0), 500)
    for name in arguments.names or ("times", "tilt"):
        MEASUREMENTS[name](arguments.quick)
