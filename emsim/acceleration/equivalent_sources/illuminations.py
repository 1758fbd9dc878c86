"""The illuminations for which a body is solved, and the body's reaction matrix B from their responses.

The illuminations are the columns U of mode amplitudes, and their responses are Y = B U. Π is the pseudo-inverse of U,
in the norm of the field on the body's surface. B is symmetric, so

    B ≈ Y Π + Πᵀ Yᵀ - Πᵀ Uᵀ Y Π

is exact except between two currents that are both outside the span of U. If a fraction ρ of the antennas' currents
lies outside that span, the error is therefore of order ρ².
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from emsim.acceleration.equivalent_sources.dipoles import FieldSamples
from emsim.acceleration.equivalent_sources.scanner import Scanner, ViewSolution, compute_column_norms
from emsim.core.constants import Complexes, Floats

ModeValues = dict[int, Complexes]
"""By antenna index, a value for each of its modes: (frequency, mode)."""

_MAX_COMPRESSED_FRACTION = 0.8  # of the illuminations, above which they are not combined
_COMPRESSION_RESIDUAL = 0.02  # ρ, between two ports whose fields on the body overlap fully
_SURFACE_POINT_COUNT = 200
_RANK_TOLERANCE = 1e-3  # the sources are synthesised to this accuracy


@dataclass(frozen=True, eq=False)
class Illumination:
    amplitudes: ModeValues
    receivers: Sequence[int]
    """The antennas at which its response is needed."""
    surface_fields: Complexes
    """Its incident field at the samples of the body's surface: (frequency, sample)."""


@dataclass(frozen=True, eq=False)
class IlluminationBasis:
    """Creates illuminations from the currents of a scanner's views, and solves the views from their responses."""

    scanner: Scanner
    surface: FieldSamples

    def create_illuminations(self, amplitudes_by_view: Sequence[Complexes]) -> list[Illumination]:
        """Return an illumination for each distinct port whose column in `amplitudes_by_view` is not zero.

        A port that several views share takes the mean over those views, and only its own antenna's currents.
        """
        scanner, columns = self.scanner, dict[tuple[int, int], ModeValues]()
        view_counts = Counter(index for view in scanner.views for index in view)
        for view, amplitudes in enumerate(amplitudes_by_view):
            slices = scanner.get_mode_slices(view)
            for column, port in enumerate(self._list_ports(view)):
                if not amplitudes[..., column].any():
                    continue
                values = columns.setdefault(port, {})
                for index in slices if view_counts[port[0]] == 1 else port[:1]:
                    values[index] = values.get(index, 0) + amplitudes[:, slices[index], column] / view_counts[port[0]]
        fields = np.zeros((len(columns), len(scanner.medium.wavenumbers), len(self.surface)), complex)
        for index in range(len(scanner.antennas)):
            if rows := [row for row, values in enumerate(columns.values()) if index in values]:
                amplitudes = np.stack([values[index] for values in columns.values() if index in values], axis=-1)
                fields[rows] += np.moveaxis(scanner.radiate_modes(index, self.surface, amplitudes), 2, 0)
        return [
            Illumination(values, sorted({n for view in scanner.views if port[0] in view for n in view}), port_fields)
            for (port, values), port_fields in zip(columns.items(), fields, strict=True)
        ]

    def _list_ports(self, view: int) -> list[tuple[int, int]]:
        """Return the antenna and its own port index, for each port of `view`."""
        scanner = self.scanner
        return [(n, port) for n in scanner.views[view] for port in range(scanner.antennas[n].model.s.shape[1])]

    def compress_illuminations(self, illuminations: list[Illumination]) -> list[Illumination] | None:
        """Return fewer combinations of `illuminations` that span their fields on the body, if there are such."""
        fields = np.stack([item.surface_fields for item in illuminations], axis=-1)
        if (all_weights := choose_combinations(fields)) is None:
            return None
        combinations = []
        for weights in all_weights:
            amplitudes: ModeValues = {}
            for weight, illumination in zip(weights, illuminations, strict=True):
                for index, values in illumination.amplitudes.items():
                    amplitudes[index] = amplitudes.get(index, 0) + weight * values
            combinations.append(Illumination(amplitudes, range(len(self.scanner.antennas)), fields @ weights))
        return combinations

    def solve_view(
        self, view: int, illuminations: Sequence[Illumination], responses: Sequence[ModeValues]
    ) -> ViewSolution:
        """Solve `view` with the body whose `responses` to the `illuminations` are given."""
        scanner, antennas = self.scanner, self.scanner.views[view]
        # The illuminations must have responses at the view's antennas, and at each other's.
        pairs = [pair for pair in zip(illuminations, responses, strict=True) if pair[1].keys() >= set(antennas)]
        pairs = [
            pair
            for pair in pairs
            if pair[0].amplitudes.keys() <= set(antennas) or len(pair[1]) == len(scanner.antennas)
        ]
        common_receivers = set.intersection(*(set(response) for _, response in pairs))
        pairs = [pair for pair in pairs if pair[0].amplitudes.keys() <= common_receivers]
        reactions = np.zeros((len(scanner.medium.wavenumbers), len(pairs), len(pairs)), complex)
        for index in sorted(common_receivers):
            if rows := [row for row, (item, _) in enumerate(pairs) if index in item.amplitudes]:
                amplitudes = np.stack([pairs[row][0].amplitudes[index] for row in rows], axis=1)
                reactions[:, rows] += amplitudes @ np.stack([response[index] for _, response in pairs], axis=-1)
        view_responses = np.stack([np.hstack([response[n] for n in antennas]) for _, response in pairs], axis=-1)
        mode_fields = np.concatenate([scanner.radiate_modes(index, self.surface) for index in antennas], axis=2).astype(
            complex
        )
        basis_fields = np.stack([item.surface_fields for item, _ in pairs], axis=-1)
        norms = np.linalg.norm(basis_fields, axis=1, keepdims=True).clip(1e-300)
        projector = np.linalg.pinv(basis_fields / norms, rtol=_RANK_TOLERANCE) @ mode_fields / norms.mT
        half_reactions = (view_responses - projector.mT @ reactions / 2) @ projector
        solution = scanner.solve_view(view, half_reactions + half_reactions.mT)

        total_fields = mode_fields @ solution.amplitudes
        total_norms = compute_column_norms(total_fields)
        scattered_fields = total_fields - mode_fields @ scanner.get_port_modes(view)
        field_effect = 2 * (compute_column_norms(scattered_fields) / total_norms).max()  # on transmitting and receiving
        return replace(
            solution,
            scattering_effect=max(float(field_effect), solution.scattering_effect),
            residuals=compute_column_norms(total_fields - basis_fields @ projector @ solution.amplitudes) / total_norms,
        )


