"""Near field, far field and power balance of one excitation at one frequency."""

import numpy as np

from emsim.core.constants import AXES, ETA_0, MM, Array, Complexes, Floats
from emsim.core.errors import InputError
from emsim.fdtd.conductors.conductor import is_half_space
from emsim.fdtd.grid import Grid, get_transverse_axes
from emsim.fdtd.model import Model
from emsim.fdtd.monitors.field_monitor import FieldMonitor, MonitoredRegion
from emsim.fdtd.monitors.losses import LossMonitor
from emsim.fdtd.monitors.radiation import (
    compute_far_field,
    compute_outgoing_power_w,
    compute_radiated_power_w,
    get_integration_box,
    register_surface,
)
from emsim.fdtd.monitors.surface_currents import CURRENT_KEY, register_currents
from emsim.fdtd.propagation import compute_refractive_index
from emsim.geometry.base import compute_midpoints
from emsim.scene.layout import Layout
from emsim.scene.parts import Fields

MIN_RESOLVED_POWER = 1e-4
"""A fraction of the incident power. float32 fields give 1 - |S|² to about 2e-7, so a lower value is inaccurate."""

# At a margin d, the absorbing layer reflects about 1e-3 of a near field whose reactive power is 1 / (kd)³ times the
# radiated power. Below this kd, the error of the flux therefore approaches 1 %, and exceeds that of the far field.
_NEAR_FIELD_RADIANS = 0.5


def _compute_margin_m(model: Model) -> float:
    """Return the shortest distance from the scene to the absorbing layer."""
    distances_mm = np.abs(model.grid.get_interior_bounds() - model.layout.compute_content_bounds())
    return float(distances_mm[model.grid.absorber_cell_counts > 0].min()) * MM


def _require_far_field_possible(layout: Layout, grid: Grid) -> None:
    """Raise InputError unless the integration box lies in a lossless background, on at most one metal wall."""
    remedy = "Set fields.far_field = false."
    if layout.compute_permittivities(layout.frequencies_hz[0])[0].imag:
        raise InputError("fields", "a lossy background has no far field", remedy)
    if np.count_nonzero(grid.absorber_cell_counts == 0) > 1:
        raise InputError("fields", "a scene with several metal walls has no far field", remedy)
    box_mm = np.array([lines[nodes] for lines, nodes in zip(grid.lines, get_integration_box(grid).T, strict=True)]).T
    for body in layout.bodies:
        extended_bounds = body.geometry.get_extended_bounds()
        is_wall = body.is_metal and is_half_space(extended_bounds) and not body.conductivity_s_m
        if not is_wall and np.any(
            np.array([extended_bounds[0] <= box_mm[0], extended_bounds[1] >= box_mm[1]])
            & (grid.absorber_cell_counts > 0)
        ):
            cause = "runs into the boundary, so there is no far field"
            raise InputError(body.name, cause, "Give it finite bounds, or set fields.far_field = false.")


def build_field_axes(layout: Layout, grid: Grid, field_spec: Fields) -> dict[str, Floats]:
    """Return the frequency, angle and position axes of the field results. Raise InputError if they are impossible."""
    axes = {"frequency": field_spec.get_frequencies_hz()}
    if field_spec.has_far_field and not layout.plane_wave:
        _require_far_field_possible(layout, grid)
        axes |= {
            "theta_deg": np.linspace(0, 180, field_spec.polar_step_count + 1),
            "phi_deg": np.arange(2 * field_spec.polar_step_count) * 180 / field_spec.polar_step_count,
        }
    if field_spec.min_mm and field_spec.max_mm:
        for axis_name, min_mm, max_mm, point_count in zip(
            "xyz", field_spec.min_mm, field_spec.max_mm, field_spec.compute_near_field_shape(), strict=True
        ):
            axes[f"{axis_name}_m"] = np.linspace(min_mm, max_mm, point_count) * MM
        interior_mm = grid.get_interior_bounds()
        if np.any(field_spec.min_mm < interior_mm[0]) or np.any(field_spec.max_mm > interior_mm[1]):
            raise InputError("fields.min_mm", "extends outside the domain", "Shrink the box, or raise mesh.margin_mm.")
    return axes


