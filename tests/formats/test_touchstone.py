"""Touchstone files of every parameter, matrix format and version."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skrf import Frequency, Network

import emsim
from tests.support.paths import DATA_DIRECTORY

EXAMPLE_DIRECTORY = DATA_DIRECTORY / "files"
TWO_PORT_TEXT = "# GHz S RI R 50\n1 0.1 0 0.2 0 0.3 0 0.4 0\n2 0.1 0 0.2 0 0.3 0 0.5 0\n"
VERSION_2_TEMPLATE = (
    "[Version] 2.0\n# GHz {parameter} RI R 50\n[Number of Ports] {ports}\n{keywords}\n[Network Data]\n{data}\n[End]\n"
)


@pytest.fixture(scope="module")
def read_touchstone_content(tmp_path_factory):
    def write_and_read_network(file_name, content):
        (path := directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return emsim.read_touchstone(path)

    directory = tmp_path_factory.mktemp("touchstone")
    return write_and_read_network


def format_record(values):
    return "1 " + " ".join(f"{value.real:.17g} {value.imag:.17g}" for value in np.ravel(values))


def generate_random_s(seed, port_count):
    return np.random.default_rng(seed).uniform(-0.2, 0.2, (port_count, port_count, 2)) @ [1, 1j]


@pytest.mark.parametrize(
    ("file_name", "expected_s", "expected_ohm"),
    [
        ("admittance.s1p", [0, 0], [50, 50]),
        ("lower.ts", [0.1, 0.5, 0.5, 0.2], [50, 50]),
        ("port-impedances.s1p", [0.1, 0.2], [48, 47]),
        ("mixed-mode.ts", [0.3, 0.1, 0.1, 0.3] * 2, [50] * 4),
    ],
)
def test_example_files_have_expected_values(file_name, expected_s, expected_ohm):
    network = emsim.read_touchstone(EXAMPLE_DIRECTORY / file_name)
    assert network.s.ravel() == pytest.approx(expected_s, abs=1e-12) and network.z0.ravel().tolist() == expected_ohm


@given(st.integers(0, 99), st.sampled_from("ZYHG"), st.booleans())
def test_every_parameter_converts_to_the_same_s(read_touchstone_content, seed, parameter, is_version_1):
    s, identity = generate_random_s(seed, 2), np.eye(2)
    z = (identity + s) @ np.linalg.inv(identity - s) * (1 if is_version_1 else 50)
    h = np.array([[np.linalg.det(z), z[0, 1]], [-z[1, 0], 1]]) / z[1, 1]
    data = format_record({"Z": z, "Y": np.linalg.inv(z), "H": h, "G": np.linalg.inv(h)}[parameter].T)
    if is_version_1:
        network = read_touchstone_content("a.s2p", f"# GHz {parameter} RI R 50\n{data}")
    else:
        keywords = "[Two-Port Data Order] 21_12"
        network = read_touchstone_content(
            "a.ts", VERSION_2_TEMPLATE.format(parameter=parameter, ports=2, keywords=keywords, data=data)
        )
    np.testing.assert_allclose(network.s[0], s, atol=1e-10)


@given(st.integers(1, 4), st.sampled_from(["Lower", "Upper"]), st.sampled_from(["12_21", "21_12"]))
def test_triangular_matrices_are_mirrored(read_touchstone_content, port_count, matrix_format, data_order):
    s = generate_random_s(0, port_count) + generate_random_s(0, port_count).T
    indices = (np.tril_indices if matrix_format == "Lower" else np.triu_indices)(port_count)
    keywords = f"[Two-Port Data Order] {data_order}\n[Matrix Format] {matrix_format}"
    text = VERSION_2_TEMPLATE.format(parameter="S", ports=port_count, keywords=keywords, data=format_record(s[indices]))
    np.testing.assert_allclose(read_touchstone_content("a.ts", text).s[0], s)


@given(st.permutations(range(3)), st.sampled_from("SZ"))
def test_mixed_mode_data_converts_to_single_ended(read_touchstone_content, mode_order, parameter):
    """The modes are built from port voltages and currents here, and from waves in the reader."""
    s, identity, z0 = generate_random_s(1, 3), np.eye(3), np.array([50, 75, 50])
    voltages, currents = np.sqrt(z0)[:, None] * (identity + s), (identity - s) / np.sqrt(z0)[:, None]
    voltages = (np.array([[-1, 0, 1], [0.5, 0, 0.5], [0, 1, 0]]) @ voltages)[mode_order]
    currents = (np.array([[-0.5, 0, 0.5], [1, 0, 1], [0, 1, 0]]) @ currents)[mode_order]
    sqrt_mode_z0 = np.sqrt([100, 25, 75])[mode_order, None]
    reflected_waves = voltages / sqrt_mode_z0 - currents * sqrt_mode_z0
    incident_waves = voltages / sqrt_mode_z0 + currents * sqrt_mode_z0
    matrix = reflected_waves @ np.linalg.inv(incident_waves) if parameter == "S" else voltages @ np.linalg.inv(currents)
    keywords = f"[Reference] 50\n75 50\n[Mixed-Mode Order] {' '.join(np.array(['D3,1', 'C3,1', 'S2'])[mode_order])}"
    text = VERSION_2_TEMPLATE.format(parameter=parameter, ports=3, keywords=keywords, data=format_record(matrix))
    network = read_touchstone_content("a.ts", text)
    np.testing.assert_allclose(network.s[0], s, atol=1e-10)
    assert network.z0[0].tolist() == z0.tolist()


@pytest.mark.parametrize("reference", ["(50+10j)", "50+10j", "50 + j10", "5e1+10i"])
def test_complex_reference_is_read(read_touchstone_content, reference):
    network = read_touchstone_content("a.s2p", TWO_PORT_TEXT.replace("R 50", f"R {reference}"))
    assert np.all(network.z0 == 50 + 10j) and network.s[1, 1, 1] == 0.5


@pytest.mark.parametrize(
    "content",
    [
        TWO_PORT_TEXT.encode("utf-16"),
        ("\ufeff" + TWO_PORT_TEXT).encode("utf-16-be"),
        ("! 25 °C\n! Port impedance 50 ohm\n! Gamma calibration\n" + TWO_PORT_TEXT).encode("cp1252"),
        TWO_PORT_TEXT + "! noise\n1 0.5 0.6 30 0.4\n2 0.6 0.5 35 0.4\n",
        VERSION_2_TEMPLATE.format(
            parameter="S",
            ports=2,
            keywords="[Number of Frequencies] 2 ! two\n[Begin Information]\nOperator 7\n[Lab] 3\n[End Information]",
            data=TWO_PORT_TEXT.partition("\n")[2],
        )
        + "Exported 2024\n",
    ],
)
def test_encoding_and_comment_variants_parse_identically(read_touchstone_content, content):
    network = read_touchstone_content("a.s2p", content)
    assert network.s[1].tolist() == [[0.1, 0.3], [0.2, 0.5]] and network.f.tolist() == [1e9, 2e9]
    assert np.all(network.z0 == 50)


@pytest.mark.parametrize("options", [{"version": "2.0"}, {"write_z0": True}, {"form": "db"}, {"parameter": "Y"}])
@pytest.mark.parametrize("port_count", [1, 2, 5])
def test_files_from_scikit_rf_are_read(read_touchstone_content, options, port_count):
    s = np.stack([generate_random_s(seed, port_count) for seed in range(3)])
    network = Network(frequency=Frequency(1, 3, 3, "GHz"), s=s, z0=75, name="a")
    text = network.write_touchstone(return_string=True, **options)
    np.testing.assert_allclose(read_touchstone_content(f"a.s{port_count}p", text).s, s, atol=1e-10)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.ts", (EXAMPLE_DIRECTORY / "truncated.ts").read_text(), "declares 3 frequencies, but has the values of 2"),
        ("a.s2p", "# GHz S RI R 50\n1 0.1 0\n2 0.2 0\n3 0.3 0\n", "contains 1-port data"),
        ("a.s1p", TWO_PORT_TEXT, "contains 2-port data"),
        ("a.s2p", TWO_PORT_TEXT[:-7], "7 values for frequency 2"),
        ("a.s2p", TWO_PORT_TEXT + "3 0.1 0 0.2 0", "truncated"),
        ("a.s99999p", TWO_PORT_TEXT, "contains 2-port data"),
        ("a.s2p", TWO_PORT_TEXT.replace("R 50", "R"), "no positive reference"),
        ("a.s2p", TWO_PORT_TEXT.replace("R 50", "R 0"), "no positive reference"),
        ("a.s2p", TWO_PORT_TEXT.replace("GHz", "GHz MHz"), "'mhz' in its option line"),
        ("a.ts", TWO_PORT_TEXT, "does not give the port count"),
        (
            "a.ts",
            (EXAMPLE_DIRECTORY / "lower.ts").read_text().replace("[Matrix", "[Reference] 75\n[Matrix"),
            r"\[Reference\]",
        ),
        ("a.ts", (EXAMPLE_DIRECTORY / "mixed-mode.ts").read_text().replace("C1,2", "D1,2"), "Mixed-Mode Order"),
    ],
)
def test_inconsistent_files_are_rejected(read_touchstone_content, file_name, content, message):
    with pytest.raises(emsim.EmsimError, match=message):
        read_touchstone_content(file_name, content)
