"""Infers, from some samples of a generator, what a recipe states about all of its samples."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from emsim.core.errors import EmsimError, InputError
from emsim.core.spec import FrozenDict, Spec, Table
from emsim.datasets.recipes.generators.backgrounds import (
    GroupLevel,
    Peer,
    has_inclusions,
    identify_background,
    select_group_level,
)
from emsim.datasets.recipes.generators.functions import LOCATION, SampleGetter
from emsim.datasets.recipes.generators.inclusion_ranges import InclusionRanges
from emsim.datasets.recipes.generators.label_types import LabelType, infer_array_types, infer_label_types
from emsim.datasets.recipes.generators.object_roles import get_array_shape
from emsim.datasets.recipes.generators.records import (
    collect_voxel_arrays,
    compute_short_digest,
    create_record,
    describe_changes,
    encode_value,
)
from emsim.datasets.recipes.generators.sample import Sample
from emsim.datasets.recipes.recipe import CONSTANT_KEYS, compute_common_label_grid, needs_label_grid
from emsim.scene.voxels import Voxels
from emsim.simulation.label_grid import LabelGrid
from emsim.simulation.labels import PROPERTY_MAP_NAMES
from emsim.simulation.result_size import count_channels
from emsim.simulation.scene import Scene

FIRST_SAMPLE_COUNT = 64
_MIN_FIRST_SAMPLE_COUNT, _MAX_ARRAY_VALUE_COUNT = 8, 2**22  # a scene holds each value as a Python object
_LATER_INDEX_RATIO = 1.05  # of consecutive indices that are surveyed after the first samples
_MAX_DRAW_S = 1.0  # a slower generator is not called for indices beyond the count
_MIN_CONTAINED_FRACTION = 0.75
_MIN_SAMPLES_PER_BACKGROUND = 3  # a shared background costs a solve and an audit
_MAX_STORED_ARRAY_SIZE = 64**3  # a larger array would outweigh the signals, and may be a patient's volume
_MAX_PHANTOM_GRID_COUNT = 16
_GRID_MARGIN = 1.125

Samples = Mapping[int, Sample]


class Survey(Spec):
    """What all samples of a generator share. A dataset stores it, so that it stays the same when the count grows."""

    shared_json: str
    """The scene keys that have one value in all samples: at least `CONSTANT_KEYS`."""
    label_types: Table[str, LabelType] = FrozenDict()
    array_types: Table[str, LabelType] = FrozenDict()
    """The voxel arrays that are stored, by their key paths."""
    label_grid: LabelGrid | None = None
    """The common grid, if the scenes rely on their default grids."""
    inclusions: InclusionRanges = InclusionRanges()
    has_one_phantom_kind: bool = True
    background_count: int | None = None
    """The estimated number of distinct backgrounds, if samples share them."""
    peers: tuple[Peer, ...] = ()
    has_groups: bool = False
    """Whether the generator names groups."""
    group_level: GroupLevel = "scene"
    reserved_group: str | None = None
    """The group of the samples without inclusions, if all of those are identical. It lies in the first split."""

    @cached_property
    def shared_tables(self) -> dict[str, Any]:
        return dict(json.loads(self.shared_json))

    def complete_scene(self, scene: Scene) -> Scene:
        """Return `scene` with the inclusion bounds and the label grid that all samples share."""
        _require_constant_keys(self.shared_tables, scene)
        self.inclusions.require_slots(scene)
        changes = self.inclusions.compute_scene_changes(scene) | (
            {"labels": self.label_grid} if self.label_grid else {}
        )
        return scene.replace(**changes) if changes else scene


def _encode_keys(scene: Scene, keys: Iterable[str]) -> dict[str, Any]:
    return {key: encode_value(value) for key in keys if (value := getattr(scene, key))}


def _require_constant_keys(first_tables: Mapping[str, Any], scene: Scene) -> None:
    tables = _encode_keys(scene, CONSTANT_KEYS)
    for key in CONSTANT_KEYS:
        if tables.get(key) != first_tables.get(key):
            change = next(describe_changes(first_tables.get(key), tables.get(key), key), "they differ by rounding")
            raise InputError(key, f"must be the same for every sample, but {change}", "Make a dataset for each value.")


def _draw_valid_samples(get_sample: SampleGetter, indices: Iterable[int]) -> dict[int, Sample]:
    """The error of an invalid sample is recorded when that sample is solved."""
    samples = {}
    for index in indices:
        with suppress(EmsimError):
            samples[index] = get_sample(index)
    return samples


def _list_later_indices(first_count: int, sample_count: int) -> list[int]:
    """Return indices in geometric progression. The fewer samples are surveyed first, the wider the ratio."""
    indices, ratio = [first_count], _LATER_INDEX_RATIO ** (FIRST_SAMPLE_COUNT / first_count)
    while indices[-1] < sample_count:
        indices.append(int(indices[-1] * ratio))
    return indices[:-1]


def _list_scenes(samples: Samples) -> list[Scene]:
    return [sample.scene for sample in samples.values()]


def _is_representative(ranges: InclusionRanges, scenes: Sequence[Scene]) -> bool:
    flags = [ranges.contains_scene(scene) for scene in scenes if scene.tumours or ranges.rule.find_inclusions(scene)]
    return sum(flags) >= _MIN_CONTAINED_FRACTION * len(flags)


def _count_array_values(sample: Sample) -> int:
    """Return the number of values in the sample's labels and inline voxel arrays."""
    shapes = [get_array_shape(item) for item in sample.scene.objects if isinstance(item, Voxels)]
    return sum(map(prod, shapes)) + sum(label.size for label in sample.labels.values())


