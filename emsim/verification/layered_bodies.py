"""Random layered spheres and slabs between two current elements, with the exact Z21."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from emsim.core.constants import GHZ, MM, Complexes, Floats
from emsim.materials.model import Material
from emsim.materials.tissues import BUILT_IN_MATERIALS
from emsim.simulation.scene import Scene
from emsim.verification import exact
from emsim.verification.cases import Case, draw_log_uniform
from emsim.verification.current_elements import compare_z21, create_element_port
from emsim.verification.exact import CurrentElement

_NAMED_MATERIALS = {
    **{name: BUILT_IN_MATERIALS[name] for name in ("air", "fat-median", "gland-median", "skin", "muscle")},
    "liquid": Material(permittivity=10, conductivity_s_m=0.1),
}
_BACKGROUND_NAMES = ("air", "air", "liquid", "liquid", "fat-median", "muscle", "constant")
_LAYER_NAMES = (*_NAMED_MATERIALS, "constant", "constant")
_FILM_RANGE_MM = 0.05, 5
_CLEARANCE_RANGE_MM = 4, 10  # from the body to an element's centre
_ELEMENT_LENGTH_MM = 2
_FREQUENCY_COUNT = 7
_MAX_WAVELENGTHS = 2.5  # across the body in its densest material, which limits the cost
_AXIS_PAIRS = {0: [(i, j) for i in range(3) for j in range(3)], 1: [(0, 0), (0, 2), (2, 0), (2, 2), (1, 1)]}
_AXIS_PAIRS[2] = [(0, 0), (2, 2)]
"""The directions of the two elements that each number of mirror planes allows."""


@dataclass(frozen=True, eq=False)
class LayeredBody:
    """A layered sphere at the origin or a stack of layers above z = 0, and two current elements beside it."""

    is_sphere: bool
    thicknesses_mm: Floats
    """From the centre or from below. A sphere's first value is the radius of its core."""
    materials: Sequence[tuple[str, Material]]
    """The name and the material of each layer, followed by the background's."""
    frequencies_hz: Floats
    element_centers_mm: Floats
    element_axes: tuple[int, int]
    mirror_plane_count: int
    """0, 1 for y = 0, or 2 for x = 0 and y = 0."""
    shift_mm: Floats
    """The position of the body's origin in the scene."""

    def list_elements(self, shift_mm: Floats | float = 0) -> list[CurrentElement]:
        return [
            CurrentElement((center_mm + shift_mm) * MM, np.eye(3)[axis] * _ELEMENT_LENGTH_MM * MM)
            for center_mm, axis in zip(self.element_centers_mm, self.element_axes, strict=True)
        ]

    def compute_exact_z21(self, elements: Sequence[CurrentElement] = ()) -> Complexes:
        """Return Z21 in ohms at each frequency, between `elements` or else the body's own."""
        compute_z21: Callable[..., complex] = exact.compute_sphere_z21 if self.is_sphere else exact.compute_slab_z21
        sizes_m = list((np.cumsum(self.thicknesses_mm) if self.is_sphere else self.thicknesses_mm) * MM)
        permittivities = np.array(
            [material.compute_permittivity(self.frequencies_hz) for _, material in self.materials]
        )
        return np.array(
            [
                compute_z21(sizes_m, list(values), frequency_hz, *(elements or self.list_elements()))
                for values, frequency_hz in zip(permittivities.T, self.frequencies_hz, strict=True)
            ]
        )

    def create_scene(self) -> Scene:
        ends_mm, objects = np.cumsum([0, *self.thicknesses_mm]), list[dict[str, Any]]()
        for (name, _), start_mm, end_mm in zip(self.materials, ends_mm, ends_mm[1:], strict=False):
            if self.is_sphere:
                shape = {"shape": "sphere", "center_mm": self.shift_mm, "radius_mm": end_mm}
            else:
                min_mm, max_mm = self.shift_mm + np.outer([start_mm, end_mm], (0, 0, 1))
                shape = {"shape": "box", "min_mm": min_mm, "max_mm": max_mm, "unbounded": ("-x", "+x", "-y", "+y")}
            objects.insert(0, shape | {"material": name})
        walls = {
            name: "electric" if self.element_axes[0] == axis else "magnetic" for axis, name in ((1, "y"), (0, "x"))
        }
        return Scene.model_validate(
            {
                "solver": "fdtd",
                "frequencies": {"values_ghz": self.frequencies_hz / GHZ},
                "background": self.materials[-1][0],
                "materials": {name: material for name, material in self.materials if name not in BUILT_IN_MATERIALS},
                "objects": objects,
                "ports": [create_element_port(element) for element in self.list_elements(self.shift_mm)],
                "symmetry": dict(list(walls.items())[: self.mirror_plane_count]),
            }
        )

    def describe(self) -> str:
        names = [
            f"ε={material.permittivity:.3g}/σ={material.conductivity_s_m:.2g}" if name.startswith("constant") else name
            for name, material in self.materials
        ]
        layers = ", ".join(f"{name} {size_mm:.3g}" for name, size_mm in zip(names, self.thicknesses_mm, strict=False))
        return (
            f"{'sphere' if self.is_sphere else 'slab'} of {layers} mm in {names[-1]}; "
            f"{self.frequencies_hz[0] / GHZ:.2g}-{self.frequencies_hz[-1] / GHZ:.2g} GHz; "
            f"{''.join('xyz'[axis] for axis in self.element_axes)}; {self.mirror_plane_count} planes"
        )


