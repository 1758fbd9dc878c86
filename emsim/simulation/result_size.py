"""Estimates the memory of a scene's result from its counts, before anything is allocated."""

from math import prod

from emsim.core.machine import require_memory
from emsim.simulation.scene import Scene

_STORED_BYTES = 8  # complex64
# S is solved in complex128, and up to four copies exist while it is assembled and checked.
_WORKING_BYTES = 4 * 16
_LABEL_BYTES = 7  # for each cell of a label map: an int32 material index, its class, and two masks


def count_channels(scene: Scene) -> tuple[int, int]:
    """Return the receiver count and the transmitter count."""
    if scene.probes:
        return len(scene.probes.get_receiver_positions_mm()), len(scene.probes.get_transmitter_positions_mm())
    return (scene.port_count + 1, 1) if scene.plane_wave else (scene.port_count, scene.port_count)


def count_s_values(scene: Scene) -> int:
    return scene.view_count * len(scene.frequencies.to_hz()) * prod(count_channels(scene))


def count_field_values(scene: Scene) -> int:
    if not (fields := scene.fields):
        return 0
    if scene.probes:
        point_count = prod(map(len, fields.compute_2d_axes_mm(scene.probes)))
        return count_channels(scene)[1] * len(fields.frequencies_ghz) * point_count
    values_per_frequency = (
        6 * prod(fields.compute_near_field_shape() or [0])
        + 4 * fields.polar_step_count * (fields.polar_step_count + 1) * fields.has_far_field
    )
    return scene.view_count * count_channels(scene)[1] * len(fields.frequencies_ghz) * values_per_frequency


def estimate_result_bytes(scene: Scene) -> float:
    """Return the peak memory in bytes while the result is assembled."""
    s_bytes = count_s_values(scene) * (_WORKING_BYTES + (16 + _STORED_BYTES) * len(scene.calibration))
    label_bytes = _LABEL_BYTES * prod(scene.labels.shape or [0]) if scene.labels else 0
    return float(s_bytes + 2 * _STORED_BYTES * count_field_values(scene) + label_bytes)


def require_result_memory(scene: Scene) -> None:
    shape = " × ".join(
        f"{count:,}" for count in (scene.view_count, len(scene.frequencies.to_hz()), *count_channels(scene))
    )
    s_gb = _STORED_BYTES * count_s_values(scene) / 1e9
    subject = f"S of {shape} (view, frequency, receiver, transmitter) takes {s_gb:,.1f} GB, and computing it"
    if _WORKING_BYTES * count_s_values(scene) < estimate_result_bytes(scene) / 4:
        subject = "its fields and label maps"
    remedy = "Use fewer frequencies, probes, ports or views, or coarser [fields] and [labels]."
    require_memory(estimate_result_bytes(scene), "the result", subject, remedy)
