"""A few real current patterns that span the sensor's currents, ordered by the field that they put on the bodies."""

from collections.abc import Sequence

import numpy as np

from emsim.acceleration.sensor.lattice import Lattice
from emsim.acceleration.sensor.partition import Partition
from emsim.acceleration.sensor.reference import ReferenceSolution
from emsim.core.constants import Complexes, Floats

_POINTS_PER_BODY, _TRIAL_POINT_COUNT = 16, 2000
_POINTS_PER_BATCH = 8
_TOLERANCE = 3e-3  # the relative error of the currents, which must be small beside their change between bodies


def sample_body_points(partition: Partition, rng: np.random.Generator) -> Floats:
    """Return random points inside the body, in mm in the sensor's frame."""
    layout = partition.body_layout.remove_inclusions()
    boxes_mm = np.array([body.geometry.get_bounds() for body in layout.bodies])
    low_mm, high_mm = boxes_mm[rng.integers(len(boxes_mm), size=_TRIAL_POINT_COUNT)].swapaxes(0, 1)
    points_mm = rng.uniform(low_mm, high_mm)
    return np.asarray(points_mm[layout.sample_material_indices(points_mm) > 0][:_POINTS_PER_BODY] - partition.origin_mm)


class PatternSet:
    """Patterns on `lattice` whose fields at `points_mm`, in a medium of `wavenumber` (rad/mm), are orthonormal."""

    def __init__(self, lattice: Lattice, points_mm: Floats, wavenumber: complex) -> None:
        self._lattice, self._points_mm, self._wavenumber = lattice, points_mm, wavenumber
        self.patterns = np.zeros((0, len(lattice.list_edges())))
        self._fields = np.zeros((0, 6 * len(points_mm)))
        self._reference_fields: list[tuple[Floats, Complexes]] = []

    def add_reference(self, reference: ReferenceSolution) -> None:
        """Append the patterns that the reference's currents need beyond the present ones."""
        basis_fields = self._compute_fields(reference.basis)
        self._reference_fields.append((basis_fields, reference.coefficients))
        weights = compute_real_factor([reference.coefficients])
        currents, fields = weights @ reference.basis, weights @ basis_fields
        overlaps = fields @ self._fields.T
        vectors, values, new_fields = np.linalg.svd(fields - overlaps @ self._fields, full_matrices=False)
        count = np.count_nonzero(np.cumsum(values[::-1] ** 2) > (_TOLERANCE * np.linalg.norm(fields)) ** 2)
        new_patterns = (vectors[:, :count] / values[:count]).T @ (currents - overlaps @ self.patterns)
        self.patterns = np.concatenate([self.patterns, new_patterns])
        self._fields = np.concatenate([self._fields, new_fields[:count]])

    def compute_currents(self) -> Complexes:
        """Return each reference's currents as weights of the patterns: (reference, frequency, pattern, transmitter)."""
        return np.array([(self._fields @ fields.T) @ weights for fields, weights in self._reference_fields])

    def _compute_fields(self, currents: Floats) -> Floats:
        """Return the real and imaginary parts of k² Σ I·l·g + Σ q·∇g at the points, which is proportional to E.

        g = exp(-jkr) / r, l is an edge's vector in mm, and q is the net current that leaves a node.
        """
        lattice, k = self._lattice, self._wavenumber
        components = lattice.split_components(currents)
        outflows = sum(np.diff(values, axis=1 + axis, prepend=0, append=0) for axis, values in enumerate(components))
        fields = np.empty((len(currents), len(self._points_mm), 3), complex)
        for start in range(0, len(self._points_mm), _POINTS_PER_BATCH):
            points_mm = self._points_mm[batch := slice(start, start + _POINTS_PER_BATCH)].T[..., None, None, None]
            offsets = [point - lines for point, lines in zip(points_mm, np.ix_(*lattice.lines), strict=True)]
            distances = np.sqrt(offsets[0] ** 2 + offsets[1] ** 2 + offsets[2] ** 2)
            kernel = np.exp(-1j * k * distances) / distances
            slopes = -(1j * k + 1 / distances) * kernel / distances
            for axis, values in enumerate(components):
                ends = np.moveaxis(kernel, 1 + axis, -1)
                moments = np.moveaxis((ends[..., 1:] + ends[..., :-1]) * np.diff(lattice.lines[axis]) / 2, -1, 1 + axis)
                fields[:, batch, axis] = k**2 * np.tensordot(values, moments, ((1, 2, 3),) * 2)
                fields[:, batch, axis] += np.tensordot(outflows, slopes * offsets[axis], ((1, 2, 3),) * 2)
        return fields.reshape(len(currents), -1).view(float)


def compute_real_factor(currents: Sequence[Complexes]) -> Floats:
    """Return a square, real R with RᵀR = Re Σ a aᴴ, over the columns a of all `currents` (frequency, pattern, column).

    Its rows are orthogonal, and in decreasing order of norm.
    """
    rows = np.concatenate([values.mT.reshape(-1, values.shape[1]) for values in currents])
    _, values, vectors = np.linalg.svd(np.concatenate([rows.real, rows.imag, 0 * np.eye(rows.shape[1])]), False)
    return np.asarray(values[:, None] * vectors)