def _draw_materials(generator: np.random.Generator, layer_count: int) -> list[tuple[str, Material]]:
    """Return the layers' materials and then the background's. Neighbours differ."""
    materials: list[tuple[str, Material]] = []
    while len(materials) <= layer_count:
        name = str(generator.choice(_LAYER_NAMES if materials else _BACKGROUND_NAMES))
        if name == "constant":
            # A lossless body of higher permittivity has resonances so sharp that Z21 is ill-conditioned.
            is_lossless = generator.random() < 0.3
            material = Material(
                permittivity=draw_log_uniform(generator, 1.5, 12 if is_lossless else 70),
                conductivity_s_m=0 if is_lossless else draw_log_uniform(generator, 0.05, 3),
            )
            materials.insert(0, (f"constant-{len(materials)}", material))
        elif not materials or name != materials[0][0]:
            materials.insert(0, (name, _NAMED_MATERIALS[name]))
    return materials


def _draw_frequencies_hz(generator: np.random.Generator, materials: Sequence[Material], size_mm: float) -> Floats:
    stop_hz = draw_log_uniform(generator, 2 * GHZ, 9 * GHZ)
    wavenumber = max(abs(exact.compute_wavenumber(item.compute_permittivity(stop_hz), stop_hz)) for item in materials)
    stop_hz *= min(1, 2 * np.pi * _MAX_WAVELENGTHS / (wavenumber * size_mm * MM))
    return np.linspace(generator.uniform(0.25, 0.6) * stop_hz, stop_hz, _FREQUENCY_COUNT)


def _draw_sphere_elements_mm(generator: np.random.Generator, radius_mm: float, mirror_plane_count: int) -> Floats:
    """Return two positions that are at least 60° apart, as seen from the centre."""
    directions = np.array([[0.0, 0, 1], [0, 0, -1]])
    while mirror_plane_count < 2:
        directions = generator.normal(size=(2, 3)) * (1, 1 - mirror_plane_count, 1)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        if directions[0] @ directions[1] < 0.5:
            break
    return np.asarray(directions * (radius_mm + generator.uniform(*_CLEARANCE_RANGE_MM, (2, 1))))


def _draw_slab_elements_mm(generator: np.random.Generator, thickness_mm: float, mirror_plane_count: int) -> Floats:
    """Return a position below the slab, and one that is above it or, less often, also below."""
    first_mm, second_mm = generator.uniform(*_CLEARANCE_RANGE_MM, 2)
    is_reflected = mirror_plane_count < 2 and generator.random() < 0.4
    lateral_mm = (
        0 if mirror_plane_count == 2 else generator.uniform(12, 25) if is_reflected else generator.uniform(3, 20)
    )
    angle_rad = 0 if mirror_plane_count else generator.uniform(0, 2 * np.pi)
    height_mm = -second_mm if is_reflected else thickness_mm + second_mm
    return np.array([[0, 0, -first_mm], [lateral_mm * np.cos(angle_rad), lateral_mm * np.sin(angle_rad), height_mm]])


def draw_layered_body(seed: int, is_sphere: bool) -> LayeredBody:
    """Return a body of 2 to 4 layers, of which all but one are films of 0.05 to 5 mm."""
    generator = np.random.default_rng([seed, is_sphere])
    films_mm = [draw_log_uniform(generator, *_FILM_RANGE_MM) for _ in range(generator.integers(1, 4))]
    materials = _draw_materials(generator, len(films_mm) + 1)
    plane_count = int(generator.choice([0, 1, 2], p=[0.2, 0.35, 0.45]))
    if is_sphere:
        thicknesses_mm = np.array([max(4, generator.uniform(8, 20) - sum(films_mm)), *films_mm])
        centers_mm = _draw_sphere_elements_mm(generator, thicknesses_mm.sum(), plane_count)
    else:
        thicknesses_mm = generator.permutation([generator.uniform(2, 12), *films_mm])
        centers_mm = _draw_slab_elements_mm(generator, thicknesses_mm.sum(), plane_count)
    size_mm = 2 * thicknesses_mm.sum() if is_sphere else float(np.linalg.norm(centers_mm[1] - centers_mm[0]))
    frequencies_hz = _draw_frequencies_hz(generator, [material for _, material in materials], size_mm)
    shift_mm = generator.uniform(-5, 5, 3) * (plane_count < 2, plane_count < 1, 1)
    body = LayeredBody(is_sphere, thicknesses_mm, materials, frequencies_hz, centers_mm, (2, 2), plane_count, shift_mm)
    return _draw_element_axes(generator, body)


def _draw_element_axes(generator: np.random.Generator, body: LayeredBody) -> LayeredBody:
    """Choose among the directions that couple at least a third as strongly as the best, at the centre of the band.

    A relative error means nothing near a null of the coupling.
    """
    candidates = [replace(body, element_axes=axes) for axes in _AXIS_PAIRS[body.mirror_plane_count]]
    centre_hz = body.frequencies_hz.mean(keepdims=True)
    couplings = np.array([abs(replace(item, frequencies_hz=centre_hz).compute_exact_z21()[0]) for item in candidates])
    return candidates[generator.choice(np.flatnonzero(couplings >= couplings.max() / 3))]


def _create_case(body: LayeredBody) -> Case:
    return Case(body.create_scene(), body.describe(), partial(compare_z21, expected_ohm=body.compute_exact_z21()))


def draw_sphere_case(seed: int) -> Case:
    return _create_case(draw_layered_body(seed, is_sphere=True))


def draw_slab_case(seed: int) -> Case:
    return _create_case(draw_layered_body(seed, is_sphere=False))


def draw_layered_case(seed: int) -> Case:
    """Return a slab for every third seed, and otherwise a sphere."""
    return draw_slab_case(seed) if seed % 3 == 2 else draw_sphere_case(seed)
