"""Reading and writing Touchstone files, with their reference impedances."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from emsim.core.constants import Complexes, Floats
from emsim.core.errors import InputError
from emsim.core.files import translate_read_errors
from emsim.formats.text_files import read_text, require_file_size
from emsim.formats.touchstone_syntax import TouchstoneSource, standardise_touchstone

MAX_TOUCHSTONE_BYTES = 2**30
_MEMORY_FACTOR = 16  # copies of the text, and a Python float for each value
# Version 1 divides element (i, j) by R^((e_i + e_j) / 2), with these exponents e for the ports.
_NORMALISATION_EXPONENTS = {"z": 1, "y": -1, "h": (1, -1), "g": (-1, 1)}


def read_touchstone(path: str | Path, reference_ohm: float | Floats | None = None) -> Any:
    """Return a Touchstone file as a single-ended `skrf.Network`. Nothing is unpickled.

    The file's reference impedance comes from its option line, its [Reference] block, or HFSS's port comments.

    Args:
        path: A .sNp or .ts file.
        reference_ohm: The impedance to which the network is renormalised, as one value or one for each port.
    """
    from skrf import Network  # slow to import

    path, network = Path(path), Network()
    with translate_read_errors(path, "Touchstone"), warnings.catch_warnings(action="ignore"):
        require_file_size(path, MAX_TOUCHSTONE_BYTES, _MEMORY_FACTOR, "Export fewer frequencies.")
        source = standardise_touchstone(path, read_text(path, errors="replace"))
        stream = io.StringIO(source.text)
        stream.name = path.name
        try:
            network.read_touchstone(stream)
        except (IndexError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(str(error)) from error
        # In a two-port file, a decrease in frequency marks the start of noise data.
        if len(network.f) != source.frequency_count:
            raise InputError(
                str(path), "has frequencies that are not strictly increasing", "Export one sweep, in order."
            )
        _convert_to_single_ended_s(network, source)
        if not np.isfinite(network.s).all():
            raise ValueError("it contains NaN or infinite values")
        if reference_ohm is not None:
            renormalise_network(network, reference_ohm)
    return network


def _convert_to_single_ended_s(network: Any, source: TouchstoneSource) -> None:
    """Convert `network.s` in place, from the file's parameter type and modes to single-ended S-parameters."""
    import skrf.network

    matrices, z0 = network.s, network.z0
    if source.mixed_mode_order:
        transform, z0 = _build_mode_transform(source.mixed_mode_order, z0)
    if source.parameter != "s":
        if source.parameter in "gh" and network.nports != 2:
            raise ValueError("G- and H-parameters are defined for two ports only")
        if source.is_normalised:
            scales = z0 ** (np.array(_NORMALISATION_EXPONENTS[source.parameter]) / 2)
            matrices = matrices * scales[:, :, None] * scales[:, None, :]
        matrices = getattr(skrf.network, f"{source.parameter}2s")(matrices, z0)
    network.s = transform.T @ matrices @ transform if source.mixed_mode_order else matrices


def _build_mode_transform(mode_order: list[str], z0: Complexes) -> tuple[Floats, Complexes]:
    """Return the orthogonal matrix from single-ended waves to modal ones, and the modes' reference impedances.

    For the pair (p, n): a_d = (a_p - a_n) / √2 at 2 z0, and a_c = (a_p + a_n) / √2 at z0 / 2.
    """
    port_count = z0.shape[1]
    transform, mode_z0 = np.zeros((len(mode_order), port_count)), []
    for row, mode in zip(transform, mode_order, strict=True):
        port_indices = [int(digits) - 1 for digits in re.findall(r"\d+", mode)]
        if not re.fullmatch(r"s\d+|[dc]\d+,\d+", mode) or not 0 <= min(port_indices) <= max(port_indices) < port_count:
            raise ValueError(f"[Mixed-Mode Order] has the invalid entry '{mode:.20}'")
        if np.any(z0[:, port_indices[0]] != z0[:, port_indices[-1]]):
            raise ValueError(f"the ports of the mixed-mode pair '{mode}' differ in reference impedance")
        row[port_indices] = np.divide({"s": [1], "d": [1, -1], "c": [1, 1]}[mode[0]], len(port_indices) ** 0.5)
        mode_z0.append(z0[:, port_indices[0]] * {"s": 1, "d": 2, "c": 0.5}[mode[0]])
    if len(mode_order) != port_count or not np.allclose(transform.T @ transform, np.eye(port_count)):
        raise ValueError("[Mixed-Mode Order] does not cover each port once")
    return transform, np.column_stack(mode_z0)


def is_marked_unconverged(network: Any) -> bool:
    """Return whether the file has the comment that `write_touchstone` writes for an unusable result."""
    return "NOT CONVERGED" in f"{network.comments}{network.comments_after_option_line}".upper()


def renormalise_network(network: Any, reference_ohm: float | Floats) -> None:
    with warnings.catch_warnings(action="ignore"):  # a sweep that starts at 0 Hz
        network.renormalize(np.broadcast_to(reference_ohm, network.z0.shape))


def write_touchstone(path: Path, frequency_hz: Floats, s: Complexes, impedances_ohm: Floats, is_usable: bool) -> None:
    from skrf import Frequency, Network

    reference_ohm = np.tile(impedances_ohm, (len(s), 1))
    network = Network(frequency=Frequency.from_f(frequency_hz, unit="Hz"), s=s, z0=reference_ohm, name="emsim")
    network.comments = f" emsim, exp(+jwt), {'converged' if is_usable else 'NOT CONVERGED OR NOT PASSIVE'}"
    # Only version 2 can give each port its own impedance.
    version = "2.0" if path.suffix.lower() == ".ts" or np.ptp(impedances_ohm) else "1.0"
    path.write_text(network.write_touchstone(return_string=True, skrf_comment=False, version=version))
