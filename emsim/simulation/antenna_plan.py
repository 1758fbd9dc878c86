"""The plan for the model of one antenna design: its meshes, its tolerances and its cost."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emsim.acceleration.equivalent_sources.antenna_meshes import MESH_RATIO, AntennaMesh, solve_refined_ports
from emsim.acceleration.equivalent_sources.antenna_model import ILLUMINATION_COUNTS, AntennaCharacteriser, AntennaModel
from emsim.acceleration.equivalent_sources.dipoles import Medium
from emsim.acceleration.equivalent_sources.method import TARGET_ERRORS
from emsim.core.constants import MM
from emsim.fdtd.grid import Grid
from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import discretise_layout, estimate_memory_bytes, fit_materials
from emsim.fdtd.propagation import get_centre_frequency_hz
from emsim.scene.layout import Layout
from emsim.scene.solution import ProgressCallback, scale_progress
from emsim.simulation.separation import IsolatedAntenna
from emsim.simulation.update_counts import DISCRETISATION_UPDATES_PER_CELL, estimate_run_updates

MIN_DISTANCE_FRACTION = 0.25
"""Of an antenna's half-size, from its box to another antenna or to the Huygens surface."""

_MAX_DISTANCE_FRACTION = 4  # beyond which the wavelength alone determines the nodes
_MAX_MESH_COUNT, _MAX_SHARED_MESH_COUNT = 3, 4
_TYPICAL_MESH_COUNT = 3  # for the estimate of cost
_MAX_MESH_UPDATES = 1e11  # of the ports' runs on a mesh after the second


@dataclass(frozen=True, eq=False)
class AntennaPlan:
    antenna: IsolatedAntenna
    gap_mm: float
    """The least distance from the antenna to the body, over all of its placements."""
    neighbour_distance_mm: float
    """The least distance to another antenna."""
    is_shared: bool
    """Whether the samples of a dataset share the model, which justifies finer meshes."""
    threads: int

    @property
    def _is_alone(self) -> bool:
        """Whether no wave returns to the antenna. Its one mesh is then that of the whole scene, in its own frame."""
        return not np.isfinite(min(self.gap_mm, self.neighbour_distance_mm))

    @property
    def _min_distance_mm(self) -> float:
        """The distance beyond which the model must hold, rounded down so that samples share the model."""
        half_size_mm = self.antenna.half_size_mm
        fraction = min(self.gap_mm, self.neighbour_distance_mm) / half_size_mm
        return float(
            half_size_mm * 2 ** np.floor(np.log2(np.clip(fraction, MIN_DISTANCE_FRACTION, _MAX_DISTANCE_FRACTION)))
        )

    @property
    def key(self) -> tuple[object, ...]:
        """A value that identifies the model, but for its frequencies."""
        return self.antenna.key, self._min_distance_mm, self._scattering_tolerance, self.is_shared

    def _estimate_return_fraction(self) -> float:
        """Return the fraction of its field that the antenna scatters back, from a neighbour or from its image.

        At the distance d, a face of area A returns A / (λd) of the field, and a resonant wire about λ / (8d).
        """
        layout, distance_mm = self.antenna.layout, min(2 * self.gap_mm, self.neighbour_distance_mm)
        frequency_hz = get_centre_frequency_hz(layout.frequencies_hz)
        wavenumber = layout.materials[layout.background].compute_wavenumber(frequency_hz) * MM
        wavelength_mm = 2 * np.pi / abs(wavenumber)
        area_mm2 = float(np.sort(np.ptp(self.antenna.bounds_mm, axis=0))[1:].prod())
        return float(
            np.exp(wavenumber.imag * distance_mm)
            * min(max(area_mm2 / wavelength_mm, wavelength_mm / 8) / distance_mm, 1)
        )

    @cached_property
    def _scattering_tolerance(self) -> float:
        """The relative error that C may have, rounded down to a power of 2. Infinity means that C is unused."""
        if self._is_alone:
            return np.inf
        tolerance = TARGET_ERRORS[self.antenna.layout.accuracy] / max(self._estimate_return_fraction(), 1e-6)
        return float(2 ** np.floor(np.log2(min(tolerance, 1))))

    @cached_property
    def meshes(self) -> list[tuple[Layout, Grid]]:
        """The meshes on which the ports may be solved, from the coarsest."""
        layout, meshes = self.antenna.layout, list[tuple[Layout, Grid]]()
        for index in range(1 if self._is_alone else _MAX_SHARED_MESH_COUNT if self.is_shared else _MAX_MESH_COUNT):
            if index > 1 and MESH_RATIO**4 * estimate_run_updates(*meshes[-1]) > _MAX_MESH_UPDATES:
                break
            mesh = layout.mesh.model_copy(update={"refinement": layout.mesh.refinement * MESH_RATIO**index})
            meshes.append((refined_layout := replace(layout, mesh=mesh), make_grid(refined_layout)))
        return meshes

    @property
    def _illuminated_index(self) -> int:
        """The index of the mesh of the illuminations. They are many, and give only a correction."""
        return int(self.is_shared and not self._is_alone)

    def estimate_memory_bytes(self) -> float:
        layout, grid = self.meshes[-1]
        return estimate_memory_bytes(layout, grid, len(fit_materials(layout).relaxation_times_s))

    def estimate_updates(self) -> float:
        """Return the cost of the model, for the illuminations that the antenna's size suggests."""
        wavenumber = self.antenna.max_wavenumber
        # The number of current modes is that of the half wavelengths along the two longest sides, times 2 if flat.
        length_mm, width_mm = np.sort(np.ptp(self.antenna.bounds_mm, axis=0))[:0:-1]
        mode_count = (1 + wavenumber * length_mm / np.pi) * (1 + 2 * wavenumber * width_mm / np.pi)
        illumination_count = 0 if self._is_alone else min(3 * mode_count, ILLUMINATION_COUNTS[-1])
        run_updates = estimate_run_updates(*self.meshes[self._illuminated_index])
        return float(illumination_count * run_updates / len(self.antenna.layout.feed_port_names)) + sum(
            estimate_run_updates(layout, grid) + DISCRETISATION_UPDATES_PER_CELL * grid.cell_count
            for layout, grid in self.meshes[:_TYPICAL_MESH_COUNT]
        )

    def _create_mesh(self, index: int) -> AntennaMesh:
        model = discretise_layout(self.meshes[index][0], self.threads)
        return AntennaMesh(model, self.antenna.create_box(self._min_distance_mm), self.threads)

    @cached_property
    def _illuminated_mesh(self) -> AntennaMesh:
        return self._create_mesh(self._illuminated_index)

    def measure_ringing_s(self, progress: ProgressCallback) -> float:
        """Return the duration of the antenna's currents, or infinity if its mesh leaves no room around it."""
        mesh = self._illuminated_mesh
        return mesh.measure_ringing_s(progress) if mesh.runner.has_clearance else np.inf

    def build_model(self, medium: Medium, progress: ProgressCallback) -> AntennaModel:
        mesh, mesh_index = self._illuminated_mesh, self._illuminated_index
        ports = solve_refined_ports(
            lambda index: mesh if index == mesh_index else self._create_mesh(index),
            len(self.meshes),
            medium,
            scale_progress(progress, 0, 0.3),
        )
        scattering_mesh_error = 2 * ports.errors_by_mesh[mesh_index]  # a scattered wave is received and radiated
        characteriser = AntennaCharacteriser(mesh, scattering_mesh_error, ports, medium, self._min_distance_mm)
        return characteriser.build_model(self._scattering_tolerance, scale_progress(progress, 0.3, 0.7))
