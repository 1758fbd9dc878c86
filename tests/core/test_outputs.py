"""Each command that writes files, tested against an input, a foreign file, a modified output and a full disk."""

import errno
import gzip
import json
import os
import resource
import shlex
import shutil
import stat
import tarfile
import tomllib
import zipfile
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest
import pyvista
import scipy.io
import skrf
import trimesh
from matplotlib.figure import Figure
from PIL import Image

import emsim
from emsim.core import output_kinds
from emsim.core.outputs import prepare_output
from emsim.simulation import exposure_assessment
from emsim.simulation.simulator import Simulator
from emsim.studies import registry
from emsim.studies.results import StudyResults
from emsim.workflows import reproduce
from tests.phantoms.test_volumes import serve_repository  # noqa: F401
from tests.support.paths import DATA_DIRECTORY
from tests.support.runs import RODS_RECIPE, start_threaded_cluster

RELEASE_DIRECTORY = DATA_DIRECTORY / "release-0.1/outputs"
TUNE_COMMAND = "tune antenna.toml --vary ports[0].impedance_ohm=40:60 --band-ghz 1:2 --runs 1 --workers 1"
SAR_COMMAND = "sar antenna.toml --frequency-ghz 1 --no-second-mesh"
EXPORT_ANATOMY_COMMAND = "export antenna.toml --voxel-mm 4 --frequency-ghz 1 -o"
# The command up to the output's path, and that path.
OUTPUT_CASES = [
    *(("simulate antenna.toml -o", f"result.{suffix}") for suffix in ("h5", "s1p", "ts")),
    *(("show antenna.h5 -o", f"sample.{suffix}") for suffix in ("png", "jpg", "svg", "pdf")),
    ("compare antenna.h5 -o", "curves.png"),
    ("info antenna.h5 --card", "card.html"),
    *(("export antenna.h5 -o", f"samples.{suffix}") for suffix in ("npz", "mat", "s1p")),
    *((EXPORT_ANATOMY_COMMAND, f"anatomy.{suffix}") for suffix in ("npz", "mat", "nii", "nii.gz", "vti", "vtk")),
    ("export antenna.toml -o", "anatomy.stl"),
    *(("predict model rods -o", f"predictions.{suffix}") for suffix in ("npz", "csv")),
    (f"{SAR_COMMAND} -o", "sar.json"),
    (f"{SAR_COMMAND} --report", "sar.html"),
    *((f"{SAR_COMMAND} --vtk", f"sar.{suffix}") for suffix in ("vtr", "vtk")),
]
OUTPUT_CASE_IDS = [file_name for _, file_name in OUTPUT_CASES]


