"""The errors of an instrument that change the scene: the antennas' positions and the liquid's temperature."""

import numpy as np

from emsim.antennas.arrays import AnyArray
from emsim.core.constants import Floats
from emsim.core.errors import InputError
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.scanners.instrument import Instrument, draw_standard_normals
from emsim.scene.parts import Probes
from emsim.simulation.expansion import expand_scene
from emsim.simulation.hardware import locate_tissue
from emsim.simulation.scene import Scene


class Measurement(Instrument):
    """The errors of an instrument. With them, `s` holds the simulated measurement and `s_clean` the solver's result."""

    def require_movable_sensors(self, probes: Probes | None, array: AnyArray | None) -> None:
        if self.position_mm and not probes and not array:
            cause = "moves probes or an [array], and the scene has neither"
            raise InputError("measurement.position_mm", cause, "Draw the antennas' own coordinates instead.")

    def apply_position_error(self, scene: Scene, seed: int, index: int) -> tuple[Scene, Floats]:
        """Return the scene with position errors, and the offsets in mm (in 2D, transmitters and then receivers)."""
        self.require_movable_sensors(scene.probes, scene.array)
        seed = seed if self.seed is None else self.seed
        if probes := scene.probes:
            transmitters_mm, receivers_mm = probes.get_transmitter_positions_mm(), probes.get_receiver_positions_mm()
            positions_mm = np.concatenate([transmitters_mm, receivers_mm])
            # A probe that both transmits and receives gets one offset.
            _, first_indices, unique_indices = np.unique(positions_mm, axis=0, return_index=True, return_inverse=True)
            variates = draw_standard_normals(positions_mm.shape, seed, index, "position")
            offsets_mm = self.position_mm * variates[first_indices[unique_indices.ravel()]] + 0.0  # no negative zero
            moved_transmitters_mm, moved_receivers_mm = np.split(positions_mm + offsets_mm, [len(transmitters_mm)])
            moved_probes = {
                "transmitters_mm": moved_transmitters_mm.tolist(),
                "receivers_mm": moved_receivers_mm.tolist(),
                "field": probes.field,
            }
            return scene.replace(probes=moved_probes) if self.position_mm else scene, offsets_mm
        offsets_mm = self.position_mm * draw_standard_normals((1, 3), seed, index, "position") + 0.0
        if not self.position_mm or not (array := scene.array):
            return scene, offsets_mm
        if path_mm := getattr(array, "path_mm", None):
            array = array.replace(path_mm=(path_mm + offsets_mm).tolist())
        center_mm = array.center_mm or (None if array.apex_distance_mm is None else (0, 0, 0))
        if center_mm is None:
            expanded = expand_scene(scene)
            dome = expanded.anatomy.reference_surface if expanded.anatomy else None
            center_mm = tuple(locate_tissue(expanded.layout, dome).centre_mm)
        return scene.replace(array=array.replace(center_mm=(offsets_mm[0] + center_mm).tolist())), offsets_mm

    def apply_temperature_error(self, scene: Scene, seed: int, index: int) -> tuple[Scene, float]:
        """Return the scene with its background at another temperature, and the difference ΔT in °C.

        The permittivity is multiplied by exp(permittivity_per_c · ΔT), and the conductivity likewise.
        """
        if not self.temperature_c:
            return scene, 0.0
        seed = seed if self.seed is None else self.seed
        offset_c = self.temperature_c * float(draw_standard_normals((1,), seed, index, "temperature")[0])
        name = next((name for name in scene.materials if name.lower() == scene.background.lower()), None)
        if name is None and scene.background.lower() not in BUILT_IN_MATERIALS.keys() - {"air"}:
            cause = f"changes the background, and '{scene.background}' is no liquid of this scene"
            raise InputError("measurement.temperature_c", cause, "Remove it, or set background.")
        liquid = scene.materials[name] if name else BUILT_IN_MATERIALS[scene.background.lower()]
        scales = {
            "permittivity_scale": (liquid.permittivity_scale, self.permittivity_per_c),
            "conductivity_scale": (liquid.conductivity_scale, self.conductivity_per_c),
        }
        table = liquid.model_dump(exclude_none=True) | {
            key: (1 if scale is None else scale) * float(np.exp(coefficient * offset_c))
            for key, (scale, coefficient) in scales.items()
        }
        return scene.replace(materials=dict(scene.materials) | {name or scene.background: table}), offset_c
