"""The resistors, capacitors and inductors of a circuit board, as lumped loads."""

import re
from collections.abc import Mapping, Sequence
from math import dist, hypot

import numpy as np
import shapely

from emsim.antennas.pcb_keys import PadPort
from emsim.antennas.pcb_ports import span_pads
from emsim.antennas.pcb_stack import PcbStack
from emsim.core.errors import InputError, suggest_name
from emsim.formats.boards.model import Pad
from emsim.scene.ports import Load

_PREFIXES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "r": 1, "k": 1e3, "M": 1e6, "g": 1e9}
_KEYS_BY_KIND = {"R": ("resistance_ohm", 1), "C": ("capacitance_pf", 1e-12), "L": ("inductance_nh", 1e-9)}
_VALUE = re.compile(
    r"(?:^|[\s_/(])(\d{1,9}(?:[.,]\d{1,9})?|\.\d{1,9}|(?=R\d))\s?([pnuµμmrkg]?)(\d{0,3})\s?(F|H|Ω|Ω|ohms?|R)?(?=$|[\s_/,;)±])",
    re.IGNORECASE,
)
_UNPOPULATED = re.compile(r"(?<![a-z0-9])(open|dn[pfim]|n[./]?[cpfma]|no.?pop\w*)(?![a-z0-9])", re.IGNORECASE)
_OVERLAP_MM = 0.02  # of a short with each pad
_MIN_SHORT_WIDTH_MM = 0.1


def parse_component_value(reference: str, text: str) -> dict[str, float] | None:
    """Return the key and value of the load for a value such as "4R7", "1.5pF" or "2n2", or None if it is unclear.

    Without a unit, the first letter of `reference` gives the kind. A component that is not populated gives {}.
    """
    if _UNPOPULATED.search(text):
        return {}
    if text.lower() == "short":
        return {"resistance_ohm": 0}
    for match in _VALUE.finditer(text.strip()):
        number, prefix, decimals, unit = match.groups("")
        if re.fullmatch(r"0\d\d\d+", number) or (decimals and not (prefix and number.isdigit()) and number):
            continue  # a package's size, such as 0402
        value = float(f"{number or 0}.{decimals}" if decimals else number.replace(",", "."))
        kind = {"F": "C", "H": "L", "": "R" if prefix.lower() == "r" else reference[:1].upper()}.get(unit.upper(), "R")
        if not value:
            return {"resistance_ohm": 0} if kind != "C" else {}
        if kind in _KEYS_BY_KIND and (prefix or unit or kind == "R"):
            key, key_unit = _KEYS_BY_KIND[kind]
            factor = _PREFIXES.get(prefix if prefix == "M" and kind == "R" else prefix.lower(), 1)
            return {key: float(f"{value * factor / key_unit:.12g}")}
    return None


def build_component_loads(stack: PcbStack, overrides: Mapping[str, str], ports: Sequence[PadPort]) -> list[Load]:
    """Return a load for each populated R, C or L on the cropped board. A short is added to the copper instead."""
    pads_by_reference: dict[str, dict[str, Pad]] = {}
    for pad in stack.board.pads:
        pads_by_reference.setdefault(pad.reference.upper(), {}).setdefault(pad.number, pad)
    values = {
        reference.upper(): value
        for reference, value in stack.board.component_values.items()
        if re.fullmatch(r"[RCL]\d+", reference.upper()) and len(pads_by_reference.get(reference.upper(), ())) == 2
    }
    for reference, value in overrides.items():
        if len(pads_by_reference.get(reference.upper(), ())) != 2:
            names = [name.lower() for name, pads in pads_by_reference.items() if len(pads) == 2]
            remedy = suggest_name(reference, names[:60]) if names else "The files name no pads, so give it in loads."
            raise InputError(f"components.{reference}", "is not a component with two pads", remedy)
        values[reference.upper()] = value
    port_pads = [{name.upper() for name in (port.pad, port.reference_pad) if name} for port in ports]
    loads = []
    for reference, text in values.items():
        first, second = pads_by_reference[reference].values()
        indices = [index for index in first.shapes if index in second.shapes and index < len(stack.copper)]
        is_port = {first.name.upper(), second.name.upper()} in port_pads
        if is_port or not (indices and stack.contains_pad(first) and stack.contains_pad(second)):
            continue
        if (keys := parse_component_value(reference, text)) is None:
            remedy = f'Give it as components.{reference} = "49.9R", "1.5pF", "2.2nH", "short" or "open".'
            raise InputError(f"components.{reference}", f"has the value {text!r:.40}, which is not clear", remedy)
        if keys and (geometry := span_pads(stack, first, second, indices[0])):
            if any(keys.values()):
                loads.append(Load.model_validate({"name": reference} | geometry | keys))
                continue
            ends = np.array([geometry["start_mm"][:2], geometry["end_mm"][:2]])
            ends += np.outer([-1, 1], ends[1] - ends[0]) * _OVERLAP_MM / dist(*ends)
            width_mm = max(hypot(*geometry["side_mm"] or ()), _MIN_SHORT_WIDTH_MM)
            stack.copper[indices[0]] |= shapely.LineString(ends).buffer(width_mm / 2, cap_style="flat")
    return loads