def _draw_first_samples(get_sample: SampleGetter, sample_count: int, first_count: int) -> dict[int, Sample]:
    """Return the first samples. Those beyond `sample_count` make the mesh the same in datasets of any size.

    They are omitted if the generator has none, is slow, or has inclusions or keys that change with the index.
    """
    start_time_s = time.perf_counter()
    samples = _draw_valid_samples(get_sample, range(min(sample_count, first_count)))
    if sample_count >= first_count or time.perf_counter() - start_time_s > _MAX_DRAW_S * sample_count:
        return samples
    with suppress(EmsimError):
        all_samples = samples | {sample_count: get_sample(sample_count)}
        all_samples |= _draw_valid_samples(get_sample, range(sample_count + 1, first_count))
        _require_consistent_samples(all_samples)
        scenes, half_count = _list_scenes(all_samples), first_count // 2
        half_ranges = InclusionRanges.from_scenes(scenes[:half_count], False)
        if len(scenes) > half_count and _is_representative(half_ranges, scenes[half_count:]):
            return all_samples
    return samples


def _require_consistent_samples(samples: Samples) -> None:
    first_scene = samples[0].scene
    first_tables = _encode_keys(first_scene, CONSTANT_KEYS)
    first_shape = (first_scene.view_count, *count_channels(first_scene))
    for index, sample in samples.items():
        try:
            _require_constant_keys(first_tables, sample.scene)
            if (shape := (sample.scene.view_count, *count_channels(sample.scene))) != first_shape:
                cause = f"has {shape} views, receivers and transmitters, but sample 0 has {first_shape}"
                raise InputError("the scene", cause, "Keep these numbers the same for all samples.")
        except EmsimError as error:
            raise error.prefix_location(f"sample {index}") from error
    label_names = infer_label_types({index: sample.labels for index, sample in samples.items()}).keys()
    if first_scene.labels and first_scene.labels.property_maps_ghz:
        for name in label_names & PROPERTY_MAP_NAMES:
            raise InputError(f"labels[{name!r}]", "has the name of a property map", "Give your label another name.")


def require_deterministic_generator(get_sample: SampleGetter) -> None:
    """Raise InputError if sample 0 is invalid, or differs when it is drawn again."""
    first, second = get_sample(0), get_sample(0)
    changes = list(describe_changes(*(json.loads(create_record(sample.scene)) for sample in (first, second))))
    changes += [
        f"the label {name!r} differs"
        for name, value in first.labels.items()
        if name not in second.labels or not np.array_equal(value, second.labels[name], equal_nan=value.dtype != object)
    ]
    for change in changes + ["the group differs"] * (first.group != second.group):
        remedy = "Draw from its argument rng, and not from a global random state, or give a list of samples."
        raise InputError(LOCATION, f"gives another sample when it is called again: {change}", remedy)


