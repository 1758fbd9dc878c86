"""Measures how often the 95 % interval of `emsim sar` contains the true peak SAR, and what the budget costs.

    python benchmarks/exposure_uncertainty.py [--first-seed 1000] [--count 20] [--dipoles] [--quick]

Even seeds are a plane wave on a layered half-space, and odd seeds a plane wave on a sphere. Both have exact fields.
With --dipoles, every seed is a dipole over a block instead, against a mesh that is twice as fine.
"""

import argparse

import numpy as np
from scipy import integrate, special

import emsim
from emsim.core.constants import EPSILON_0, ETA_0, LIGHT_SPEED
from emsim.exposure.standards.budget import Budget, Term
from emsim.exposure.standards.limits import AVERAGING_MASSES_G
from emsim.verification import exact

TISSUES = ("muscle", "skin", "breast-gland", "fat", "breast-fat")
PLANE_WAVE = {"plane_wave": {"direction": "-z", "polarisation": "x"}, "symmetry": {"x": "electric", "y": "magnetic"}}
SPHERE_VOXEL_MM = 0.45
ORDER_COUNT = 12


def get_properties(name, frequency_hz):
    """Return the refractive index, the conductivity in S/m and the density in kg/m³."""
    permittivity = complex(emsim.MATERIALS[name].compute_permittivity(frequency_hz))
    conductivity_s_m = -permittivity.imag * 2 * np.pi * frequency_hz * EPSILON_0
    return np.sqrt(permittivity), conductivity_s_m, emsim.MATERIALS[name].density_kg_m3


def draw_slab(rng):
    """Return skin and fat on a half-space, and the exact peaks for 1 W/m², from the layers' transfer matrices."""
    frequency_hz, names = (
        rng.uniform(0.7e9, 1.8e9),
        ["skin", str(rng.choice(TISSUES[3:])), str(rng.choice(TISSUES[:3]))],
    )
    tops_mm = np.cumsum([0, rng.uniform(1, 2.5), rng.uniform(2, 12)])
    depths_mm = np.arange(0.005, 60, 0.01)
    powers, densities, fields = np.zeros_like(depths_mm), np.zeros_like(depths_mm), None
    wavenumber_per_mm, bottom_mm = 2e-3 * np.pi * frequency_hz / LIGHT_SPEED, 60
    for name, top_mm in zip(names[::-1], tops_mm[::-1], strict=True):
        index, conductivity_s_m, density = get_properties(name, frequency_hz)
        electric, magnetic = fields or (1, index)  # E and η0·H at the bottom of the layer
        is_inside = (top_mm <= depths_mm) & (depths_mm < bottom_mm)
        phases = wavenumber_per_mm * index * (bottom_mm - np.append(depths_mm[is_inside], top_mm))
        layer_fields = electric * np.cos(phases) + 1j * magnetic / index * np.sin(phases)
        powers[is_inside], densities[is_inside] = conductivity_s_m * abs(layer_fields[:-1]) ** 2 / 2, density
        fields = layer_fields[-1], magnetic * np.cos(phases[-1]) + 1j * index * electric * np.sin(phases[-1])
        bottom_mm = top_mm
    powers /= abs(sum(fields) / 2) ** 2 / (2 * ETA_0)
    power_sums, mass_sums = (integrate.cumulative_trapezoid(item, depths_mm, initial=0) for item in (powers, densities))

    def find_peak(mass_g):
        starts_mm, side_mm = np.arange(0, 30, 0.05), 10.0
        for _ in range(30):
            layer_powers, layer_masses = (
                np.interp(starts_mm + side_mm, depths_mm, sums) - np.interp(starts_mm, depths_mm, sums)
                for sums in (power_sums, mass_sums)
            )
            side_mm = (1e6 * mass_g * side_mm / layer_masses) ** (1 / 3)
        return (layer_powers / layer_masses).max()

    layers = [
        emsim.Box(material=name, min_mm=(-1, -1, -24), max_mm=(1, 1, -top_mm), unbounded=("-x", "+x", "-y", "+y", "-z"))
        for name, top_mm in zip(names, tops_mm, strict=True)
    ]
    tables = {"objects": layers, "frequencies": {"values_ghz": [frequency_hz / 1e9]}, **PLANE_WAVE}
    return tables, list(map(find_peak, AVERAGING_MASSES_G.values()))


