"""A recipe's `cohort`, which stands for the phantom, tumours and materials of a population of patients."""

from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from emsim.core.errors import EmsimError, InputError
from emsim.core.expressions import VARIABLES_KEY
from emsim.core.parametric_values import contains_distribution, is_distribution
from emsim.core.spec import NonNegative, Number, Spec
from emsim.phantoms.parametric.patient import DENSITY_CLASS_PERCENTAGES, SizeFactor
from emsim.scene.toml_files import validate_tables
from emsim.simulation.scene_tables import convert_to_tables

Table = dict[str, Any]

COHORT_KEY = "cohort"
_PREVALENCE_DENOMINATOR = 10_000  # the longest block of a stratified distribution
_SYNTHETIC_KINDS = {"mom": "breast-slice", "fdtd": "synthetic-breast"}
_MIN_DIAMETER_MM, _MAX_DIAMETER_MM = 5, 45
# Lazebnik's quartiles of malignant tissue at 3 GHz give this relative standard deviation for both ε′ and σ.
_PROPERTY_SCALE = {"normal": [1, 0.12], "within": [0.75, 1.2]}

Prevalence = Annotated[NonNegative, Field(le=1)]
MedianDiameter = Annotated[Number, Field(ge=_MIN_DIAMETER_MM, le=_MAX_DIAMETER_MM)]


class _Defaults(NamedTuple):
    cancer_prevalence: float
    benign_prevalence: float
    cancer_diameter_mm: float
    benign_diameter_mm: float


# docs/cohorts.md gives the source of each value, and says which are assumed.
_DEFAULTS = {"screening": _Defaults(0.005, 0.05, 14, 7), "diagnostic": _Defaults(0.035, 0.25, 22, 11)}


class Cohort(Spec):
    """A population of patients. A string in place of this table is its `kind`.

    It supplies the phantom and two kinds of tumour. The recipe's own `phantom` keys and `materials` take precedence.
    """

    kind: Literal["screening", "diagnostic"]
    """The population: women without symptoms, or women who are referred with a finding."""
    density_weights: tuple[NonNegative, NonNegative, NonNegative, NonNegative] | None = None
    """The relative frequencies of the four density classes. The default is [10, 40, 40, 10]."""
    size_factor: SizeFactor | None = None
    """The factor on the diameters and the height of every breast."""
    cancer_prevalence: Prevalence | None = None
    """The fraction of the samples that have a cancer. The default is 0.005 for screening, and otherwise 0.035."""
    benign_prevalence: Prevalence | None = None
    """The fraction that have a benign lesion. The default is 0.05 for screening, and otherwise 0.25."""
    cancer_diameter_mm: MedianDiameter | None = None
    """The median diameter of the cancers. The default is 14 for screening, and otherwise 22."""
    benign_diameter_mm: MedianDiameter | None = None
    """The median diameter of the benign lesions. The default is 7 for screening, and otherwise 11."""

    def _get_setting(self, key: str) -> float:
        return float(getattr(_DEFAULTS[self.kind] if getattr(self, key) is None else self, key))

    def build_phantom(self, solver: Any, user_phantom: Any) -> Any:
        """Return the table of the phantom. Only a synthetic one takes the cohort's density and size."""
        kind = _SYNTHETIC_KINDS.get(str(solver).lower(), _SYNTHETIC_KINDS["fdtd"])
        is_synthetic = (
            isinstance(user_phantom, dict)
            and not is_distribution(user_phantom)
            and "preset" not in user_phantom
            and user_phantom.get("kind", kind) in _SYNTHETIC_KINDS.values()
        )
        for key, phantom_key in (("density_weights", "density_class"), ("size_factor", "size_factor")):
            if getattr(self, key) and (not is_synthetic or phantom_key in user_phantom):
                cause = f"is mixed with phantom.{phantom_key}" if is_synthetic else "needs a synthetic phantom"
                raise InputError(f"{COHORT_KEY}.{key}", cause, "Remove it, or change the phantom.")
        if not is_synthetic:
            return user_phantom
        weights = list(self.density_weights or DENSITY_CLASS_PERCENTAGES)
        if not any(weights):
            raise InputError(f"{COHORT_KEY}.density_weights", "are all zero", "Give one class a weight.")
        phantom = {
            "kind": kind,
            "density_class": {"choice": [1, 2, 3, 4], "weights": weights},
            "side": {"choice": ["left", "right"]},
        }
        return phantom | ({"size_factor": self.size_factor} if self.size_factor else {}) | user_phantom

    def build_tumours(self, dimension_count: int) -> list[Table]:
        """Return the tables of a cancer and of a benign lesion, which occur independently."""
        cancer = {
            "irregularity": {"uniform": [0.08, 0.2]},
            "spicules": {"choice": [0, 7 * (dimension_count - 1), 11 * (dimension_count - 1)], "weights": [2, 1, 1]},
            "spicule_ratio": {"uniform": [0.6, 1.0]},
        }
        benign_lesion = {"irregularity": {"uniform": [0, 0.04]}}
        # The longest axis is 1.7 to 1.8 times the shortest in the Lisbon tumours.
        ratios = [1, {"uniform": [0.55, 0.9]}, {"uniform": [0.45, 0.7]}][:dimension_count]
        return [
            {
                "count": _create_count_distribution(self._get_setting(f"{name}_prevalence")),
                "diameter_mm": {
                    "log_normal": [self._get_setting(f"{name}_diameter_mm"), log_deviation],
                    "within": [_MIN_DIAMETER_MM, _MAX_DIAMETER_MM],
                },
                "ratios": ratios,
                **shape_keys,
                "material": f"{name}-lesion",
                "placement": "clinical",
                "shrink_to_fit": True,
            }
            for name, log_deviation, shape_keys in (("cancer", 0.5, cancer), ("benign", 0.4, benign_lesion))
        ]


