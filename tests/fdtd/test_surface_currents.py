"""Surface currents against known distributions, the port's current, and the far field that they must radiate."""

import numpy as np
import pytest

import emsim
from emsim.core.constants import ETA_0, LIGHT_SPEED
from tests.support.scenes import compute_relative_error


def solve_at_frequency(scene, frequency_ghz, **fields):
    fields |= {"frequencies_ghz": [frequency_ghz]}
    return emsim.simulate(scene.replace(frequencies={"values_ghz": [frequency_ghz]}, fields=fields))


def compute_port_current_a(result):
    """Return the peak current into port 1 for 1 W incident: I = √(2/Z0)·(1 - S11)."""
    return np.sqrt(2 / 50) * (1 - result.s[0, 0, 0])


def test_thin_half_wave_dipole_carries_sinusoidal_current():
    half_length_mm = 30
    arms = [
        emsim.Wire(start_mm=(0, 0, sign), end_mm=(0, 0, sign * half_length_mm), radius_mm=0.005) for sign in (1, -1)
    ]
    result = solve_at_frequency(emsim.load_scene("dipole").replace(objects=arms), LIGHT_SPEED / 4e6 / half_length_mm)
    currents = result.currents
    z_mm, currents_a = (
        currents.bounds_m[:, :, 2].mean(axis=1) * 1e3,
        currents.density_a_m[0, 0, :, 2] * 2 * np.pi * 5e-6,
    )
    feed_current_a = currents_a[np.abs(z_mm).argmin()]
    assert abs(feed_current_a) == pytest.approx(abs(compute_port_current_a(result)), rel=0.03)
    # The sinusoid is exact only as the radius tends to zero.
    assert np.abs(np.abs(currents_a / feed_current_a) - np.cos(np.pi / 2 * z_mm / half_length_mm)).max() < 0.07


def test_patch_carries_its_fundamental_mode_and_the_ground_returns_it():
    currents = solve_at_frequency(emsim.load_scene("patch"), 2.44, far_field=False).currents
    centres_mm, lengths_m = currents.bounds_m.mean(axis=1) * 1e3, np.ptp(currents.bounds_m, axis=1)[:, 0]
    currents_a = currents.density_a_m[0, 0, :, 0] * currents.area_m2 / lengths_m
    is_patch = centres_mm[:, 2] > 1
    x_mm = np.unique(centres_mm[is_patch, 0])
    patch_a, ground_a = (
        np.array([currents_a[mask & (centres_mm[:, 0] == x)].sum() for x in x_mm]) for mask in (is_patch, ~is_patch)
    )
    effective_length_mm = 32 + 1.524  # the fringing field adds about half of the substrate's height at each end
    assert np.abs(np.abs(patch_a) / np.abs(patch_a).max() - np.cos(np.pi * x_mm / effective_length_mm)).max() < 0.06
    assert compute_relative_error(-ground_a, patch_a) < 0.1


def create_random_antenna(seed, **overrides):
    """Return a wire on a metal block, beside a sheet. Odd seeds have lossy metal."""
    width_mm, height_mm, length_mm, offset_mm = np.random.default_rng(seed).uniform((8, 3, 20, 6), (16, 8, 30, 14))
    material = "copper" if seed % 2 else "metal"
    objects = [
        emsim.Box(material=material, min_mm=(-width_mm, -9, -height_mm), max_mm=(width_mm, 9, 0)),
        emsim.Box(material=material, min_mm=(offset_mm, -6, 3), max_mm=(offset_mm, 6, 30)),
        emsim.Wire(start_mm=(0, 0, 1), end_mm=(0, 0, length_mm), radius_mm=0.2),
    ]
    ports = [emsim.Port(min_mm=(0, 0, 0), max_mm=(0, 0, 1), axis="z")]
    return emsim.load_scene("dipole").replace(accuracy="draft", objects=objects, ports=ports, **overrides)


@pytest.mark.parametrize(("seed", "symmetry"), [(1000, {}), (1001, {}), (1002, {"y": "magnetic"})])
def test_currents_radiate_the_recorded_far_field(seed, symmetry):
    result = solve_at_frequency(create_random_antenna(seed, symmetry=symmetry), 2.5, step_deg=30)
    currents, wavenumber = result.currents, 2 * np.pi * 2.5e9 / LIGHT_SPEED
    positions_m = np.vstack([currents.bounds_m.mean(axis=1), [0, 0, 5e-4]])
    moments_a_m = currents.density_a_m[0, 0] * currents.area_m2[:, None]
    feed_index = np.linalg.norm(positions_m[:-1] - [0, 0, 1.5e-3], axis=1).argmin()
    port_moment_a_m = moments_a_m[feed_index] * 1e-3 / np.ptp(currents.bounds_m[feed_index, :, 2])
    theta, phi = np.radians(np.meshgrid(result.field_axes["theta_deg"], result.field_axes["phi_deg"], indexing="ij"))
    radial = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], axis=-1)
    azimuthal = np.stack([-np.sin(phi), np.cos(phi), 0 * phi], axis=-1)
    potential = np.exp(1j * wavenumber * radial @ positions_m.T) @ np.vstack([moments_a_m, port_moment_a_m])
    field_v = -1j * wavenumber * ETA_0 / (4 * np.pi) * potential
    expected = np.stack([np.sum(field_v * unit, axis=-1) for unit in (np.cross(azimuthal, radial), azimuthal)], axis=-1)
    assert compute_relative_error(result.fields["far_field_v"][0, 0], expected) < 0.03


def test_currents_can_be_disabled_without_changing_the_result():
    recorded, plain = (solve_at_frequency(create_random_antenna(0), 2.5, currents=value) for value in (None, False))
    assert recorded.currents and plain.currents is None and recorded.fields.keys() == plain.fields.keys()
    assert np.array_equal(recorded.s, plain.s)
