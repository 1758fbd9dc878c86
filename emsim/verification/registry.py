"""The kinds of verification case. Each function draws a case from a seed."""

from collections.abc import Callable, Mapping

from emsim.verification.cases import Case
from emsim.verification.cavities import draw_cavity_case
from emsim.verification.coaxial_lines import draw_coaxial_case
from emsim.verification.layered_bodies import draw_layered_case, draw_slab_case, draw_sphere_case
from emsim.verification.lines import draw_line_case
from emsim.verification.rotated_scenes import draw_rotated_case
from emsim.verification.waveguides import draw_empty_guide_case, draw_plug_case
from emsim.verification.wires import draw_dipole_case, draw_dipole_pair_case

CASE_KINDS: Mapping[str, Callable[[int], Case]] = {
    "layered": draw_layered_case,
    "spheres": draw_sphere_case,
    "slabs": draw_slab_case,
    "coax": draw_coaxial_case,
    "lines": draw_line_case,
    "dipoles": draw_dipole_case,
    "dipole-pairs": draw_dipole_pair_case,
    "cavities": draw_cavity_case,
    "rotated": draw_rotated_case,
    "plugs": draw_plug_case,
    "empty-guides": draw_empty_guide_case,
}
