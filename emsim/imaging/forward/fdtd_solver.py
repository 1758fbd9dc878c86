"""The maps in the 3D solver."""

from collections.abc import Sequence
from math import prod

import numpy as np

from emsim.core.constants import EPSILON_0, LIGHT_SPEED, MM, Complexes, Floats, Integers
from emsim.core.machine import require_memory
from emsim.fdtd.mesh.constraints import MIN_CELLS_PER_WAVELENGTH
from emsim.fdtd.model import fit_materials, require_solve_memory
from emsim.fdtd.settings import ACCURACY_SETTINGS
from emsim.fdtd.solver.continuous_excitation import ContinuousExcitation
from emsim.fdtd.solver.scattering import compute_checked_min_steps, compute_max_step_count
from emsim.fdtd.solver.terminations import compute_error_gain, compute_port_waves
from emsim.fdtd.subgrid.stepper import open_port_stepper
from emsim.imaging.forward.fdtd_mesh import MapMesh, add_map_zone, choose_map_grid, discretise_maps, find_cell_ranges
from emsim.imaging.forward.linearisation import JacobianBlock
from emsim.imaging.forward.maps import require_physical_maps
from emsim.imaging.forward.voxel_grid import GRID_NAME, VoxelGrid, fill_grid
from emsim.scene.layout import Body, Layout

# The derivative of S lasts longer than S. For a mode that has decayed by the factor e, its truncation error is
# e·ln(1/e), which this keeps below 0.5 % at any accuracy.
_TOLERANCE = 5e-4
_EQUAL_MAP_TOLERANCE = 1e-6  # relative; the solver's coefficients have single precision
_MAX_CACHED_CELL_COUNT = 2e7  # of all views
_BYTES_PER_EDGE, _BYTES_PER_EDGE_POLE = 200, 32  # while a view is discretised


