"""The CPU update of a subgrid and of its interface, for one step of the coarse grid.

`interface.py` defines the arrays and the equations.
"""

import numpy as np

from emsim.core import compilation
from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import Array
from emsim.fdtd.kernels import arrays, cpu_couplings, cpu_kernel, equations, lanes, probe_edges, surface_faces
from emsim.fdtd.kernels.arrays import Constants, State
from emsim.fdtd.kernels.cpu_kernel import advance_tile
from emsim.fdtd.kernels.lanes import FLUSH_SUBNORMALS, swap_float_mode
from emsim.fdtd.subgrid import interface as interface_module
from emsim.fdtd.subgrid.interface import Interface, InterfaceState, Interpolation

_INLINED_MODULES = (
    arrays,
    compilation,
    cpu_couplings,
    cpu_kernel,
    equations,
    interface_module,
    lanes,
    probe_edges,
    surface_faces,
)


@compile_inline
def _gather_patch(interface: Interface, state: InterfaceState, patch: int, fields: Array) -> None:
    """Add Pᵀ·w·(e* - e) of one patch to the residuals: along its first axis, and then along its second."""
    row_start, row_count, column_start, column_count, edge_start, map_start, coarse_rows, coarse_columns = (
        interface.patches[patch]
    )
    weights, sums = interface.prolongation, state.scratch
    sums[: coarse_rows * column_count] = 0
    offsets = weights.target_offsets[column_start:]
    for row in range(row_count):
        entry, first_edge = row_start + row, edge_start + row * column_count
        row_fields, first_sum = fields[weights.target_offsets[entry] :], weights.lower_indices[entry] * column_count
        masses, previous_fields = interface.fine_masses[first_edge:], state.fine_fields[first_edge:]
        lower_sums, upper_sums = sums[first_sum:], sums[first_sum + column_count :]
        lower_weight, upper_weight = weights.lower_weights[entry], weights.upper_weights[entry]
        for column in range(np.uintp(column_count)):
            change = masses[column] * (row_fields[offsets[column]] - previous_fields[column])
            lower_sums[column] += lower_weight * change
            upper_sums[column] += upper_weight * change
    indices = weights.lower_indices[column_start:]
    lower_weights, upper_weights = weights.lower_weights[column_start:], weights.upper_weights[column_start:]
    for row in range(coarse_rows):
        edges, row_sums = interface.patch_edges[map_start + row * coarse_columns :], sums[row * column_count :]
        for column in range(np.uintp(column_count)):
            state.residuals[edges[indices[column]]] += lower_weights[column] * row_sums[column]
            state.residuals[edges[indices[column] + np.uint32(1)]] += upper_weights[column] * row_sums[column]


@compile_inline
def _scatter_patch(interface: Interface, state: InterfaceState, patch: int, fields: Array) -> None:
    """Set e = P·u on one patch."""
    row_start, row_count, column_start, column_count, edge_start, map_start, coarse_rows, coarse_columns = (
        interface.patches[patch]
    )
    weights, values = interface.prolongation, state.scratch
    indices, offsets = weights.lower_indices[column_start:], weights.target_offsets[column_start:]
    lower_weights, upper_weights = weights.lower_weights[column_start:], weights.upper_weights[column_start:]
    for row in range(coarse_rows):
        edges, row_values = interface.patch_edges[map_start + row * coarse_columns :], values[row * column_count :]
        for column in range(np.uintp(column_count)):
            row_values[column] = (
                lower_weights[column] * state.boundary_fields[edges[indices[column]]]
                + upper_weights[column] * state.boundary_fields[edges[indices[column] + np.uint32(1)]]
            )
    for row in range(row_count):
        entry = row_start + row
        row_fields, first_value = fields[weights.target_offsets[entry] :], weights.lower_indices[entry] * column_count
        stored_fields = state.fine_fields[edge_start + row * column_count :]
        lower_values, upper_values = values[first_value:], values[first_value + column_count :]
        lower_weight, upper_weight = weights.lower_weights[entry], weights.upper_weights[entry]
        for column in range(np.uintp(column_count)):
            field = lower_weight * lower_values[column] + upper_weight * upper_values[column]
            stored_fields[column] = row_fields[offsets[column]] = field


