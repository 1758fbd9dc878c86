"""Filled shapes, blocks and units in DXF drawings."""

import ezdxf
import numpy as np
import pytest
import shapely
from ezdxf.addons import r12writer
from hypothesis import given
from hypothesis import strategies as st

import emsim
from emsim.antennas.board import Layer
from tests.formats.test_touchstone import EXAMPLE_DIRECTORY


def build_square(side_length):
    return [
        (-side_length / 2, -side_length / 2),
        (side_length / 2, -side_length / 2),
        (side_length / 2, side_length / 2),
        (-side_length / 2, side_length / 2),
    ]


def read_copper(path, drawing=None, **layer_options):
    if drawing:
        drawing.saveas(path)
    return Layer(material="metal", path=path, **layer_options).create_outline(None, None)


@pytest.mark.parametrize(("file_stem", "expected_mm2"), [("solid", 220), ("wide-trace", 80), ("hatch", 200)])
def test_example_files_have_expected_copper_area(file_stem, expected_mm2):
    assert read_copper(EXAMPLE_DIRECTORY / f"{file_stem}.dxf").area == pytest.approx(expected_mm2)


def test_binary_and_edited_files_are_read(tmp_path):
    ezdxf.readfile(EXAMPLE_DIRECTORY / "hatch.dxf").saveas(tmp_path / "binary.dxf", fmt="bin")
    text = (EXAMPLE_DIRECTORY / "hatch.dxf").read_text()
    (tmp_path / "edited.dxf").write_text(text.replace("\n", " \r\n"), "utf-8-sig")
    assert [read_copper(tmp_path / name).area for name in ("binary.dxf", "edited.dxf")] == pytest.approx([200, 200])
    (tmp_path / "truncated.dxf").write_text(text[: text.index("OBJECTS") - 100])
    with pytest.raises(emsim.EmsimError, match="cannot be read as DXF"):
        read_copper(tmp_path / "truncated.dxf")


@pytest.mark.parametrize(("style", "expected_mm2"), [(0, 100 - 36 + 4), (1, 100 - 36), (2, 100)])
def test_hatch_style_determines_islands(tmp_path, style, expected_mm2):
    drawing = ezdxf.new(units=4)
    hatch = drawing.modelspace().add_hatch(dxfattribs={"hatch_style": style})
    for side_length in (10, 6, 2):
        hatch.paths.add_polyline_path(build_square(side_length))
    drawing.modelspace().add_solid([(4, 4), (4.5, 4), (4, 4.5)])  # inside the copper, so it must not become a hole
    assert read_copper(tmp_path / "a.dxf", drawing).area == pytest.approx(expected_mm2)
    drilled_copper = read_copper(tmp_path / "a.dxf", circles_mm=[(-4, 0, 0.5)])
    assert drilled_copper.area == pytest.approx(expected_mm2 - np.pi / 4, abs=1e-3)


def test_wide_polylines_have_expected_area(tmp_path):
    drawing = ezdxf.new(units=4)
    modelspace = drawing.modelspace()
    modelspace.add_lwpolyline([(20, 0, 0), (30, 0, 1), (30, 10, 0), (20, 10, 0)], "xyb", dxfattribs={"const_width": 1})
    modelspace.add_polyline2d(
        build_square(10), close=True, dxfattribs={"default_start_width": 2, "default_end_width": 2}
    )
    areas_mm2 = sorted(shapely.area(shapely.get_parts(read_copper(tmp_path / "a.dxf", drawing))))
    assert areas_mm2 == pytest.approx([20 + 5 * np.pi, 144 - 64], rel=1e-3)


@given(st.floats(-180, 180), st.sampled_from([-2, 1, 0.5]), st.sampled_from([-1, 3]))
def test_nested_blocks_inherit_layer_and_transform(tmp_path_factory, angle_deg, x_scale, y_scale):
    drawing = ezdxf.new(units=4)
    drawing.blocks.new("trace", base_point=(1, 0)).add_lwpolyline([(1, 0), (5, 0)], dxfattribs={"const_width": 1})
    drawing.blocks.new("pair").add_blockref("trace", (0, 0)).grid((2, 1), (3, 1))
    attributes = {"layer": "Top", "rotation": angle_deg, "xscale": x_scale, "yscale": y_scale}
    drawing.modelspace().add_blockref("pair", (7, 8), attributes)
    drawing.modelspace().add_circle((0, 0), 50, {"layer": "Frame"})
    expected_outline = shapely.box(0, -0.5, 4, 0.5) | shapely.box(0, 2.5, 4, 3.5)
    expected_outline = shapely.affinity.rotate(
        shapely.affinity.scale(expected_outline, x_scale, y_scale, origin=(0, 0)), angle_deg, (0, 0)
    )
    copper = read_copper(tmp_path_factory.mktemp("dxf") / "a.dxf", drawing, dxf_layer="top")
    assert (copper ^ shapely.affinity.translate(expected_outline, 7, 8)).area < 0.03


def test_unit_comes_from_header_or_layer_option(tmp_path):
    with r12writer(tmp_path / "no-header.dxf") as writer:
        writer.add_polyline_2d(build_square(1000), closed=True)
    with pytest.raises(emsim.EmsimError, match="does not declare its unit"):
        read_copper(tmp_path / "no-header.dxf")
    assert read_copper(tmp_path / "no-header.dxf", unit="mil").area == pytest.approx(25.4**2)
    drawing = ezdxf.new(units=9)
    drawing.modelspace().add_lwpolyline(build_square(1000), close=True)
    assert read_copper(tmp_path / "mils.dxf", drawing).area == pytest.approx(25.4**2)


def test_annotations_are_skipped_with_one_warning(tmp_path, caplog):
    drawing = ezdxf.new(units=4)
    drawing.modelspace().add_lwpolyline(build_square(10), close=True)
    for _ in range(3):
        drawing.modelspace().add_text("feed")
    drawing.modelspace().add_linear_dim((0, 8), (-5, 5), (5, 5)).render()
    assert read_copper(tmp_path / "a.dxf", drawing).area == pytest.approx(100)
    (message,) = [record.getMessage() for record in caplog.records if record.name.startswith("emsim")]
    assert "3 TEXT, 1 DIMENSION" in message


def test_unreadable_shapes_are_rejected(tmp_path):
    drawing = ezdxf.new(units=4)
    drawing.modelspace().add_polyface({"layer": "a"}).append_face([(0, 0, 0), (1, 0, 0), (0, 1, 0)])
    drawing.modelspace().add_lwpolyline([(0, 0, 1, 1), (5, 0, 0, 0), (9, 0)], "xyse", dxfattribs={"layer": "b"})
    for layer, message in (("a", "POLYLINE mesh entity"), ("b", "only some segments")):
        with pytest.raises(emsim.EmsimError, match=message):
            read_copper(tmp_path / "a.dxf", drawing, dxf_layer=layer)