def _create_count_distribution(prevalence: float) -> Table:
    """Return a distribution that gives 1 in exactly that fraction of each block of samples, and otherwise 0."""
    fraction = Fraction(prevalence).limit_denominator(_PREVALENCE_DENOMINATOR)
    return {"stratified": [0, 1], "weights": [fraction.denominator - fraction.numerator, fraction.numerator]}


def _parse_cohort(value: Any) -> Cohort:
    table = {"kind": value} if isinstance(value, str) else value
    if not isinstance(table, dict) or contains_distribution(table):
        remedy = 'Write cohort = "screening" or "diagnostic", or a table of constants with that kind.'
        raise InputError(COHORT_KEY, "is not the name or table of one cohort", remedy)
    try:
        return validate_tables(
            Cohort,
            {key: item.lower() if key == "kind" and isinstance(item, str) else item for key, item in table.items()},
        )
    except EmsimError as error:
        raise InputError(f"{COHORT_KEY}.{error.location}", error.cause, error.remedy) from error


def expand_cohort(tables: Table) -> Table:
    """Return the tables of a recipe with its `cohort`, if any, replaced by the keys that it stands for."""
    if tables.get(COHORT_KEY) is None:
        return tables
    cohort = _parse_cohort(convert_to_tables(tables[COHORT_KEY]))
    if tables.get("tumours"):
        raise InputError(
            "tumours", f"are mixed with {COHORT_KEY}, which supplies them", "Remove it, or set tumours = []."
        )
    expanded = {key: value for key, value in tables.items() if key != COHORT_KEY}
    expanded["phantom"] = cohort.build_phantom(tables.get("solver"), convert_to_tables(tables.get("phantom") or {}))
    expanded["tumours"] = cohort.build_tumours(2 if str(tables.get("solver")).lower() == "mom" else 3)

    materials, variables = tables.get("materials", {}), tables.get(VARIABLES_KEY, {})
    if isinstance(materials, dict) and isinstance(variables, dict):  # otherwise validation reports the error
        for name, base in (("cancer", "tumour"), ("benign", "tumour-low")):
            if f"{name}-lesion" not in map(str.lower, materials):
                variable = f"{name}_property_scale"
                definition = {"base": base, "permittivity_scale": variable, "conductivity_scale": variable}
                materials, variables = (
                    {f"{name}-lesion": definition, **materials},
                    {variable: _PROPERTY_SCALE, **variables},
                )
        expanded |= {"materials": materials, VARIABLES_KEY: variables}
    return expanded
