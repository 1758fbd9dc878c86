"""The definitions of the built-in materials. Sources and ranges are listed in docs/materials.md."""

from typing import Any

from emsim.materials.thermal_data import THERMAL_KEYS, THERMAL_RECORDS


def _create_tissue(
    density_kg_m3: float, eps_inf: float, conductivity_s_m: float, *poles: tuple[float, float, float]
) -> dict[str, Any]:
    """Return the table of a Cole-Cole material. Each pole is (delta, tau_ps, alpha)."""
    return {
        "permittivity": eps_inf,
        "conductivity_s_m": conductivity_s_m,
        "poles": [{"delta": delta, "tau_ps": tau_ps, "alpha": alpha} for delta, tau_ps, alpha in poles],
        "tissue": True,
        "density_kg_m3": density_kg_m3,
    }


_PS_PER_NS, _PS_PER_US, _PS_PER_MS = 1e3, 1e6, 1e9  # in picoseconds

# Lazebnik et al. 2007 and Zastrow et al. 2008, in order of increasing water content.
_BREAST_CURVES = {
    "fat-minimum": _create_tissue(911, 2.293, 0.002, (0.141, 16.40, 0.251)),
    "fat-low": _create_tissue(911, 2.908, 0.020, (1.200, 16.88, 0.069)),
    "fat-median": _create_tissue(911, 3.140, 0.036, (1.708, 14.65, 0.061)),
    "fat-high": _create_tissue(911, 4.031, 0.083, (3.654, 14.12, 0.055)),
    "gland-low": _create_tissue(1040, 9.941, 0.462, (26.60, 10.90, 0.003)),
    "gland-median": _create_tissue(1040, 7.821, 0.713, (41.48, 10.66, 0.047)),
    "gland-high": _create_tissue(1040, 6.151, 0.809, (48.26, 10.26, 0.049)),
    "gland-maximum": _create_tissue(1040, 1.000, 1.370, (66.31, 7.585, 0.063)),
}
BREAST_CURVE_NAMES = tuple(_BREAST_CURVES)

# Lazebnik et al. 2007.
_LAZEBNIK_TISSUES = {
    "tumour-low": _create_tissue(1040, 7.670, 0.748, (43.92, 10.70, 0.028)),
    "tumour": _create_tissue(1040, 6.749, 0.794, (50.09, 10.50, 0.051)),
    "tumour-high": _create_tissue(1040, 9.058, 0.899, (51.31, 10.84, 0.022)),
    "breast-mixed": _create_tissue(975, 5.573, 0.524, (34.57, 9.149, 0.095)),
}

