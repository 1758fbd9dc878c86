"""Regeneration, verification, export and import of datasets."""

import json
import shutil

import h5py
import numpy as np
import pytest
import trimesh
from scipy.io import loadmat
from skrf import Frequency, Network

import emsim
from emsim.datasets.storage.checksums import compute_file_digest, compute_row_checksums
from emsim.datasets.storage.reader import list_sample_arrays
from tests.datasets.storage.test_reader import FORMAT_1_PATH
from tests.support.runs import RODS_RECIPE, read_all_arrays
from tests.support.scenes import create_current_element, create_liquid_scene


@pytest.mark.slow
def test_dataset_regenerates_from_its_file_without_embedding_volumes(tmp_path, cli):
    (tmp_path / "own").mkdir()
    trimesh.creation.box([6, 6, 6]).export(tmp_path / "own/cube.stl")
    for name, label in (("a", 1), ("b", 2), ("c", 3)):
        np.save(tmp_path / f"own/{name}.npy", np.full((3, 3, 3), label))
    objects = [
        {"shape": "mesh", "material": "muscle", "path": "own/cube.stl", "unit": "mm"},
        {
            "shape": "voxels", "path": {"values": ["own/a.npy", "own/b.npy", "own/c.npy"]}, "voxel_mm": 2,
            "materials": {1: "skin", 2: "muscle", 3: "fat-median"}, "center_mm": [9, 0, 0],
        },
    ]  # fmt: skip
    scene = create_liquid_scene(
        ports=[create_current_element((0, 0, 9), "x"), create_current_element((0, 0, -9), "x")], accuracy="draft"
    )
    emsim.generate(emsim.Recipe(**scene.model_dump() | {"objects": objects}), "first", workers=1).close()
    shutil.copy("first/dataset.h5", "sent.h5")
    with h5py.File("sent.h5") as file:
        assert [array[:].tobytes() for array in file["inputs"].values()] == [(tmp_path / "own/cube.stl").read_bytes()]
    (tmp_path / "theirs/deep").mkdir(parents=True)
    for name, renamed in zip("abc", "cab", strict=True):
        (tmp_path / f"own/{name}.npy").rename(tmp_path / f"theirs/deep/{renamed}.bin")
    shutil.rmtree("own")

    assert "a.npy (SHA-256" in cli("generate", "sent.h5", "-o", "again", status=1)
    assert "--inputs" in cli("verify", "sent.h5", status=1) and not (tmp_path / "again").exists()
    cli("generate", "sent.h5", "-o", "again", "--inputs", "theirs", "--workers", 1)
    assert (
        read_all_arrays("again/dataset.h5") == read_all_arrays("sent.h5") and len(list(tmp_path.glob("again/*"))) == 1
    )
    assert emsim.verify("again", inputs="theirs")["bit_identical"]

    cli("export", "again", "--format", "touchstone", "-o", "networks")
    with (
        emsim.import_measurements("networks", "back") as imported_dataset,
        emsim.open_dataset("again") as regenerated_dataset,
    ):
        assert imported_dataset.s[:] == pytest.approx(
            regenerated_dataset.s[:], abs=1e-7
        ) and imported_dataset.frequency == pytest.approx(regenerated_dataset.frequency)
        assert imported_dataset.split.tolist() == regenerated_dataset.split.tolist()
        assert np.all(imported_dataset.geometry["reference_impedance_ohm"][:] == 500)
    assert "already holds" in cli("export", "again", "--format", "touchstone", "-o", "networks", status=1)
    assert ".s2p" in cli("export", "again", "--sample", 1, "-o", "one.s1p", status=1)
    cli("export", "again", "--sample", 1, "-o", "one.s2p")
    assert np.array_equal(emsim.read_touchstone("one.s2p").s, emsim.read_touchstone("networks/sample_000001.s2p").s)


