"""The base class of the frozen, validated specs, and the numeric types of their fields."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NoReturn, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from emsim.core.errors import InputError, suggest_name
from emsim.core.parametric_values import (
    TAG_KEYS,
    contains_distribution,
    find_expressions,
    is_arithmetic,
    mark_fields,
)

Key = TypeVar("Key")
Value = TypeVar("Value")


class FrozenDict(dict[Key, Value]):
    """An immutable, hashable dict."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _reject_mutation(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a spec cannot be changed; use its replace() method")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


MAX_LENGTH_MM = 1e7

Number = Annotated[float, BeforeValidator(_reject_boolean)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Coordinate = Annotated[Number, Field(ge=-MAX_LENGTH_MM, le=MAX_LENGTH_MM)]
Length = Annotated[Number, Field(gt=0, le=MAX_LENGTH_MM)]
NonNegativeInteger = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0, lt=2**63)]
Count = Annotated[NonNegativeInteger, Field(ge=1)]
Point2 = tuple[Coordinate, Coordinate]
Point3 = tuple[Coordinate, Coordinate, Coordinate]
Point = Annotated[tuple[Coordinate, ...], Field(min_length=2, max_length=3)]
Lengths = Annotated[tuple[Length, ...], Field(min_length=2, max_length=3)]
Table = Annotated[dict[Key, Value], AfterValidator(FrozenDict)]


def _is_parametric(values: dict[str, Any], model: type[BaseModel]) -> bool:
    containers = {key: value for key, value in values.items() if isinstance(value, str | list | tuple | dict)}
    expressions = find_expressions(mark_fields(containers, model)).values()
    return contains_distribution(list(containers.values())) or (
        bool(expressions) and all(map(is_arithmetic, expressions))
    )


class Spec(BaseModel):
    """Immutable, hashable data that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True)
    is_root: ClassVar[bool] = False
    """Whether the class resolves expressions and distributions, as a scene or a recipe does."""

    def __new__(cls, /, **values: Any) -> Self:
        """Return a table in place of an instance if `values` contain an expression or a distribution.

        Only the scene or recipe that receives the table can evaluate those, and it then validates the result.
        """
        if not values or cls.is_root or not _is_parametric(values, cls):
            return super().__new__(cls)
        tags = {key: field.default for key in TAG_KEYS if (field := cls.model_fields.get(key))}
        tags = {key: tag for key, tag in tags.items() if isinstance(tag, str)}
        is_user_design = hasattr(cls, "board") and not cls.__module__.startswith("emsim.")
        return tags | values | ({"kind": cls} if is_user_design else {})  # type: ignore[return-value]

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            valid_keys = cls.model_fields
            for key in data:
                if key not in valid_keys:
                    raise InputError(str(key), "unknown key", suggest_name(str(key), valid_keys))
        return data

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields replaced.

        Args:
            changes: The new value of each field.
        """
        explicit_values = {field_name: getattr(self, field_name) for field_name in self.model_fields_set}
        if _is_parametric(changes, type(self)):
            return type(self)(**explicit_values | changes)
        return self.model_validate(explicit_values | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        # Pydantic's model_copy would skip validation.
        return self.replace(**(update or {}))
