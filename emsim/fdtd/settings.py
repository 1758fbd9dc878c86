"""The parameters of the 3D solver at each accuracy level."""

from dataclasses import dataclass

from emsim.scene.parts import Accuracy


@dataclass(frozen=True)
class AccuracySettings:
    cells_per_wavelength_range: tuple[float, float]
    """The range within which `max_phase_error_rad` determines the number of cells per wavelength."""
    max_phase_error_rad: float
    """The phase error allowed for a wave that crosses an object or the scene along an axis."""
    min_cells_per_wavelength: float
    """The minimum that applies in the margin, and in a volume's voxels of highest permittivity."""
    large_phase_error_rad: float
    """The phase error allowed in a region that is many wavelengths across, before the dispersion correction."""
    large_cells_per_wavelength: float
    """The minimum that applies in such a region."""
    cells_across_curved: float
    cells_across_tumour: float
    cells_across_flat: float
    cells_between_ports: float
    cells_along_metal: float
    """The cells at a conductor's ends are its length divided by this count."""
    cells_along_oblique: float
    cells_across_oblique: float
    growth_ratio: float
    """The target for the largest ratio between adjacent cell widths."""
    margin_wavelengths: float
    absorber_cells: int
    fit_tolerance: float
    """The target for the relative error of the Debye fit. It is divided by the square of `mesh.refinement`."""
    convergence_tolerance: float
    """The estimated error in S at which a run stops."""
    padding_cells: float
    """The cells beyond the scene's bounds and its ports that keep their size, where the near fields are strong."""


ACCURACY_SETTINGS: dict[Accuracy, AccuracySettings] = {
    "draft": AccuracySettings((10, 13), 0.15, 7, 0.15, 7, 6, 2, 1, 10, 12, 24, 3, 1.5, 0.15, 6, 2e-2, 1e-2, 0),
    "normal": AccuracySettings((19, 29), 0.02, 13, 0.12, 10, 16, 4, 2, 36, 24, 60, 5, 1.25, 0.25, 8, 2e-3, 2e-3, 4),
    "fine": AccuracySettings((26, 38), 0.01, 20, 0.05, 16, 24, 6, 3, 54, 40, 100, 8, 1.17, 0.4, 10, 1e-3, 5e-4, 5),
}
