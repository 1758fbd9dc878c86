"""Groups, splits and labels of imported scans."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.formats.touchstone import write_touchstone
from emsim.workflows.import_splits import assign_groups, draw_splits
from tests.formats.test_tables import join_rows, write_workbook

FILE_NAMES = [f"scan{index}.s1p" for index in range(8)]
PERSONS = ["Ana", "Ana", "Ben", "Ben", "Eva", "Eva", "Ida", "Ida"]
CLASSES = ["healthy", "tumour"] * 4
PERSON_GROUPS = [0, 0, 1, 1, 2, 2, 3, 3]
ALL_SPLITS = {"train", "validation", "test"}


@pytest.fixture
def scans(tmp_path):
    (directory := tmp_path / "scans").mkdir()
    for index in range(len(FILE_NAMES)):
        write_scan(directory, index, 0.1 * (index + 1))
    return directory


def write_scan(directory, index, s11, is_usable=True):
    s = np.full((2, 1, 1), s11, complex)
    write_touchstone(directory / FILE_NAMES[index], np.array([1e9, 2e9]), s, np.array([50.0]), is_usable)


def build_rows(columns):
    return [["file", *columns], *zip(FILE_NAMES, *columns.values(), strict=True)]


def import_scans(directory, columns=None, **options):
    """The groups, splits and labels, as lists."""
    if columns:
        (directory / "labels.csv").write_text(join_rows(build_rows(columns)))
    with emsim.import_measurements(directory, directory.parent / "output", **options) as dataset:
        labels = {name: column[:].tolist() for name, column in dataset.labels.items()}
        return dataset.group.tolist(), dataset.split.tolist(), labels


@pytest.mark.parametrize("heading", ["Patient", "PatientID", "Subject no.", "Volunteer", "participant_code"])
def test_person_column_takes_precedence_over_a_class_called_group(scans, heading):
    groups, splits, labels = import_scans(scans, {"Group": CLASSES, heading: PERSONS})
    assert groups == PERSON_GROUPS and splits[::2] == splits[1::2] and set(splits) == ALL_SPLITS
    assert labels["group"] == CLASSES


@pytest.mark.parametrize(
    "columns",
    [
        {"Proband": PERSONS, "class": CLASSES},
        {"Case": PERSON_GROUPS, "Group": CLASSES},
        {"Label": [f"P{group}" for group in PERSON_GROUPS]},
        {"Name": PERSONS, "Patient": ["yes", "no"] * 4},
        {"Patient": PERSONS, "Phantom": ["a", "b"] * 4},
    ],
)
def test_ambiguous_person_column_requires_group_by(scans, columns):
    with pytest.raises(emsim.EmsimError, match=rf"'{next(iter(columns)).lower()}'.*--group-by"):
        import_scans(scans, columns)
    assert import_scans(scans, group_by=next(iter(columns)))[0] == PERSON_GROUPS


@pytest.mark.parametrize(
    ("columns", "options", "expected_groups"),
    [
        ({"Group": CLASSES, "size_mm": [4, 8] * 4, "Tumour type": ["idc", "ilc"] * 4}, {}, list(range(8))),
        ({"Proband": PERSONS}, {"group_by": "file"}, list(range(8))),
        ({"group": PERSON_GROUPS, "class": CLASSES}, {}, PERSON_GROUPS),
        ({"patient": ["01", "01", "1", "1", "1.1", "1.1", "1.10", "1.10"]}, {}, PERSON_GROUPS),
    ],
)
def test_unambiguous_tables_are_grouped(scans, columns, options, expected_groups):
    assert import_scans(scans, columns, **options)[0] == expected_groups


def test_identical_scans_share_a_split(scans):
    (scans / FILE_NAMES[7]).write_text("! a copy of scan0\n# MHz S DB R 50\n1000 -20 360\n2000 -20 0\n")
    with pytest.raises(emsim.EmsimError, match=r"identical scans in two splits \(scan0.s1p and scan7.s1p\)"):
        import_scans(scans, {"split": ["train"] * 4 + ["test"] * 4})
    groups, splits, _ = import_scans(scans, {"patient": PERSONS})
    assert groups == [0, 0, 1, 1, 2, 2, 0, 0] and splits[0] == splits[6] and set(splits) == ALL_SPLITS


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 30), st.booleans()), min_size=1), st.integers(0, 99))
def test_drawn_splits_are_disjoint_and_not_empty(rows, seed):
    persons, hashes, is_usable = zip(*rows, strict=True)
    groups = assign_groups(persons, hashes)
    splits = draw_splits(groups, np.array(is_usable), seed, has_labels=False)
    for keys in (persons, hashes):
        assert len(set(zip(keys, splits, strict=True))) == len(set(keys))
    expected = {0, 1, 2} if len(set(groups[list(is_usable)])) >= 3 else {0}
    assert set(splits[list(is_usable)]) | {0} == expected


def test_too_few_persons_for_three_splits_are_rejected(scans):
    with pytest.raises(emsim.EmsimError, match="'test' would be empty"):
        import_scans(scans, {"patient": ["a", "b"] * 4})
    assert not list(scans.parent.glob("output/*"))


def test_missing_cells_are_stored_as_missing(scans):
    columns = {"size_mm": ["NA", "", *range(6)], "class": ["NA", "", *CLASSES[2:]]}
    with pytest.raises(emsim.EmsimError, match="'patient': has an empty cell or NA"):
        import_scans(scans, columns | {"patient": ["NA", *PERSONS[1:]]})
    np.testing.assert_equal(
        import_scans(scans, columns)[2], {"size_mm": [np.nan, np.nan, *range(6)], "class": ["", "", *CLASSES[2:]]}
    )


def test_unconverged_scans_are_excluded(scans, cli):
    for index in (1, 2):
        write_scan(scans, index, 0.01 * index, is_usable=False)
    assert "2 did not converge" in cli("import", scans, "-o", "output", status=3)
    with emsim.open_dataset("output") as dataset:
        assert dataset.quality["usable"][:].tolist() == [True, False, False, *[True] * 5]
        assert set(dataset.split[1:3]) == {"excluded"} and set(dataset.split) > ALL_SPLITS


@pytest.mark.parametrize("name", ["labels.xlsx", "Labels.txt", "labels.tsv"])
def test_label_table_is_found_in_every_format(scans, name):
    rows = build_rows({"Patient": PERSONS, "Class": CLASSES})
    if name.endswith("xlsx"):
        write_workbook(scans / name, Notes=[["Study 4"]], Scans=rows)
        (scans / f"~${name}").write_bytes(b"lock")
    else:
        (scans / name).write_text(join_rows(rows, "\t"), "utf-16")
    groups, _, labels = import_scans(scans)
    assert groups == PERSON_GROUPS and labels == {"patient": PERSONS, "class": CLASSES}


@pytest.mark.parametrize("names", [["patients.xlsx"], ["labels.csv", "labels.xlsx"], ["labels.ods"]])
def test_unread_tables_are_reported(scans, names):
    for name in names:
        (scans / name).touch()
    with pytest.raises(emsim.EmsimError, match=names[-1]):
        import_scans(scans)
