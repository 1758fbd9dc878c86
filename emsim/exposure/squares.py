"""Power densities averaged over a square that is tangent to the body's surface.

The search starts from the surface points with the highest power, and translates and rotates the square to a local
maximum. A frame is a 3 × 3 matrix whose rows are the tangents u and v and the inward normal.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from emsim.core.compilation import compile_inline, compile_kernel
from emsim.core.constants import ETA_0, MM, Array, Complexes, Floats
from emsim.exposure.peaks import Absorption, Peak, compute_largest_eigenpair
from emsim.exposure.summed_volume_table import make_mesh_axes, sum_boxes
from emsim.exposure.tissue import TissueMesh
from emsim.geometry.base import compute_midpoints
from emsim.geometry.pose import compute_perpendicular_basis

_MAX_SEED_COUNT = 8
_MIN_SEED_FRACTION = 0.4  # of the highest score
_MIN_DENSITY_FRACTION = 1e-5  # of the highest power density; weaker edges count only through a scale factor
_PROBE_DISTANCE_MM = 2.0  # the minimum distance of a field probe from metal
_LAYER_THICKNESS_MM = 4.0  # the bin width of the depth profile
_MAX_PATCH_COUNT = 40_000

PowerFunction = Callable[[Floats], tuple[float, Complexes]]
"""Maps each point's fraction inside the square to the power through it in W, and the amplitudes that maximise it."""


def find_absorbed_density_peak(mesh: TissueMesh, absorption: Absorption, side_mm: float) -> Peak:
    """Return the peak absorbed power density in W/m².

    It is P / A, where P is the power in W absorbed in the prism under a square of `side_mm`, and A its area in m².
    """
    cells, areas_mm2, *_ = mesh.surface
    points_mm = mesh.compute_cell_centres(cells[areas_mm2.any(axis=1)])
    scores = sum_boxes(
        absorption.power_table, make_mesh_axes(mesh.lines_mm), points_mm - side_mm / 2, points_mm + side_mm / 2
    )
    edge_powers_w = absorption.squared_magnitudes * absorption.edge_weights
    axis_positions_mm, axis_widths_mm, axis_fields = [], [], []
    for axis in range(3):
        coordinates_mm = [
            compute_midpoints(np.append(lines, lines[-1])) if i == axis else lines
            for i, lines in enumerate(mesh.lines_mm)
        ]
        dual_widths_mm = [
            np.append(np.diff(lines), 1) if i == axis else np.convolve(np.diff(lines), [0.5, 0.5])
            for i, lines in enumerate(mesh.lines_mm)
        ]
        power_density = edge_powers_w[axis] / np.einsum("i,j,k->ijk", *dual_widths_mm)
        edge_indices = np.nonzero(power_density > _MIN_DENSITY_FRACTION * power_density.max())
        axis_positions_mm.append(np.column_stack([coordinates_mm[i][edge_indices[i]] for i in range(3)]))
        axis_widths_mm.append(np.column_stack([dual_widths_mm[i][edge_indices[i]] for i in range(3)]))
        axis_fields.append(
            absorption.fields[:, axis, edge_indices[0], edge_indices[1], edge_indices[2]]
            * np.sqrt(absorption.edge_weights[axis][edge_indices])
        )
    positions_mm = np.concatenate(axis_positions_mm)
    widths_mm = np.concatenate(axis_widths_mm)
    edge_fields = np.concatenate(axis_fields, axis=1)
    retained_fraction = float(np.sum(np.abs(edge_fields) ** 2, dtype=float) / edge_powers_w.sum(dtype=float))

    def search_from_seed(centre_mm: Floats, frame: Floats) -> Peak:
        local_mm = (positions_mm - centre_mm) @ frame.T
        is_near = (np.hypot(local_mm[:, 0], local_mm[:, 1]) < 1.3 * side_mm) & (local_mm[:, 2] > -side_mm / 2)
        is_beneath = is_near & (np.hypot(local_mm[:, 0], local_mm[:, 1]) < side_mm / 2)
        is_near &= local_mm[:, 2] < _find_prism_depth_mm(
            local_mm[is_beneath, 2], np.sum(np.abs(edge_fields[:, is_beneath]) ** 2, axis=0)
        )
        near_fields = edge_fields[:, is_near]

        def compute_power(fractions: Floats) -> tuple[float, Complexes]:
            power_w, eigenvector = compute_largest_eigenpair(near_fields.conj() * fractions @ near_fields.T)
            return float(power_w) / retained_fraction, eigenvector

        return _optimise_square_pose(
            mesh, centre_mm, frame, local_mm[is_near], widths_mm[is_near], side_mm, compute_power
        )

    return _select_max_peak([search_from_seed(*seed) for seed in _iterate_seeds(mesh, points_mm, scores, side_mm)])