def survey_generator(get_sample: SampleGetter, sample_count: int, is_sequence: bool) -> Survey:
    """Survey the first samples, and later ones at geometric intervals. All samples of a sequence are checked."""
    affordable_count = _MAX_ARRAY_VALUE_COUNT // max(_count_array_values(get_sample(0)), 1)
    first_count = min(max(affordable_count, _MIN_FIRST_SAMPLE_COUNT), FIRST_SAMPLE_COUNT)
    first_samples = _draw_first_samples(get_sample, sample_count, first_count)
    later_samples = _draw_valid_samples(get_sample, _list_later_indices(first_count, sample_count))
    samples = first_samples | later_samples
    known_samples = _draw_valid_samples(get_sample, range(sample_count)) if is_sequence else samples
    _require_consistent_samples(known_samples)
    # The later samples affect the mesh only if they are unlike the first, so that it seldom depends on the count.
    scenes = _list_scenes(first_samples)
    ranges = InclusionRanges.from_scenes(scenes, is_sequence)
    has_slots = all(map(ranges.has_slots_for, _list_scenes(known_samples)))
    if not (has_slots and _is_representative(ranges, _list_scenes(later_samples))):
        samples, scenes = known_samples, _list_scenes(known_samples)
        ranges = InclusionRanges.from_scenes(scenes, is_sequence)
    survey = Survey(shared_json=json.dumps(_collect_shared_tables(_list_scenes(known_samples))), inclusions=ranges)
    completed_scenes = {index: survey.complete_scene(sample.scene) for index, sample in samples.items()}
    backgrounds = {index: identify_background(scene) for index, scene in completed_scenes.items()}
    distinct_scenes = {backgrounds[index]: scene for index, scene in reversed(completed_scenes.items())}
    inclusion_scenes = [scene for scene in completed_scenes.values() if has_inclusions(scene)]
    background_count = _estimate_background_count(backgrounds, sample_count) if inclusion_scenes else None
    healthy_records = {
        create_record(samples[index].scene)
        for index, scene in completed_scenes.items()
        if inclusion_scenes and len(distinct_scenes) == 1 and not has_inclusions(scene)
    }
    grid_scenes = [distinct_scenes[key] for key in dict.fromkeys(backgrounds[index] for index in first_samples)]
    if is_sequence and needs_label_grid(scenes[0]) and not scenes[0].phantom and len(distinct_scenes) > 1:
        grid_scenes = list(map(survey.complete_scene, _list_scenes(known_samples)))
    peer_scenes = (
        list(completed_scenes.values())[: len(scenes)] if background_count and scenes[0].dimensions == 3 else []
    )
    peers = list(dict.fromkeys(Peer.from_scene(scene) for scene in peer_scenes if has_inclusions(scene)))
    return survey.replace(
        label_types=infer_label_types({index: sample.labels for index, sample in known_samples.items()}),
        array_types=infer_array_types(map(collect_voxel_arrays, _list_scenes(samples)), _MAX_STORED_ARRAY_SIZE),
        label_grid=_select_label_grid(grid_scenes, is_sequence),
        has_one_phantom_kind=len({type(sample.scene.phantom) for sample in known_samples.values()}) == 1,
        background_count=background_count,
        peers=peers[:FIRST_SAMPLE_COUNT],
        has_groups=any(sample.group is not None for sample in known_samples.values()),
        group_level=select_group_level(list(distinct_scenes.values())),
        reserved_group=compute_short_digest(healthy_records.pop()) if len(healthy_records) == 1 else None,
    )


def _collect_shared_tables(scenes: Sequence[Scene]) -> dict[str, Any]:
    """Return the constant keys, and the keys that describe the set-up if all `scenes` agree in them."""
    first_scene = scenes[0]
    keys = [
        key
        for key in ("description", "accuracy", "background", "probes", "array", "antennas", "ports")
        if all(getattr(scene, key) == getattr(first_scene, key) for scene in scenes)
    ]
    tables = {key: value for key, value in _encode_keys(first_scene, keys).items() if '"path"' not in json.dumps(value)}
    name = first_scene.background
    if (material := first_scene.materials.get(name)) and all(scene.materials.get(name) == material for scene in scenes):
        tables["materials"] = {name: encode_value(material)}
    return _encode_keys(first_scene, CONSTANT_KEYS) | tables


def _estimate_background_count(backgrounds: Mapping[int, str], sample_count: int) -> int | None:
    """Return the number of distinct backgrounds, or None if too few samples share each.

    A background that recurs at a distant index implies a finite set of them. Otherwise they come in consecutive blocks.
    """
    indices_by_background = defaultdict(list)
    for index, background in backgrounds.items():
        indices_by_background[background].append(index)
    if any(indices[-1] - indices[0] >= 2 * len(indices) for indices in indices_by_background.values()):
        return len(indices_by_background)
    block_size = max(map(len, indices_by_background.values()))
    if block_size < min(_MIN_SAMPLES_PER_BACKGROUND, len(backgrounds)):
        return None
    return -(-sample_count // block_size) if len(indices_by_background) > 1 else 1


def _select_label_grid(scenes: Sequence[Scene], is_exhaustive: bool) -> LabelGrid | None:
    """Return a grid for all samples, from `scenes` with distinct backgrounds, or None if they give their own."""
    if not needs_label_grid(scenes[0]):
        return None
    if scenes[0].phantom:  # its default grid is the same for every seed, and building it can take seconds
        scenes_by_phantom = {
            compute_short_digest((encode_value(scene.phantom) or {}) | {"seed": 0}): scene for scene in scenes
        }
        return compute_common_label_grid(list(scenes_by_phantom.values())[:_MAX_PHANTOM_GRID_COUNT])
    grid = compute_common_label_grid(scenes)
    if is_exhaustive or not grid.size_mm or not grid.shape or grid.center_mm or len(scenes) == 1:
        return grid
    shape = np.minimum(np.round(_GRID_MARGIN * np.array(grid.shape)), 1024).astype(int)
    return grid.replace(size_mm=(shape * np.divide(grid.size_mm, grid.shape)).tolist(), shape=shape.tolist())
