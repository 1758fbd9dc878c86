"""The multiple scattering between the antennas of each view and a body.

In the symbols of `antenna_model`, with all antennas of a view in one block system,

    x = t + C (G + B) x        S = S_isolated - tᵀ (G + B) x / 4

Column p of x holds the modes' amplitudes while port p is driven. G holds the reactions between the modes of different
antennas through the background, and B the change that the body makes to the reactions between all modes. A layered
wall counts as part of the background, and adds its reflections to G.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from emsim.acceleration.equivalent_sources.antenna_model import AntennaModel
from emsim.acceleration.equivalent_sources.dipoles import FieldSamples, Medium
from emsim.acceleration.equivalent_sources.wall_fields import WallFields
from emsim.core.constants import Complexes, Floats
from emsim.geometry.pose import Pose

Memoiser = Callable[[Hashable, Callable[[], Complexes]], Complexes]
"""Returns the cached value of a key, or else computes it."""

_POSE_DECIMALS = 7


@dataclass(frozen=True, eq=False)
class PlacedModel:
    """An antenna's model at one pose."""

    model: AntennaModel
    pose: Pose

    @property
    def mode_count(self) -> int:
        return int(self.model.modes.shape[2])

    @property
    def world_nodes_mm(self) -> Floats:
        return np.asarray(self.pose.origin + self.model.nodes_mm @ self.pose.axes.T)


@dataclass(frozen=True, eq=False)
class ViewSolution:
    amplitudes: Complexes
    """x, as (frequency, mode, port)."""
    s_change: Complexes
    """S - S_isolated."""
    scattering_effect: float
    """The relative change that C makes to the transmissions or, if that is larger, to the response of a body."""
    residuals: Floats
    """For each port, the fraction ρ of its field on a body for which that body has not been solved."""


@dataclass(frozen=True, eq=False)
class Scanner:
    """The distinct placed antennas of all views, and for each view the indices of its own."""

    medium: Medium
    antennas: Sequence[PlacedModel]
    views: Sequence[Sequence[int]]
    memoise: Memoiser
    wall_fields: WallFields | None = None
    """If it is set, the background includes a layered wall."""

    def radiate_modes(self, index: int, samples: FieldSamples, amplitudes: Complexes | None = None) -> Complexes:
        """Return E as (frequency, sample, column), of each mode of one antenna or of each column of `amplitudes`."""
        model, pose = self.antennas[index].model, self.antennas[index].pose
        moments = model.modes if amplitudes is None else model.modes @ amplitudes
        if self.wall_fields:
            return self.wall_fields.radiate_moments(samples, pose, model.nodes_mm, moments)
        return self.medium.radiate_moments(samples.transform_to_local(pose), model.nodes_mm, moments)

    def get_mode_slices(self, view: int) -> dict[int, slice]:
        """Return, for each antenna of `view`, its rows in the view's matrices."""
        stops = np.cumsum([self.antennas[index].mode_count for index in self.views[view]]).tolist()
        return dict(zip(self.views[view], map(slice, [0, *stops], stops), strict=False))

    def get_port_modes(self, view: int) -> Complexes:
        return stack_diagonally([self.antennas[index].model.port_modes for index in self.views[view]])

    def get_isolated_s(self, view: int) -> Complexes:
        return stack_diagonally([self.antennas[index].model.s for index in self.views[view]])

    def solve_view(self, view: int, body_reactions: Complexes | float = 0.0) -> ViewSolution:
        """Solve the module's equations, in which B is `body_reactions`."""
        port_modes, reactions = self.get_port_modes(view), self._build_couplings(view) + body_reactions
        scattering = stack_diagonally([self.antennas[index].model.scattering for index in self.views[view]])
        amplitudes = np.linalg.solve(np.eye(reactions.shape[1]) - scattering @ reactions, port_modes)
        received_waves = -port_modes.mT @ reactions / 4
        s_change, is_transmission = received_waves @ amplitudes, 1 - np.eye(port_modes.shape[2])
        scattered_norm = np.linalg.norm(received_waves @ (amplitudes - port_modes) * is_transmission)
        effect = float(scattered_norm / (np.linalg.norm(s_change * is_transmission) or 1))
        return ViewSolution(amplitudes, s_change, effect, np.zeros(port_modes.shape[2]))

    def solve_empty_views(self) -> list[ViewSolution]:
        return [self.solve_view(view) for view in range(len(self.views))]

    def _build_couplings(self, view: int) -> Complexes:
        slices = list(self.get_mode_slices(view).items())
        couplings = np.zeros((len(self.medium.wavenumbers), *[slices[-1][1].stop] * 2), complex)
        for position, (source_index, columns) in enumerate(slices):
            for target_index, rows in slices[: position + 1]:
                source, target = self.antennas[source_index], self.antennas[target_index]
                pose, block = compute_relative_pose(source.pose, target.pose), couplings[:, rows, columns]
                key = source.model.key, target.model.key, pose.origin.tobytes(), pose.axes.tobytes()
                if source_index != target_index:
                    block += self.memoise(key, partial(self._compute_coupling, source.model, target.model, pose))
                if self.wall_fields:
                    block += _get_wall_coupling(self.wall_fields, source, target, key)
                couplings[:, columns, rows] = block.mT
        return couplings

    def _compute_coupling(self, source: AntennaModel, target: AntennaModel, target_pose: Pose) -> Complexes:
        samples = FieldSamples.from_points(target.nodes_mm).transform_to_world(target_pose)
        return np.asarray(target.modes.mT @ self.medium.radiate_moments(samples, source.nodes_mm, source.modes))


def _get_wall_coupling(fields: WallFields, source: PlacedModel, target: PlacedModel, pair_key: Hashable) -> Complexes:
    """Return the reactions by way of the wall. Congruent pairs at the same height and tilt share them."""
    pose = compute_relative_pose(fields.wall.pose, source.pose)
    if (key := (pair_key, pose.origin[2], pose.axes[2].tobytes())) not in fields.couplings:
        samples = FieldSamples.from_points(target.model.nodes_mm).transform_to_world(target.pose)
        values = fields.radiate_moments(samples, source.pose, source.model.nodes_mm, source.model.modes, True)
        fields.couplings[key] = target.model.modes.mT @ values
    return fields.couplings[key]


def compute_relative_pose(frame: Pose, pose: Pose) -> Pose:
    """Return `pose` in the coordinates of `frame`, rounded so that congruent pairs of antennas give equal values."""
    origin, axes = (pose.origin - frame.origin) @ frame.axes, frame.axes.T @ pose.axes
    return Pose(origin.round(_POSE_DECIMALS) + 0.0, axes.round(_POSE_DECIMALS) + 0.0)


def stack_diagonally(blocks: Sequence[Complexes]) -> Complexes:
    """Return the block-diagonal matrix of `blocks`, at each frequency of their first axis."""
    offsets = np.cumsum([(0, 0), *(block.shape[1:] for block in blocks)], axis=0)
    matrix = np.zeros((len(blocks[0]), *offsets[-1]), complex)
    for block, (row, column) in zip(blocks, offsets, strict=False):
        matrix[:, row : row + block.shape[1], column : column + block.shape[2]] = block
    return matrix


def compute_column_norms(values: Complexes) -> Floats:
    """Return the 2-norm of each column over all frequencies and rows."""
    return np.asarray(np.linalg.norm(values, axis=(0, 1)).clip(1e-300))
