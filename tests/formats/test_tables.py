"""Number formats, missing values, scaled headings and workbooks."""

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.core.constants import EPSILON_0
from emsim.formats.tables.cell_values import parse_column
from emsim.formats.tables.material_tables import read_label_table, read_tissue_table
from emsim.formats.tables.spreadsheets import read_cells

HEADER = ["f (GHz)", "permittivity", "sigma"]
SKIN_ROWS, FAT_ROWS = [[1, 41.125, 0.9], [2, 38.5, 1.3]], [[3, 5.25, 0.1], [4, 5.125, 0.2]]
EXPECTED_FAT = {"frequencies_ghz": [3, 4], "permittivity": [5.25, 5.125], "conductivity_s_m": [0.1, 0.2]}


@pytest.fixture(scope="module")
def write_table(tmp_path_factory):
    def write_text(text, encoding="utf-8"):
        path.write_text(text, encoding)
        return path

    path = tmp_path_factory.mktemp("tables") / "table.csv"
    return write_text


def write_workbook(path, merged_range=None, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        if merged_range:
            sheet.merge_cells(merged_range)
    workbook.save(path)
    return path


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@given(
    st.lists(st.integers(-(10**8), 10**8), min_size=1, max_size=6),
    st.sampled_from([",.", ".,", "\u00a0,", "\u202f.", "'."]),
    st.sampled_from(",;\t"),
)
def test_grouped_digits_are_read_in_every_locale(write_table, integers, separators, delimiter):
    expected = [*integers, 1234.5]
    cells = [f"{value:,}".translate(str.maketrans(",.", separators)) for value in expected]
    rows = read_cells(write_table(join_rows([["a", f'"{cell}"'] for cell in cells], delimiter)))
    assert parse_column("value", [row[1] for row in rows]).tolist() == expected


@pytest.mark.parametrize("text", ['a,"1,234"\nb,7\n', "a\t1,234\nb\t7\n", "a;1.234\nb;7\n", "a;1,234\nb;0.5\nc;0,5\n"])
def test_ambiguous_numbers_are_rejected(write_table, text):
    with pytest.raises(emsim.EmsimError, match=r"may mean (1234 or 1\.234|1\.234 or 1234)"):
        read_cells(write_table(text))


def test_unclosed_quotation_mark_is_rejected(write_table):
    with pytest.raises(emsim.EmsimError, match="unclosed quotation mark"):
        read_cells(write_table('a,1,"5 inch\nb,2,\n'))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "NA", "", "n/a", "#N/A", "-"], [1.0, *[np.nan] * 5]),
        (["benign", "NA", "", "none"], ["benign", "", "", "none"]),
        (["Benign.", "benign", "BENIGN"], ["benign"] * 3),
        (["yes", "NA", "No"], [1.0, np.nan, 0.0]),
        (["01", "1", "2"], ["01", "1", "2"]),
        (["000", "036"], [0, 36]),
        (["3", "4", "4a"], ["3", "4", "4a"]),
        (["4.5 mm", "12mm"], [4.5, 12.0]),
    ],
)
def test_parse_column_infers_types_and_missing_values(cells, expected):
    values = parse_column("value", cells)
    np.testing.assert_equal(values.tolist(), expected)
    assert type(values.tolist()[0]) is type(expected[0])


@pytest.mark.parametrize(
    ("cells", "message"), [(["4.5", "about 3", "6"], "'about 3' among numbers"), (["4 cm", "5 cm"], "cm and mm")]
)
def test_non_numeric_text_in_measurements_is_rejected(cells, message):
    with pytest.raises(emsim.EmsimError, match=message):
        parse_column("size_mm", cells)


@pytest.mark.parametrize(
    ("heading", "scale"),
    [
        ("tan δ (%)", 1e-2),
        ("tan δ ×10⁻³", 1e-3),
        ("Loss tangent (x10^-4)", 1e-4),
        ("tan delta [1e-3]", 1e-3),
        ("tan δ x10-3", 1e-3),
        ("tan δ at 10 °C", 1),
    ],
)
def test_scaled_headings_are_applied(write_table, heading, scale):
    table = read_tissue_table(write_table(f"f (10⁹ Hz),eps,{heading}\n1,4,2\n2,4,2\n"), "fr4")
    assert table["frequencies_ghz"] == [1, 2]
    assert table["conductivity_s_m"][0] == pytest.approx(2 * np.pi * 1e9 * EPSILON_0 * 4 * 2 * scale)


@pytest.mark.parametrize("heading", ["tan δ ×10³", "tan δ x 1000", "1000 tan δ", "sigma / 100"])
def test_ambiguous_scales_are_rejected(write_table, heading):
    with pytest.raises(emsim.EmsimError, match="ambiguous scale"):
        read_tissue_table(write_table(f"f_ghz,eps,{heading}\n1,4,2\n2,4,2\n"), "fr4")


@pytest.mark.parametrize("heading", ["Tissue", "Organ", "Gewebe", ""])
@pytest.mark.parametrize("tissue_names", [["Skin", "Skin", "Fat.", "FAT"], ["Skin", "", "Fat", ""]])
def test_tissue_series_in_one_table_are_not_merged(write_table, heading, tissue_names):
    path = write_table(
        join_rows(
            [[heading, *HEADER], *([name, *row] for name, row in zip(tissue_names, SKIN_ROWS + FAT_ROWS, strict=True))]
        )
    )
    assert read_tissue_table(path, "fat") == EXPECTED_FAT
    with pytest.raises(emsim.EmsimError, match="no rows for 'gland'"):
        read_tissue_table(path, "gland")


def test_utf16_table_with_unit_row_is_read(write_table):
    text = join_rows([["Frequency", "ε'", "σ"], ["[GHz]", "", "[S/m]"], *FAT_ROWS], "\t")
    assert read_tissue_table(write_table(text, "utf-16"), "fat") == EXPECTED_FAT


def test_workbook_sheet_is_selected_by_name_or_content(tmp_path):
    path = write_workbook(
        tmp_path / "a.xlsx", Notes=[["Run 4"]], Skin=[HEADER, *SKIN_ROWS], Fat=[[], HEADER, *FAT_ROWS]
    )
    assert read_tissue_table(path, "fat") == EXPECTED_FAT
    with pytest.raises(emsim.EmsimError, match=r"several worksheets .*: Skin, Fat"):
        read_tissue_table(path, "gland")
    path = write_workbook(tmp_path / "b.XLSX", Notes=[["Run 4"]], Data=[["Label", "Material"], [1, "Skin"]])
    assert read_label_table(path) == {"1": "skin"}


def test_workbook_cell_values_are_preserved(tmp_path):
    rows = [["01", 1.234, True, "0,5"], [None, 2, "#N/A", "1,234"]]
    path = write_workbook(tmp_path / "a.xlsx", "A1:A2", Data=rows)
    assert read_cells(path) == [["01", "1.234", "True", "0.5"], ["01", "2", "#N/A", "1.234"]]
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(emsim.EmsimError, match=r"a\.xlsx: cannot be read as an Excel workbook"):
        read_cells(path)
