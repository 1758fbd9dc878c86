"""A recipe whose scenes come from a generator. Generation, sizing and verification treat it as any other recipe."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import SkipValidation

from emsim.core.constants import Array
from emsim.core.errors import EmsimError, InputError
from emsim.datasets.recipes.generators.backgrounds import identify_anatomy, identify_background
from emsim.datasets.recipes.generators.functions import DrawnSamples, SampleGetter
from emsim.datasets.recipes.generators.label_types import convert_arrays, convert_labels
from emsim.datasets.recipes.generators.records import (
    collect_voxel_arrays,
    compute_short_digest,
    create_record,
    encode_value,
)
from emsim.datasets.recipes.generators.sample import Sample
from emsim.datasets.recipes.generators.survey import Survey
from emsim.datasets.recipes.recipe import DrawnSample, Recipe
from emsim.datasets.storage.generated import GENERATOR_KEY, GROUP_PARAMETER, SCENE_PARAMETER
from emsim.scene.toml_files import validate_tables
from emsim.simulation.scene import Scene

_MAX_SIZED_SAMPLE_COUNT = 24
_REFERENCE_SAMPLE_COUNT = 8


class GeneratorRecipe(Recipe):
    """Its template holds only the solver and the measurement effects."""

    survey: Survey
    get_sample: SkipValidation[SampleGetter]
    remote_getter: SkipValidation[SampleGetter | None] = None
    """The form of `get_sample` that the workers can call. Without it, the client draws the samples."""

    @classmethod
    def from_tables(
        cls, tables: Mapping[str, Any], survey: Survey, get_sample: SampleGetter, remote_getter: SampleGetter | None
    ) -> Self:
        """`tables` holds the keys of a recipe that are not those of a scene."""
        recipe = validate_tables(Recipe, {**tables, "solver": survey.shared_tables["solver"]})
        if recipe.group_by is not None or recipe.design == "sobol":
            key = "design" if recipe.group_by is None else "group_by"
            raise InputError(key, "does not apply to a generator", "Draw from rng, and set the group of each Sample.")
        values = {name: getattr(recipe, name) for name in Recipe.model_fields}
        return cls(**values, survey=survey, get_sample=get_sample, remote_getter=remote_getter)

    def __repr__(self) -> str:
        return f"GeneratorRecipe(count={self.sample_count}, seed={self.seed})"

    def replace(self, **changes: Any) -> Self:
        return self.from_tables(super().to_tables() | changes, self.survey, self.get_sample, self.remote_getter)

    def to_tables(self) -> dict[str, Any]:
        survey_tables = encode_value(self.survey)
        survey_tables["shared_keys"] = list(json.loads(survey_tables.pop("shared_json")))
        return self.survey.shared_tables | super().to_tables() | {GENERATOR_KEY: survey_tables}

    def describe_sample(self, sample: Sample) -> tuple[str, dict[str, Array]]:
        """Return the record of the scene and the labels, which determine the sample's row apart from its group."""
        return create_record(sample.scene), convert_labels(sample.labels, self.survey.label_types)

    def identify_group(self, sample: Sample, record: str, completed_scene: Scene | None = None) -> str:
        """Return the sample's own group, or else a digest of its anatomy or of its whole scene."""
        if sample.group is not None:
            return str(sample.group)
        if self.survey.group_level == "scene":
            return compute_short_digest(record)
        return identify_anatomy(completed_scene or self.survey.complete_scene(sample.scene), self.survey.group_level)

    def draw(self, index: int) -> tuple[Scene, dict[str, Array]]:
        return self.survey.complete_scene(self.get_sample(index).scene), {}

    def draw_sample(self, index: int) -> DrawnSample:
        sample = self.get_sample(index)
        scene, (record, labels) = self.survey.complete_scene(sample.scene), self.describe_sample(sample)
        group = self.identify_group(sample, record, scene)
        parameters = {SCENE_PARAMETER: np.array(record, object), GROUP_PARAMETER: np.array(group, object)}
        arrays = convert_arrays(collect_voxel_arrays(scene), self.survey.array_types) if self.survey.array_types else {}
        return DrawnSample(scene, parameters | arrays, labels)

    def _list_reference_indices(self) -> range:
        """Return the samples that a 3D method may draw on any worker, for the set-up that all samples share."""
        return range(_REFERENCE_SAMPLE_COUNT if self.survey.shared_tables["solver"] == "fdtd" else 0)

    def select_samples(self, indices: Iterable[int]) -> Self:
        get_sample = self.remote_getter or DrawnSamples.draw_samples(
            self.get_sample, {*self._list_reference_indices(), *indices}
        )
        values = {name: getattr(self, name) for name in (*Recipe.model_fields, "survey")}
        return self.model_construct(**values, get_sample=get_sample)

    @cached_property
    def background_count(self) -> float:
        return self.survey.background_count or inf

    @property
    def shares_backgrounds(self) -> bool:
        return bool(self.survey.background_count)

    @cached_property
    def has_one_phantom_kind(self) -> bool:
        return self.survey.has_one_phantom_kind

    def list_peer_scenes(self, index: int) -> list[Scene]:
        scene = self.draw(index)[0]
        return [peer_scene for peer in self.survey.peers if (peer_scene := peer.replace_inclusions(scene))]

    def list_extreme_scenes(self, keys: Iterable[str]) -> list[Scene]:
        """Return sample 0, and the other distinct backgrounds among samples that are spread over the dataset."""
        scenes = {identify_background(scene := self.draw(0)[0]): scene}
        for index in np.unique(np.linspace(0, self.sample_count - 1, _MAX_SIZED_SAMPLE_COUNT, dtype=int))[1:]:
            with suppress(EmsimError):
                scenes.setdefault(identify_background(scene := self.draw(int(index))[0]), scene)
        return list(scenes.values())

    def check_extremes(self) -> None:
        """Raise InputError if sample 0 or the measurement effects are invalid."""
        self._check_limits(self.draw_sample(0).scene, self._build_measurement)

    def add_label_grid(self) -> Self:
        return self

    def list_input_files(self) -> list[Path]:
        """The record of each sample holds the hashes of its files instead."""
        return []


def read_survey(tables: Mapping[str, Any]) -> Survey:
    """Return the survey in the result of `GeneratorRecipe.to_tables`."""
    survey_tables = dict(tables[GENERATOR_KEY])
    shared_json = json.dumps({key: tables.get(key) for key in survey_tables.pop("shared_keys", ())})
    return validate_tables(Survey, survey_tables | {"shared_json": shared_json})
