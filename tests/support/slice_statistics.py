"""Statistics of real and synthetic slices, from their permittivity at 1 GHz."""

import numpy as np
from scipy import ndimage, signal
from scipy.io import loadmat

import emsim
from emsim.simulation.expansion import expand_scene

PERMITTIVITY_BIN_EDGES = (0, 5, 7.7, 20, 36, 100)  # fat ends at 7.7 and gland begins at 36


def load_real_slices(data_directory, density_class):
    files = map(loadmat, sorted(data_directory.glob(f"wisconsin_slices/class_{density_class}_*.mat")))
    return [(file["epsilon_r"], (1e3 * file["dx"].item(), 1e3 * file["dy"].item())) for file in files]


def generate_synthetic_slice(density_class, seed):
    phantom = emsim.BreastSlice(density_class=density_class, seed=seed)
    layout = expand_scene(emsim.load_scene("breast-slice").replace(phantom=phantom, tumours=[])).layout
    pixel_centres_mm = (np.arange(108) - 53.5) * 150 / 108
    return layout.compute_permittivities(1e9).real[
        layout.rasterise_materials(pixel_centres_mm, pixel_centres_mm, np.zeros(1))[..., 0]
    ], (150 / 108,) * 2


def compute_slice_statistics(permittivity, pixel_mm):
    """Return the permittivity histogram and the correlation length in mm, of the tissue over 4 mm deep.

    The correlation length is the equivalent radius of the region in which the autocorrelation exceeds 1/e.
    """
    breast_mask = ndimage.binary_fill_holes(np.abs(permittivity - 10) > 1e-6)
    interior_mask = ndimage.distance_transform_edt(breast_mask, pixel_mm) > 4
    deviation = (permittivity - permittivity[interior_mask].mean()) * interior_mask
    correlation = signal.correlate(deviation, deviation) / np.sum(deviation**2)
    component_labels, _ = ndimage.label(correlation > 1 / np.e)
    area_mm2 = np.sum(component_labels == component_labels.flat[correlation.argmax()]) * np.prod(pixel_mm)
    return np.histogram(permittivity[interior_mask], PERMITTIVITY_BIN_EDGES)[0] / interior_mask.sum(), np.sqrt(
        area_mm2 / np.pi
    )
