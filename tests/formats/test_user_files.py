"""Tables and Touchstone files in the variants that users' programs save, and files over the size limits."""

import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.core.constants import EPSILON_0
from emsim.formats import array_files, merit
from emsim.formats.tables.cell_values import parse_column
from emsim.formats.tables.material_tables import read_label_table, read_tissue_table
from emsim.formats.tables.spreadsheets import read_cells, write_cells
from emsim.phantoms.mri.wisconsin import read_info
from emsim.scene.toml_files import read_toml

LINE_ENDINGS = st.sampled_from(["\n", "\r\n", "\r", "\n\n"])
CASE_CONVERTERS = st.sampled_from([str.lower, str.upper, str.title])


@st.composite
def draw_csv_serialiser(draw):
    """Draw a function that serialises rows in a random CSV dialect."""
    delimiter, decimal_mark = draw(st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ",")]))
    preamble = draw(st.sampled_from(["", "\ufeff", "Run 4\n\n"]))
    line_ending = draw(LINE_ENDINGS)
    convert_case = draw(CASE_CONVERTERS)
    padding, trailing_delimiter = draw(st.sampled_from(["", " "])), draw(st.sampled_from(["", delimiter]))

    def serialise_rows(rows):
        cells = [
            [convert_case(cell) if isinstance(cell, str) else str(cell).replace(".", decimal_mark) for cell in row]
            for row in rows
        ]
        return (
            (preamble + "".join((delimiter + padding).join(row) + trailing_delimiter + "\n" for row in cells))
            .replace("\n", line_ending)
            .encode()
        )

    return serialise_rows


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    def write_content(file_name, content):
        (path := directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    directory = tmp_path_factory.mktemp("files")
    return write_content


@given(
    draw_csv_serialiser(),
    st.sampled_from([("frequency_ghz", 1e9), ("Freq. [MHz]", 1e6), ("f/kHz", 1e3), ("frequency", 1)]),
    st.sampled_from(["Relative permittivity", "Dielectric constant", "e'", "eps_r"]),
    st.sampled_from(["Conductivity [S/m]", "e''", "Loss tangent"]),
    st.permutations(range(3)),
    st.sampled_from([1, -1]),
)
def test_tissue_table_is_read_in_every_dialect(
    write_file, serialise_rows, frequency_column, permittivity_heading, loss_heading, column_order, row_step
):
    frequency_hz, permittivity, conductivity = np.array([[0.5e9, 2e9, 4.5e9], [50.5, 48.25, 44], [0.75, 1.5, 3.25]])
    loss_factor = conductivity / (2 * np.pi * frequency_hz * EPSILON_0)
    loss_values = {"C": conductivity, "e": loss_factor, "L": loss_factor / permittivity}[loss_heading[0]]
    rows = [
        [frequency_column[0], permittivity_heading, loss_heading],
        *np.column_stack([frequency_hz / frequency_column[1], permittivity, loss_values])[::row_step].tolist(),
    ]
    table = read_tissue_table(
        write_file("tissue.csv", serialise_rows([[row[i] for i in column_order] for row in rows])), "any"
    )
    np.testing.assert_allclose(list(table.values()), [frequency_hz / 1e9, permittivity, conductivity])


@given(draw_csv_serialiser(), st.dictionaries(st.integers(-9, 999), st.sampled_from(list(emsim.MATERIALS)), min_size=2))
def test_label_table_is_read_in_every_dialect(write_file, serialise_rows, labels):
    rows = [["material", "index", "label"], *([name, 7, label] for label, name in labels.items())]
    assert read_label_table(write_file("labels.csv", serialise_rows(rows))) == {
        str(label): name for label, name in labels.items()
    }


@given(st.lists(st.lists(st.text("ab1 =-+@\"',é\n", min_size=1), min_size=3, max_size=3), min_size=2, max_size=5))
def test_written_cells_round_trip_with_formulas_escaped(write_file, rows):
    rows = [[f"{cell.strip(' ' + chr(10) + chr(39))}x" for cell in row] for row in rows]
    write_cells(path := write_file("cells.csv", ""), rows)
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in read_cells(path) for cell in row)
    assert [parse_column("text", row).tolist() for row in read_cells(path)] == rows


@given(
    st.permutations(["MHz", "S", "RI", "R 75.0"]),
    st.sampled_from(".,"),
    st.sampled_from([" ", "\t", "   "]),
    st.sampled_from(["", "\ufeff", "My scan\n", "! 25 °C, 1,5 h\n"]),
    LINE_ENDINGS,
    CASE_CONVERTERS,
)
def test_touchstone_is_read_in_every_dialect(
    write_file, options, decimal_mark, separator, preamble, line_ending, convert_case
):
    rows = "\n".join(f"{frequency_mhz} 0.1 -0.2 0.3 0 0.5 0 0.25 1e-1" for frequency_mhz in (900, 1000.5)).replace(
        " ", separator
    )
    text = preamble + convert_case(f"# {' '.join(options)}\n{rows}\n").replace(".", decimal_mark)
    network = emsim.read_touchstone(write_file("scan.S2P", text.replace("\n", line_ending)))
    assert network.f.tolist() == [9e8, 1.0005e9] and (network.z0 == 75).all()
    assert network.s[1].tolist() == [[0.1 - 0.2j, 0.5], [0.3, 0.25 + 0.1j]]