@compile_inline
def _copy_to_couplings(index_pairs: Array, fields: Array, couplings: Array) -> None:
    for pair in range(len(index_pairs)):
        couplings[index_pairs[pair, 1]] = fields[index_pairs[pair, 0]]


@compile_kernel(interface_module, lanes, compilation, _nrt=False)
def couple_substep(
    interface: Interface, state: InterfaceState, fields: Array, couplings: Array, coarse_fields: Array
) -> None:
    """Solve for the charge q that crosses the interface in the substep just taken, and correct the subgrid's field."""
    previous_float_mode = swap_float_mode(-1, FLUSH_SUBNORMALS)
    for patch in range(len(interface.patches)):
        _gather_patch(interface, state, patch, fields)
    for edge in range(np.uintp(len(state.charges))):
        free_change = state.residuals[edge] * interface.boundary_compliances[edge]
        field = state.boundary_fields[edge]
        mismatch = (state.coarse_fields[edge] - field) + (coarse_fields[interface.coarse_indices[edge]] - field)
        charge = (mismatch - free_change) * interface.charge_gains[edge]
        state.boundary_fields[edge] = field + (free_change + charge * interface.boundary_compliances[edge])
        state.charges[edge] += charge
        state.residuals[edge] = 0
    for patch in range(len(interface.patches)):
        _scatter_patch(interface, state, patch, fields)
    _copy_to_couplings(interface.fine_coupled_indices, fields, couplings)
    swap_float_mode(0, previous_float_mode)


@compile_kernel(*_INLINED_MODULES, _nrt=False)
def advance_substeps(
    constants: Constants,
    state: State,
    couplings: Array,
    signals: Array,
    traces: Array,
    interface: Interface,
    interface_state: InterfaceState,
    coarse_fields: Array,
) -> None:
    """Take one substep for each row of `signals`. `couplings` is the flat view of `state.couplings`."""
    nx, ny = constants.chunks.shape[:2]
    for substep in range(len(signals)):
        advance_tile(constants, state, signals[substep : substep + 1], traces[substep : substep + 1], (0, nx, 0, ny))
        couple_substep(interface, interface_state, state.fields, couplings, coarse_fields)


@compile_kernel(interface_module, compilation, _nrt=False)
def finish_coarse_step(interface: Interface, state: InterfaceState, coarse_fields: Array, couplings: Array) -> None:
    """Remove from the coarse edges the charge that the substeps have drawn."""
    for edge in range(np.uintp(len(state.charges))):
        index = interface.coarse_indices[edge]
        field = coarse_fields[index] - state.charges[edge] * interface.coarse_compliances[edge]
        state.coarse_fields[edge] = coarse_fields[index] = field
        state.charges[edge] = 0
    _copy_to_couplings(interface.coarse_coupled_indices, coarse_fields, couplings)


@compile_kernel(interface_module, _nrt=False)
def restrict_component(
    x: Interpolation,
    y: Interpolation,
    z: Interpolation,
    source_offsets: Array,
    fine_fields: Array,
    coarse_fields: Array,
) -> None:
    """Interpolate one component trilinearly into the coarse grid. `source_offsets` are the fine grid's, by axis."""
    for i in range(len(x.target_offsets)):
        for j in range(len(y.target_offsets)):
            for k in range(len(z.target_offsets)):
                lower_offset = source_offsets[2, z.lower_indices[k]]
                upper_offset, field = source_offsets[2, z.lower_indices[k] + 1], np.float32(0)
                for x_side in range(2):
                    for y_side in range(2):
                        offset = source_offsets[0, x.lower_indices[i] + x_side]
                        offset += source_offsets[1, y.lower_indices[j] + y_side]
                        weight = (x.upper_weights[i] if x_side else x.lower_weights[i]) * (
                            y.upper_weights[j] if y_side else y.lower_weights[j]
                        )
                        field += weight * (
                            z.lower_weights[k] * fine_fields[offset + lower_offset]
                            + z.upper_weights[k] * fine_fields[offset + upper_offset]
                        )
                coarse_fields[x.target_offsets[i] + y.target_offsets[j] + z.target_offsets[k]] = field
