"""The 2D total field against the exact series."""

import numpy as np
import pytest
from scipy.special import hankel2, jv

import emsim
from emsim.mom.fields import solve_total_field
from emsim.simulation.expansion import expand_scene
from tests.support.scenes import compute_relative_error

RADIUS_MM, PERMITTIVITY, FREQUENCY_HZ = 20, 6.0, 3e9


def compute_cylinder_field(wavenumber, source_mm, points_mm):
    """Return the total Ez of a line source beside a dielectric cylinder at the origin, from the Bessel series."""
    orders, inner = np.arange(-25, 26)[:, None], wavenumber * np.sqrt(PERMITTIVITY)
    radii = np.linalg.norm(points_mm, axis=1)

    def evaluate_with_slope(function, k):
        x = k * RADIUS_MM
        return function(orders, x), k * (function(orders - 1, x) - function(orders + 1, x)) / 2

    (j, dj), (h, dh), (i, di) = map(evaluate_with_slope, (jv, hankel2, jv), (wavenumber, wavenumber, inner))
    angles = np.arctan2(*points_mm.T[::-1]) - np.arctan2(*source_mm[::-1])
    weights = hankel2(orders, wavenumber * np.linalg.norm(source_mm)) * np.exp(1j * orders * angles) / (i * dh - di * h)
    inside = (weights * (j * dh - dj * h) * jv(orders, inner * radii)).sum(axis=0)
    outside = (weights * (di * j - i * dj) * hankel2(orders, wavenumber * radii.clip(RADIUS_MM))).sum(axis=0)
    incident = hankel2(0, wavenumber * np.linalg.norm(points_mm - source_mm, axis=1))
    return np.where(radii < RADIUS_MM, inside, outside + incident)


def create_layout(**overrides):
    scene = emsim.Scene(
        solver="mom",
        frequencies={"values_ghz": [FREQUENCY_HZ / 1e9]},
        materials={"rod": {"permittivity": PERMITTIVITY}},
        probes={"count": 3, "radius_mm": 60},
        **overrides,
    )
    return expand_scene(scene).layout


@pytest.mark.parametrize(("cell_mm", "tolerance"), [(3.2, 2e-2), (0.8, 1e-3)])
def test_field_matches_series_inside_and_outside_cylinder(cell_mm, tolerance):
    circle = emsim.Circle(material="rod", center_mm=(0, 0), radius_mm=RADIUS_MM)
    field = solve_total_field(create_layout(objects=[circle], mesh={"cell_mm": cell_mm}), FREQUENCY_HZ)
    pixels_mm = np.stack(np.meshgrid(field.x_mm, field.y_mm, indexing="ij"), axis=-1).reshape(-1, 2)[::7]
    points_mm = np.random.default_rng(0).uniform(-50, 50, (200, 2))
    on_pixels = field.evaluate_on_pixels().reshape(3, -1)[:, ::7]
    for positions_mm, actual in ((pixels_mm, on_pixels), (points_mm, field.evaluate_at_points(points_mm))):
        expected = [compute_cylinder_field(field.wavenumber, source, positions_mm) for source in field.transmitters_mm]
        assert compute_relative_error(actual, np.array(expected)) < tolerance


def test_empty_scene_gives_incident_field():
    field, points_mm = solve_total_field(create_layout(), FREQUENCY_HZ), np.array([[0.0, 0.0], [100.0, 5.0]])
    distances_mm = np.linalg.norm(field.transmitters_mm[:, None] - points_mm, axis=2)
    assert (
        compute_relative_error(field.evaluate_at_points(points_mm), hankel2(0, field.wavenumber * distances_mm)) < 1e-6
    )