def test_verify_detects_modified_data_with_valid_checksums(tmp_path, cli):
    (tmp_path / "rods.toml").write_text(RODS_RECIPE)
    cli("generate", "rods.toml", "-o", "out", "--count", 3, "--workers", 1)
    assert "bit_identical            True" in cli("verify", "out")
    with h5py.File("out/dataset.h5", "r+") as file:
        file["s"][1] *= 1.01
        rows = {name: file[name] for name in ("sample", *list_sample_arrays(file))}
        file["checksum"][:] = compute_row_checksums(
            {k: (v.asstr() if v.dtype == object else v)[:] for k, v in rows.items()}
        )
        file.attrs["digest"] = compute_file_digest(file)
    cli("verify", "out", "--samples", 0)
    assert "sample 1: s: differs by 0.0099" in cli("verify", "out", status=1)


def test_npz_mat_and_merit_exports_match_dataset(cli):
    cli("export", FORMAT_1_PATH, "-o", "all.NPZ")
    cli("export", FORMAT_1_PATH, "-o", "train.mat", "--split", "train")
    cli("export", FORMAT_1_PATH, "-o", "scans", "--format", "merit")
    with emsim.open_dataset(FORMAT_1_PATH) as stored_dataset, np.load("all.NPZ") as npz:
        for name in stored_dataset.names:
            np.testing.assert_array_equal(npz[name], stored_dataset.get_column(name)[:])
        mat, train = loadmat("train.mat", simplify_cells=True), stored_dataset["train"]
        assert np.array_equal(mat["s"], train.s[:, 0]) and np.array_equal(mat["frequency"], npz["frequency"])
        assert np.array_equal(mat["parameters"]["objects_0_radius_mm"], train.parameters["objects.0.radius_mm"])
        with emsim.import_measurements("scans", "back") as imported_dataset:
            assert np.array_equal(imported_dataset.s, stored_dataset.s) and np.array_equal(
                imported_dataset.split, stored_dataset.split
            )
            assert np.array_equal(imported_dataset.labels["tumour_present"], stored_dataset.labels["tumour_present"])
            positions_m = imported_dataset.geometry["port_position_m"][:][..., :2]
            assert positions_m == pytest.approx(stored_dataset.geometry["receiver_position_m"][:])
    assert "Touchstone is for ports" in cli("export", FORMAT_1_PATH, "-o", "x", "--format", "touchstone", status=1)
    assert "not a kind of file" in cli("export", FORMAT_1_PATH, "-o", "x.stl", status=1)


def test_real_merit_scans_round_trip(reference_data, tmp_path, cli):
    def read_complex_csv(path):
        return np.array([[complex(x.replace("i", "j")) for x in line.split(",")] for line in path.read_text().split()])

    source = reference_data / "merit"
    cli("import", source, "-o", "in")
    with emsim.open_dataset("in") as dataset:
        assert dataset.s.shape == (4, 1, 76, 24, 24) and dataset.group.tolist() == [0, 0, 1, 1]
        assert dataset.s[0, 0, 0, 1, 0] == pytest.approx(read_complex_csv(source / "B0_P3_p000.csv")[0, 0])
        assert np.isfinite(dataset.s[0, 0, 0]).sum() == 96
    cli("export", "in", "-o", "out", "--format", "merit")
    for name in ("frequencies.csv", "channel_names.csv", "antenna_locations.csv"):
        assert np.array_equal(read_complex_csv(tmp_path / "out" / name), read_complex_csv(source / name))
    assert read_complex_csv(tmp_path / "out/sample_000003.csv") == pytest.approx(
        read_complex_csv(source / "B0_P5_p036.csv"), rel=1e-6
    )
    assert "no recipe" in cli("generate", "in/dataset.h5", "-o", "again", status=1)
    cli("info", "in")
    cli("verify", "in")


@pytest.mark.parametrize("name", ["Agilent_E5071B.s4p", "hfss_threeport_DB.s3p", "helic_example_6ports_V2.ts"])
def test_imported_touchstone_matches_stored_reference_impedance(reference_data, tmp_path, name):
    (tmp_path / "in").mkdir()
    source = shutil.copy(reference_data / "touchstone" / name, tmp_path / "in")
    with emsim.import_measurements(tmp_path / "in", tmp_path / "out") as dataset:
        expected = emsim.read_touchstone(source, dataset.geometry["reference_impedance_ohm"][0, 0])
        assert np.array_equal(dataset.s[0, 0], expected.s.astype(np.complex64))


