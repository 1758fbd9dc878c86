"""`emsim info` and `emsim show` on CAD files, and the real files of the reference data."""

import pytest

import emsim
from emsim.core.errors import InputError
from tests.support.board_files import format_contour, format_flashes, format_region, write_drill_file, write_gerber

COPPER_AREAS_MM2 = {
    "microstrip_filter/*F_Cu.gbr": ([210.23, 415.93, 997.15, 996.92], 99),
    "microstrip_stub/*.drl": ([8.92, 223.95, 223.95, 0.2376], 1),
    "uslot_patch/*Top.gbr": ([623.10, 2195.52], 0),
    "vivaldi_inch/*.gtl": ([71.77, 6133.42], 2),
    "inset_patch_inch/*.gko": ([850.87, 2000], 2),
    "ifa_panel/*F.Cu.gbr": ([6661.15, 6720.29, 6720.29, 6883.18], 1175),
    "ifa_panel/*.kicad_pcb": ([6661.15, 6720.29, 6720.29, 6883.18], 1175),
}
VOLUMES_MM3 = {"sma_assembly": 499.2, "ceramic_patch": 1341.585, "balun_inch": 2.474, "waveguide": 0.001}


def test_printed_scene_of_a_gerber_set_is_valid(tmp_path):
    top = write_gerber(tmp_path / 'a "1".GTL', format_region(0, 4, 15, 6) + format_flashes(1, [(14, 5)]))
    write_gerber(tmp_path / 'a "1".GBL', format_region(0, 0, 20, 10))
    write_gerber(tmp_path / 'a "1".GKO', "%ADD10C,0.1*%D10*" + format_contour(0, 0, 20, 10))
    write_drill_file(tmp_path / 'a "1".TXT', "X14.Y5.\n")
    write_gerber(tmp_path / "other.GBL", format_region(0, 0, 1, 1))
    summary = emsim.info(top)
    assert [layer["area_mm2"] for layer in summary["layers"].values()] == [30, 200]
    assert (summary["size_mm"], summary["holes"]) == ([20, 10], {"plated 0.3 mm": 1})
    (scene_path := tmp_path / "scene.toml").write_text(summary["scene"])
    assert emsim.info(scene_path)["volumes_mm3"]["fr4"] == pytest.approx(320, rel=0.01)
    assert [axes.get_title() for axes in emsim.show(top).axes] == ["F.Cu, 30 mm²", "B.Cu, 200 mm²"]


@pytest.mark.slow
def test_real_boards_have_their_published_areas(reference_data):
    for pattern, (expected_areas_mm2, expected_via_count) in COPPER_AREAS_MM2.items():
        summary = emsim.info(next((reference_data / "cad").glob(pattern)))
        areas_mm2 = [layer["area_mm2"] for layer in summary["layers"].values() if "area_mm2" in layer]
        assert areas_mm2 == pytest.approx(expected_areas_mm2, rel=0.01)
        assert sum(count for name, count in summary["holes"].items() if "plated" in name) == expected_via_count


@pytest.mark.slow
def test_real_step_files_have_their_published_volumes(reference_data):
    for name, expected_volume_mm3 in VOLUMES_MM3.items():
        parts = emsim.info(next((reference_data / f"cad/step_{name}").glob("*.[sS][tT]*")))["parts"]
        assert sum(part["volume_mm3"] for part in parts.values()) == pytest.approx(expected_volume_mm3, rel=0.01)
    with pytest.raises(InputError, match="6 open surfaces"):
        emsim.info(reference_data / "cad/step_sma_surfaces/SMA-Edge.step")