def read_directory_tree():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def get_file_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@contextmanager
def limit_file_size(byte_count):
    """Limit file size as `ulimit -f` does: each write past `byte_count` fails, also in C libraries."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.fixture(scope="module", name="scheduler_address")
def start_scheduler():
    with start_threaded_cluster(1) as address:
        yield address


@pytest.fixture(scope="module", name="solved_project")
def solve_project(tmp_path_factory, scheduler_address):
    directory = tmp_path_factory.mktemp("project")
    scene_path = shutil.copy(RELEASE_DIRECTORY / "antenna.toml", directory)
    result = emsim.simulate(scene_path, directory / "antenna.h5")
    assessment = emsim.sar(scene_path, frequency_ghz=[1], second_mesh=False)
    (directory / "rods.toml").write_text(RODS_RECIPE)
    emsim.generate(directory / "rods.toml", directory / "rods", scheduler=scheduler_address).close()
    emsim.learn.train("tree", directory / "rods", directory / "model")
    return directory, result, assessment


@pytest.fixture(name="solver_calls")
def record_solver_calls(solved_project, monkeypatch):
    """antenna.toml is solved once for the module. Each later solve of it is recorded here, and reuses that result."""
    (_, result, assessment), calls, simulate = solved_project, [], Simulator.simulate

    def simulate_with_cache(self, scene, *arguments):
        calls.append(scene)
        return result if scene == result.scene else simulate(self, scene, *arguments)

    monkeypatch.setattr(Simulator, "simulate", simulate_with_cache)
    monkeypatch.setattr(exposure_assessment, "assess_exposure", lambda scene, *_: calls.append(scene) or assessment)
    return calls


@pytest.fixture
def run_cli(cli, solved_project, solver_calls, tmp_path):
    """Return a function that runs a command line in a copy of the project."""
    shutil.copytree(solved_project[0], tmp_path, dirs_exist_ok=True)
    sar_status = 5 if solved_project[2].inconclusive_reasons else 0

    def run_command(command_line, status=None):
        return cli(*shlex.split(command_line), status=status or (sar_status if command_line.startswith("sar") else 0))

    return run_command


@pytest.fixture
def assert_command_rejected(run_cli, solver_calls):
    def check_command(command_line, expected_message):
        files_before = read_directory_tree()
        solver_calls.clear()
        assert expected_message in run_cli(command_line, status=1)
        assert read_directory_tree() == files_before and not solver_calls

    return check_command


@pytest.fixture
def assert_full_disk_preserves_files(run_cli):
    def check_command(command_line, path, byte_count):
        files_before = read_directory_tree()
        with limit_file_size(byte_count):
            output = run_cli(command_line, status=1)
        assert f"Error: {path}" in output and "Wrote" not in output and ".part-" not in output.rpartition("Error: ")[2]
        files_after = {name: content for name, content in read_directory_tree().items() if "emsim-worker-" not in name}
        assert files_after == files_before  # a failed run keeps its workers' logs

    return check_command


def assert_file_readable(path):
    """Assert that a third-party library, which is unaware of the mark, can read `path`."""
    suffix, content = path.name.partition(".")[2], path.read_bytes()
    if suffix in ("png", "jpg"):
        with Image.open(path) as image:
            image.verify()
        with Image.open(path) as image:
            assert np.ptp(np.asarray(image)) > 0
    elif suffix == "svg":
        assert ElementTree.fromstring(content).tag.endswith("svg")
    elif suffix == "pdf":
        offset = int(content.rpartition(b"startxref")[2].split()[0])
        assert content.startswith(b"xref", offset) and content.endswith(b"%%EOF\n")
    elif suffix == "npz":
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            assert archive.testzip() is None and archive.comment.startswith(b"emsim") and dict(arrays)
    elif suffix == "mat":
        assert scipy.io.loadmat(path).keys() & {"s", "tissue"}
    elif suffix.startswith("nii"):
        assert nibabel.load(path).get_fdata().max() == emsim.Tissue.MUSCLE
        assert suffix == "nii" or gzip.decompress(content)[344:347] == b"n+1"
    elif suffix.startswith("vt"):
        assert pyvista.read(path).cell_data["tissue"].max() == emsim.Tissue.MUSCLE
    elif suffix == "stl":
        assert trimesh.load(path).volume == pytest.approx(24**3)
    elif suffix in ("s1p", "ts"):
        assert skrf.io.Touchstone(path).get_sparameter_arrays()[1].shape == (3, 1, 1)
    elif suffix == "json":
        assert json.loads(content)["peaks"]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "file_name"), OUTPUT_CASES, ids=OUTPUT_CASE_IDS)
def test_command_replaces_only_its_earlier_output(
    command, file_name, run_cli, assert_command_rejected, assert_full_disk_preserves_files
):
    path, command_line = Path(file_name), f"{command} {file_name}"
    path.write_text("The user's own file.\n")
    assert_command_rejected(command_line, f"{file_name}: exists, and is not")
    path.unlink()
    run_cli(command_line)
    assert_file_readable(path)
    content = path.read_bytes()
    assert_full_disk_preserves_files(command_line, file_name.partition(".")[0], len(content) * 2 // 3)

    # A copy is still an earlier output. It is replaced through a link, and keeps its mode.
    Path("elsewhere").mkdir()
    target_path = Path(shutil.copy(path, "elsewhere/target"))
    target_path.chmod(0o640)
    path.unlink()
    path.symlink_to(target_path)
    previous_inode = target_path.stat().st_ino
    run_cli(command_line)
    assert path.is_symlink() and target_path.stat().st_ino != previous_inode and get_file_mode(target_path) == 0o640
    assert list(target_path.parent.iterdir()) == [target_path]

    if path.suffix not in (".h5", ".csv", ".json"):
        byte_index = len(content) * 3 // 4
        path.write_bytes(content[:byte_index] + bytes([content[byte_index] ^ 1]) + content[byte_index + 1 :])
        assert_command_rejected(command_line, f"{file_name}: has been modified")


def test_outputs_of_release_0_1_are_replaced(run_cli):
    with tarfile.open(RELEASE_DIRECTORY / "outputs.tar.xz") as archive:
        archive.extractall("old", filter="data")
    for file_name in ("report.html", "findings.json"):
        prepare_output(f"old/{file_name}", output_kinds.STUDY)
    commands = {file_name: command for command, file_name in OUTPUT_CASES}
    paths = [path for path in Path("old").iterdir() if path.name in commands]
    assert len(paths) == 17
    for path in paths:
        previous_inode = path.stat().st_ino
        run_cli(f"{commands[path.name]} {path}")
        assert path.stat().st_ino != previous_inode


def test_file_of_different_kind_is_not_replaced(run_cli, assert_command_rejected):
    run_cli("simulate antenna.toml -o scans/a.s1p")
    run_cli("import scans -o imported")
    run_cli(f"{EXPORT_ANATOMY_COMMAND} anatomy.npz")
    run_cli("predict model rods -o predictions.npz")
    run_cli("info rods")
    Path("labels.csv").write_text("sample,class\r\n0,benign\r\n")
    Path("other.json").write_text('{\n  "verdict": "pass"\n}')
    np.savez("notes.npz", sample=[0], prediction=[1], reader=["A"])
    scipy.io.savemat("notes.mat", {"tissue": [1]})
    Figure().savefig("paper.png", dpi=110)
    skrf.Network(f=[1e9], s=[0.5], f_unit="Hz").write_touchstone("measured")
    for command_line in (
        "export antenna.h5 --format mat -o rods/dataset.h5",
        "export antenna.h5 --format npz -o rods.toml",
        "export antenna.h5 --format mat -o anatomy.npz",
        *(
            f"export antenna.h5 -o {file_name}"
            for file_name in ("anatomy.npz", "model/model.npz", "measured.s1p", "notes.mat")
        ),
        *(f"{EXPORT_ANATOMY_COMMAND} {file_name}" for file_name in ("predictions.npz", "model/model.npz", "notes.mat")),
        *(f"predict model rods -o {file_name}" for file_name in ("labels.csv", "anatomy.npz", "notes.npz")),
        *(
            f"simulate antenna.toml -o {file_name}"
            for file_name in ("imported/dataset.h5", "rods/dataset.h5", "measured.s1p")
        ),
        "show antenna.h5 -o paper.png",
        f"{TUNE_COMMAND} -o rods.toml",
        f"{SAR_COMMAND} --report rods/card.html",
        f"{SAR_COMMAND} --report new.html -o other.json",
    ):
        assert_command_rejected(command_line, "exists, and is not")
    assert_command_rejected("import scans -o rods", "already holds a dataset")
    assert_command_rejected("export antenna.h5 --format touchstone -o scans", "already holds files")
    assert_command_rejected("generate rods.toml -o imported", "different provenance")
    Path("other").mkdir()
    shutil.copy("notes.npz", "other/model.npz")
    assert_command_rejected("train tree rods -o other", "is not a model")


def test_simulate_does_not_replace_single_sample_dataset(run_cli, assert_command_rejected, scheduler_address):
    run_cli(f"generate rods.toml --count 1 -o one --scheduler {scheduler_address}")
    assert_command_rejected("simulate antenna.toml -o one/dataset.h5", "exists, and is not")


@pytest.mark.parametrize("file_name", ["mri.nii.gz", "mri.mat", "mri.npz", "mri.stl", "mri-permittivity.nii"])
def test_export_does_not_replace_scene_input(file_name, run_cli, assert_command_rejected):
    """The input is an earlier export, so only its role as an input protects it."""
    run_cli(f"export antenna.toml --voxel-mm 4 -o {file_name}")
    object_keys = f'shape = "voxels", materials = {{ {emsim.Tissue.MUSCLE.value} = "muscle" }}'
    object_keys += ', labels = "tissue", voxel_mm = 4' * file_name.endswith(("mat", "npz"))
    object_keys = 'shape = "mesh", material = "muscle", unit = "mm"' if file_name.endswith("stl") else object_keys
    Path("link").symlink_to(".")
    Path("mri.toml").write_text(
        f'solver = "fdtd"\nfrequencies.values_ghz = [1]\nobjects = [{{ path = "{file_name}", {object_keys} }}]'
    )
    output_arguments = "mri.nii --frequency-ghz 1" if "-" in file_name else file_name
    assert_command_rejected(f"export mri.toml -o link/{output_arguments}", f"{file_name}: is an input")


def test_stored_result_and_imported_measurement_are_protected_as_inputs(run_cli, assert_command_rejected):
    assert_command_rejected("simulate antenna.h5 --set accuracy=fine -o antenna.h5", "is an input")
    assert_command_rejected("export rods --format mat -o rods/dataset.h5", "is an input")
    run_cli("export antenna.h5 -o scans/a.s1p")
    run_cli("import scans -o imported")
    assert_command_rejected("export imported --sample 0 -o scans/a.s1p", "is an input")
    for _ in range(2):
        run_cli("export imported --sample 0 -o copy.s1p")


def test_failed_write_leaves_all_outputs_unchanged(run_cli, assert_command_rejected, assert_full_disk_preserves_files):
    run_cli(f"{EXPORT_ANATOMY_COMMAND} maps.nii")
    byte_count = Path("maps.nii").stat().st_size + 100
    command_line = f"{EXPORT_ANATOMY_COMMAND} maps.nii --set objects[0].material=skin"
    assert_full_disk_preserves_files(command_line, "maps-permittivity.nii", byte_count)
    Path("maps-conductivity.nii").write_text("The user's own file.")
    assert_command_rejected(command_line, "maps-conductivity.nii: exists")


@pytest.mark.slow
def test_tune_replaces_only_unmodified_tuned_scene(run_cli, assert_command_rejected):
    run_cli(f"{TUNE_COMMAND} -o tuned.toml")
    assert 40 <= tomllib.loads(Path("tuned.toml").read_text())["ports"][0]["impedance_ohm"] <= 60
    assert_command_rejected(f"{TUNE_COMMAND} -o tuned.toml".replace("antenna", "tuned"), "is an input")
    assert_command_rejected(f"{TUNE_COMMAND} -o antenna.toml", "is an input")
    files_before, size_limits = read_directory_tree(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with limit_file_size(size_limits[0]), pytest.raises(OSError, match=r"File too large: 'tuned\.toml'"):
        emsim.tune(
            "antenna.toml", {"ports[0].impedance_ohm": (70, 90)}, (1, 2), output="tuned.toml", runs=1,
            progress=lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (100, size_limits[1])),
        )  # fmt: skip
    assert read_directory_tree() == files_before
    Path("tuned.toml").write_text(Path("tuned.toml").read_text() + "# measured on Monday\n")
    assert_command_rejected(f"{TUNE_COMMAND} -o tuned.toml", "has been modified")


def test_reproduce_preserves_foreign_files_and_earlier_report(
    run_cli, assert_command_rejected, assert_full_disk_preserves_files, monkeypatch
):
    monkeypatch.setattr(reproduce, "generate", lambda *_, **options: emsim.open_dataset("rods"))
    monkeypatch.setitem(registry.ANALYSES, "tumour-maps", lambda *_: StudyResults([("accuracy", 0.9, 0.8)], [], [], []))
    command_line = "reproduce tumour-maps --size tiny -o study"
    for _ in range(2):
        run_cli(command_line)
    assert_full_disk_preserves_files(command_line, "study/report.html", 1000)
    for path in (Path("study/findings.json"), Path("study/report.html")):
        path.write_text("{}")
        assert_command_rejected(command_line, f"{path}: exists, and is not")


def test_sweep_does_not_replace_foreign_plot(assert_command_rejected):
    Path("sweep.png").write_text("The user's own file.")
    assert_command_rejected(
        "sweep antenna.toml --vary ports[0].impedance_ohm=40,60 -o .", "sweep.png: exists, and is not"
    )


@pytest.mark.slow
def test_directory_outputs_are_unchanged_after_full_disk(run_cli, assert_full_disk_preserves_files, scheduler_address):
    run_cli("export antenna.h5 --format touchstone -o scans")
    assert_full_disk_preserves_files("export antenna.h5 --format touchstone -o more", "more", 100)
    assert_full_disk_preserves_files("import scans -o imported", "imported/dataset.h5", 4096)
    assert_full_disk_preserves_files("train tree rods -o model", "model/model.npz", 500)
    assert_full_disk_preserves_files("train dnn rods --epochs 1 -o network", "network/checkpoints/dnn-", 4096)
    assert_full_disk_preserves_files(
        f"generate rods.toml --count 13 -o rods --scheduler {scheduler_address}", "rods", 4096
    )


def test_extended_dataset_preserves_mode_and_symlink(run_cli, scheduler_address):
    Path("rods/dataset.h5").rename("stored.h5")
    Path("rods/dataset.h5").symlink_to("../stored.h5")
    Path("stored.h5").chmod(0o600)
    run_cli(f"generate rods.toml --count 13 -o rods --scheduler {scheduler_address}")
    assert Path("rods/dataset.h5").is_symlink() and get_file_mode("stored.h5") == 0o600
    with emsim.open_dataset("stored.h5") as dataset:
        assert len(dataset) == 13


def test_fetch_applies_umask_and_preserves_existing_files(run_cli, assert_full_disk_preserves_files, repository):
    command_line = f"fetch 012204 --url {repository[1]} -o models"
    assert_full_disk_preserves_files(command_line, "models/012204/breastInfo.txt", 10)
    Path("models/012204/pval.zip").write_text("The user's own file.")
    previous_umask = os.umask(0o027)
    try:
        run_cli(command_line)
        run_cli("export antenna.toml -o anatomy.stl")
    finally:
        os.umask(previous_umask)
    assert get_file_mode("models/012204/mtype.zip") == get_file_mode("anatomy.stl") == 0o640
    assert Path("models/012204/pval.zip").read_text() == "The user's own file."


def test_unwritable_paths_are_rejected_before_solving(run_cli, assert_command_rejected):
    os.mkfifo("pipe")
    Path("pipe.h5").symlink_to("pipe")
    assert_command_rejected("simulate antenna.toml -o pipe.h5", "pipe.h5: is a directory or a special file")
    assert_command_rejected("simulate antenna.toml -o rods.toml/a/b.h5", "rods.toml/a/b.h5: Not a directory")
    assert_command_rejected("train tree rods -o rods.toml/model", "rods.toml/model/model.npz: Not a directory")
    with limit_file_size(0):
        assert_command_rejected(f"{SAR_COMMAND} -o sar.json", "sar.json: File too large")


def test_export_accepts_empty_file_and_long_file_name(run_cli):
    Path("empty.npz").touch()
    for file_name in ("empty.npz", "n" * 250 + ".npz"):
        run_cli(f"export antenna.h5 -o {file_name}")
        assert_file_readable(Path(file_name))


def test_file_created_during_run_is_not_replaced(tmp_path):
    output = prepare_output(tmp_path / "tuned.toml", output_kinds.TUNED_SCENE)
    output.path.write_text("The user's own file.")
    with pytest.raises(emsim.EmsimError, match="exists, and is not"):
        output.write(lambda path: path.write_text("new"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["The user's own file."]


def test_checkpoint_io_error_is_not_reported_as_corruption(run_cli, monkeypatch):
    run_cli("train dnn rods --epochs 1 -o network")
    read_bytes = Path.read_bytes

    def read_bytes_with_stale_checkpoint(path):
        if path.suffix == ".pt":
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes_with_stale_checkpoint)
    assert ".pt: Stale file handle" in run_cli("train dnn rods --epochs 2 -o network", status=1)