@pytest.fixture
def scan_directory(tmp_path):
    (tmp_path / "vna").mkdir()
    for scan_index in range(1, 7):
        s = np.array([[0.01 * scan_index, 0.1j], [0.2, 0.3]])[None].repeat(2, axis=0)
        Network(frequency=Frequency(1, 2, 2, "GHz"), s=s).write_touchstone(tmp_path / f"vna/scan{scan_index}.s2p")
    return tmp_path / "vna"


CLEAN_TABLE = "file,patient,class,size_mm\n" + "".join(
    f"scan{n}.s2p,p{(n + 1) // 2},{'=benign' if n % 2 else 'malignant'},{n}.5\n" for n in range(1, 7)
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_TABLE.encode(),
        ("\ufeffStudy 4, March\n,,,\n\n" + CLEAN_TABLE.replace("\n", "\n\n")).replace("\n", "\r\n").encode(),
        ("sep=;\n" + CLEAN_TABLE.replace(",", ";").replace(".5", ",5").replace("size_mm", "Size (mm)")).encode(),
        CLEAN_TABLE.replace(",", "\t").replace("scan", "C:\\lab\\SCAN").replace("file", "File Name").encode(),
        (
            "Größen\r"
            + CLEAN_TABLE.replace(".s2p", "").replace("file", "Datei").replace(",", ", ").replace("\n", ",\r")
        ).encode(),
        CLEAN_TABLE.replace("p3,malignant", "P3,Malignant").encode(),
    ],
)
def test_label_table_variants_import_identically(scan_directory, tmp_path, content):
    (scan_directory / "Labels.CSV").write_bytes(content)
    with emsim.import_measurements(scan_directory, tmp_path / "out") as dataset:
        assert dataset.s[:, 0, 0, 0, 0] == pytest.approx(0.01 * np.arange(1, 7)) and dataset.s[0, 0, 0, 0, 1] == 0.1j
        assert dataset.labels["size_mm"][:].tolist() == [1.5, 2.5, 3.5, 4.5, 5.5, 6.5]
        assert dataset.labels["class"][:].tolist() == ["=benign", "malignant"] * 3
        assert dataset.split.tolist() == ["train"] * 2 + ["validation"] * 2 + ["test"] * 2
        emsim.export(dataset, tmp_path / "again", format="touchstone")
    assert ",'=benign," in (tmp_path / "again/labels.csv").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN_TABLE.replace("scan3", "scan9"), "'scan9.s2p' is the name of 0 files"),
        (CLEAN_TABLE.replace("scan3", "scan2"), "has 2 rows for scan2.s2p"),
        (CLEAN_TABLE.rpartition("scan6")[0], "has 0 rows for scan6.s2p"),
        (CLEAN_TABLE.partition("\n")[2], "has no header"),
        (CLEAN_TABLE.replace("2.5", "2,5"), "under no heading"),
        (CLEAN_TABLE.replace("size_mm", "CLASS"), "two columns"),
        (
            CLEAN_TABLE.replace("class", "split").replace("=benign", "train").replace("malignant", "test"),
            "'p1' in two splits",
        ),
    ],
)
def test_ambiguous_label_tables_are_rejected(scan_directory, cli, tmp_path, text, words):
    (tmp_path / "table.csv").write_text(text)
    assert words in cli("import", scan_directory, "--labels", "table.csv", "-o", "out", status=1)
    assert not list(tmp_path.glob("out/*"))


def test_import_rejects_mixed_frequencies_and_existing_dataset(scan_directory, cli):
    cli("import", scan_directory, "-o", "out")
    assert json.loads(cli("info", "out", "--json"))["samples"] == 6
    assert "already holds" in cli("import", scan_directory, "-o", "out", status=1)
    Network(frequency=Frequency(1, 3, 2, "GHz"), s=np.zeros((2, 2, 2))).write_touchstone(scan_directory / "scan7.s2p")
    assert "scan7.s2p: has other frequencies" in cli("import", scan_directory, "-o", "other", status=1)