def _find_prism_depth_mm(depths_mm: Floats, powers_w: Floats) -> float:
    """Return the depth in mm of the prism under the square.

    It is infinite unless another wave illuminates the far side. The prism then ends at the minimum of the depth
    profile.
    """
    layer_powers_w = np.bincount((np.maximum(depths_mm, 0) // _LAYER_THICKNESS_MM).astype(int), powers_w)
    third_length = len(layer_powers_w) // 3
    if third_length < 2 or layer_powers_w[-third_length:].max() < layer_powers_w[:third_length].max() / 2:
        return np.inf
    min_layer_index = third_length + int(layer_powers_w[third_length:-third_length].argmin())
    return (
        (min_layer_index + 0.5) * _LAYER_THICKNESS_MM
        if layer_powers_w[min_layer_index] < layer_powers_w[:third_length].max() / 20
        else np.inf
    )


@dataclass(frozen=True, eq=False)
class SurfacePatches:
    """Patches of the body's surface, at which the incident field is sampled in a run without the body."""

    points_mm: Floats
    areas_mm2: Floats
    """The outward area vector of each patch."""
    size_mm: float

    @staticmethod
    def from_mesh(mesh: TissueMesh, metal_mm: Floats) -> "SurfacePatches":
        """Group the surface cells into patches. A patch within _PROBE_DISTANCE_MM of metal is moved inwards."""
        cells, areas_mm2, *_ = mesh.surface
        is_exposed = areas_mm2.any(axis=1)
        points_mm, areas_mm2 = mesh.compute_cell_centres(cells[is_exposed]), areas_mm2[is_exposed]
        patch_size_mm = max(np.sqrt(np.linalg.norm(areas_mm2, axis=1).sum() / _MAX_PATCH_COUNT), 1e-3)
        _, patch_indices = np.unique((points_mm / patch_size_mm).round(), axis=0, return_inverse=True)
        cell_counts = np.bincount(patch_indices.ravel())
        patch_sums = np.zeros((len(cell_counts), 6))
        np.add.at(patch_sums, patch_indices.ravel(), np.hstack([points_mm, areas_mm2]))
        points_mm, areas_mm2 = patch_sums[:, :3] / cell_counts[:, None], patch_sums[:, 3:]
        metal_distances_mm = KDTree(metal_mm).query(points_mm, distance_upper_bound=_PROBE_DISTANCE_MM)[0]
        inward_normals = -areas_mm2 / (np.linalg.norm(areas_mm2, axis=1, keepdims=True) + 1e-30)
        return SurfacePatches(
            points_mm + np.maximum(_PROBE_DISTANCE_MM - metal_distances_mm, 0)[:, None] * inward_normals,
            areas_mm2,
            patch_size_mm,
        )


def find_incident_density_peak(mesh: TissueMesh, patches: SurfacePatches, fields: Complexes, side_mm: float) -> Peak:
    """Return the peak incident power density in W/m². `fields` are (field, point, E and η0·H), in V/m.

    It is the integral of |Re(E × H*)| / 2 over the square of `side_mm`, divided by the square's area in m².
    """

    def compute_poynting_vector(fields: Complexes) -> Floats:
        return np.asarray(np.cross(fields[..., :3], fields[..., 3:].conj()).real / (2 * ETA_0))

    power_densities_w_m2 = np.linalg.norm(compute_poynting_vector(fields), axis=-1).sum(axis=0)
    powers = power_densities_w_m2 * np.linalg.norm(patches.areas_mm2, axis=1)
    candidates_mm = patches.points_mm[:: len(patches.points_mm) // 1000 + 1]
    scores = np.array(
        [powers[indices].sum() for indices in KDTree(patches.points_mm).query_ball_point(candidates_mm, side_mm / 2)]
    )

    def search_from_seed(centre_mm: Floats, frame: Floats) -> Peak:
        local_mm, projected_areas_m2 = (patches.points_mm - centre_mm) @ frame.T, -patches.areas_mm2 @ frame[2] * MM**2
        is_near = (
            (np.hypot(local_mm[:, 0], local_mm[:, 1]) < 1.3 * side_mm)
            & (np.abs(local_mm[:, 2]) < side_mm)
            & (projected_areas_m2 > 0)
        )
        near_fields = fields[:, is_near]

        def compute_power(fractions: Floats) -> tuple[float, Complexes]:
            amplitudes, weights = np.ones(1, complex), fractions * projected_areas_m2[is_near]
            directions = np.tile(frame[2], (len(weights), 1))
            for _ in range(4 * (len(near_fields) > 1)):  # the flux along fixed directions is a Hermitian form
                form = np.einsum(
                    "pnc,qnc->pq",
                    np.cross(near_fields[..., 3:].conj(), directions) * weights[:, None],
                    near_fields[..., :3],
                )
                amplitudes = compute_largest_eigenpair(form + form.conj().T)[1]
                directions = compute_poynting_vector(np.tensordot(amplitudes, near_fields, 1))
                directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-300
            flux_densities_w_m2 = compute_poynting_vector(np.tensordot(amplitudes, near_fields, 1))
            return float(weights @ np.linalg.norm(flux_densities_w_m2, axis=1)), amplitudes

        widths_mm = np.maximum(patches.size_mm, np.sqrt(np.linalg.norm(patches.areas_mm2[is_near], axis=1)))
        return _optimise_square_pose(
            mesh, centre_mm, frame, local_mm[is_near], np.tile(widths_mm[:, None], 3), side_mm, compute_power
        )

    return _select_max_peak([search_from_seed(*seed) for seed in _iterate_seeds(mesh, candidates_mm, scores, side_mm)])


def _select_max_peak(peaks: list[Peak]) -> Peak:
    empty_peak = Peak(0.0, np.zeros(3), np.ones(1, complex), is_at_edge=True)  # the tissue has no surface
    return max(peaks, key=lambda peak: peak.value, default=empty_peak)


def _iterate_seeds(
    mesh: TissueMesh, points_mm: Floats, scores: Floats, side_mm: float
) -> Iterator[tuple[Floats, Floats]]:
    """Yield the centre and frame of each start of the search: the best `points_mm`, at least `side_mm` apart."""
    cells, areas_mm2, *_ = mesh.surface
    surface_mm, scores, min_score = (
        mesh.compute_cell_centres(cells),
        scores.copy(),
        _MIN_SEED_FRACTION * scores.max(initial=0),
    )
    for _ in range(_MAX_SEED_COUNT):
        if scores.max(initial=0) <= min_score:
            return
        centre_mm = points_mm[scores.argmax()]
        scores[np.linalg.norm(points_mm - centre_mm, axis=1) < side_mm] = 0
        is_near = np.linalg.norm(surface_mm - centre_mm, axis=1) < side_mm / 2
        is_near &= areas_mm2 @ areas_mm2[np.linalg.norm(surface_mm - centre_mm, axis=1) < side_mm / 8].sum(axis=0) > 0
        inward_normal = -areas_mm2[is_near].sum(axis=0)
        if inward_normal.any():
            inward_normal /= np.linalg.norm(inward_normal)
            yield centre_mm, np.array([*compute_perpendicular_basis(inward_normal), inward_normal])


def _optimise_square_pose(
    mesh: TissueMesh,
    centre_mm: Floats,
    frame: Floats,
    local_mm: Floats,
    widths_mm: Floats,
    side_mm: float,
    compute_power: PowerFunction,
) -> Peak:
    """Return the peak density in W/m², by a pattern search over the square's offset and rotation in its plane.

    A pose is (u, v, angle·`side_mm` / 4), in mm. The step is halved whenever no neighbouring pose improves the power.
    """
    patch_widths_mm = np.sqrt(widths_mm**2 @ frame[:2].T ** 2)
    local_mm = np.ascontiguousarray(local_mm[:, :2])

    def evaluate_pose(pose: Floats) -> tuple[float, Complexes]:
        return compute_power(
            _compute_overlap_fractions(local_mm, patch_widths_mm, side_mm, pose[0], pose[1], pose[2] / side_mm * 4)
        )

    pose = max(
        (np.array([0, 0, rotation_index * side_mm * np.pi / 16]) for rotation_index in (0, 1)),
        key=lambda pose: evaluate_pose(pose)[0],
    )
    (power_w, amplitudes), step_mm = evaluate_pose(pose), side_mm / 8
    while step_mm > side_mm / 100:
        for trial_pose in pose + step_mm * np.concatenate([np.eye(3), -np.eye(3)]):
            if np.abs(trial_pose[:2]).max() > side_mm / 2:
                continue
            trial_power_w, trial_amplitudes = evaluate_pose(trial_pose)
            if trial_power_w > power_w * (1 + 1e-4):
                pose, power_w, amplitudes = trial_pose, trial_power_w, trial_amplitudes
                break
        else:
            step_mm /= 2
    centre_mm = centre_mm + pose[:2] @ frame[:2]
    cells, _, is_cut, _ = mesh.surface
    cut_offsets_mm = (mesh.compute_cell_centres(cells[is_cut]) - centre_mm) @ frame.T
    cut_offsets_mm = cut_offsets_mm[np.abs(cut_offsets_mm[:, 2]) < side_mm / 8, :2]
    cut_fractions = _compute_overlap_fractions(
        cut_offsets_mm, np.full_like(cut_offsets_mm, side_mm / 20), side_mm, 0.0, 0.0, pose[2] / side_mm * 4
    )
    return Peak(
        power_w / (side_mm * MM) ** 2, centre_mm, amplitudes, bool(np.count_nonzero(cut_fractions) > 8), side_mm
    )


@compile_inline
def _integrate_patch_profile(distance: float) -> float:
    """Return the fraction of a patch inside an edge, from its centre's `distance` inside that edge in patch widths.

    The patch has a triangular profile over two widths, so that a rotated square does not alias with the mesh. Its
    integral is 1/2 + d - d·|d| / 2, for the distance d clipped to [-1, 1].
    """
    distance = min(max(distance, -1.0), 1.0)
    return 0.5 + distance - distance * abs(distance) / 2


@compile_kernel(fastmath=True)
def _compute_overlap_fractions(
    points_mm: Array, patch_widths_mm: Array, side_mm: float, u: float, v: float, angle_rad: float
) -> Array:
    """Return the fraction of each point's patch inside the square centred at (u, v) mm and rotated by `angle_rad`."""
    fractions, cosine, sine = np.empty(len(points_mm), np.float32), np.cos(angle_rad), np.sin(angle_rad)
    for i in range(len(points_mm)):
        du, dv = points_mm[i, 0] - u, points_mm[i, 1] - v
        u_width, v_width = patch_widths_mm[i, 0], patch_widths_mm[i, 1]
        u_distance = (side_mm / 2 - abs(du * cosine + dv * sine)) / np.sqrt(
            (u_width * cosine) ** 2 + (v_width * sine) ** 2
        )
        v_distance = (side_mm / 2 - abs(dv * cosine - du * sine)) / np.sqrt(
            (u_width * sine) ** 2 + (v_width * cosine) ** 2
        )
        fractions[i] = _integrate_patch_profile(u_distance) * _integrate_patch_profile(v_distance)
    return fractions
