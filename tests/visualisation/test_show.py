"""`show` and the summary: the drawn values against the result's arrays, the options, and their errors."""

import re
from pathlib import Path

import numpy as np
import pytest

import emsim
from tests.support.scenes import create_wire_dipole

FIELDS = {"frequencies_ghz": [2.4, 3], "step_deg": 6, "min_mm": [-9, -6, -30], "max_mm": [39, 6, 30], "step_mm": 3}


@pytest.fixture(scope="module")
def result_path(tmp_path_factory):
    return tmp_path_factory.mktemp("show") / "pair.h5"


@pytest.fixture(scope="module")
def result(result_path):
    """Two dipoles, of which the second is mismatched."""
    scene = emsim.load_scene("dipole", {"accuracy": "draft"})
    arms, feed = create_wire_dipole((30, 0, 0), length_mm=50, impedance_ohm=10)
    scene = scene.replace(objects=[*scene.objects, *arms], ports=[*scene.ports, feed], fields=FIELDS)
    return emsim.simulate(scene.replace(description="<b>$\\x$"), result_path)


def get_curve(figure, label):
    return next(line.get_xydata() for line in figure.axes[0].lines if line.get_label() == label)


def list_titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


def test_network_plots_hold_the_results_values(result):
    assert get_curve(emsim.show(result, plot="s"), "$S_{21}$")[:, 1] == pytest.approx(result.network().s_db[:, 1, 0])
    locus = get_curve(emsim.show(result, plot="smith", port=2), "$S_{22}$") @ [1, 1j]
    assert locus == pytest.approx(result.s[:, 1, 1])
    figure = emsim.show(result, plot="impedance", port=2)
    impedances_ohm = get_curve(figure, "Resistance")[:, 1] + 1j * get_curve(figure, "Reactance")[:, 1]
    assert impedances_ohm == pytest.approx(result.network().s22.z[:, 0, 0], rel=1e-4)


def test_pattern_cuts_agree_where_they_cross(result):
    xz, yz, xy = (
        get_curve(emsim.show(result, plot="pattern", plane=plane, frequency_ghz=3), r"$G_\theta$")[:, 1]
        for plane in ("xz", "yz", "xy")
    )
    assert [xz[90], yz[90], xz[270]] == pytest.approx(xy[[0, 90, 180]])
    assert xy.max() == pytest.approx(result.fields["gain_dbi"][0, 1], abs=0.01)
    assert xy[180] > xy[0] + 1  # above its resonance, the dipole at +x is a reflector


def test_near_field_is_cut_through_the_port(result):
    figure = emsim.show(result, plot="near-field", port=2, plane="yz", frequency_ghz=2.4)
    assert list_titles(figure) == ["x = 30 mm, 2.4 GHz, port 2"] * 2
    expected = np.linalg.norm(result.fields["e_v_m"][1, 0, 13], axis=-1).T
    assert np.asarray(figure.axes[0].images[0].get_array()).max(axis=0) == pytest.approx(expected.max(axis=0))


@pytest.mark.slow
def test_file_gives_the_same_picture_as_the_result(result, result_path):
    figure = emsim.show(result)
    assert len(figure.axes) == 10 and emsim.show(result_path)._repr_png_() == figure._repr_png_()


def test_touchstone_file_has_a_smith_chart(result, result_path, cli):
    cli("export", result_path, "-o", "pair.ts")
    assert list_titles(emsim.show("pair.ts")) == list_titles(emsim.show(result, plot="s, Smith,impedance"))
    cli("show", "pair.ts", "--plot", "smith", "--port", 2, "-o", "smith.pdf")
    assert b"/Type3" not in Path("smith.pdf").read_bytes()
    result_line, network_line = emsim.compare(result, [result.network()]).axes[3].lines
    assert network_line.get_xydata() == pytest.approx(result_line.get_xydata(), abs=1e-4)


def test_summary_gives_the_best_match_of_a_mismatched_port(result):
    summary, network = result.summarise()["port 2"], result.network().s22
    best_index = network.s_db.argmin()
    assert summary["matched_bands_ghz"] == "none"
    assert [summary[f"best_{name}"] for name in ("s22_db", "frequency_ghz", "impedance_ohm")] == pytest.approx(
        [network.s_db.min(), network.f[best_index] / 1e9, network.z[best_index, 0, 0]], rel=1e-4
    )
    assert repr(result) == "Result(port S-parameters, s=(201, 2, 2), 1.5 to 3.5 GHz, converged)"
    assert re.search(r"best_impedance_ohm</th><td[^>]*>[\d.]+ [-+] [\d.]+j<", result._repr_html_())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "smyth"], "smith"),
        (["--plot", "tissue"], "holds no data for 'tissue'"),
        (["--port", 3], "Choose from 1 to 2"),
        (["--frequency-ghz", 2.7], "Choose from 2.4, 3"),
        (["--frequency-ghz", "nan"], "outside the result's band"),
        (["--plane", "q=1"], "cannot read 'q=1'"),
        (["--plane", "y=7", "--plot", "near-field"], "Choose from -6 to 6"),
        (["--zoom", 0], "zoom: cannot be 0"),
        (["--view", 1], "view: cannot be 1"),
        (["--mesh"], "does not apply to a result"),
    ],
)
def test_invalid_option_is_rejected(options, message, result, result_path, cli):
    assert message in " ".join(cli("show", result_path, "-o", "out.png", *options, status=1).split())
    assert not Path("out.png").exists()


def test_sections_pass_through_the_port_and_the_patch():
    assert list_titles(emsim.show("patch", settings={"accuracy": "draft"})) == ["z = 1.524 mm", "y = 0 mm", "x = −6 mm"]


def test_zoom_is_centred_on_the_port_and_the_mesh_is_optional():
    whole, zoomed, meshed = (
        emsim.show("patch", plane="XZ", settings={"accuracy": "draft"}, **options).axes[0]
        for options in ({}, {"zoom": 4}, {"mesh": True})
    )
    assert np.mean(zoomed.get_xlim()) == pytest.approx(-6)
    assert np.ptp(whole.get_xlim()) == pytest.approx(4 * np.ptp(zoomed.get_xlim()))
    assert not whole.collections and len(meshed.collections) == 3
