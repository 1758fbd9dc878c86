"""The coefficient arrays of the update equations.

With the trapezoidal rule for conduction and for each Debye pole, Ampère's law becomes

    E' = E + scale · (curl H + Σ Q - loss · E)
    scale = 1 / (ε∞ + loss/2)     loss = σΔt/ε0 + 2 Σ β     β = Δε · Δt / (2τ + Δt)
    Q' = decay · Q + weight · (E + E')     decay = (2τ - Δt) / (2τ + Δt)     weight = (1 - decay) · β

A prime marks the next time step, Δt (s) later. σ is the conductivity in S/m, and ε∞ the relative permittivity at
infinite frequency. A pole has the relaxation time τ in s, the strength Δε and the state Q. H is scaled by η0 and the
curl by cΔt, so that all terms are in V/m.
"""

from dataclasses import replace

import numpy as np

from emsim.core.constants import EPSILON_0, LIGHT_SPEED, MM, Floats, Integers
from emsim.fdtd.conductors.factors import CorrectionFactors
from emsim.fdtd.dielectrics.dispersion_correction import compute_time_step_correction
from emsim.fdtd.grid import UNIT_STEPS
from emsim.fdtd.kernels.arrays import (
    AXIS_COLUMN_COUNT,
    CHUNK_COLUMN_COUNT,
    COMPONENT_COUNT,
    COUPLING_COLUMN,
    E_METRIC,
    H_METRIC,
    LOWER_RATIO,
    MAGNETIC_COLUMN,
    MEDIUM_COLUMN,
    NODE_SCALE,
    POLES_COLUMN,
    UPPER_RATIO,
    Constants,
)
from emsim.fdtd.kernels.lanes import LANES, allocate_aligned_zeros
from emsim.fdtd.model import Model
from emsim.fdtd.probe_coefficients import compute_probe_coefficients, compute_surface_coefficients
from emsim.fdtd.propagation import PropagationMedia

_GRADING_ORDER = 3
_ABSORPTION_NEPERS_PER_CELL = 1.05  # for the round trip at normal incidence
_MAX_ABSORPTION_NEPERS = 10.0


