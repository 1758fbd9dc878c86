"""Kernel regression from the change that a tumour makes to a scan, to the tumour's position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import qmc

from emsim.core.constants import Array, Complexes, Floats, Integers
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.studies.sim_to_real.ring_fields import BEARING_COUNT, RingFields

TUMOUR_RADII_MM = (2.5, 4, 5.5, 7, 8.5, 10, 11.5, 13)
SHARPNESSES = (5, 10, 20, 40, 80, 160, 320)
"""The candidates for β in the weights exp(β · similarity)."""
_SKIN_CLEARANCE_MM = 1
_MIN_EXPONENT = -60  # smaller weights would be subnormal, which is slow


def simulate_tumours(
    fields: RingFields, positions_mm: Floats, channels: Integers, draw_count: int, rng: np.random.Generator
) -> tuple[Floats, Complexes]:
    """Return the centres in mm and ΔS (tumour, frequency, channel) of spheres that lie uniformly in the phantom.

    Each of `draw_count` draws gives a radius, a height and a distance ρ from the axis. Of its rotations about the axis,
    a number in proportion to ρ is kept.
    """
    phantom = fields.scene.phantom
    interior_radius_mm = phantom.radius_mm - phantom.skin_mm - _SKIN_CLEARANCE_MM  # type: ignore[union-attr]
    antennas, centres_mm, signals = fields.locate_antennas(positions_mm), [], []
    for size_variate, distance_variate, angle_variate in qmc.Halton(3, rng=rng).random(draw_count):
        radius_mm = TUMOUR_RADII_MM[int(size_variate * len(TUMOUR_RADII_MM))]
        distance_mm = (interior_radius_mm - radius_mm) * np.sqrt(distance_variate)
        axis_distance_mm, height_mm = distance_mm * np.array(
            [np.cos(np.pi / 2 * angle_variate), np.sin(np.pi / 2 * angle_variate)]
        )
        step_count = int(BEARING_COUNT * axis_distance_mm / interior_radius_mm + rng.uniform())
        if height_mm < radius_mm or not step_count:
            continue
        steps = ((np.arange(step_count) + rng.uniform()) * BEARING_COUNT / step_count).astype(int)
        bearing_rad = rng.uniform(0, 2 * np.pi / BEARING_COUNT)
        center_mm = np.array(
            [axis_distance_mm * np.cos(bearing_rad), axis_distance_mm * np.sin(bearing_rad), height_mm]
        )
        tumour = BUILT_IN_MATERIALS["tumour"]
        rotated_centres_mm, changes = fields.compute_tumour_signals(center_mm, radius_mm, tumour, steps, antennas)
        centres_mm.append(rotated_centres_mm)
        signals.append(changes[..., channels[:, 0], channels[:, 1]])
    return np.concatenate(centres_mm), np.concatenate(signals)


def subtract_orbit_means(changes: Complexes, orbits: Sequence[Integers]) -> Complexes:
    """Remove the part of `changes` (..., channel) that a rotation leaves unchanged, and a pair of scans so hides."""
    projection = np.eye(changes.shape[-1], dtype=np.complex64)
    for orbit in orbits:
        projection[np.ix_(orbit, orbit)] -= 1 / len(orbit)
    return np.asarray((changes.reshape(-1, len(projection)) @ projection).reshape(changes.shape))


@dataclass(frozen=True, eq=False)
class RingMatches:
    """The agreement of some scans x with simulated tumours t, on each ring r of antennas."""

    correlations: Array
    """ρ_r = |x_r^H t_r| / (|x_r| |t_r|), with the axes (ring, scan, tumour)."""
    scan_norms: Array
    """|x_r| / |x|, with the axes (ring, scan)."""
    tumour_norms: Array
    """|t_r| / |t|, with the axes (ring, tumour)."""
    channel_shares: Floats
    """The fraction of the channels that lies on each ring."""
    centres_mm: Floats

    @classmethod
    def compare_features(cls, scans: Complexes, tumours: Complexes, centres_mm: Floats, rings: Integers) -> Self:
        """Compare features with the axes (item, frequency, channel). `rings` gives the ring of each channel."""
        counts, tiny = np.bincount(rings), np.finfo(np.float32).tiny
        correlations, norms = [], []
        for ring in range(len(counts)):
            x, t = (np.compress(rings == ring, item, -1).reshape(len(item), -1) for item in (scans, tumours))
            norms.append([np.maximum(np.linalg.norm(item.view(np.float32), axis=1), tiny) for item in (x, t)])
            correlations.append(np.abs(x.conj() @ t.T) / norms[-1][0][:, None] / norms[-1][1])
        scan_norms, tumour_norms = (
            np.array(item) / np.hypot.reduce(np.array(item)) for item in zip(*norms, strict=True)
        )
        return cls(np.array(correlations), scan_norms, tumour_norms, counts / counts.sum(), centres_mm)

    @classmethod
    def join_tumours(cls, blocks: Sequence[Self]) -> Self:
        return replace(
            blocks[0],
            correlations=np.concatenate([block.correlations for block in blocks], axis=2),
            tumour_norms=np.hstack([block.tumour_norms for block in blocks]),
            centres_mm=np.concatenate([block.centres_mm for block in blocks]),
        )

    def select_scans(self, rows: Array | slice) -> Self:
        return replace(self, correlations=self.correlations[:, rows], scan_norms=self.scan_norms[:, rows])

    def compute_similarities(self, has_free_gains: bool) -> Array:
        """Return the kernel (scan, tumour), in which each ring has a free phase, because its contact differs.

        It is (Σ_r |x_r^H t_r|)² / (|x|² |t|²). With `has_free_gains`, the rings' relative levels are ignored too, and
        it is the mean of ρ_r² over the channels.
        """
        if has_free_gains:
            shares = self.channel_shares.astype(np.float32)
            return np.asarray(np.einsum("r,rst,rst->st", shares, self.correlations, self.correlations))
        return np.asarray(np.einsum("rst,rs,rt->st", self.correlations, self.scan_norms, self.tumour_norms) ** 2)


def predict_positions_mm(similarities: Array, centres_mm: Floats, sharpness: float) -> Floats:
    """Return the mean of the simulated centres with the weights exp(`sharpness` · similarity)."""
    exponents = np.float32(sharpness) * (similarities - similarities.max(axis=1, keepdims=True))
    weights = np.exp(np.maximum(exponents, _MIN_EXPONENT))
    return np.asarray(weights @ centres_mm.astype(np.float32) / weights.sum(axis=1, keepdims=True), float)