# Gabriel, Lau and Gabriel 1996, with densities from the IT'IS database V3.0.
# fmt: off
_GABRIEL_TISSUES = {
    "skin": _create_tissue(1109, 4, 0.0002, (32, 7.234, 0), (1100, 32.481 * _PS_PER_NS, 0.2)),
    "skin-wet": _create_tissue(1109, 4, 0, (39, 7.958, 0.1), (280, 79.577 * _PS_PER_NS, 0),
                        (3e4, 1.592 * _PS_PER_US, 0.16), (3e4, 1.592 * _PS_PER_MS, 0.2)),
    "breast-fat": _create_tissue(911, 2.5, 0.01, (3, 17.68, 0.1), (15, 63.66 * _PS_PER_NS, 0.1),
                          (5e4, 454.7 * _PS_PER_US, 0.1), (2e7, 13.26 * _PS_PER_MS, 0)),
    "fat": _create_tissue(911, 2.5, 0.01, (3, 7.958, 0.2), (15, 15.915 * _PS_PER_NS, 0.1),
                   (3.3e4, 159.155 * _PS_PER_US, 0.05), (1e7, 7.958 * _PS_PER_MS, 0.01)),
    "fat-infiltrated": _create_tissue(911, 2.5, 0.035, (9, 7.958, 0.2), (35, 15.915 * _PS_PER_NS, 0.1),
                               (3.3e4, 159.155 * _PS_PER_US, 0.05), (1e7, 15.915 * _PS_PER_MS, 0.01)),
    "muscle": _create_tissue(1090, 4, 0.2, (50, 7.234, 0.1), (7000, 353.678 * _PS_PER_NS, 0.1),
                      (1.2e6, 318.31 * _PS_PER_US, 0.1), (2.5e7, 2.274 * _PS_PER_MS, 0)),
    "breast-gland": _create_tissue(1040, 4, 0.5, (55, 7.958, 0.1), (2500, 159.155 * _PS_PER_NS, 0.1),
                            (1e5, 159.155 * _PS_PER_US, 0.2), (4e7, 15.915 * _PS_PER_MS, 0)),
    "blood": _create_tissue(1050, 4, 0.7, (56, 8.377, 0.1), (5200, 132.629 * _PS_PER_NS, 0.1)),
    "bone-cortical": _create_tissue(1908, 2.5, 0.02, (10, 13.263, 0.2), (180, 79.577 * _PS_PER_NS, 0.2),
                             (5000, 159.155 * _PS_PER_US, 0.2), (1e5, 15.915 * _PS_PER_MS, 0)),
    "bone-cancellous": _create_tissue(1178, 2.5, 0.07, (18, 13.263, 0.22), (300, 79.577 * _PS_PER_NS, 0.25),
                               (2e4, 159.155 * _PS_PER_US, 0.2), (2e7, 15.915 * _PS_PER_MS, 0)),
    "lung": _create_tissue(394, 2.5, 0.03, (18, 7.958, 0.1), (500, 63.662 * _PS_PER_NS, 0.1),
                    (2.5e5, 159.155 * _PS_PER_US, 0.2), (4e7, 7.958 * _PS_PER_MS, 0)),
}
# fmt: on

# Godinho et al., Med. Phys. 48:5974, 2021.
_AXILLA_TISSUES = {
    "axilla-skin": _create_tissue(1109, 15.93, 0.83, (23.83, 13, 0)),
    "axilla-fat": _create_tissue(911, 3.12, 0.05, (1.59, 13, 0)),
    "axilla-lung": _create_tissue(394, 7.62, 0.81, (14.03, 13, 0)),
    "axilla-muscle": _create_tissue(1090, 21.66, 0.89, (33.24, 13, 0)),
    "node-healthy": _create_tissue(1035, 11.05, 0.49, (24.74, 13, 0)),
    "node-metastatic": _create_tissue(1035, 14.40, 0.74, (36.63, 13, 0)),
}

# Substrates are at their usual nominal values.
_HARDWARE_MATERIALS: dict[str, dict[str, Any]] = {
    "air": {"permittivity": 1, "conductivity_s_m": 0, "tissue": False},
    "copper": {"permittivity": 1, "conductivity_s_m": 5.8e7, "tissue": False},
    # Over the widest band that can be solved, the nearest causal model is 3.3 % from a constant loss tangent of 0.02.
    "fr4": {"permittivity": 4.3, "loss_tangent": 0.02, "tissue": False, "max_fit_error": 0.05},
    "ro3003": {"permittivity": 3.0, "loss_tangent": 0.001, "tissue": False},
    "ro3010": {"permittivity": 10.2, "loss_tangent": 0.0022, "tissue": False},
    "ro4003": {"permittivity": 3.38, "loss_tangent": 0.0027, "tissue": False},
    "duroid-5880": {"permittivity": 2.2, "loss_tangent": 0.0009, "tissue": False},
}

_TISSUES = _BREAST_CURVES | _LAZEBNIK_TISSUES | _GABRIEL_TISSUES | _AXILLA_TISSUES

BUILT_IN_DEFINITIONS = _HARDWARE_MATERIALS | {
    name: definition | {key: getattr(THERMAL_RECORDS[name], key) for key in THERMAL_KEYS}
    for name, definition in _TISSUES.items()
}
