"""The result of one simulation."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, Array, Complexes, Floats
from emsim.core.decibels import to_decibels
from emsim.core.display import render_html_table
from emsim.core.errors import InputError
from emsim.scene.port_references import IS_MODE_KEY, SPECTRUM_KEY, compute_input_impedances
from emsim.scene.solution import SurfaceCurrents
from emsim.simulation.scene import Scene


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The result of `emsim.simulate`. Its arrays have the names and meanings that they have in a dataset."""

    scene: Scene
    """The scene that was solved."""
    frequency_hz: Floats
    """The frequencies of `s`."""
    s: Complexes
    """The S-parameters or fields as complex64, with the axes (frequency, receiver, transmitter).

    A moving array adds a first axis, the view.
    """
    quantity: str
    """A description of what `s` holds, such as S-parameters or a scattered field."""
    quality: dict[str, float | int | bool]
    """The quality metrics by name, such as `converged`, `passivity` and `reciprocity`."""
    labels: dict[str, Array]
    """The labels by name, such as `tumour_present` and `tissue`."""
    geometry: dict[str, Floats]
    """The positions of the ports or probes, and the ports' axes and reference impedances, and the wave ports' modes."""
    label_axes_m: dict[str, Floats]
    """The centres of the label maps' cells along x, y and z."""
    fields: dict[str, Array]
    """The arrays that `scene.fields` records, for 1 W incident on each port in turn.

    Their axes are (transmitter, field frequency, ...).
    """
    field_axes: dict[str, Floats]
    """The coordinates along the axes of `fields`, such as `theta_deg` and `x_m`."""
    solver_seconds: float
    """The time that the solver took."""
    references: dict[str, Complexes] = field(default_factory=dict)
    """The S of each reference scene in `scene.calibration`, with the axes of `s`."""
    currents: SurfaceCurrents | None = None
    """The current on the metal at the frequencies of `scene.fields`, if it was recorded."""

    def __repr__(self) -> str:
        band_text = " to ".join(f"{value:.4g}" for value in np.unique(self.frequency_hz[[0, -1]]) / GHZ)
        convergence_text = "converged" if self.quality["converged"] else "not converged"
        return f"Result({self.quantity}, s={self.s.shape}, {band_text} GHz, {convergence_text})"

    def _repr_html_(self) -> str:
        return render_html_table(self.summarise(), repr(self))

    def summarise(self) -> dict[str, Any]:
        """Return what `emsim simulate` prints: the quality metrics, and each port's match, powers and gains."""
        summary: dict[str, Any] = dict(self.quality)
        if np.isnan(summary.get("observed_order", 0)):
            summary["observed_order"] = "none: the changes do not shrink steadily, so mesh_error is uncertain"
        if self.scene.solver != "fdtd" or self.s.ndim == 4:
            return summary
        for port_index in range(self.s.shape[-1]):
            metrics = {name: values[port_index].tolist() for name, values in self.fields.items() if values.ndim == 2}
            if self.scene.plane_wave:
                summary |= metrics
            else:
                summary[f"port {port_index + 1}"] = self._summarise_match(port_index) | metrics
        if "mode_impedance_ohm" in self.geometry:
            summary |= self._summarise_modes()
        return summary

    def _summarise_modes(self) -> dict[str, Any]:
        """Return the impedance and the propagation constant of each wave port's mode, at the middle frequency."""
        index = len(self.frequency_hz) // 2
        modes = zip(
            *(self.geometry[key][index] for key in ("mode_impedance_ohm", "propagation_constant_per_m")), strict=True
        )
        return {
            f"wave port {number}": {
                "frequency_ghz": float(self.frequency_hz[index] / GHZ),
                "mode_impedance_ohm": complex(impedance_ohm),
                "attenuation_db_m": float(constant_per_m.real * 20 / np.log(10)),
                "phase_constant_rad_m": float(constant_per_m.imag),
            }
            for number, (impedance_ohm, constant_per_m) in enumerate(modes, start=1)
        }

    def _summarise_match(self, port_index: int) -> dict[str, Any]:
        """Return a port's matched bands, and its lowest reflection with the frequency and the impedance there."""
        port, reflections_db = port_index + 1, to_decibels(self.s[:, port_index, port_index])
        best_index = int(reflections_db.argmin())
        return {
            "matched_bands_ghz": [list(band) for band in self.matched_bands_ghz(port)] or "none",
            f"best_s{port}{'_' * (port > 9)}{port}_db": float(reflections_db[best_index]),
            "best_frequency_ghz": float(self.frequency_hz[best_index] / GHZ),
            "best_impedance_ohm": complex(self.input_impedance_ohm()[best_index, port_index]),
        }

    def collect_arrays(self) -> dict[str, Array]:
        """Return every array that is stored for a sample, by its name in a dataset."""
        view_arrays = {"s": self.s} | {f"fields/{name}": value for name, value in self.fields.items()}
        view_arrays |= {f"s_{name}": value for name, value in self.references.items()}
        view_arrays |= {f"geometry/{name}": value for name, value in self.geometry.items()}
        arrays = {name: value if self.s.ndim == 4 else value[None] for name, value in view_arrays.items()}
        arrays |= {f"labels/{name}": value for name, value in self.labels.items()}
        return arrays | {f"quality/{name}": np.array(value) for name, value in self.quality.items()}

    def view(self, index: int) -> "Result":
        """Return the result at one position of a moving array.

        Args:
            index: The view, counted from 0.
        """
        if not 0 <= index < (view_count := len(self.s) if self.s.ndim == 4 else 1):
            raise InputError("view", f"cannot be {index}", f"Choose from 0 to {view_count - 1}.")
        if self.s.ndim == 3:
            return self
        geometry, fields, references = (
            {name: value[index] for name, value in arrays.items()}
            for arrays in (self.geometry, self.fields, self.references)
        )
        return replace(self, s=self.s[index], geometry=geometry, fields=fields, references=references)

    def _get_reference_impedances_ohm(self) -> Floats:
        """Return each port's reference impedance in Ω. Raise InputError unless `s` is the S-parameters of one view."""
        if self.scene.solver != "fdtd" or self.scene.plane_wave:
            raise InputError("the result", "contains field values, not S-parameters", "Read them from result.s.")
        if self.s.ndim == 4:
            raise InputError("the result", f"has {len(self.s)} views", "Choose one with view(index).")
        return self.geometry["reference_impedance_ohm"]

    def input_impedance_ohm(self) -> Complexes:
        """Return Z = Z0 (1 + Sii) / (1 - Sii) in Ω, with the axes (frequency, port).

        Z0 is the reference impedance of port i. The other ports are matched. For a port with `reactance_ohm`, the
        numerator is Z0* + Z0 Sii.
        """
        self._get_reference_impedances_ohm()  # raises unless `s` is S-parameters
        reflection = np.diagonal(self.s, axis1=1, axis2=2).astype(complex)
        return compute_input_impedances(reflection, self.geometry)

    def matched_bands_ghz(self, port: int = 1, level_db: float = -10) -> list[tuple[float, float]]:
        """Return the (start, stop) of each band in which a port is matched. The edges are interpolated linearly in |S|.

        Args:
            port: The port, counted from 1.
            level_db: The level below which the reflection counts as matched.
        """
        if not 1 <= port <= len(self._get_reference_impedances_ohm()):
            raise InputError(
                "port", f"cannot be {port}", f"Choose from 1 to {len(self._get_reference_impedances_ohm())}."
            )
        excess_magnitude = np.abs(self.s[:, port - 1, port - 1]) - 10 ** (level_db / 20)
        frequencies_ghz = self.frequency_hz / GHZ
        crossing_indices = np.flatnonzero(np.diff(excess_magnitude < 0))
        crossings_ghz = frequencies_ghz[crossing_indices] + np.diff(frequencies_ghz)[
            crossing_indices
        ] * excess_magnitude[crossing_indices] / (
            excess_magnitude[crossing_indices] - excess_magnitude[crossing_indices + 1]
        )
        band_edges_ghz = [
            *frequencies_ghz[:1][excess_magnitude[:1] < 0],
            *crossings_ghz,
            *frequencies_ghz[-1:][excess_magnitude[-1:] < 0],
        ]
        return [
            (float(start_ghz), float(stop_ghz))
            for start_ghz, stop_ghz in zip(band_edges_ghz[::2], band_edges_ghz[1::2], strict=True)
        ]

    def network(self) -> Any:
        """Return the S-parameters as a `skrf.Network`."""
        from skrf import Frequency, Network  # slow to import

        reference_impedances_ohm = np.tile(self._get_reference_impedances_ohm(), (len(self.s), 1))
        return Network(
            frequency=Frequency.from_f(self.frequency_hz, unit="Hz"),
            s=self.s,
            z0=self.geometry.get(SPECTRUM_KEY, reference_impedances_ohm),
            s_def="traveling" if np.all(self.geometry.get(IS_MODE_KEY, False)) else "power",
            name="emsim",
        )
