"""Small files that declare or decompress to huge ones are rejected quickly, under an address-space limit."""

import gzip
import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import ezdxf
import nibabel
import numpy as np
import openpyxl
import pytest
from scipy.io import savemat

ADDRESS_SPACE_BYTES = 3 * 10**9
MAX_CPU_SECONDS = 5
# The script prints the message and the CPU time for each file. Any other exception terminates it.
READER_SCRIPT = f"""
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, ({ADDRESS_SPACE_BYTES},) * 2)
from pathlib import Path
import emsim
from emsim.formats.dxf import read_dxf
from emsim.formats.tables.spreadsheets import read_cells
from emsim.formats.mesh_files import read_closed_surface

for path in sorted(Path(sys.argv[1]).iterdir()):
    start = time.process_time()
    try:
        if path.is_dir():
            emsim.Wisconsin(path=path).load_anatomy()
        elif path.suffix in (".csv", ".xlsx"):
            read_cells(path)
        elif path.suffix in (".stl", ".ply", ".obj"):
            read_closed_surface(path)
        elif path.suffix in (".s1p", ".ts"):
            emsim.read_touchstone(path)
        elif path.suffix == ".dxf":
            read_dxf(path, None, None)
        else:
            emsim.LabelVolume(path=path, materials={{1: "fat"}}, voxel_mm=1).load_anatomy()
    except emsim.EmsimError as error:
        print(json.dumps([path.name, str(error), time.process_time() - start]))
"""
VOXEL_LIMIT_MESSAGE = "more than 536,870,912 voxels"
MEMORY_LIMIT_MESSAGE = "GB of memory"
EXCESS_DATA_MESSAGE = "more data than"
EXPECTED_MESSAGES = {
    **{f"10000.{suffix}": VOXEL_LIMIT_MESSAGE for suffix in ("npy", "npz", "mat", "nrrd", "mha", "nii")},
    **{f"800.{suffix}": MEMORY_LIMIT_MESSAGE for suffix in ("npy", "npz", "mat", "nrrd", "mha", "nii")},
    **{f"300.{suffix}": "cannot be read" for suffix in ("npy", "npz", "mat", "nrrd", "mha", "nii")},
    **{f"bomb.{suffix}": EXCESS_DATA_MESSAGE for suffix in ("nrrd", "mha", "nii.gz")},
    "header.nrrd": "header is longer",
    "wisconsin": MEMORY_LIMIT_MESSAGE,
    "sparse.xlsx": "span",
    "large.csv": MEMORY_LIMIT_MESSAGE,
    "large.s1p": MEMORY_LIMIT_MESSAGE,
    "large.obj": "larger than 1 GiB",
    "ports.ts": "frequencies, but has the values of",
    "count.stl": "5,000,000 triangles",
    "count.ply": "5,000,000 triangles",
    "blocks.dxf": "200,000 entities",
}


def build_volume_headers(side_length):
    """Return the headers, by suffix, for a cube of `side_length`³ doubles."""
    npy_header = {"descr": "<f8", "fortran_order": False, "shape": (side_length,) * 3}
    np.lib.format.write_array_header_1_0(npy_stream := io.BytesIO(), npy_header)
    with zipfile.ZipFile(npz_stream := io.BytesIO(), "w") as archive:
        archive.writestr("labels.npy", npy_stream.getvalue())
    savemat(mat_stream := io.BytesIO(), {"labels": np.zeros((2, 3, 5))})
    (nifti_header := nibabel.Nifti1Header()).set_data_shape((side_length,) * 3)
    nifti_header.set_data_dtype(float)
    return {
        "npy": npy_stream.getvalue(),
        "npz": npz_stream.getvalue(),
        "mat": mat_stream.getvalue().replace(
            struct.pack("3i", 2, 3, 5), struct.pack("3i", side_length, side_length, side_length)
        ),
        "nii": nifti_header.binaryblock + bytes(4),
        "nrrd": b"NRRD0004\ntype: double\ndimension: 3\nsizes: %d %d %d\nendian: little\nencoding: gzip\n\n"
        % ((side_length,) * 3),
        "mha": b"DimSize = %d %d %d\nCompressedData = True\nElementType = MET_DOUBLE\nElementDataFile = LOCAL\n"
        % ((side_length,) * 3),
    }


def write_volumes(directory):
    for side_length in (10_000, 800, 300):
        for suffix, header in build_volume_headers(side_length).items():
            (directory / f"{side_length}.{suffix}").write_bytes(header)
    compressor, headers = zlib.compressobj(wbits=31), build_volume_headers(2)
    first_block, repeated_block = (
        compressor.compress(bytes(2**24)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    decompression_bomb = first_block + repeated_block * 255  # 4 GiB of zeros
    (directory / "bomb.nrrd").write_bytes(headers["nrrd"] + decompression_bomb)
    (directory / "bomb.mha").write_bytes(headers["mha"] + decompression_bomb)
    (directory / "bomb.nii.gz").write_bytes(gzip.compress(headers["nii"]) + decompression_bomb)
    (directory / "wisconsin").mkdir()
    for name in ("breastInfo.txt", "mtype.txt", "pval.txt"):
        (directory / "wisconsin" / name).write_text("s1=800\ns2=800\ns3=800\nclassification=1\n")


def write_non_volume_files(directory):
    for file_name, byte_count in (
        ("header.nrrd", 2**32),
        ("large.csv", 2**27),
        ("large.s1p", 2**29),
        ("large.obj", 2**31),
    ):
        (directory / file_name).touch()
        os.truncate(directory / file_name, byte_count)
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["CP1048576"] = 1
    workbook.save(directory / "sparse.xlsx")
    (directory / "ports.ts").write_text("[Version] 2.0\n# GHz\n[Number of Ports] 100000\n[Network Data]\n1 0 0\n")
    (directory / "count.stl").write_bytes(bytes(80) + struct.pack("<I", 10**8))
    (directory / "count.ply").write_text("ply\nformat ascii 1.0\nelement face 1000000000\nend_header\n")
    drawing = ezdxf.new(units=4)
    drawing.blocks.new("0").add_circle((0, 0), 1)
    for level in range(1, 10):
        block = drawing.blocks.new(str(level))
        for _ in range(10):
            block.add_blockref(str(level - 1), (0, 0))
    drawing.modelspace().add_blockref("9", (0, 0))
    drawing.saveas(directory / "blocks.dxf")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_oversized_inputs_are_rejected_within_cpu_time_limit(tmp_path):
    write_volumes(tmp_path)
    write_non_volume_files(tmp_path)
    command, environment = [sys.executable, "-c", READER_SCRIPT, tmp_path], os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    results = {
        file_name: (message, cpu_seconds)
        for file_name, message, cpu_seconds in map(json.loads, process.stdout.splitlines())
    }
    assert results.keys() == EXPECTED_MESSAGES.keys()
    for file_name, (message, cpu_seconds) in results.items():
        assert file_name in message and EXPECTED_MESSAGES[file_name] in message and cpu_seconds < MAX_CPU_SECONDS, (
            message
        )
