"""A recipe: a scene in which any value may be a distribution, with a count, a seed and a split."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator
from pydantic_core import to_json

from emsim.core.constants import Array
from emsim.core.display import render_html_table
from emsim.core.errors import EmsimError, InputError, suggest_name
from emsim.core.expressions import VARIABLES_KEY
from emsim.core.spec import Count, NonNegative, NonNegativeInteger, Spec
from emsim.datasets.recipes.applicability import Applicability, encode_optional
from emsim.datasets.recipes.derived_values import DerivedValue
from emsim.datasets.recipes.distributions import Distribution, draw_permutation, draw_unit_uniform
from emsim.datasets.recipes.extremes import collect_names, iterate_leaves, list_extremes, list_options
from emsim.datasets.recipes.measurement import Measurement
from emsim.datasets.recipes.parameter_bounds import InclusionEnvelope, compute_envelope
from emsim.datasets.recipes.sobol import draw_sobol_coordinate
from emsim.datasets.recipes.template import (
    MEASUREMENT_KEY,
    ValueChooser,
    build_sample_tables,
    evaluate_constant_keys,
    fill_distributions,
    is_seed,
    iterate_distributions,
    parse_template,
)
from emsim.datasets.storage.input_names import make_absolute, transform_paths
from emsim.datasets.storage.publication import PUBLICATION_KEYS, Publication
from emsim.phantoms.kinds import MATERIAL_KEYS
from emsim.scanners.instrument import SOLVED_KEYS
from emsim.scene.toml_files import KeyPath, format_key_path, validate_tables, write_toml
from emsim.simulation.expansion import expand_scene
from emsim.simulation.label_grid import LabelGrid, merge_label_grids
from emsim.simulation.labels import select_label_grid
from emsim.simulation.scene import Scene
from emsim.simulation.scene_references import resolve_references
from emsim.simulation.scene_summary import describe_value, format_repr, summarise_tables
from emsim.simulation.scene_tables import convert_to_tables, normalise_variables, store_design_classes

MAX_SAMPLE_COUNT = 10**8
RECIPE_KEYS = ("count", "seed", "design", "split", "group_by", *PUBLICATION_KEYS)
LICENCE_ALIAS = "license"
_PEER_COUNT, _PEER_COUNT_PER_EXTREME = 64, 4
_MAX_CHECKED_OPTION_COUNT = 64
CONSTANT_KEYS = ("solver", "frequencies", "labels", "field", "fields", "calibration")


class Split(Spec):
    """The fractions of the groups of samples in each split. They must add up to 1."""

    train: NonNegative = 0
    """The fraction for training."""
    validation: NonNegative = 0
    """The fraction for validation."""
    test: NonNegative = 0
    """The fraction for testing."""
    seed: NonNegativeInteger | None = None
    """The seed of the assignment of groups to splits. The default is the recipe's."""

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if abs(self.train + self.validation + self.test - 1) > 1e-6:
            raise InputError("train", "train, validation and test do not add up to 1", "Give fractions that do.")
        return self


class DrawnSample(NamedTuple):
    scene: Scene
    parameters: dict[str, Array]
    labels: dict[str, Array]
    """The labels that a generator gives, in addition to those of the scene."""