class FdtdMapSolver:
    """Solves each view on its own mesh, with one excitation for each port and each distinct pair of maps."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        voxels: VoxelGrid,
        max_permittivity: float,
        antenna_bodies: Sequence[Body],
        thread_count: int,
    ) -> None:
        self._voxels, self._antenna_bodies, self._thread_count = voxels, antenna_bodies, thread_count
        self._layouts = [add_map_zone(layout, voxels, max_permittivity) for layout in layouts]
        self._grids = [choose_map_grid(layout, voxels) for layout in self._layouts]
        layout, edge_counts, max_cell_mm = layouts[0], [], 0.0
        self._frequencies_hz, port_count = layout.frequencies_hz, len(layout.feed_port_names)
        self.s_shape = (len(layouts), len(self._frequencies_hz), port_count, port_count)
        for view_layout, grid in zip(self._layouts, self._grids, strict=True):
            require_solve_memory(view_layout, grid)
            widths_mm = [grid.get_cell_widths(axis)[cells] for axis, cells in enumerate(find_cell_ranges(grid, voxels))]
            edge_counts.append(3 * prod(len(widths) + 1 for widths in widths_mm))
            max_cell_mm = max(max_cell_mm, *(float(widths.max(initial=0)) for widths in widths_mm))
        require_memory(
            max(edge_counts) * (_BYTES_PER_EDGE + _BYTES_PER_EDGE_POLE * len(fit_materials(layout).relaxation_times_s)),
            GRID_NAME,
            f"its {max(edge_counts):,} edges",
            'Use fewer voxels, a lower max_permittivity, or accuracy = "draft".',
        )
        min_cell_count = ACCURACY_SETTINGS[layout.accuracy].large_cells_per_wavelength / 2
        min_cell_count = max(
            0 if layout.mesh.cell_mm else min_cell_count * min(layout.mesh.refinement, 1), MIN_CELLS_PER_WAVELENGTH
        )
        self._meshes: dict[int, MapMesh] = {}
        self._get_mesh(0)  # reports an invalid scene now
        self.max_permittivities: Floats = (LIGHT_SPEED / MM / self._frequencies_hz / max_cell_mm / min_cell_count) ** 2
        self.field_value_counts = np.full(len(self._frequencies_hz), (port_count + 1) * sum(edge_counts))

    def _get_mesh(self, view: int) -> MapMesh:
        if mesh := self._meshes.get(view):
            return mesh
        mesh = discretise_maps(
            self._layouts[view], self._grids[view], self._voxels, self._antenna_bodies, self._thread_count
        )
        if sum(grid.cell_count for grid in self._grids[:view]) < _MAX_CACHED_CELL_COUNT:
            self._meshes[view] = mesh
        return mesh

    def solve_samples(
        self, permittivities: Sequence[Complexes], frequency_indices: Integers, returns_fields: bool
    ) -> list[tuple[Complexes, list[list[JacobianBlock]]]]:
        frequencies_hz = self._frequencies_hz[frequency_indices]
        groups = [_group_frequencies(permittivity, frequencies_hz) for permittivity in permittivities]
        shape = (self.s_shape[0], len(frequencies_hz), *self.s_shape[2:])
        results = [(np.empty(shape, item.dtype), list[list[JacobianBlock]]()) for item in permittivities]
        for view in range(shape[0]):
            mesh = self._get_mesh(view)
            for sample_groups, (s, blocks) in zip(groups, results, strict=True):
                view_blocks: dict[int, JacobianBlock] = {}
                for positions, maps in sample_groups:
                    s[view, positions], fields = self._solve_maps(
                        mesh, maps, frequencies_hz[positions], s.dtype.type if returns_fields else None
                    )
                    for position, values in zip(positions, fields, strict=False):
                        view_blocks[position] = _build_block(mesh, values, maps, frequencies_hz[position])
                blocks.append([view_blocks[position] for position in sorted(view_blocks)])
        return results

    def _solve_maps(
        self, mesh: MapMesh, maps: Floats, frequencies_hz: Floats, field_type: type[np.complexfloating] | None
    ) -> tuple[Complexes, Complexes]:
        """Return S, and the fields F (frequency, port, edge) of `JacobianBlock`, which are empty without `field_type`.

        F = E·√(-jω̃ε0·cos(θ/2)/4), for the field E of an incident wave of 1 W. θ = ωΔt, and ω̃ = 2·sin(θ/2)/Δt is the
        angular frequency in the leapfrog scheme's difference quotient.
        """
        model = mesh.build_model(*maps)
        layout, port_count = model.layout, len(model.ports)
        filled_layout = fill_grid(layout, self._voxels, layout.background)  # echoes come from all of the grid
        min_step_count = max(
            compute_checked_min_steps(item, model.grid, model.step_s) for item in (layout, filled_layout)
        )
        steps = layout.mesh.steps
        step_limits = steps or min_step_count, steps or compute_max_step_count(layout, model.step_s, min_step_count)
        half_angles = np.pi * frequencies_hz * model.step_s
        field_scales = np.sqrt(-0.25j * EPSILON_0 * np.sin(2 * half_angles) / model.step_s)
        s = np.empty((len(frequencies_hz), len(model.receivers), port_count), complex)
        fields = np.empty((len(frequencies_hz) if field_type else 0, port_count, len(mesh.field_indices)), field_type)
        stepper, source_gains, voltage_weights = open_port_stepper(model, self._thread_count)
        with stepper:
            for port in range(port_count):
                stepper.reset_state(source_gains[port])
                tolerance = _TOLERANCE / compute_error_gain(model)
                s[..., port], sums, gains = ContinuousExcitation(
                    model, stepper, voltage_weights, port, mesh.field_indices, step_limits, tolerance
                ).compute_spectra(frequencies_hz, bool(field_type))
                for values, parts, gain in zip(fields[:, port], sums, gains * field_scales, strict=False):
                    values.real, values.imag = parts
                    values *= complex(gain)
        if layout.changes_terminations:
            s, weights = compute_port_waves(model, frequencies_hz, s)[:2]
            for values, port_weights in zip(fields, weights, strict=False):
                values[:] = port_weights.T.astype(values.dtype) @ values
        return s, fields


def _group_frequencies(permittivities: Complexes, frequencies_hz: Floats) -> list[tuple[list[int], Floats]]:
    """Return the positions of frequencies that have the same ε′ and σ, and those two maps. One run solves them all."""
    groups: list[tuple[list[int], Floats]] = []
    for position, (values, frequency_hz) in enumerate(zip(permittivities, frequencies_hz, strict=True)):
        maps = np.array([values.real, values.imag * (-2 * np.pi * frequency_hz * EPSILON_0)], float)
        for positions, group_maps in groups:
            if np.allclose(maps, group_maps, _EQUAL_MAP_TOLERANCE, 0):
                positions.append(position)
                break
        else:
            require_physical_maps(*maps)
            groups.append(([position], maps))
    return groups


def _build_block(mesh: MapMesh, fields: Complexes, maps: Floats, frequency_hz: float) -> JacobianBlock:
    """Return the block for t = (1 - a·ε′)·(ε′ + jκ·Im ε), where κ = (θ/2)/tan(θ/2) is the trapezoidal rule's factor."""
    permittivity, conductivity_s_m = maps.reshape(2, -1)
    half_angle, coefficient = np.pi * frequency_hz * mesh.model.step_s, mesh.dispersion_coefficient
    loss_gain, scales = half_angle / np.tan(half_angle), 1 - coefficient * permittivity
    stepped_permittivity = permittivity - 1j * loss_gain / (2 * np.pi * frequency_hz * EPSILON_0) * conductivity_s_m
    return JacobianBlock(
        fields,
        fields,
        mesh.projection,
        mesh.component_starts,
        (scales - coefficient * stepped_permittivity).astype(fields.dtype),
        (1j * loss_gain * scales).astype(fields.dtype),
    )