def make_constants(model: Model) -> tuple[Constants, Floats, Floats]:
    """Return the kernel's constants, the source gains and the probe weights.

    The last two have a row for each source or receiver, and a column for each active edge. An edge is active if it is
    driven, probed, or loaded by a series branch.
    """
    grid, reduced_grid = model.grid, model.reduced_grid
    pool_indices, coefficient_pool = _compute_electric_coefficients(model)

    def compute_field_gains(edges: Integers, current_density: Floats) -> Floats:
        """Return the change of E in one step, scale · J · Δt / ε0, for the current density J on each edge."""
        component, i, j, k = edges.T
        scales = coefficient_pool[pool_indices[i, j, k // LANES], 0, component, k % LANES]
        return np.asarray(scales * current_density * model.step_s / EPSILON_0)

    active_indices, source_gains, probe_weights, branch_indices, branches = compute_probe_coefficients(
        model, compute_field_gains
    )
    pole_count = len(model.fit.relaxation_times_s)
    chunks = np.full((*grid.chunk_shape, CHUNK_COLUMN_COUNT), -1, np.int32)
    chunks[..., MEDIUM_COLUMN] = pool_indices * 3 * (2 + pole_count)
    surface = compute_surface_coefficients(model)
    magnetic_factors = _compute_magnetic_coefficients(surface.magnetic_corrections, chunks[..., MAGNETIC_COLUMN])
    chunks = np.ascontiguousarray(chunks[reduced_grid.chunk_slices])
    is_dispersive = np.asarray(coefficient_pool[:, 2:].any(axis=(1, 2, 3)))[pool_indices[reduced_grid.chunk_slices]]
    chunks[is_dispersive, POLES_COLUMN] = np.arange(np.count_nonzero(is_dispersive)) * 3 * pole_count

    coupled_chunks, couplings = _compute_coupling_coefficients(model, chunks[..., COUPLING_COLUMN])

    min_refractive_indices = PropagationMedia.from_layout(model.layout).compute_boundary_index_range(
        grid.get_interior_bounds()
    )[0]
    x_table, y_table, z_rows = (_build_axis_table(model, axis, min_refractive_indices[:, axis]) for axis in range(3))
    nx, ny, nz = chunks.shape[:3]
    z_table = allocate_aligned_zeros(nz, AXIS_COLUMN_COUNT, LANES)
    z_table[:] = (
        np.pad(z_rows, ((0, -len(z_rows) % LANES), (0, 0))).reshape(-1, LANES, AXIS_COLUMN_COUNT).swapaxes(1, 2)
    )

    def find_row_starts(field_indices: Integers) -> Integers:
        i, j = np.divmod(field_indices // (nz * COMPONENT_COUNT * LANES), ny + 2)
        return np.asarray(((i - 1) * ny + j - 1).searchsorted(np.arange(nx * ny + 1)), np.int32)

    constants = Constants(
        x_table=x_table,
        y_table=y_table,
        z_table=z_table,
        x_slot=_assign_absorber_slots(x_table),
        y_slot=_assign_absorber_slots(y_table),
        z_slot=_assign_absorber_slots(z_table),
        chunks=chunks,
        media=coefficient_pool,
        inverse_mu=magnetic_factors,
        coupled_chunks=coupled_chunks,
        couplings=couplings,
        pole_decay=_compute_pole_decay(model.fit.relaxation_times_s, model.step_s).astype(np.float32),
        probe_row_starts=find_row_starts(active_indices),
        probe_field_indices=active_indices,
        source_gains=np.zeros(len(active_indices), np.float32),
        signal_columns=np.zeros(len(active_indices), np.int32),
        branch_indices=branch_indices,
        branches=branches,
        surface_row_starts=find_row_starts(surface.field_indices),
        surface_field_indices=surface.field_indices,
        surface_weights=surface.weights,
        surface_rates=surface.rates,
    )
    return constants, source_gains, probe_weights


def _compute_pole_decay(taus_s: Floats, step_s: float) -> Floats:
    return np.asarray((2 * taus_s - step_s) / (2 * taus_s + step_s))


def _compute_electric_coefficients(model: Model) -> tuple[Integers, Floats]:
    """Return each chunk's index into the coefficient pool, and that pool with the terms (scale, loss, *weights)."""
    media = replace(model.media, pool_indices=model.media.pool_indices.copy())
    edge_groups = [
        model.electric_corrections.locations,
        np.argwhere(model.conductor_loss.zero_field_edges[:, :-1, :-1, :-1]),
        *(shunt.edges for shunt in model.shunts),
    ]
    slots = np.array(media.allocate_private_slots(np.concatenate(edge_groups)))
    corrected_slots, conductor_slots, *slots_by_shunt = np.split(
        slots, np.cumsum([len(edge_group) for edge_group in edge_groups[:-1]]), axis=1
    )
    pool = media.pool
    terms_by_edge = np.moveaxis(pool, 1, -1)
    pool *= compute_time_step_correction(model.layout.frequencies_hz, model.step_s)
    terms_by_edge[*corrected_slots] *= model.electric_corrections.values[:, None]
    for shunt, shunt_slots in zip(model.shunts, slots_by_shunt, strict=True):
        terms_by_edge[*shunt_slots, 0] += shunt.conductivity_scales * shunt.capacitance / EPSILON_0
        terms_by_edge[*shunt_slots, 1] += shunt.conductivity_scales * shunt.conductance

    _convert_to_coefficients(pool, model.fit.relaxation_times_s, model.step_s)
    terms_by_edge[*conductor_slots] = 0
    return media.pool_indices, pool


def _convert_to_coefficients(terms: Floats, relaxation_times_s: Floats, step_s: float) -> None:
    """Replace the Debye terms along axis 1 of `terms` by (scale, loss, *weights)."""
    terms[:, 1] *= step_s / EPSILON_0
    for term_index, decay in enumerate(_compute_pole_decay(relaxation_times_s, step_s), start=2):
        terms[:, term_index] *= (1 - decay) / 2
        terms[:, 1] += 2 * terms[:, term_index]
        terms[:, term_index] *= 1 - decay
    terms[:, 0] = 1 / (terms[:, 0] + terms[:, 1] / 2)


def _compute_coupling_coefficients(model: Model, coupling_indices: Integers) -> tuple[Integers, Floats]:
    """Return the chunks that have a coupled edge and their coefficients, and write `coupling_indices` of each."""
    couplings, origin_node = model.media.couplings, model.reduced_grid.origin_node
    is_stored = np.all(couplings.nodes >= origin_node, axis=1)
    nodes, weights = couplings.nodes[is_stored] - origin_node, couplings.weights[is_stored]
    weights[nodes == 0] = 0  # on a symmetry plane, the normal has no component across the plane
    terms = couplings.terms[is_stored] * compute_time_step_correction(model.layout.frequencies_hz, model.step_s)
    _convert_to_coefficients(terms, model.fit.relaxation_times_s, model.step_s)
    is_coupled = np.zeros(coupling_indices.shape, bool)
    for edge_starts in (nodes, *(nodes[weights[:, axis, 0] != 0] - UNIT_STEPS[axis] for axis in range(3))):
        is_coupled[*(edge_starts // (1, 1, LANES)).T] = True
    chunks = np.argwhere(is_coupled).astype(np.int32, order="C")
    coupling_indices[is_coupled] = np.arange(len(chunks))
    coefficients = allocate_aligned_zeros(len(chunks), NODE_SCALE + terms.shape[1], LANES)
    coefficients[coupling_indices[*(nodes // (1, 1, LANES)).T], :, nodes[:, 2] % LANES] = np.hstack(
        [weights.reshape(-1, NODE_SCALE), terms]
    )
    return chunks, coefficients


def _compute_magnetic_coefficients(corrections: CorrectionFactors, chunk_offsets: Integers) -> Floats:
    """Return the factors on 1/μ of the corrected chunks, and write their row offsets into `chunk_offsets`."""
    component, i, j, k = corrections.locations.T
    chunk_indices, inverse_indices = np.unique(
        np.ravel_multi_index((i, j, k // LANES), chunk_offsets.shape), return_inverse=True
    )
    chunk_offsets[np.unravel_index(chunk_indices, chunk_offsets.shape)] = 3 * np.arange(len(chunk_indices))
    factors = allocate_aligned_zeros(len(chunk_indices), 3, LANES)
    factors[:] = 1
    factors[inverse_indices, component, k % LANES] = corrections.values
    return factors


def _build_axis_table(model: Model, axis: int, min_refractive_indices: Floats) -> Floats:
    """Return each cell's metrics cΔt/Δ for H and E, and its coefficients of the convolutional PML (Roden and Gedney).

    The PML stretches the axis by s = 1 + σ / (α + jω), with the rate σ and the frequency shift α in 1/s. Its recursion
    has the coefficients b = exp(-(σ + α) Δt) and σ (b - 1) / (σ + α). At the relative depth x,

        σ = x^m · A (m + 1) c / (2 n d)

    where m is `_GRADING_ORDER`, A the round-trip attenuation in nepers, d the thickness in metres, and n the value of
    `min_refractive_indices` on that side.
    """
    grid, step_s = model.grid, model.step_s
    cell_count, widths_m = grid.shape[axis], grid.get_cell_widths(axis) * MM
    table = np.zeros((cell_count, AXIS_COLUMN_COUNT))
    table[:, H_METRIC] = LIGHT_SPEED * step_s / widths_m
    table[1:, E_METRIC] = LIGHT_SPEED * step_s / (grid.get_dual_widths(axis)[1:-1] * MM)
    table[:, UPPER_RATIO] = grid.get_dual_widths(axis)[:-1] * MM / widths_m
    table[1:, LOWER_RATIO] = grid.get_dual_widths(axis)[1:-1] * MM / widths_m[:-1]
    if model.is_subgrid:  # magnetic walls at nodes 1 and n - 1, whose dual cells end there
        table[[1, -1], E_METRIC] = 2 * table[[1, -2], H_METRIC]
        table[[0, -1], H_METRIC] = 0
        return table.astype(np.float32)
    for side, absorber_cell_count in enumerate(grid.absorber_cell_counts[:, axis]):
        if not absorber_cell_count:  # a metal wall
            continue
        attenuation_np = min(_ABSORPTION_NEPERS_PER_CELL * absorber_cell_count, _MAX_ABSORPTION_NEPERS)
        round_trip_length_m = 2 * min_refractive_indices[side] * absorber_cell_count * widths_m[-side]
        max_rate = attenuation_np * (_GRADING_ORDER + 1) * LIGHT_SPEED / round_trip_length_m
        for column, positions in ((H_METRIC, np.arange(cell_count) + 0.5), (E_METRIC, np.arange(cell_count))):
            depth_cells = positions - (cell_count - absorber_cell_count) if side else absorber_cell_count - positions
            relative_depth = depth_cells / absorber_cell_count
            is_in_absorber = relative_depth > 0
            rate = max_rate * relative_depth[is_in_absorber] ** _GRADING_ORDER
            # The shift damps static and evanescent fields. It is below the lowest frequency of the band.
            frequency_shift = np.pi * model.layout.frequencies_hz[0] * (1.6 - relative_depth[is_in_absorber])
            decay = np.exp(-(rate + frequency_shift) * step_s)
            table[is_in_absorber, column + 1] = decay
            table[is_in_absorber, column + 2] = rate / (rate + frequency_shift) * (decay - 1)
    # A zero metric makes an electric wall for E at the first node, and a magnetic wall for H in the last cell.
    plane_wave, table = model.layout.plane_wave, table[model.reduced_grid.origin_node[axis] :]
    is_magnetic_field_axis = bool(plane_wave and axis == plane_wave.axis_indices[2])
    if axis in model.reduced_grid.planes or is_magnetic_field_axis:
        is_magnetic_wall = model.reduced_grid.planes.get(axis, "magnetic") == "magnetic"
        table[0, E_METRIC] = 2 * table[0, H_METRIC] * is_magnetic_wall
    if is_magnetic_field_axis:
        table[-1, H_METRIC] = 0
    return table.astype(np.float32)


def _assign_absorber_slots(table: Floats) -> Integers:
    """Return each row's index among the rows of `table` that lie in the PML, or -1 for the other rows."""
    gains = table[:, [H_METRIC + 2, E_METRIC + 2]]
    is_absorbing = gains.reshape(len(table), -1).any(axis=1)
    return np.where(is_absorbing, np.cumsum(is_absorbing) - 1, -1).astype(np.int32)
