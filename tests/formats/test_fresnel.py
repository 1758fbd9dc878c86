import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emsim.core.errors import InputError
from emsim.formats.fresnel import is_fresnel_file, read_scans
from tests.support.fresnel_files import format_fresnel_file

HEADER = "# Institut Fresnel\n# Polarization : TM (E //)\n"


@pytest.fixture(scope="module")
def text():
    return format_fresnel_file(8, [2], receiver_step=30)[0]


def read_s(path, text, encoding="utf-8"):
    path.write_text(text, encoding, newline="")
    return next(read_scans([path])[1])["s"]


@pytest.mark.parametrize("source_count", [8, 18, 36])
def test_calibration_recovers_the_field_of_line_sources_on_each_rig(tmp_path, source_count):
    text, expected = format_fresnel_file(source_count, [2, 5], receiver_step=20)
    np.testing.assert_allclose(read_s(tmp_path / "rod.exp", HEADER + text)[0], expected, 1e-4)


@pytest.mark.parametrize(
    ("separator", "decimal_mark", "line_end", "encoding"),
    [("\t", ".", "\r\n\r\n", "utf-16"), (",", ".", ",,\r", "utf-8-sig"), (";", ",", "\n", "cp1252")],
)
def test_a_file_that_was_saved_again_gives_the_same_s(tmp_path, text, separator, decimal_mark, line_end, encoding):
    changed = text.replace(".", decimal_mark).replace(" ", separator).replace("\n", line_end)
    actual = read_s(tmp_path / "rod.TXT", f"Données 2005\n{changed}", encoding)
    np.testing.assert_array_equal(actual, read_s(tmp_path / "rod.exp", text))
    assert is_fresnel_file(tmp_path / "rod.TXT")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("rod.exp", lambda text: HEADER.replace("TM", "TE") + text, "TE polarisation"),
        ("rectTE_8f.exp", lambda text: text, "TE polarisation"),
        ("FOAMDIELEXTTE.EXP", lambda text: text, "TE polarisation"),
        ("rod.exp", lambda text: text[:-30], "7 numbers in line 72"),
        ("rod.exp", lambda text: text[:-2], "is incomplete"),
        ("rod.exp", lambda text: text[: text.rindex("\n", 0, -1) + 1], "is incomplete"),
        ("rod.exp", lambda text: text + text, "repeats a source, receiver and frequency in line 73"),
        ("rod.exp", lambda text: text.replace("1 61 ", "1 2 ", 1), "neither the rig"),
        ("rod.exp", lambda text: text.replace("1 181 ", "1 170 ", 1), "opposite to source 1 at 2 GHz"),
        ("rod.exp", lambda text: text.replace(" 2.0 ", " 2e9 "), "frequency outside"),
        ("rod.exp", lambda text: HEADER, "no row"),
    ],
)
def test_an_invalid_file_is_refused_with_its_cause(tmp_path, text, name, change, message):
    with pytest.raises(InputError, match=message):
        read_s(tmp_path / name, change(text))


@pytest.mark.parametrize("name", ["plate.exp", "TEST.exp", "WHITE_rod.exp", "site_1.exp"])
def test_a_name_that_only_contains_te_is_read(tmp_path, text, name):
    assert np.isfinite(read_s(tmp_path / name, text)).sum() == 72


@given(
    start=st.integers(0, 4000), length=st.integers(0, 200), insertion=st.text("0123456789.,;-+e#nai \n\0é", max_size=6)
)
def test_a_damaged_file_gives_finite_s_or_an_input_error(tmp_path_factory, text, start, length, insertion):
    try:
        s = read_s(tmp_path_factory.getbasetemp() / "damaged.exp", text[:start] + insertion + text[start + length :])
    except InputError:
        return
    assert not np.isinf(s).any()
    assert 60 <= np.isfinite(s).sum() <= 72
