"""The resolution and tolerance of the 2D solver for each accuracy setting."""

from dataclasses import dataclass

from emsim.scene.parts import Accuracy


@dataclass(frozen=True)
class Settings:
    pixels_per_wavelength: float
    pixels_across_scene: float
    pixels_across_object: float
    pixels_across_tumour: float
    tolerance: float
    """The relative error of S. A small tumour in gland changes S by 1e-4, and models are trained on that change."""


SETTINGS: dict[Accuracy, Settings] = {
    "draft": Settings(8, 24, 3, 1.5, 1e-5),
    "normal": Settings(14, 60, 6, 2.5, 1e-6),
    "fine": Settings(24, 120, 12, 5, 1e-8),
}