class FieldRecorder:
    """Registers the field regions that `field_spec` requires with a monitor, and computes the results from them."""

    def __init__(self, model: Model, field_spec: Fields) -> None:
        self.axes = build_field_axes(model.layout, model.grid, field_spec)
        self.monitor = FieldMonitor(model, field_spec.get_frequencies_hz())
        self.losses = LossMonitor(model, self.monitor)
        self._model, self._read_surface = model, register_surface(model.grid, self.monitor)
        self._read_currents = register_currents(model, field_spec, self.monitor)
        self._near_field_regions = [
            self._register_near_field(component) for component in range(6) if "x_m" in self.axes
        ]
        if self._near_field_regions:
            self.monitor.add_convergence_criterion([region.field_indices for region in self._near_field_regions])

    def _register_near_field(self, component: int) -> MonitoredRegion:
        """Register one near-field component, interpolated linearly from its staggered positions on the Yee grid."""
        window, stencils = [], []
        for axis, lines in enumerate(self._model.grid.lines):
            coordinates_mm = compute_midpoints(lines) if (axis == component % 3) == (component < 3) else lines
            fractional_indices = np.interp(
                self.axes[f"{AXES[axis]}_m"] / MM, coordinates_mm, np.arange(len(coordinates_mm))
            )
            lower_indices = np.minimum(fractional_indices.astype(int), len(coordinates_mm) - 2)
            window.append(slice(lower_indices[0], lower_indices[-1] + 2))
            stencils.append(
                (
                    lower_indices - lower_indices[0],
                    np.expand_dims(fractional_indices - lower_indices, get_transverse_axes(axis)).astype(np.float32),
                )
            )
        region = self.monitor.register_window(component, window)

        def read_phasors(frequency_index: int) -> Complexes:
            field = region.read_phasors(frequency_index)
            for axis, (lower_indices, weights) in enumerate(stencils):
                field = field.take(lower_indices, axis) * (1 - weights) + field.take(lower_indices + 1, axis) * weights
            return field

        return MonitoredRegion(region.field_indices, read_phasors)

    def collect_results(self, s_columns: Complexes, port_index: int) -> dict[str, Array]:
        """Return the field results at all frequencies. `s_columns` (frequency, receiver) is S of the last run."""
        port_powers_w = np.abs(s_columns[:, : len(self._model.ports)]) ** 2
        return self.collect_power_results(port_powers_w, port_index, np.zeros(len(s_columns)))

    def collect_power_results(self, port_powers_w: Floats, port_index: int, sheet_powers_w: Floats) -> dict[str, Array]:
        """Return the arrays of `compute_results`, whose power arguments here have a first axis of frequency."""
        rows = enumerate(zip(port_powers_w, sheet_powers_w, strict=True))
        results = [self.compute_results(index, powers_w, port_index, sheet_w) for index, (powers_w, sheet_w) in rows]
        return {name: np.array([result[name] for result in results]) for name in results[0]}

    def compute_results(
        self, frequency_index: int, port_powers_w: Floats, port_index: int, sheet_power_w: float
    ) -> dict[str, Array]:
        """Return the field results at `frequency_index`, where `port_powers_w` is |S|² of the last excitation.

        Powers are in watts for 1 W incident, or 1 W/m² of a plane wave. For the driven port p:

            accepted = 1 - |S_p|²      coupled = Σ|S_q|² over q ≠ p
            balance = (coupled + absorbed + outgoing) / accepted

        `sheet_power_w` is dissipated in the wave ports without entering a guide, so it does not count as absorbed.

        The radiation intensity is U = n·|r·E|² / (2η0) in W/sr, with the background's refractive index n. Directivity,
        gain and realised gain are 4π·max(U) over the outgoing, accepted and incident power.

        An absorbing layer in the reactive near field exchanges power with it. The outgoing power is then the integral
        of U, and the accepted power excludes that exchange.
        """
        model = self._model
        frequency_hz = self.axes["frequency"][frequency_index]
        surface = self._read_surface(frequency_index)
        outgoing_w = compute_outgoing_power_w(surface)
        absorbed_w = self.losses.compute_dissipated_power_w(frequency_index) - sheet_power_w
        if model.layout.plane_wave:
            box_size_m = np.diff(model.grid.get_node_positions(get_integration_box(model.grid)), axis=0)[0] * MM
            accepted_w = box_size_m[list(model.layout.plane_wave.axis_indices[1:])].prod()
            coupled_w = port_powers_w.sum()
            outgoing_w += accepted_w
        else:
            accepted_w, coupled_w = 1 - port_powers_w[port_index], port_powers_w.sum() - port_powers_w[port_index]
        field_power_w = coupled_w + absorbed_w + outgoing_w
        power_balance = field_power_w / accepted_w
        if abs(accepted_w) < MIN_RESOLVED_POWER and not model.layout.plane_wave:
            accepted_w = field_power_w
        wavenumber = model.layout.materials[model.layout.background].compute_wavenumber(frequency_hz).real
        medium_index = compute_refractive_index(wavenumber * MM, frequency_hz)
        if "theta_deg" in self.axes and wavenumber * _compute_margin_m(model) < _NEAR_FIELD_RADIANS:
            outgoing_w = compute_radiated_power_w(model.grid, surface, wavenumber, medium_index)
            accepted_w *= (coupled_w + absorbed_w + outgoing_w) / field_power_w
        results = {
            "accepted_w": accepted_w,
            "coupled_w": coupled_w,
            "absorbed_w": absorbed_w,
            "outgoing_w": outgoing_w,
            "power_balance": power_balance,
        }
        if "theta_deg" in self.axes:
            theta, phi = np.radians(self.axes["theta_deg"]), np.radians(self.axes["phi_deg"])
            pattern = compute_far_field(model.grid, surface, wavenumber, medium_index, theta, phi)
            peak_eirp_w = 4 * np.pi * medium_index / (2 * ETA_0) * np.sum(np.abs(pattern) ** 2, axis=-1).max()
            results |= {
                "far_field_v": pattern.astype(np.complex64),
                "directivity_dbi": 10 * np.log10(peak_eirp_w / outgoing_w),
                "gain_dbi": 10 * np.log10(peak_eirp_w / accepted_w),
                "realised_gain_dbi": 10 * np.log10(peak_eirp_w),
                "radiation_efficiency": outgoing_w / accepted_w,
                "total_efficiency": outgoing_w,
            }
        if self._near_field_regions:
            near_fields = np.stack(
                [region.read_phasors(frequency_index) for region in self._near_field_regions], axis=-1
            )
            results |= {"e_v_m": near_fields[..., :3], "h_a_m": near_fields[..., 3:] / np.float32(ETA_0)}
        if self._read_currents:
            results[CURRENT_KEY] = self._read_currents(frequency_index)
        return {name: np.asarray(value) for name, value in results.items()}
