"""Plots of the far field: polar cuts in the principal planes, and a map over all directions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.interpolate import RegularGridInterpolator

from emsim.core.constants import AXES, Floats
from emsim.visualisation.plot_data import PlotData
from emsim.visualisation.sections import Plane
from emsim.visualisation.style import add_colour_bar, add_legend

_RANGE_DB, _RING_STEP_DB = 40, 10
_CUT_ANGLES_DEG = np.arange(361.0)


def compute_gains(data: PlotData, port_index: int, frequency_index: int) -> tuple[Floats, Floats]:
    """Return φ from 0° to 360°, and the partial gains G = G_max·|E|² / max(|Eθ|² + |Eφ|²) as (θ, φ, polarisation)."""
    intensities = np.abs(data.fields["far_field_v"][port_index, frequency_index].astype(complex)) ** 2
    peak_gain = 10 ** (data.fields["gain_dbi"][port_index, frequency_index] / 10)
    gains = np.nan_to_num(peak_gain * intensities / intensities.sum(axis=-1).max())
    return np.append(data.field_axes["phi_deg"], 360), np.concatenate([gains, gains[:, :1]], axis=1)


def _get_scale_top_dbi(gains: Floats) -> float:
    return float(5 * np.ceil(_to_dbi(gains.sum(axis=-1).max(), -200) / 5))


def _to_dbi(gains: Any, floor_dbi: float) -> Any:
    return 10 * np.log10(np.maximum(gains, 10 ** (floor_dbi / 10)))


def draw_pattern_cut(axes: Any, data: PlotData, plane: Plane, port_index: int, frequency_index: int, case: str) -> None:
    """Draw the gain of both polarisations on polar `axes`. The angle is φ in the xy plane, and otherwise θ."""
    phi_deg, gains = compute_gains(data, port_index, frequency_index)
    angles_deg, tick_angles_deg = _CUT_ANGLES_DEG, np.arange(0, 360, 30)
    if plane.normal_axis == 2:
        directions_deg, tick_values_deg = (np.full_like(angles_deg, 90), angles_deg), tick_angles_deg
    else:
        directions_deg = 180 - np.abs(180 - angles_deg), 90.0 * (plane.normal_axis == 0) + 180 * (angles_deg > 180)
        tick_values_deg = 180 - np.abs(180 - tick_angles_deg)
        axes.set_theta_zero_location("N")
        axes.set_theta_direction(-1)
    cut_gains = RegularGridInterpolator((data.field_axes["theta_deg"], phi_deg), gains)(directions_deg)
    top_dbi = _get_scale_top_dbi(gains)
    floor_dbi = top_dbi - _RANGE_DB
    for values, label, line_style in zip(cut_gains.T, (r"$G_\theta$", r"$G_\phi$"), ("-", "--"), strict=True):
        axes.plot(np.radians(angles_deg), _to_dbi(values, floor_dbi), line_style, label=label)
    tick_labels = [f"{value}°" for value in tick_values_deg]
    for tick_index, axis in zip((0, 3) if plane.normal_axis == 2 else (3, 0), plane.axes, strict=True):
        tick_labels[tick_index] = f"+${AXES[axis]}$"
    axes.set_thetagrids(tick_angles_deg, tick_labels)
    rings_dbi = np.arange(floor_dbi + _RING_STEP_DB, top_dbi + 1, _RING_STEP_DB)
    ring_labels = [f"{value:.0f}".replace("-", "−") for value in rings_dbi]
    axes.set_rgrids(rings_dbi, ring_labels, angle=75 if plane.normal_axis == 2 else 15, fontsize=8, color="#555555")
    axes.set_ylim(floor_dbi, top_dbi)
    axes.tick_params(axis="x", pad=3)
    axes.grid(color="#dddddd", linewidth=0.6)
    axes.set_title(f"Gain (dBi), ${plane.name}$ plane, {case}")
    add_legend(axes, loc="center", bbox_to_anchor=(1.13, 0.02), frameon=False)


def draw_pattern_map(axes: Axes, data: PlotData, port_index: int, frequency_index: int, case: str) -> None:
    """Draw the total gain in all directions, with a marker at its peak."""
    theta_deg, (phi_deg, gains) = data.field_axes["theta_deg"], compute_gains(data, port_index, frequency_index)
    top_dbi = _get_scale_top_dbi(gains)
    gains_dbi = _to_dbi(gains.sum(axis=-1), top_dbi - _RANGE_DB)
    levels_dbi = np.arange(top_dbi - 25, top_dbi + 0.5)
    image = axes.contourf(phi_deg, theta_deg, gains_dbi, levels_dbi, cmap="inferno", extend="min")
    add_colour_bar(axes, image, "Gain (dBi)", ticks=levels_dbi[::5])
    theta_index, phi_index = np.unravel_index(gains_dbi.argmax(), gains_dbi.shape)
    axes.plot(phi_deg[phi_index], theta_deg[theta_index], "k+", clip_on=False)
    axes.set(xlabel=r"$\phi$ (°)", ylabel=r"$\theta$ (°)", xticks=range(0, 361, 90), yticks=range(0, 181, 45))
    axes.set(ylim=(180, 0), title=f"Peak {gains_dbi.max():.1f} dBi, {case}".replace("-", "−"))
