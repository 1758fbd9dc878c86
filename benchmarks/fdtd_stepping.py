"""3D stepping speed, set-up time and peak memory beside openEMS and gprMax, on two threads.

The scene is n³ cells of 1 mm, an 8-cell PML among them, a one-pole Debye sphere of radius 0.35 n, and two
50 Ω ports. Each solver runs in a process of its own.
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from peers import GPRMAX_PYTHON, run_command

EPS_INF, CONDUCTIVITY, DELTA, TAU_PS = 35, 0.7, 15, 60  # near gland; a shorter pole makes openEMS unstable


def get_port_offset_mm(cells_per_axis):
    return round(0.38 * cells_per_axis)


def build_sphere_scene(cells_per_axis):
    import numpy as np

    import emsim

    lines = np.arange(8, cells_per_axis - 7) - cells_per_axis / 2
    pole = emsim.Pole(delta=DELTA, tau_ps=TAU_PS)
    return emsim.Scene(
        solver="fdtd",
        frequencies={"start_ghz": 1, "stop_ghz": 4, "count": 31},
        materials={"tissue": emsim.Material(permittivity=EPS_INF, conductivity_s_m=CONDUCTIVITY, poles=[pole])},
        objects=[emsim.Sphere(material="tissue", center_mm=(0, 0, 0), radius_mm=0.35 * cells_per_axis)],
        ports=[
            emsim.Port(min_mm=(x, 0, 0), max_mm=(x, 0, 1), axis="z", floating=True)
            for x in (get_port_offset_mm(cells_per_axis), -get_port_offset_mm(cells_per_axis))
        ],
        mesh={"x_mm": lines, "y_mm": lines, "z_mm": lines, "absorber_cells": 8},
    )


def step_emsim(cells_per_axis, step_count, device):
    from emsim.fdtd.coefficients import make_constants
    from emsim.fdtd.kernels.stepper_factory import open_stepper
    from emsim.fdtd.model import discretise_layout
    from emsim.fdtd.sources.pulse import Pulse
    from emsim.simulation.expansion import expand_scene

    start_time = time.perf_counter()
    scene = build_sphere_scene(cells_per_axis)
    model = discretise_layout(expand_scene(scene).layout, thread_count=2)
    assert (
        model.grid.shape == (cells_per_axis, cells_per_axis, cells_per_axis) and len(model.fit.relaxation_times_s) == 1
    )
    constants, sources, _ = make_constants(model)
    volts = Pulse(scene.frequencies.to_hz(), model.step_s).compute_voltages(0, step_count + 1)[:, None]
    with open_stepper(constants, 2, device) as stepper:
        stepper.reset_state(sources[0])
        stepper.advance_steps(volts[:1])
        setup_end_time = time.perf_counter()
        stepper.advance_steps(volts[1:])
    print(json.dumps({"set_up": setup_end_time - start_time, "stepping": time.perf_counter() - setup_end_time}))


def time_emsim(cells_per_axis, step_count, directory, device="cpu"):
    process = run_command([sys.executable, __file__, str(cells_per_axis), str(step_count), device])
    durations_s = json.loads(process.output)
    return durations_s["stepping"], durations_s["set_up"], process.peak_bytes


def time_gprmax(cells_per_axis, step_count, directory, device="cpu"):
    centre_m, offset = cells_per_axis / 2e3, get_port_offset_mm(cells_per_axis) / 1e3
    lines = [
        f"#domain: {cells_per_axis / 1e3} {cells_per_axis / 1e3} {cells_per_axis / 1e3}",
        "#dx_dy_dz: 0.001 0.001 0.001",
        f"#time_window: {step_count}",
        "#pml_cells: 8",
        f"#material: {EPS_INF} {CONDUCTIVITY} 1 0 tissue",
        f"#add_dispersion_debye: 1 {DELTA} {TAU_PS}e-12 tissue",
        "#waveform: gaussiandot 1 2e9 pulse",
        "#waveform: gaussiandot 0 2e9 silent",
        f"#voltage_source: z {centre_m + offset:g} {centre_m} {centre_m} 50 pulse",
        f"#voltage_source: z {centre_m - offset:g} {centre_m} {centre_m} 50 silent",
        f"#sphere: {centre_m} {centre_m} {centre_m} {0.35 * cells_per_axis / 1e3:g} tissue",
    ]
    Path(directory, "scene.in").write_text("\n".join(lines) + "\n")
    command = [GPRMAX_PYTHON, "-m", "gprMax", "scene.in", "--hide-progress-bars"]
    process = (
        run_command([*command, "-gpu"], directory, os.cpu_count())
        if device == "cuda"
        else run_command(command, directory)
    )
    minutes, seconds = re.search(r"Time taken: (?:(\d+) minutes? and )?([\d.]+) second", process.output).groups()
    stepping_seconds = 60 * int(minutes or 0) + float(seconds)
    return stepping_seconds, process.seconds - stepping_seconds, process.peak_bytes


def time_openems(cells_per_axis, step_count, directory):
    def format_port_box(x):
        ends = f'<P1 X="{x}" Y="0" Z="0"/><P2 X="{x}" Y="0" Z="1"/>'
        return f'<Primitives><Box Priority="5">{ends}</Box></Primitives>'

    lines = ",".join(f"{line - cells_per_axis / 2:g}" for line in range(cells_per_axis + 1))
    boundary_attributes = " ".join(f'{axis}{end}="PML_8"' for axis in "xyz" for end in ("min", "max"))
    ports = "".join(
        f'<LumpedElement Name="r{x}" Direction="2" Caps="1" R="50">{format_port_box(x)}</LumpedElement>'
        f'<ProbeBox Name="v{x}" Type="0" Weight="-1">{format_port_box(x)}</ProbeBox>'
        for x in (get_port_offset_mm(cells_per_axis), -get_port_offset_mm(cells_per_axis))
    )
    Path(directory, "scene.xml").write_text(f"""<openEMS>
