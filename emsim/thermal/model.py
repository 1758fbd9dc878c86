"""Pennes's bioheat equation on the tissue of a solver's mesh."""

from collections.abc import Sequence

import numpy as np

from emsim.core.constants import MM, Floats
from emsim.core.errors import InputError
from emsim.exposure.temperature import DEFAULT_HEAT_TRANSFER_W_M2K, TemperatureHistory, TemperatureRise
from emsim.exposure.tissue import TissueMesh
from emsim.thermal.conduction import compute_edge_conductances
from emsim.thermal.convection import compute_surface_conductances
from emsim.thermal.grid import HeatGrid
from emsim.thermal.network import HeatNetwork
from emsim.thermal.properties import compute_thermal_coefficients, require_thermal_properties
from emsim.thermal.transient import Schedule, compute_modes

_TOLERANCE = 1e-5  # of a steady solve, relative to the peak rise
_CHUNK_SIZE = 2**16  # nodes


class HeatModel:
    """The rise T in K over the temperature without exposure (Pennes, J. Appl. Physiol. 1:93, 1948):

        ρc ∂T/∂t = ∇·(k ∇T) - B T + q    in the tissue,        -k ∂T/∂n = h T    on its surface

    ρc is the heat capacity in J/(m³ K), k the conductivity in W/(m K), B the perfusion in W/(m³ K), q the absorbed
    power in W/m³, and h is `heat_transfer_w_m2k`. The equation is linear, so that metabolic heat and the temperatures
    of the blood and the air cancel from the rise.
    """

    def __init__(self, mesh: TissueMesh, heat_transfer_w_m2k: float = DEFAULT_HEAT_TRANSFER_W_M2K) -> None:
        self.mesh, self.heat_transfer_w_m2k = mesh, heat_transfer_w_m2k
        conductivities, capacities, perfusions = compute_thermal_coefficients(mesh.layout)
        grid = self._grid = HeatGrid(mesh, np.sqrt(conductivities / perfusions.clip(1e-9)) / MM)
        capacities_j_k = grid.integrate_basis(grid.compute_tissue_means(capacities))
        self._is_node = capacities_j_k > 0
        self._perfusions_w_k = grid.integrate_basis(grid.compute_tissue_means(perfusions))[self._is_node]
        self._convections_w_k = compute_surface_conductances(grid, conductivities, heat_transfer_w_m2k)[self._is_node]
        node_count = len(self._perfusions_w_k)
        node_indices = np.zeros(self._is_node.shape, np.uint32)
        node_indices[self._is_node] = np.arange(node_count)
        neighbours, conductances_w_k = np.empty((node_count, 3), np.uint32), np.empty((node_count, 3))
        for axis, edge_conductances_w_k in enumerate(compute_edge_conductances(grid, conductivities)):
            conductances_w_k[:, axis] = np.insert(edge_conductances_w_k, 0, 0, axis)[self._is_node]
            neighbours[:, axis] = np.roll(node_indices, 1, axis)[self._is_node] * (conductances_w_k[:, axis] > 0)
        self.network = HeatNetwork(
            neighbours, conductances_w_k, self._perfusions_w_k + self._convections_w_k, capacities_j_k[self._is_node]
        )

    def distribute_powers(self, powers_w: Floats) -> Floats:
        """Return the power in W at each node of `network`, from the power in the tissue of each cell of the mesh."""
        return self._grid.integrate_basis(self._grid.compute_power_densities(powers_w))[self._is_node]

    def solve_nodes(self, node_powers_w: Floats, tolerance: float = _TOLERANCE) -> Floats:
        """Return the steady rise in K at each node of `network`, to `tolerance` times the peak rise."""
        if self.network.has_insulated_part:
            cause = "has no steady state, because neither perfusion nor convection removes heat from some tissue"
            remedy = "Give the tissue a perfusion_w_m3k above 0, or its surface a heat_transfer_w_m2k above 0."
            raise InputError("the temperature rise", cause, remedy)
        return self.network.solve_rises(node_powers_w, tolerance)

    def estimate_time_constant_s(self) -> float:
        """Return an upper bound on the slowest time constant: the largest element of K⁻¹ C 1."""
        return float(self.solve_nodes(self.network.capacities_j_k, 1e-2).max())

    def average_over_cells(self, node_values: Floats) -> Floats:
        """Return the mean of `node_values` over the tissue of each cell of the mesh, or 0 without tissue."""
        return self._grid.average_over_cells(self._unpack_nodes(node_values))

    def _unpack_nodes(self, node_values: Floats) -> Floats:
        grid_values = np.zeros(self._is_node.shape)
        grid_values[self._is_node] = node_values
        return grid_values

    def _get_position_mm(self, node: int) -> tuple[float, ...]:
        indices = np.unravel_index(np.flatnonzero(self._is_node)[node], self._is_node.shape)
        return tuple(float(lines[index]) for lines, index in zip(self._grid.lines_mm, indices, strict=True))

    def solve_steady(self, powers_w: Floats) -> TemperatureRise:
        """Return the steady rise for the time-averaged power in W in the tissue of each cell of the mesh."""
        node_powers_w = self.distribute_powers(powers_w)
        rises_c = self.solve_nodes(node_powers_w)
        return TemperatureRise(
            peak_c=float(rises_c.max()),
            position_mm=self._get_position_mm(int(rises_c.argmax())),
            peaks_by_tissue_c=self._find_tissue_peaks(rises_c),
            heat_flows_w={
                "absorbed": float(node_powers_w.sum()),
                "perfusion": float(self._perfusions_w_k @ rises_c),
                "convection": float(self._convections_w_k @ rises_c),
            },
            heat_transfer_w_m2k=self.heat_transfer_w_m2k,
            materials=require_thermal_properties(self.mesh.layout),
            lines_mm=self.mesh.lines_mm,
            cell_rises_c=self.average_over_cells(rises_c).astype(np.float32),
        )

    def _find_tissue_peaks(self, rises_c: Floats) -> dict[str, float]:
        volumes_mm3 = self.mesh.material_volumes_mm3
        cell_peaks_c = self._grid.compute_cell_maxima(self._unpack_nodes(rises_c)).ravel()
        material_peaks_c = np.full(volumes_mm3.shape[1], -np.inf)
        np.maximum.at(material_peaks_c, volumes_mm3.indices, cell_peaks_c.repeat(np.diff(volumes_mm3.indptr)))
        part_names = np.array(self.mesh.layout.list_part_names())
        is_present = (self.mesh.densities_kg_m3 > 0) & np.isfinite(material_peaks_c)
        return {
            str(name): float(material_peaks_c[is_present & (part_names == name)].max())
            for name in dict.fromkeys(part_names[is_present])
        }

    def solve_transient(self, phases: Sequence[tuple[float, Floats | None]], duration_s: float) -> TemperatureHistory:
        """Return the rise over time while `phases` repeat for `duration_s`.

        A phase is its duration in s and the power in W in each cell of the mesh, or None for a pause. The cost grows
        with the number of distinct arrays, and not with the number of cycles.
        """
        phases = [phase for phase in phases if phase[0] > 0]
        sources = {id(powers_w): powers_w for _, powers_w in phases if powers_w is not None}
        if not sources or not 0 < duration_s < np.inf:
            raise InputError("the exposure", "has no time in which a source is on", "Give positive, finite durations.")
        schedule = Schedule(np.array([phase_s for phase_s, _ in phases], float), duration_s)
        cycles, offsets_s = schedule.select_times(np.array([powers_w is not None for _, powers_w in phases]))
        rises_c = np.zeros((len(cycles), len(self._perfusions_w_k)), np.float32)
        for source in sources.values():
            rates_hz, modes_k_s = compute_modes(self.network, self.distribute_powers(source), schedule)
            phase_indices = np.flatnonzero([powers_w is source for _, powers_w in phases])
            responses_s = schedule.compute_responses(rates_hz, phase_indices, cycles, offsets_s)
            for start in range(0, rises_c.shape[1], _CHUNK_SIZE):
                rises_c[:, start : start + _CHUNK_SIZE] += responses_s @ modes_k_s[:, start : start + _CHUNK_SIZE]
        times_s, peaks_c = cycles * schedule.period_s + offsets_s, rises_c.max(axis=1).astype(float)
        peak_index = peaks_c.argmax()
        position_mm = self._get_position_mm(int(rises_c[peak_index].argmax()))
        return TemperatureHistory(float(peaks_c[peak_index]), float(times_s[peak_index]), position_mm, times_s, peaks_c)
