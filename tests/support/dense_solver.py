"""The 2D system assembled in full and solved by LU."""

import numpy as np
from scipy import linalg
from scipy.special import gamma, hankel2


def solve_dense_scattering(contrast, x, y, wavenumber, transmitters, receivers):
    """Return the scattered Ez (receiver, transmitter) for the `contrast` k0² Δε on the lattice x × y."""
    pixel_size = x[1] - x[0]
    i, j = np.nonzero(contrast)
    scaled_contrast = contrast[i, j] * pixel_size**2 / 4j
    distances = np.hypot(*np.indices(contrast.shape))
    distances[0, 0] = 2 * np.sqrt(np.pi) / gamma(0.25) ** 2
    matrix = hankel2(0, wavenumber * pixel_size * distances)[np.abs(i[:, None] - i), np.abs(j[:, None] - j)]
    matrix *= -scaled_contrast
    matrix[np.diag_indices_from(matrix)] += 1

    def compute_incident_fields(probes):
        return np.array(
            [hankel2(0, wavenumber * np.hypot(x[i] - probe_x, y[j] - probe_y)) for probe_x, probe_y in probes]
        )

    return (compute_incident_fields(receivers) * scaled_contrast) @ linalg.solve(
        matrix, compute_incident_fields(transmitters).T, overwrite_a=True
    )
