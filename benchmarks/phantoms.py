"""Times the loading of a full-size Wisconsin model, slice generation, and discretisation on 10 million cells."""

import sys
import tempfile
import time
import zipfile
from pathlib import Path

from peers import run_command

SHAPE = (316, 352, 307)  # of phantom 012204


def write_model(directory, stride=1):
    """Write a half-ellipsoid on every `stride`-th voxel of `SHAPE`. Its random tissue is the worst case for meshing."""
    import numpy as np

    rng = np.random.default_rng(0)
    s1, s2, s3 = np.ogrid[tuple(slice(0, voxel_count, stride) for voxel_count in SHAPE)]
    radius = np.sqrt(((s1 - 273) / 265) ** 2 + ((s2 - 176) / 150) ** 2 + ((s3 - 153) / 135) ** 2).astype(np.float32)
    tissue_codes = np.select(
        [s1 + 0 * radius > 305, (radius < 0.98) | (s1 > 275), (radius < 1) | (s1 > 272)], [2, 3, 1]
    ).astype(np.uint8)
    interior_mask = tissue_codes.ravel("F") == 3
    type_lines = np.array(
        [
            b"-1.0\n",
            b"-2.0\n",
            b"-4.0\n",
            *(b" %.1f\n" % media_type for media_type in (1.1, 1.2, 1.3, 2, 3.1, 3.2, 3.3)),
        ]
    )
    blend_lines = np.array([b"%1.5f\n" % (level / 1e5) for level in range(100_001)])
    columns = {
        "mtype": type_lines[tissue_codes.ravel("F") + interior_mask * rng.integers(0, 7, interior_mask.size, np.uint8)],
        "pval": blend_lines[interior_mask * rng.integers(0, len(blend_lines), interior_mask.size, np.int32)],
    }
    for name, lines in columns.items():
        with zipfile.ZipFile(directory / f"{name}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(f"{name}.txt", lines.tobytes())
    (directory / "breastInfo.txt").write_text(
        "breast ID=0\ns1={}\ns2={}\ns3={}\nclassification=2\n".format(*tissue_codes.shape)
    )


def load_model(directory):
    import emsim
    from emsim.materials.roles import MaterialRoles

    phantom, start_time_s = emsim.Wisconsin(path=directory), time.perf_counter()
    phantom.build_anatomy(False, MaterialRoles())
    print(f"{time.perf_counter() - start_time_s:.1f} s", end="")


def time_meshing(directory):
    import numpy as np

    import emsim
    from emsim.fdtd.model import discretise_layout
    from emsim.materials.roles import MaterialRoles
    from emsim.simulation.expansion import expand_scene

    start_time_s = time.perf_counter()
    for seed in range(500):
        emsim.BreastSlice(seed=seed).build_anatomy(False, MaterialRoles())
    print(f"A synthetic slice: {(time.perf_counter() - start_time_s) * 2:.2f} ms")
    scene = emsim.load_scene("breast-dense")
    discretise_layout(expand_scene(emsim.load_scene("lymph-node")).layout)  # loads the kernels
    for phantom in (emsim.Wisconsin(path=directory), scene.phantom, emsim.Hemisphere(), emsim.AxillaFrustum()):
        bounds = expand_scene(scene.replace(phantom=phantom)).layout.compute_content_bounds()
        mesh_lines = {f"{name}_mm": np.linspace(*bounds[:, axis], 200) for axis, name in enumerate("xyz")}
        layout = expand_scene(scene.replace(phantom=phantom, mesh=mesh_lines | {"absorber_cells": 8})).layout
        start_time_s = time.perf_counter()
        cell_count = discretise_layout(layout, thread_count=2).grid.cell_count
        print(f"{phantom.kind} onto {cell_count / 1e6:.1f} million cells: {time.perf_counter() - start_time_s:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"write": write_model, "load": load_model, "mesh": time_meshing}[sys.argv[1]](Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            _, load_run, mesh_run = (
                run_command([sys.executable, __file__, job, temporary_directory]) for job in ("write", "load", "mesh")
            )
        print(f"Wisconsin model, 34 million voxels: loads in {load_run.output} and {load_run.peak_bytes / 1e9:.2f} GB")
        print(mesh_run.output, end="")
