"""The scans of a ring array around a phantom that is symmetric about z, from the fields of one antenna of each ring."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Self

import numpy as np
from scipy import sparse, special
from scipy.integrate import lebedev_rule

from emsim.core.constants import MM, Complexes, Floats, Integers
from emsim.core.errors import InputError
from emsim.datasets.recipes.loading import load_scene
from emsim.datasets.storage.reader import Dataset
from emsim.geometry.pose import build_rotation_matrix
from emsim.materials.model import Material
from emsim.simulation.scene import Scene
from emsim.verification.exact.free_space import MU0, compute_wavenumber
from emsim.verification.exact.spheres import compute_sphere_reflections

BEARING_COUNT = 60
"""The antennas' bearings are multiples of 360° divided by this, so a tumour's rotations by that step share fields."""
_MAX_ORDER, _QUADRATURE_DEGREE = 4, 11  # products of two vector harmonics have degrees up to 2 (order + 1)
_MAX_POSITION_ERROR_MM = 2
_ROTATIONS = np.array([build_rotation_matrix((0, 0, 360 * index / BEARING_COUNT)) for index in range(BEARING_COUNT)])


@cache
def _build_harmonic_projections() -> tuple[Floats, Floats, Integers]:
    """Return unit vectors (n, 3), the matrices that project a field at them on X, Ψ and Y r̂, and each mode's order.

    Y is a real orthonormal spherical harmonic of order l, Ψ = ∇Y / √(l (l + 1)) on the unit sphere, and X = r̂ × Ψ. The
    matrices have the axes (X or Ψ or Y r̂, mode, 3 n).
    """
    points, weights = lebedev_rule(_QUADRATURE_DEGREE)
    directions = points.T @ build_rotation_matrix((10, 20, 0))  # no point may lie on the polar axis
    theta, phi = np.arccos(directions[:, 2]), np.arctan2(directions[:, 1], directions[:, 0])
    phi_vectors = np.column_stack([-np.sin(phi), np.cos(phi), np.zeros_like(phi)])
    theta_vectors = np.cross(phi_vectors, directions)
    modes = [(order, degree) for order in range(1, _MAX_ORDER + 1) for degree in range(-order, order + 1)]
    harmonics = []
    for order, degree in modes:
        value, slopes = special.sph_harm_y(order, abs(degree), theta, phi, diff_n=1)
        gradient = slopes[:, :1] * theta_vectors + (slopes[:, 1] / np.sin(theta))[:, None] * phi_vectors
        tangential = gradient / np.sqrt(order * (order + 1))
        vectors = np.array([np.cross(directions, tangential), tangential, value[:, None] * directions])
        harmonics.append((vectors.imag if degree < 0 else vectors.real) * (np.sqrt(2) if degree else 1))
    projections = (np.stack(harmonics, axis=1) * weights[:, None]).reshape(3, len(modes), -1)
    return directions, projections, np.array([order for order, _ in modes])


@cache
def _compute_mode_weights(
    radius_mm: float, tumour: Material, host: Material, frequencies_hz: tuple[float, ...]
) -> Complexes:
    """Return the factors (X or Ψ or Y r̂, mode, frequency) that turn the projections into √(T / 4ωμ0k) times a or b.

    On the sphere, where x = k·radius, the field Σ a M + b N has the projections a j(x) on X, b (x j)' / x on Ψ, and
    b √(l (l + 1)) j / x on Y r̂. The last two give b by least squares, since either can vanish.
    """
    orders, frequency_hz = _build_harmonic_projections()[2][:, None], np.array(frequencies_hz)
    permittivities = np.array([material.compute_permittivity(frequency_hz) for material in (tumour, host)])
    wavenumbers = compute_wavenumber(permittivities[1], frequency_hz)
    reflections = np.stack(
        [
            compute_sphere_reflections([radius_mm * MM], pair, frequency)[:, orders[:, 0] - 1]
            for pair, frequency in zip(permittivities.T, frequency_hz, strict=True)
        ],
        axis=-1,
    )
    tm_scales, te_scales = np.sqrt(reflections / (8 * np.pi * frequency_hz * MU0 * wavenumbers))
    x = wavenumbers * radius_mm * MM
    bessel = special.spherical_jn(orders, x)
    tm_parts = np.array(
        [bessel / x + special.spherical_jn(orders, x, derivative=True), np.sqrt(orders * (orders + 1)) * bessel / x]
    )
    tm_weights = tm_scales * tm_parts.conj() / np.sum(np.abs(tm_parts) ** 2, axis=0)
    return np.array([te_scales / bessel, *tm_weights], np.complex64)


@dataclass(frozen=True, eq=False)
class RingFields:
    """The field of each ring's antenna, a current element on the +y side, for 1 W of incident power."""

    scene: Scene
    frequency_hz: Floats
    axes_mm: list[Floats]
    e_v_m: Complexes
    """The axes are (ring, x, y, z, component, frequency)."""
    positions_mm: Floats
    moments_a_m: Complexes
    """The current times the length vector of each ring's antenna: (ring, component, frequency)."""
    element_vectors_mm: Floats

    @classmethod
    def from_dataset(cls, dataset: Dataset, row: int) -> Self:
        """Read one sample, which records the half x ≥ 0 of a scene with the mirror plane x = 0."""
        scene = load_scene(dataset, sample=int(dataset.sample[row]))
        frequency_hz = np.asarray(dataset.file["field_frequency"])
        x_mm, y_mm, z_mm = (np.asarray(dataset.file[f"field_{axis}_m"]) / MM for axis in "xyz")
        if not (scene.array and scene.symmetry.x and x_mm[0] == 0 and np.allclose(frequency_hz, dataset.frequency)):
            remedy = "Keep symmetry.x and fields.min_mm, and give fields.frequencies_ghz the scene's frequencies."
            raise InputError(str(dataset.path), "does not record the half x ≥ 0 at each frequency", remedy)
        half_e_v_m = np.moveaxis(dataset.fields["e_v_m"][row][0], 1, -1)
        mirror_signs = np.array([[-1], [1], [1]], np.float32) * (1 if scene.symmetry.x == "magnetic" else -1)
        e_v_m = np.concatenate([half_e_v_m[:, :0:-1] * mirror_signs, half_e_v_m], axis=1)
        geometry = {name: column[row][0] for name, column in dataset.geometry.items()}
        reflections = np.diagonal(dataset.s[row][0], axis1=1, axis2=2).T
        # A port's voltage is that of its end over its start, so the current inside it flows against its axis.
        currents_a = -np.sqrt(2 / geometry["reference_impedance_ohm"][:, None]) * (1 - reflections)
        vectors_mm = geometry["port_axis"] * np.linalg.norm(
            np.diff(scene.array.antenna.board().ports[0].get_centre_line(), axis=0)
        )
        moments_a_m = vectors_mm[..., None] * MM * currents_a[:, None]
        axes_mm = [np.concatenate([-x_mm[:0:-1], x_mm]), y_mm, z_mm]
        return cls(scene, frequency_hz, axes_mm, e_v_m, geometry["port_position_m"] / MM, moments_a_m, vectors_mm)

    @cached_property
    def host(self) -> Material:
        return self.scene.materials[self.scene.phantom.fat_material]  # type: ignore[union-attr]

    def locate_antennas(self, positions_mm: Floats) -> tuple[Integers, Integers]:
        """Return the ring of each antenna, and the number of bearing steps from that ring's solved antenna to it."""
        candidates_mm = np.einsum("bij,rj->rbi", _ROTATIONS, self.positions_mm).reshape(-1, 3)
        distances_mm = np.linalg.norm(positions_mm[:, None] - candidates_mm, axis=-1)
        if (error_mm := distances_mm.min(axis=1).max()) > _MAX_POSITION_ERROR_MM:
            cause = f"include one that is {error_mm:.3g} mm from every simulated position"
            raise InputError("the measured antennas", cause, "Use scans of the BRIGID scanner, or change the array.")
        return np.divmod(distances_mm.argmin(axis=1), BEARING_COUNT)

    def _interpolate_field(self, points_mm: Floats) -> Complexes:
        """Return the field (ring, ..., component, frequency) at `points_mm` (..., 3), by trilinear interpolation."""
        shape, steps_mm = np.array(self.e_v_m.shape[1:4]), [axis[1] - axis[0] for axis in self.axes_mm]
        coordinates = (points_mm.reshape(-1, 3) - [axis[0] for axis in self.axes_mm]) / steps_mm
        cells = np.clip(coordinates.astype(int), 0, shape - 2)
        fractions, strides = (coordinates - cells).astype(np.float32), np.array([shape[1] * shape[2], shape[2], 1])
        corners = np.array(list(product((0, 1), repeat=3)))
        weights = np.stack([1 - fractions, fractions], axis=-1)[:, np.arange(3), corners].prod(axis=-1)
        node_indices = (cells @ strides)[:, None] + corners @ strides
        matrix = sparse.csr_array(
            (weights.ravel(), node_indices.ravel(), len(corners) * np.arange(len(cells) + 1)),
            (len(cells), shape.prod()),
        )
        values = [
            (matrix @ field.reshape(shape.prod(), -1).view(np.float32)).view(np.complex64) for field in self.e_v_m
        ]
        return np.reshape(values, (len(values), *points_mm.shape[:-1], 3, -1))

    def compute_tumour_free_s(self, rings: Integers, bearing_steps: Integers, channels: Integers) -> Complexes:
        """Return S (frequency, channel) between the pairs of antennas in `channels`, by reciprocity.

            S_pq = -1/4 ∫ E_p · J_q dV

        E_p in V/m and J_q in A/m² are the field and the current density that 1 W into the ports p and q cause.
        """
        first, second = channels.T
        rotations = _ROTATIONS[bearing_steps[second] - bearing_steps[first]]
        nodes, weights = np.polynomial.legendre.leggauss(3)
        points_mm = self.positions_mm[:, None] + nodes[:, None] / 2 * self.element_vectors_mm[:, None]
        fields = self._interpolate_field(np.einsum("cij,cnj->cni", rotations, points_mm[rings[second]]))
        moments_a_m = np.einsum("cij,cjf->cif", rotations, self.moments_a_m[rings[second]])
        fields = fields[rings[first], np.arange(len(channels))]
        return np.asarray(-np.einsum("n,cnif,cif->fc", weights / 2, fields, moments_a_m) / 4)

    def compute_mode_amplitudes(self, center_mm: Floats, radius_mm: float, tumour: Material) -> Complexes:
        """Return u (ring, bearing step, frequency, mode) for a spherical tumour that is rotated about z by each step.

        About its centre, the tumour-free field of a port is Σ a_n M_n + b_n N_n in real regular spherical waves, whose
        frame rotates with the tumour. The sphere returns each wave with the Mie coefficient T_n, so by reciprocity

            ΔS_pq = Σ (T_n^TE a_n^p a_n^q + T_n^TM b_n^p b_n^q) / (4ωμ0k) = u_p · u_q

        with the host's wavenumber k in rad/m. Waves that return to the tumour from the skin are neglected.
        """
        directions, projections, _ = _build_harmonic_projections()
        fields = self._interpolate_field((center_mm + radius_mm * directions) @ _ROTATIONS.transpose(0, 2, 1))
        local_fields = _ROTATIONS.transpose(0, 2, 1)[:, None].astype(np.float32) @ fields.view(np.float32)
        local_fields = local_fields.reshape(len(fields), BEARING_COUNT, projections.shape[-1], -1)
        parts = (projections.reshape(-1, projections.shape[-1]).astype(np.float32) @ local_fields).view(np.complex64)
        weights = _compute_mode_weights(radius_mm, tumour, self.host, tuple(self.frequency_hz))
        te, tangential_tm, radial_tm = np.moveaxis(parts.reshape(*parts.shape[:2], *weights.shape) * weights, 2, 0)
        return np.concatenate([te, tangential_tm + radial_tm], axis=2).swapaxes(2, 3)

    def compute_tumour_signals(
        self,
        center_mm: Floats,
        radius_mm: float,
        tumour: Material,
        steps: Integers,
        antennas: tuple[Integers, Integers],
    ) -> tuple[Floats, Complexes]:
        """Return the centres in mm and ΔS (step, frequency, antenna, antenna) of a tumour rotated by `steps`."""
        rings, bearing_steps = antennas
        amplitudes = self.compute_mode_amplitudes(center_mm, radius_mm, tumour)
        amplitudes = amplitudes[rings, (steps[:, None] - bearing_steps) % BEARING_COUNT].swapaxes(1, 2)
        return _ROTATIONS[steps] @ center_mm, amplitudes @ amplitudes.swapaxes(2, 3)