def choose_combinations(fields: Complexes) -> Floats | None:
    """Return the weights (combination, port) that span `fields` (frequency, sample, port), or None if few are saved.

    They are the leading eigenvectors of the fields' Gram matrix, summed over the frequencies. They are real and the
    same at every frequency, so their waveforms stay short.
    """
    port_scales = 1 / compute_column_norms(fields)
    unit_fields = fields / np.linalg.norm(fields, axis=1, keepdims=True).clip(1e-300)
    # A transmission between antennas that light different parts of the body is weak, and needs a smaller residual.
    overlap = float((np.abs(unit_fields).mT @ np.abs(unit_fields)).min())
    coordinates = np.linalg.qr(fields * port_scales, "r")
    coordinates /= np.linalg.matrix_norm(coordinates, keepdims=True).clip(1e-300)
    vectors = np.linalg.eigh((coordinates.conj().mT @ coordinates).real.sum(axis=0))[1][:, ::-1]
    parts = np.abs(np.linalg.qr(coordinates @ vectors)[0].conj().mT @ coordinates) ** 2
    residuals = np.sqrt(np.cumsum(parts[:, ::-1], axis=1)[:, ::-1] / parts.sum(axis=1, keepdims=True))
    count = int(np.count_nonzero(residuals.max(axis=(0, 2)) > _COMPRESSION_RESIDUAL * overlap**0.5))
    if count > _MAX_COMPRESSED_FRACTION * min(fields.shape[1:]):
        return None
    return np.asarray((vectors[:, :count] * port_scales[:, None]).T)


def sample_surface(boundary_points_mm: Floats) -> FieldSamples:
    """Return the samples of a body's surface on which incident fields are compared."""
    rows = np.random.default_rng(0).permutation(len(boundary_points_mm))[:_SURFACE_POINT_COUNT]
    return FieldSamples.from_points(boundary_points_mm[rows])
