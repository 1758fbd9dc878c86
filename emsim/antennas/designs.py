"""The field type that accepts any antenna design in `registry`, or a user-defined one."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from emsim.antennas import registry
from emsim.antennas.board import Antenna
from emsim.antennas.user_designs import build_board, is_design_class
from emsim.scene.kinds import collect_kinds, create_union_schema

DESIGN_CLASSES = collect_kinds(registry, Antenna)  # type: ignore[type-abstract]


def is_user_design(value: object) -> bool:
    return isinstance(value, Antenna) and type(value) not in DESIGN_CLASSES.values()


def _normalise_design(design: Any) -> Any:
    """Add the default `kind` to a table, and convert a user's design to its `Board`.

    A `Board` can be stored, and sent to a worker that cannot import the class.
    """
    if isinstance(design, dict) and "kind" not in design:
        return {"kind": "board" if "ports" in design else "dipole"} | design
    if isinstance(design, dict) and is_design_class(design["kind"]):
        design = design["kind"].model_validate({key: value for key, value in design.items() if key != "kind"})
    return build_board(design) if is_user_design(design) else design


AnyDesign = Annotated[Antenna, create_union_schema(DESIGN_CLASSES.values()), BeforeValidator(_normalise_design)]