<FDTD NumberOfTimesteps="{step_count}" endCriteria="0" f_max="4e9">
<Excitation Type="0" f0="2.5e9" fc="1.5e9"/><BoundaryCond {boundary_attributes}/></FDTD>
<ContinuousStructure CoordSystem="0"><Properties>
<DebyeMaterial Name="tissue">
<Property Epsilon="{EPS_INF}" Kappa="{CONDUCTIVITY}" EpsilonDelta_1="{DELTA}" EpsilonRelaxTime_1="{TAU_PS}e-12"/>
<Primitives><Sphere Priority="1" Radius="{0.35 * cells_per_axis}"><Center X="0" Y="0" Z="0"/></Sphere></Primitives>
</DebyeMaterial>{ports}
<Excitation Name="drive" Type="0" Excite="0,0,-1">{format_port_box(get_port_offset_mm(cells_per_axis))}</Excitation>
</Properties><RectilinearGrid DeltaUnit="0.001" CoordSystem="0">
<XLines>{lines}</XLines><YLines>{lines}</YLines><ZLines>{lines}</ZLines>
</RectilinearGrid></ContinuousStructure></openEMS>""")
    process = run_command(["openEMS", "scene.xml", "--engine=multithreaded", "--numThreads=2", "-v"], directory)
    assert "Dispersive Material" in process.output and f"Time for {step_count} iterations" in process.output, (
        process.output
    )
    stepping_seconds = float(re.search(r"iterations with [\d.e+]+ cells : ([\d.]+) sec", process.output)[1])
    return stepping_seconds, process.seconds - stepping_seconds, process.peak_bytes


def main():
    run_command([sys.executable, __file__, "100", "1", "cpu"])  # fills the cache of compiled kernels
    print("cells  solver   million cells/s  set-up s  peak bytes/cell")
    for cells_per_axis, step_count in ((100, 1024), (200, 256)):
        speeds = {}
        for name, time_solver in (("openEMS", time_openems), ("emsim", time_emsim), ("gprMax", time_gprmax)):
            with tempfile.TemporaryDirectory() as directory:
                stepping_seconds, setup_seconds, peak_bytes = time_solver(cells_per_axis, step_count, directory)
            speeds[name] = cells_per_axis**3 * step_count / stepping_seconds / 1e6
            print(
                f"{cells_per_axis}³   {name:8} {speeds[name]:15.0f}  {setup_seconds:8.1f}"
                f"  {peak_bytes / cells_per_axis**3:15.0f}",
                flush=True,
            )
        print(f"{cells_per_axis}³   emsim is {speeds.pop('emsim') / max(speeds.values()):.1f}× the faster peer")


if __name__ == "__main__":
    step_emsim(*map(int, sys.argv[1:3]), sys.argv[3]) if sys.argv[1:] else main()