def compute_mie_squared_field(index, size_parameter, radii, cosines, azimuths):
    """Return |E|² inside a sphere for an incident |E| of 1 (Bohren and Huffman, section 4.3, with exp(-iωt)).

    `index` has a positive imaginary part, `radii` are fractions of the sphere's, and the wave travels along +z.
    """
    radial, polar, azimuthal = np.zeros((3, *radii.shape), complex)
    previous_pi, pi, x, table_radii = 0, 1, size_parameter, np.linspace(1e-4, 1, 400)
    for n in range(1, ORDER_COUNT + 1):

        def evaluate_bessel(function, z, n=n):
            return function(n, z), function(n, z) + z * function(n, z, derivative=True)

        inner, inner_slope = evaluate_bessel(special.spherical_jn, index * x)
        outer, outer_slope = np.array(evaluate_bessel(special.spherical_jn, x), complex) + 1j * np.array(
            evaluate_bessel(special.spherical_yn, x)
        )
        weight = 1j**n * (2 * n + 1) / (n * (n + 1)) * 1j / x  # with the Wronskian
        c = weight / (inner * outer_slope - outer * inner_slope)
        d = weight * index / (index**2 * inner * outer_slope - outer * inner_slope)
        value, slope = evaluate_bessel(special.spherical_jn, rho := index * x * table_radii)
        value, ratio, slope = (np.interp(radii, table_radii, item) for item in (value, value / rho, slope / rho))
        tau = n * cosines * pi - (n + 1) * previous_pi
        radial += -1j * d * n * (n + 1) * pi * ratio
        polar += c * pi * value - 1j * d * tau * slope
        azimuthal += c * tau * value - 1j * d * pi * slope
        previous_pi, pi = pi, ((2 * n + 1) * cosines * pi - (n + 1) * previous_pi) / n
    meridional = (1 - cosines**2) * abs(radial) ** 2 + abs(polar) ** 2
    return np.cos(azimuths) ** 2 * meridional + np.sin(azimuths) ** 2 * abs(azimuthal) ** 2


def draw_sphere(rng):
    """Return a sphere, and the peaks for 1 W/m² of its exact field on voxels of SPHERE_VOXEL_MM."""
    frequency_hz, radius_mm, name = rng.uniform(0.7e9, 1.8e9), rng.uniform(15, 20), str(rng.choice(TISSUES))
    index, conductivity_s_m, density = get_properties(name, frequency_hz)
    half_axis_mm = np.arange(SPHERE_VOXEL_MM / 2, radius_mm + SPHERE_VOXEL_MM, SPHERE_VOXEL_MM)
    x, y, z = np.meshgrid(half_axis_mm, half_axis_mm, np.r_[-half_axis_mm[::-1], half_axis_mm], indexing="ij")
    distances_mm, local_w_kg = np.sqrt(x**2 + y**2 + z**2), np.zeros(x.shape)
    is_inside, size_parameter = distances_mm < radius_mm, 2e-3 * np.pi * frequency_hz / LIGHT_SPEED * radius_mm
    coordinates = (item[is_inside] for item in (distances_mm / radius_mm, z / distances_mm, np.arctan2(y, x)))
    squared_fields = compute_mie_squared_field(np.conj(index), size_parameter, *coordinates)
    local_w_kg[is_inside] = conductivity_s_m * ETA_0 * squared_fields / density
    absorbed_w = 4e-9 * SPHERE_VOXEL_MM**3 * density * local_w_kg.sum()
    cross_section_m2 = exact.compute_sphere_absorption_m2([radius_mm / 1e3], [index**2, 1], frequency_hz)
    assert abs(absorbed_w / cross_section_m2 - 1) < 0.01, "the internal field must match the scattering series"
    local_w_kg = np.pad(local_w_kg, [(len(half_axis_mm), 0)] * 2 + [(0, 0)], "symmetric")
    peaks = [
        emsim.exposure.average_sar(local_w_kg, density * (local_w_kg > 0), SPHERE_VOXEL_MM, mass_g).peak
        for mass_g in AVERAGING_MASSES_G.values()
    ]
    sphere = emsim.Sphere(material=name, center_mm=(0, 0, 0), radius_mm=radius_mm)
    return {"objects": [sphere], "frequencies": {"values_ghz": [frequency_hz / 1e9]}, **PLANE_WAVE}, peaks


