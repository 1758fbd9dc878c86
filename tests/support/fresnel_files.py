"""Files in Institut Fresnel's format, from the exact field of a dielectric rod."""

import numpy as np
from scipy.special import hankel2

from emsim.verification.exact.cylinders import compute_cylinder_scattering
from emsim.verification.exact.free_space import compute_wavenumber

ROD_CENTER_M, ROD_RADIUS_M, ROD_PERMITTIVITY = np.array([0.02, -0.01]), 0.015, 3


def compute_ring_positions(count, radius):
    angles_rad = 2 * np.pi * np.arange(count) / count
    return radius * np.column_stack([np.cos(angles_rad), np.sin(angles_rad)])


def format_fresnel_file(source_count, frequencies_ghz, receiver_step):
    """Return the rows as text, and the scattered field (frequency, receiver, source) that they should give.

    `receiver_step` is in degrees. Each source has a random gain at each frequency.
    """
    receiver_count, radii_m = (72, (0.72, 0.76)) if source_count == 36 else (360, (1.67, 1.67))
    sources_m, receivers_m = map(compute_ring_positions, (source_count, receiver_count), radii_m)
    expected = np.full((len(frequencies_ghz), receiver_count, source_count), complex(np.nan, np.nan))
    rng, lines = np.random.default_rng(0), []
    for source, source_m in enumerate(sources_m):
        receivers = (source * 360 // source_count + np.arange(60, 301, receiver_step)) % 360 * receiver_count // 360
        for index, frequency_ghz in enumerate(frequencies_ghz):
            positions_m = [source_m - ROD_CENTER_M], receivers_m[receivers] - ROD_CENTER_M
            s = compute_cylinder_scattering([ROD_RADIUS_M], [ROD_PERMITTIVITY, 1], frequency_ghz * 1e9, *positions_m)
            expected[index, receivers, source] = s[:, 0]
            distances_m = np.linalg.norm(receivers_m[receivers] - source_m, axis=1)
            incident = hankel2(0, compute_wavenumber(1, frequency_ghz * 1e9) * distances_m)
            fields = np.column_stack([incident + s[:, 0], incident]) * np.exp(rng.normal() + 6j * rng.random())
            for receiver, values in zip(receivers, fields.view(float), strict=True):
                lines.append(
                    f"{source + 1} {receiver + 1} {frequency_ghz:.1f} {' '.join(map('{:.8e}'.format, values))}\n"
                )
    return "".join(lines), expected