@given(
    st.permutations(["s1", "s2", "s3", "classification"]),
    st.sampled_from(["=", " = ", ":\t"]),
    LINE_ENDINGS,
    CASE_CONVERTERS,
)
def test_breast_info_is_read_in_every_dialect(write_file, keys, separator, line_ending, convert_case):
    expected_info = {"s1": 310, "s2": 355, "s3": 253, "classification": 1}
    text = "\ufeffbreast ID=071904\n" + "".join(f"{key}{separator}{expected_info[key]}\n" for key in keys)
    assert read_info(write_file("breastInfo.txt", convert_case(text).replace("\n", line_ending))) == expected_info


@given(st.binary(max_size=60) | st.text('0123456789.,;\n\t"#! freqpmitvyhzRIS[]', max_size=120))
def test_readers_raise_emsim_error_on_random_content(write_file, content):
    for file_name, reader in (
        ("a.csv", read_label_table),
        ("a.csv", lambda path: read_tissue_table(path, "")),
        ("a.s2p", emsim.read_touchstone),
        ("a.txt", read_info),
    ):
        with pytest.raises(emsim.EmsimError, match=file_name):
            reader(write_file(file_name, content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("f,eps,sigma\n1,5,0.1\n2,5,0.2", "no unit"),
        ("f_ghz,eps,sigma (mS/cm)\n1,5,0.1\n2,5,0.2", "another unit"),
        ("f_ghz,eps,sigma (µS/m)\n1,5,0.1\n2,5,0.2", "another unit"),
        ("f_ghz,eps,standard deviation\n1,5,0.1\n2,5,0.2", "no column of loss"),
        ("f_ghz,eps\n1,5\n2,5", "no column of loss"),
        ("f_ghz,eps,sigma\n1,5,0,1\n2,5,0,2", "Decimal commas"),
        ("f_ghz,eps,eps fat,sigma\n1,5,6,0.1\n2,5,6,0.2", "two columns of permittivity"),
        ("name,f_ghz,eps,sigma\nskin,1,5,0.1\nfat,2,5,0.2", "no rows for 'gland'"),
        ("f_ghz,permittivité,sigma\n1,5,0.1".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_ambiguous_tissue_tables_are_rejected(write_file, content, message):
    with pytest.raises(emsim.EmsimError, match=message):
        read_tissue_table(write_file("tissue.csv", content), "gland")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 0 0 0 0 0 0 0 0", "no option line"),
        ("# GHz S XY\n1 0 0 0 0 0 0 0 0", "'xy' in its option line"),
        ("# MHz S RI\n1,000 0.5 0 0 0 0 0 0 0", "1,000"),
        (
            "# GHz S RI\n" + "".join(f"{ghz} 0.1 0 0.1 0 0.1 0 0.1 0.2\n" for ghz in (1, 3, 2)),
            "not strictly increasing",
        ),
    ],
)
def test_malformed_touchstone_files_are_rejected(write_file, content, message):
    with pytest.raises(emsim.EmsimError, match=message):
        emsim.read_touchstone(write_file("scan.s2p", content))


def test_recipe_embeds_table_values(tmp_path):
    (tmp_path / "tissues.csv").write_text("name,f_ghz,eps,sigma\nfat,1,5,0.1\nfat,3,4,0.2\nrod,1,20,1\nrod,3,10,2\n")
    (tmp_path / "labels.csv").write_text("1,rod\n")
    tables = {
        "solver": "mom",
        "frequencies": {"values_ghz": [2]},
        "probes": {"count": 2, "radius_mm": 50},
        "materials": {"rod": {"table": {"path": tmp_path / "tissues.csv"}}},
        "objects": [
            {"shape": "pixels", "labels": [[1]], "voxel_mm": 9, "materials": {"path": tmp_path / "labels.csv"}}
        ],
    }
    recipe, scene = emsim.Recipe(**tables), emsim.Scene(**tables)
    assert "csv" not in recipe.scene_json and recipe.draw(0)[0].materials == scene.materials
    assert scene.materials["rod"].compute_permittivity(2e9).real == 15 and scene.objects[0].materials == {1: "rod"}


def test_arrays_over_voxel_limit_are_rejected_from_header(tmp_path, monkeypatch):
    from scipy.io import savemat

    np.save(tmp_path / "a.npy", values := np.zeros((20, 20, 20)))
    savemat(tmp_path / "a.mat", {"a": values}, do_compression=True)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    monkeypatch.setattr(array_files, "MAX_VOXEL_COUNT", 7999)
    for name in ("a.npy", "a.mat", "a.npz"):
        with pytest.raises(emsim.EmsimError, match="7,999 voxels"):
            array_files.read_array(tmp_path / name, None)


def test_toml_reader_accepts_utf16_and_quotes_invalid_line(write_file):
    assert read_toml(write_file("a.toml", 'solver = "mom"\r\n'.encode("utf-16"))) == {"solver": "mom"}
    with pytest.raises(emsim.EmsimError, match=r"line 2.*solver =\\xa0"):
        read_toml(write_file("a.toml", '# copied\nsolver =\xa0"mom"\n'))


@pytest.mark.parametrize("first_row", ["n/a,0.2,0.3", "(0.1),0.2,0.3", ",0.2,0.3"])
def test_invalid_first_merit_row_is_not_parsed_as_header(write_file, first_row):
    assert merit._read_complex_table(write_file("a.csv", "Array 2\nx,y,z\n(1+2j),2,3\n"), 3).tolist() == [
        [1 + 2j, 2, 3]
    ]
    with pytest.raises(emsim.EmsimError, match="not a number, in row 1"):
        merit._read_complex_table(write_file("a.csv", f"{first_row}\n1,2,3\n"), 3)
