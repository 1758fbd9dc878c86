"""The total field of every probe on every pixel of a lattice, for any number of contrasts on that lattice.

This is the equation of `emsim.mom.system`, with the contrast c = ε - ε_background and the scaled field F = √g·E:

    F = F_incident + G c F      G = g·H0⁽²⁾(kρ)      g = k0² h² / 4j

k0 and k are the wavenumbers of vacuum and of the background in rad/mm, and h is the pixel size in mm. For approximate
fields F with the residual R = F_incident + G c F - F, the scattered field between the probes r and t is exactly

    S = F_incident,rᵀ c F_t + F_exact,rᵀ c R_t

so any improved field in place of the exact one leaves an error that is the product of two field errors.

Where the pixels are much smaller than the wavelength, the iteration runs on a coarse lattice, as in
`emsim.mom.two_grid`. Each cycle adds R + P F_c to F, where P interpolates and F_c is the coarse lattice's total field
from the sources Pᵀ c R. A cycle costs one convolution on the fine lattice.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import ConvergenceError
from emsim.mom.arrays import CPU_BACKEND
from emsim.mom.green import compute_line_source_fields
from emsim.mom.krylov import solve_couplings
from emsim.mom.system import compute_kernel_spectrum, compute_padded_shape
from emsim.mom.two_grid import build_interpolation

_MAX_DIRECT_UNKNOWNS = 200
_MAX_ITERATIONS = {np.complex64: 40, np.complex128: 20_000}
_MIN_COARSE_PIXELS_PER_WAVELENGTH = 5
_MIN_COARSE_PIXELS_ACROSS = 16
_COARSE_TOLERANCE = 1e-4  # the square of the relative error of a coarse field
_TWO_GRID_TOLERANCE = 1e-6
_ONE_GRID_TOLERANCES = {np.complex64: 1e-6, np.complex128: 1e-10}  # there, one more iteration gains several digits
_MAX_CONTRACTION = 0.3  # of the correction in one cycle


@dataclass(frozen=True, eq=False)
class FieldLattice:
    """The pixels x × y, with everything that does not depend on the contrast. Fields are (probe, x, y)."""

    x_mm: Floats
    y_mm: Floats
    vacuum_wavenumber: float
    """In rad/mm."""
    background_permittivity: complex
    probes_mm: Floats
    dtype: type[np.complexfloating]
    fixed_contrast: Complexes | float = 0.0
    """That of other bodies, which is added to every contrast."""
    _coarse_lattices: dict[int, "_CoarseLattice"] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x_mm), len(self.y_mm)

    @property
    def pixel_size_mm(self) -> float:
        return float(self.x_mm[1] - self.x_mm[0])

    @property
    def _wavenumber(self) -> complex:
        return complex(self.vacuum_wavenumber * np.sqrt(self.background_permittivity))

    @property
    def _strength(self) -> complex:
        return (self.vacuum_wavenumber * self.pixel_size_mm) ** 2 / 4j

    @cached_property
    def incident_fields(self) -> Complexes:
        points_mm = np.stack(np.meshgrid(self.x_mm, self.y_mm, indexing="ij"), axis=-1).reshape(-1, 2)
        fields = compute_line_source_fields(self._wavenumber, self.probes_mm, points_mm, self.pixel_size_mm, self.dtype)
        return np.asarray(fields.reshape(-1, *self.shape) * self.dtype(np.sqrt(self._strength)))

    @cached_property
    def _spectrum(self) -> Complexes:
        return self._strength * compute_kernel_spectrum(self._wavenumber, self.pixel_size_mm, self.shape)

    def radiate_currents(self, currents: Complexes) -> Complexes:
        """Return G times each image of `currents`, in their precision."""
        (nx, ny), spectrum = self.shape, self._spectrum.astype(currents.dtype, copy=False)
        fields, batch_size = np.empty_like(currents), max(1, int(CPU_BACKEND.batch_bytes // spectrum.nbytes))
        for start in range(0, len(currents), batch_size):
            batch = currents[start : start + batch_size]
            images = np.zeros((len(batch), *compute_padded_shape(self.shape)), currents.dtype)
            images[:, :nx, :ny] = batch
            fields[start : start + batch_size] = CPU_BACKEND.convolve(images, spectrum, nx)[:, :nx, :ny]
        return fields

    def get_coarse_lattice(self, factor: int) -> "_CoarseLattice":
        if factor not in self._coarse_lattices:
            (x_mm, x_weights), (y_mm, y_weights) = (
                build_interpolation(axis, factor) for axis in (self.x_mm, self.y_mm)
            )
            lattice = replace(self, x_mm=x_mm, y_mm=y_mm, fixed_contrast=0.0)
            self._coarse_lattices[factor] = _CoarseLattice(lattice, x_weights, y_weights, factor)
        return self._coarse_lattices[factor]


@dataclass(frozen=True, eq=False)
class _CoarseLattice:
    """A lattice with `factor` times larger pixels, and the weights (fine, coarse) that interpolate from it."""

    lattice: FieldLattice
    x_weights: Floats
    y_weights: Floats
    factor: int

    def restrict_images(self, images: Complexes) -> Complexes:
        return _transfer_images(images, self.x_weights.T / self.factor**2, self.y_weights.T)

    def prolong_images(self, images: Complexes) -> Complexes:
        return _transfer_images(images, self.x_weights, self.y_weights)


def _transfer_images(images: Complexes, x_weights: Floats, y_weights: Floats) -> Complexes:
    """Return x_weights @ image @ y_weightsᵀ. The larger product multiplies real weights by pairs of reals."""
    real_type = images.real.dtype

    def transfer_x(values: Complexes) -> Complexes:
        return np.asarray(x_weights.astype(real_type) @ values.view(real_type)).view(images.dtype)

    def transfer_y(values: Complexes) -> Complexes:
        rows = values.reshape(-1, values.shape[-1]) @ y_weights.T.astype(images.dtype)
        return np.asarray(rows.reshape(*values.shape[:-1], -1))

    return transfer_x(transfer_y(images)) if len(x_weights) > images.shape[-2] else transfer_y(transfer_x(images))


def solve_lattice_fields(lattice: FieldLattice, contrast: Complexes) -> tuple[Complexes, Complexes]:
    """Return the scattered Ez between all probes, to about six digits or more, and the total fields F, to about four.

    The iteration's error is a smooth function of the contrast, except where the number of iterations changes.
    """
    contrast, incident_fields = (contrast + lattice.fixed_contrast).astype(lattice.dtype), lattice.incident_fields
    if not contrast.any():
        return np.zeros((len(incident_fields),) * 2, complex), incident_fields
    max_index = np.sqrt(np.abs(contrast + lattice.background_permittivity).max())
    pixels_per_wavelength = 2 * np.pi / (lattice.vacuum_wavenumber * max_index * lattice.pixel_size_mm)
    factor = int(
        min(pixels_per_wavelength / _MIN_COARSE_PIXELS_PER_WAVELENGTH, max(lattice.shape) / _MIN_COARSE_PIXELS_ACROSS)
    )
    if factor > 1 and (result := _solve_on_two_grids(lattice, lattice.get_coarse_lattice(factor), contrast)):
        return result
    return _solve_on_one_grid(lattice, contrast, incident_fields, _ONE_GRID_TOLERANCES[lattice.dtype])


def _solve_on_two_grids(
    lattice: FieldLattice, coarse: _CoarseLattice, contrast: Complexes
) -> tuple[Complexes, Complexes] | None:
    """Return the same as `solve_lattice_fields`, or None if the cycles converge too slowly."""
    coarse_contrast, incident_fields = coarse.restrict_images(contrast), lattice.incident_fields

    def compute_smooth_correction(currents: Complexes) -> Complexes:
        sources = coarse.lattice.radiate_currents(coarse.restrict_images(currents))
        return coarse.prolong_images(_solve_on_one_grid(coarse.lattice, coarse_contrast, sources, _COARSE_TOLERANCE)[1])

    def multiply_bilinear(left: Complexes, right: Complexes) -> Complexes:
        return np.asarray(left.reshape(len(left), -1) @ right.reshape(len(right), -1).T)

    fields, correction_size = compute_smooth_correction(contrast * incident_fields), 1.0  # relative to the fields
    fields += incident_fields
    while True:
        work = contrast * fields
        s = multiply_bilinear(incident_fields, work)
        corrections = lattice.radiate_currents(work)
        corrections += incident_fields
        corrections -= fields
        residual_currents = np.multiply(contrast, corrections, out=work)
        corrections += compute_smooth_correction(residual_currents)
        fields += corrections
        previous_size, correction_size = correction_size, _compute_norm(corrections) / _compute_norm(fields)
        if not (contraction := correction_size / previous_size) <= _MAX_CONTRACTION:
            return None
        # The next correction would be about `contraction` times this one, or else the coarse solve's error times it.
        if max(contraction, _COARSE_TOLERANCE**0.5) * correction_size**2 <= _TWO_GRID_TOLERANCE:
            s += multiply_bilinear(fields, residual_currents)
            return (s + s.T) / 2, fields


def _compute_norm(values: Complexes) -> float:
    return float(np.sqrt(np.vdot(values, values).real))


def _solve_on_one_grid(
    lattice: FieldLattice, contrast: Complexes, sources: Complexes, tolerance: float
) -> tuple[Complexes, Complexes]:
    """Return sourcesᵀ c F and F, for F = sources + G c F, from the symmetric system in u = √c·F."""
    root_contrast = np.sqrt(contrast).ravel()

    def apply_matrix(vectors: Complexes) -> Complexes:
        roots = root_contrast.astype(vectors.dtype, copy=False)
        product = lattice.radiate_currents((vectors * roots).reshape(-1, *lattice.shape)).reshape(vectors.shape)
        product *= roots
        return np.subtract(vectors, product, out=product)

    excitations, indices = sources.reshape(len(sources), -1) * root_contrast, np.arange(len(sources))
    if not excitations.any():
        return np.zeros((len(sources),) * 2, complex), sources
    matrix: Complexes
    solutions: Complexes
    if contrast.size <= _MAX_DIRECT_UNKNOWNS:
        solutions = np.linalg.solve(apply_matrix(np.eye(contrast.size, dtype=complex)), excitations.T).T
        matrix = excitations @ solutions.T
    else:
        for dtype in dict.fromkeys((sources.dtype.type, np.complex128)):
            (coupling,) = solve_couplings(
                apply_matrix,
                excitations[None].astype(dtype),
                indices,
                indices,
                tolerance,
                _MAX_ITERATIONS[dtype],
                returns_solutions=True,
            )
            if coupling.error <= tolerance:
                break
        if not coupling.error <= np.sqrt(tolerance):
            cause = f"has a relative error of {coupling.error:.2g} after {coupling.iteration_count} iterations"
            raise ConvergenceError("the 2D solve", cause, "Lower the frequency or the contrast, or add loss.")
        assert coupling.solutions is not None
        matrix, solutions = coupling.matrix, coupling.solutions
    currents = (solutions * root_contrast).astype(sources.dtype).reshape(sources.shape)
    return matrix, sources + lattice.radiate_currents(currents)