def draw_dipole(rng):
    """Return a dipole over a block, and its peaks for 1 W on a mesh that is twice as fine as the main one."""
    frequency_ghz, name = rng.uniform(0.9, 2.5), str(rng.choice(TISSUES))
    dipole = emsim.Dipole(length_mm=rng.uniform(120, 145) / frequency_ghz, gap_mm=3)
    tables = {
        "objects": [emsim.Box(material=name, min_mm=(-18, -25, -25), max_mm=(18, 25, 0))],
        "antennas": [{"design": dipole, "center_mm": (0, 0, rng.uniform(5, 15))}],
        "frequencies": {"values_ghz": [frequency_ghz]},
        "symmetry": {"x": "magnetic", "y": "electric"},
    }
    fine = emsim.sar(emsim.Scene(solver="fdtd", mesh={"refinement": 2}, **tables), second_mesh=False, threads=1)
    return tables, [fine.peak_1g_w_kg, fine.peak_10g_w_kg]


def measure_seed(seed, has_dipole):
    """Return rows (error, interval, interval of the numerical terms alone) for 1 g and 10 g, and the relative cost."""
    draw_scene = draw_dipole if has_dipole else (draw_slab, draw_sphere)[seed % 2]
    tables, expected_peaks = draw_scene(np.random.default_rng(seed))
    result, rows = emsim.sar(emsim.Scene(solver="fdtd", **tables), threads=1), []
    for quantity, expected in zip(AVERAGING_MASSES_G, expected_peaks, strict=True):
        metric = result.metrics[quantity]
        numerical_budget = Budget({**metric.budget.bounds, Term.TISSUE: 0, Term.POSITION: 0}, metric.budget.excess)
        rows.append((expected / metric.value - 1, metric.relative_error, numerical_budget.expanded_uncertainty))
    update_counts = {row["run"]: row["cells"] * row["steps"] for row in result.mesh_statistics}
    cost = sum(update_counts.values()) / update_counts["main mesh"]
    texts = (f"{error:+6.1%} ± {interval:5.1%} (numerical ± {numerical:5.1%})" for error, interval, numerical in rows)
    print(f"{seed:5} {draw_scene.__name__[5:]:7}", *texts, f"cost {cost:.2f}", *result.inconclusive_reasons, flush=True)
    return rows, cost


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--dipoles", action="store_true")
    parser.add_argument("--quick", action="store_const", const=4, dest="count")
    options = parser.parse_args()
    print(" seed scene   the true 1 g peak relative to the result, and the same for 10 g; cost in main runs")
    seeds = range(options.first_seed, options.first_seed + options.count)
    rows, costs = zip(*(measure_seed(seed, options.dipoles) for seed in seeds), strict=True)
    for mass_g, (errors, *intervals) in zip(AVERAGING_MASSES_G.values(), np.transpose(rows, (1, 2, 0)), strict=True):
        for label, widths in zip(("whole budget", "numerical terms"), intervals, strict=True):
            inside_count = np.sum(abs(errors) <= widths)
            print(f"{mass_g} g, {label}: {inside_count} of {len(seeds)} inside, median ± {np.median(widths):.1%}")
    print(f"cost: median {np.median(costs):.2f}, and at most {max(costs):.2f} times the main run's cell updates")


if __name__ == "__main__":
    main()
