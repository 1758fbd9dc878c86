"""The checks of the solver that an exposure report lists. The test suite enforces each of them."""

from typing import NamedTuple


class ValidationCase(NamedTuple):
    case: str
    reference: str
    tolerance: str
    test: str
    """The name of the test function."""


VALIDATION_CASES = (
    ValidationCase(
        "Each voxel's 1 g and 10 g average, on two phantoms",
        "An independent program for IEC/IEEE 62704-1, by U. Zanovello",
        "0.001 %",
        "test_average_sar_matches_reference_phantoms_in_every_voxel",
    ),
    ValidationCase(
        "Peak 1 g and 10 g SAR of a dipole under a flat phantom",
        "The IT'IS Foundation's system-check target",
        "5 %",
        "test_system_check_dipoles_match_published_targets",
    ),
    ValidationCase(
        "Peak 1 g and 10 g SAR, and absorbed power, of a dipole over a block",
        "openEMS",
        "5 %",
        "test_dipole_on_block_matches_openems",
    ),
    ValidationCase(
        "Absorbed power of a layered sphere",
        "The Mie series",
        "2 %",
        "test_layered_sphere_absorption_matches_mie_series",
    ),
    ValidationCase(
        "Absorbed power density on skin, fat and gland at 7 GHz",
        "A transmission line",
        "2 %",
        "test_absorbed_power_density_matches_layered_slab_transmittance",
    ),
    ValidationCase(
        "Incident power density 40 mm from a dipole",
        "The dipole's pattern",
        "4 %",
        "test_incident_power_density_matches_free_space_dipole",
    ),
    ValidationCase(
        "Steady temperature rise of a perfused half-space",
        "The closed form",
        "1 %",
        "test_half_space_matches_closed_form",
    ),
    ValidationCase(
        "Temperature rise of a half-space under bursts",
        "The solution by Laplace transform",
        "1 %",
        "test_bursts_match_superposed_step_responses",
    ),
)