class Recipe(Publication):
    """A scene in which values may be distributions. It accepts the keys of a scene in addition to its own.

    Sample i depends only on the recipe, the seed and i.
    """

    count: Annotated[Count, Field(le=MAX_SAMPLE_COUNT)] | None = None
    """The number of samples. The default is the size of the grid of `values`, or 1 without such a grid."""
    seed: NonNegativeInteger = 0
    """The seed of all random draws."""
    design: Literal["random", "sobol", "sweep"] = "random"
    """The sampling method.

    "sobol" spreads the draws evenly, by a Sobol sequence for each cell of the grid of `values`. "sweep" visits that
    grid in order, and assigns no splits.
    """
    split: Split | None = None
    """The fractions for training, validation and testing. The default is 0.8, 0.1 and 0.1."""
    group_by: tuple[str, ...] | None = None
    """Varied keys, such as "phantom.path", or the names of drawn variables.

    Samples that agree in them share a split, and with [] only identical samples do. By default the samples are grouped
    by their anatomy.
    """
    scene_json: str
    """The scene's tables as JSON. The validator collects them, so this is not a key of a file."""

    is_root: ClassVar[bool] = True

    @model_validator(mode="wrap")
    @classmethod
    def _collect_scene_keys(cls, data: Any, handler: Any) -> Any:
        if isinstance(data, dict) and "scene_json" not in data:
            data = {"licence" if key == LICENCE_ALIAS else key: value for key, value in data.items()}
            valid_keys = [*RECIPE_KEYS, MEASUREMENT_KEY, *Scene.model_fields]
            for key in data.keys() - set(valid_keys):
                raise InputError(key, "unknown key", suggest_name(key, [*valid_keys, "sizes"]))
            scene_tables = convert_to_tables({key: value for key, value in data.items() if key not in RECIPE_KEYS})
            store_design_classes(scene_tables := resolve_references(scene_tables))
            data = evaluate_constant_keys({key: data[key] for key in RECIPE_KEYS if key in data}, cls, scene_tables)
            data["scene_json"] = to_json(transform_paths(scene_tables, make_absolute)).decode()
            if isinstance(data.get("group_by"), str):
                data["group_by"] = [data["group_by"]]
            if isinstance(keys := data.get("group_by"), list | tuple):
                names = {name: f"{VARIABLES_KEY}.{name}" for name in normalise_variables(scene_tables)}
                data["group_by"] = [names.get(str(key).lower(), key) for key in keys]
            if isinstance(data.get("design"), str):
                data["design"] = data["design"].lower()
        return handler(data)

    @cached_property
    def template(self) -> dict[str, Any]:
        return parse_template(json.loads(self.scene_json))

    @cached_property
    def envelope(self) -> InclusionEnvelope:
        return compute_envelope(self.template)

    @cached_property
    def applicability(self) -> Applicability:
        return Applicability(self.template, self.envelope)

    @cached_property
    def distributions(self) -> dict[str, Distribution]:
        """The distributions by key, sorted so that the order of a file's lines affects no draw."""
        return dict(
            sorted(
                (format_key_path(key_path), distribution)
                for key_path, distribution in iterate_distributions(self.template, ())
            )
        )

    @cached_property
    def key_paths(self) -> dict[str, KeyPath]:
        """The key path of each varied key."""
        return dict(
            sorted((format_key_path(key_path), key_path) for key_path, _ in iterate_distributions(self.template, ()))
        )

    @cached_property
    def _strides(self) -> dict[str, int]:
        """The stride of each list of `values` in the grid that those lists form.

        Each list starts at a scrambled offset for each combination of the earlier lists, so that in any part of the
        grid all of them vary and none is correlated with another.
        """
        lengths = {
            key: len(distribution.values) for key, distribution in self.distributions.items() if distribution.values
        }
        return {key: prod(list(lengths.values())[:position]) for position, key in enumerate(lengths)}

    @cached_property
    def _grid_size(self) -> int:
        return prod(len(self.distributions[key].options) for key in self._strides)

    @cached_property
    def _sobol_dimensions(self) -> dict[str, int]:
        """The Sobol dimension of each key. Seeds and measurement effects stay random, as even spacing gains nothing."""
        keys = [
            key
            for key, distribution in self.distributions.items()
            if not (distribution.values or distribution.stratified or isinstance(distribution, DerivedValue))
        ]
        keys = [key for key in keys if not is_seed(self.key_paths[key]) and self.key_paths[key][0] != MEASUREMENT_KEY]
        return {key: dimension for dimension, key in enumerate(keys)} if self.design == "sobol" else {}

    @property
    def sample_count(self) -> int:
        """The number of samples: `count`, or else the size of the grid of `values`."""
        return self.count or self._grid_size

    def to_tables(self) -> dict[str, Any]:
        """Return the resolved recipe as the tables of a TOML file."""
        recipe_tables = self.model_dump(mode="json", include=set(RECIPE_KEYS), exclude_none=True)
        return dict(json.loads(self.scene_json) | recipe_tables)

    def to_toml(self, path: str | Path | None = None) -> str:
        """Return the recipe as TOML, from which `load_recipe` reads an equal recipe.

        Args:
            path: A .toml file to write. The paths of input files are then relative to it.
        """
        return write_toml(self.to_tables(), path)

    def __eq__(self, other: object) -> bool:
        """The order of the keys in `scene_json` has no effect."""
        return isinstance(other, Recipe) and self.to_tables() == other.to_tables()

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_tables().get("solver")))

    def __repr__(self) -> str:
        return format_repr(type(self).__name__, self._summarise())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        drawn_values = {
            key: describe_value(distribution.model_dump(mode="json", exclude_none=True))
            for key, distribution in self.distributions.items()
            if not isinstance(distribution, DerivedValue)
        }
        return render_html_table(self._summarise() | ({"drawn": drawn_values} if drawn_values else {}), "Recipe")

    def _summarise(self) -> dict[str, Any]:
        return {"samples": self.sample_count, "seed": self.seed} | summarise_tables(json.loads(self.scene_json))

    def draw_value(self, index: int, key: str, copy_index: int = 0) -> tuple[Any, Array]:
        """Return the value that sample `index` draws for one varied key, and the array that stores it."""
        distribution = self.distributions[key]
        if isinstance(distribution, DerivedValue):
            value = fill_distributions(distribution, self.key_paths[key], 0, self.create_chooser(index))
            return value, np.array(value)
        if distribution.values:
            length, (cycle_index, cycle_offset) = len(distribution.values), divmod(index, self._strides[key])
            is_scrambled = cycle_offset and self.design != "sweep"
            start_option = int(draw_unit_uniform(0, cycle_offset, key) * length) if is_scrambled else 0
            return distribution.evaluate_quantile(((start_option + cycle_index + copy_index) % length + 0.5) / length)
        if distribution.stratified:
            cycle_index, cycle_offset = divmod(index, length := distribution.block_size)
            return distribution.evaluate_quantile(
                (draw_permutation(length, self.seed, cycle_index, f"{key}#{copy_index}")[cycle_offset] + 0.5) / length
            )
        if key in self._sobol_dimensions:
            # Each grid cell has its own sequence. A shared one would correlate with the index, and so with the classes.
            point_index, cell_index = divmod(index, self._grid_size)
            dimension = self._sobol_dimensions[key] + copy_index * len(self._sobol_dimensions)
            return distribution.evaluate_quantile(
                draw_sobol_coordinate(
                    point_index, dimension, draw_unit_uniform(self.seed, cell_index, f"{key}#{copy_index}")
                )
            )
        return distribution.evaluate_quantile(draw_unit_uniform(self.seed, index, f"{key}#{copy_index}"))

    def create_chooser(
        self, index: int, draws: dict[tuple[KeyPath, int], tuple[Any, Array]] | None = None
    ) -> ValueChooser:
        """Return the chooser of sample `index`. It records each value and its stored array in `draws`."""
        draws = {} if draws is None else draws

        def choose_value(key_path: KeyPath, copy_index: int, distribution: Distribution) -> Any:
            if (key_path, copy_index) not in draws:
                draws[key_path, copy_index] = self.draw_value(index, format_key_path(key_path), copy_index)
            return draws[key_path, copy_index][0]

        return choose_value

    def _draw_with_parameters[Built](
        self, index: int, build_spec: Callable[[ValueChooser], Built]
    ) -> tuple[Built, dict[str, Array]]:
        draws: dict[tuple[KeyPath, int], tuple[Any, Array]] = {}
        spec, parameters = build_spec(choose_value := self.create_chooser(index, draws)), {}
        for (key_path, copy_index), (_, stored_value) in list(draws.items()):
            if self.applicability.is_conditional(key_path, copy_index):
                stored_value = encode_optional(
                    stored_value, self.applicability.is_applicable(key_path, copy_index, choose_value)
                )
            parameters[".".join(map(str, (*key_path[:2], copy_index, *key_path[2:]) if copy_index else key_path))] = (
                stored_value
            )
        return spec, parameters

    def _build_scene(self, choose_value: ValueChooser) -> Scene:
        return validate_tables(Scene, build_sample_tables(self.template, self.envelope, choose_value))

    def _build_measurement(self, choose_value: ValueChooser) -> Measurement | None:
        if MEASUREMENT_KEY not in self.template:
            return None
        try:
            return validate_tables(
                Measurement, fill_distributions(self.template[MEASUREMENT_KEY], (MEASUREMENT_KEY,), 0, choose_value)
            )
        except EmsimError as error:
            raise InputError(f"{MEASUREMENT_KEY}.{error.location}", error.cause, error.remedy) from error

    def draw(self, index: int) -> tuple[Scene, dict[str, Array]]:
        """Return the scene of one sample, and its drawn values. A value that does not apply is NaN or an empty string.

        Args:
            index: The sample, counted from 0.
        """
        return self._draw_with_parameters(index, self._build_scene)

    def draw_sample(self, index: int) -> DrawnSample:
        return DrawnSample(*self.draw(index), {})

    def select_samples(self, indices: Iterable[int]) -> Self:
        """Return a recipe that a worker can unpickle, and that can draw the samples `indices`."""
        return self

    @cached_property
    def inclusion_keys(self) -> tuple[str, ...]:
        """The varied keys that affect only the inclusions, and not the background."""
        prefixes: list[KeyPath] = [("objects", index) for index in self.envelope.object_indices]
        prefixes += [("materials", name) for name in self.envelope.sampled_materials]

        def is_inclusion(key_path: KeyPath) -> bool:
            prefix = tuple(segment.lower() if isinstance(segment, str) else segment for segment in key_path[:2])
            return key_path[0] in ("tumours", "nodes") or prefix in prefixes

        return tuple(
            key for key in self.key_paths if (paths := self._list_scene_paths(key)) and all(map(is_inclusion, paths))
        )

    def _list_scene_paths(self, key: str) -> list[KeyPath]:
        """Return the key paths of the scene that a varied key affects: its own, or those that use the variable."""
        key_paths = self.applicability.variable_uses.get(self.key_paths[key], [self.key_paths[key]])
        return [key_path for key_path in key_paths if key_path[0] != MEASUREMENT_KEY]

    @cached_property
    def background_count(self) -> float:
        """The number of distinct backgrounds. It is infinite if any of their keys is drawn from a range."""
        background_distributions = (
            self.distributions[key]
            for key in self.distributions.keys() - self.inclusion_keys
            if self._list_scene_paths(key) and not isinstance(self.distributions[key], DerivedValue)
        )
        return prod(len(distribution.options) or np.inf for distribution in background_distributions)

    @property
    def shares_backgrounds(self) -> bool:
        """Whether samples share backgrounds. It ignores `count`, so a sample is equal in datasets of any size."""
        return bool(self.inclusion_keys) and self.background_count < np.inf

    def list_peer_scenes(self, index: int) -> list[Scene]:
        """Return the background of sample `index` with the inclusions of the first samples and of extreme materials."""

        def create_scene(peer_index: int, overrides: dict[str, Any]) -> Scene:
            def choose_value(key_path: KeyPath, copy_index: int, distribution: Distribution) -> Any:
                if (key := format_key_path(key_path)) in overrides:
                    return overrides[key]
                return self.draw_value(peer_index if key in self.inclusion_keys else index, key, copy_index)[0]

            return self._build_scene(choose_value)

        material_overrides = [
            {name: value for name, value in self._list_overrides(key, limit).items() if name in self.inclusion_keys}
            for key in self.inclusion_keys
            if MATERIAL_KEYS.intersection(self.key_paths[key])
            for limit in list_extremes(self.distributions[key])
        ]
        return [create_scene(peer_index, {}) for peer_index in range(_PEER_COUNT)] + [
            create_scene(peer_index, overrides)
            for overrides in material_overrides[:_PEER_COUNT]
            for peer_index in range(_PEER_COUNT_PER_EXTREME)
        ]

    @cached_property
    def solved_measurement_keys(self) -> list[str]:
        """The keys of [measurement] with which some samples are solved a second time."""
        tables = [table for table in list_options(self.template.get(MEASUREMENT_KEY)) if isinstance(table, dict)]
        return [key for key in SOLVED_KEYS if any(iterate_leaves([table.get(key) for table in tables]))]

    def draw_measurement(self, index: int) -> tuple[Measurement | None, dict[str, Array]]:
        """Return the measurement effects of sample `index`, and their drawn values."""
        return self._draw_with_parameters(index, self._build_measurement)

    def check_extremes(self) -> None:
        """Raise InputError if a limit of any range, or any option, gives an invalid scene."""
        for key, key_path in self.key_paths.items():
            if key_path[0] in CONSTANT_KEYS:
                raise InputError(key, "must be the same for every sample", "Make one dataset for each value.")
        if self.sample_count > MAX_SAMPLE_COUNT:
            raise InputError("count", f"the grid of values has over {MAX_SAMPLE_COUNT:,} samples", "Give a count.")
        if self.design == "sweep" and (self.split or self.group_by):
            key = "split" if self.split else "group_by"
            raise InputError(key, 'does not apply to design = "sweep", which has no splits', "Remove one of the two.")
        for key in self.group_by or ():
            if key not in self.distributions:
                raise InputError(
                    "group_by", f"'{key}' does not vary in this recipe", suggest_name(key, self.distributions)
                )
        self._check_limits(self.draw(0)[0], self._build_scene, self._build_measurement)

    def _check_limits(self, first_scene: Scene, *builders: Callable[[ValueChooser], object]) -> None:
        """Call each of `builders` with each limit or option of each distribution."""
        if measurement := self.draw_measurement(0)[0]:
            measurement.require_movable_sensors(first_scene.probes, first_scene.array)
            measurement.apply_temperature_error(first_scene, self.seed, 0)
        for key, distribution in self.distributions.items():
            for limit in distribution.list_limits()[:_MAX_CHECKED_OPTION_COUNT]:
                try:
                    for build_spec in builders:
                        build_spec(self._create_override_chooser(key, limit))
                except EmsimError as error:
                    remedy = "Bound it with within = [low, high]." if distribution.normal else error.remedy
                    raise InputError(error.location, error.cause, remedy) from error

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some top-level keys replaced.

        Args:
            changes: The new value of each key of the recipe or of its scene.
        """
        return self.model_validate(self.to_tables() | changes)

    def list_extreme_scenes(self, keys: Iterable[str]) -> list[Scene]:
        """Return sample 0, and sample 0 with each of `keys` at its limits or options. All tumours are absent."""
        scenes = [
            self._build_scene(self._create_override_chooser(key, limit))
            for key in keys
            for limit in self.distributions[key].list_limits()[:_MAX_CHECKED_OPTION_COUNT]
        ]
        return [
            scene.replace(tumours=[tumour.replace(present=False) for tumour in scene.tumours])
            for scene in (self.draw(0)[0], *scenes)
        ]

    def add_label_grid(self) -> Self:
        """Return the recipe with one label grid for all samples, which covers the extremes of the anatomy's keys."""
        first_scene = self.draw(0)[0]
        if not needs_label_grid(first_scene):
            return self
        size_independent_keys = ("seed", "density_class", "slice_mm")
        keys = [
            key
            for key, key_path in self.key_paths.items()
            if key_path[0] == ("phantom" if first_scene.phantom else "objects")
            if key_path[-1] not in size_independent_keys
        ]
        scenes = self.list_extreme_scenes(keys)
        if not first_scene.phantom:  # an object reaches furthest where several of its keys are at their limits
            scenes += map_valid_scenes(
                lambda index: self._build_scene(self._create_extreme_chooser(index)), range(_PEER_COUNT)
            )
        return self.replace(labels=compute_common_label_grid(scenes))

    def _create_extreme_chooser(self, index: int) -> ValueChooser:
        """Return a chooser that takes one of the limits or options of each key at random."""

        def choose_value(key_path: KeyPath, copy_index: int, distribution: Distribution) -> Any:
            limits = distribution.list_limits()
            return limits[int(draw_unit_uniform(0, index, format_key_path(key_path)) * len(limits))]

        return choose_value

    @cached_property
    def has_one_phantom_kind(self) -> bool:
        """Whether all samples have the same kind of phantom, and so the same seeded values."""
        phantoms = [table for table in list_options(self.template.get("phantom")) if isinstance(table, dict)]
        return len(collect_names([table.get("kind") for table in phantoms])) <= 1

    def list_input_files(self) -> list[Path]:
        """Return every file that any sample may read."""
        scenes = [self.draw(0)[0]]
        for key, distribution in self.distributions.items():
            if self.key_paths[key][-1] == "path" or any(
                isinstance(option, dict | list) for option in distribution.options
            ):
                scenes += [
                    self._build_scene(self._create_override_chooser(key, option)) for option in distribution.options
                ]
        return sorted({file for scene in scenes for file in scene.list_input_files()})

    def _create_override_chooser(self, key: str, value: Any) -> ValueChooser:
        """Return the chooser of sample 0, with `value` for `key`."""
        overrides = self._list_overrides(key, value)
        return lambda key_path, copy_index, _: (
            overrides[name]
            if (name := format_key_path(key_path)) in overrides
            else self.draw_value(0, name, copy_index)[0]
        )

    def _list_overrides(self, key: str, limit: Any) -> dict[str, Any]:
        """Return the drawn values, by key, that put `key` at one of its limits or options."""
        if isinstance(distribution := self.distributions[key], DerivedValue):
            return {f"{VARIABLES_KEY}.{name}": value for name, value in distribution.get_assignment(limit).items()}
        return {key: limit}


