"""Radar images at arbitrary points in a homogeneous medium, evaluated exactly at each frequency."""

from collections.abc import Callable

import numpy as np
from scipy.constants import speed_of_light
from scipy.spatial.distance import cdist
from scipy.special import hankel2

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError
from emsim.datasets.storage.reader import Dataset
from emsim.imaging.setups import read_antenna_positions


def delay_and_sum(s: Complexes, dataset: Dataset, points_m: Floats, permittivity: float, row: int = 0) -> Floats:
    """Return the intensity at `points_m`, after compensating each path's delay by the factor G = exp(-j Re(k) d).

    k is the medium's wavenumber in rad/m, and d is the distance in m from an antenna to the point.

    Args:
        s: The scattering data (view, frequency, receiver, transmitter), with the skin reflection removed by subtracting
            a twin or a rotated scan.
        dataset: The dataset that gives the antenna positions and the frequencies.
        points_m: The image points, with the coordinates along the last axis.
        permittivity: The relative permittivity of the medium.
        row: The row of `dataset` whose antenna positions are used.
    """
    return _apply_matched_filter(
        s, dataset, points_m, permittivity, row, lambda k, distances_m: np.exp(-1j * k.real * distances_m)
    )


def back_propagate(s: Complexes, dataset: Dataset, points_m: Floats, permittivity: complex, row: int = 0) -> Floats:
    """Return the image of `delay_and_sum` with the medium's Green's function: the adjoint of the Born approximation.

    G is the Hankel function H₀⁽²⁾(k d) in 2D, and exp(-j k d) / d in 3D.

    Args:
        s: The scattering data, as for `delay_and_sum`.
        dataset: The dataset that gives the antenna positions and the frequencies.
        points_m: The image points, with the coordinates along the last axis.
        permittivity: The complex relative permittivity of the medium.
        row: The row of `dataset` whose antenna positions are used.
    """

    def evaluate_green_function(k: complex, distances_m: Floats) -> Complexes:
        is_2d = np.shape(points_m)[-1] == 2
        return np.asarray(
            hankel2(0, k * distances_m) if is_2d else np.exp(-1j * k * distances_m) / distances_m, complex
        )

    return _apply_matched_filter(s, dataset, points_m, permittivity, row, evaluate_green_function)


def _apply_matched_filter(
    s: Complexes,
    dataset: Dataset,
    points_m: Floats,
    permittivity: complex,
    row: int,
    propagator: Callable[[complex, Floats], Complexes],
) -> Floats:
    """Return |Σ conj(w) s|² / Σ |w|² at each point, summed over the views, frequencies and measured channels.

    w = G(k, d_receiver) G(k, d_transmitter), where G is `propagator`, k the wavenumber in rad/m and d the distance from
    the point to an antenna in m. The denominator removes the bias towards points near an antenna.
    """
    receivers_m, transmitters_m = read_antenna_positions(dataset, row)
    if np.shape(s) != dataset.s.shape[1:] or np.shape(points_m)[-1] != receivers_m.shape[-1]:
        remedy = f"Pass s of shape {dataset.s.shape[1:]}, and points_m with {receivers_m.shape[-1]} coordinates."
        raise InputError("s or points_m", "does not match the shape of the dataset", remedy)
    if not np.real(permittivity) >= 1 or np.imag(permittivity) > 0:
        raise InputError("permittivity", f"cannot be {permittivity}", "Pass ε′ - jε″, with ε′ ≥ 1 and ε″ ≥ 0.")
    flat_points_m = np.reshape(points_m, (-1, receivers_m.shape[-1]))
    wavenumbers = 2 * np.pi * dataset.frequency * np.sqrt(complex(permittivity)) / speed_of_light
    coherent_sum, squared_norm = np.zeros(len(flat_points_m), complex), np.zeros(len(flat_points_m))
    for view_s, *antenna_positions_m in zip(s, receivers_m, transmitters_m, strict=True):
        antenna_distances_m = [np.maximum(cdist(flat_points_m, positions), 1e-6) for positions in antenna_positions_m]
        for k, matrix in zip(wavenumbers, view_s, strict=True):
            rx_weights, tx_weights = (propagator(k, distances_m).conj() for distances_m in antenna_distances_m)
            coherent_sum += ((rx_weights @ np.nan_to_num(matrix)) * tx_weights).sum(axis=1)
            squared_norm += ((np.abs(rx_weights) ** 2 @ np.isfinite(matrix)) * np.abs(tx_weights) ** 2).sum(axis=1)
    return np.asarray(np.abs(coherent_sum) ** 2 / squared_norm).reshape(np.shape(points_m)[:-1])