def needs_label_grid(scene: Scene) -> bool:
    """Return whether `scene` has label maps on a default grid, which may differ from that of other scenes."""
    return not scene.labels.size_mm if scene.labels else bool(scene.phantom)


def compute_common_label_grid(scenes: Iterable[Scene]) -> LabelGrid:
    """Return a grid that covers the default grid of each valid scene."""
    distinct_scenes = list(dict.fromkeys(scenes))
    grids = list(filter(None, map_valid_scenes(lambda scene: select_label_grid(expand_scene(scene)), distinct_scenes)))
    if not distinct_scenes[0].phantom and not any(grid.center_mm for grid in grids):
        # A grid around objects has a fixed cell count, so the small cells of a small scene are not a requirement.
        max_size_mm = max(grid.size_mm or () for grid in grids)
        grids = [grid for grid in grids if grid.size_mm == max_size_mm]
    return merge_label_grids(grids)


def map_valid_scenes[Item, Measure](evaluate: Callable[[Item], Measure], scenes: Iterable[Item]) -> list[Measure]:
    """Return `evaluate` of each valid scene. Raise the first error if no scene is valid.

    The error of an invalid scene is otherwise recorded when its sample is solved.
    """
    results, errors = [], []
    for scene in scenes:
        try:
            results.append(evaluate(scene))
        except EmsimError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return results
