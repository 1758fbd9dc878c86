"""The surface currents in the file of a single result. A dataset has none, because its samples' meshes may differ."""

from dataclasses import fields

import h5py
import numpy as np

from emsim.scene.solution import SurfaceCurrents

_GROUP = "currents"
_DIMENSIONS = {
    "bounds_m": ("element", "corner", "element_axis"),
    "area_m2": ("element",),
    "density_a_m": ("excitation", "current_frequency", "element", "element_axis"),
}
_UNITS = {"bounds_m": "m", "area_m2": "m2", "density_a_m": "A m-1"}


def write_currents(file: h5py.File, currents: SurfaceCurrents | None) -> None:
    if not currents:
        return
    group = file.create_group(_GROUP)
    for name, dimension_names in _DIMENSIONS.items():
        array = group.create_dataset(name, data=getattr(currents, name))
        array.attrs["units"] = _UNITS[name]
        for dimension, scale_name, size in zip(array.dims, dimension_names, array.shape, strict=True):
            if scale_name not in group:
                group.create_dataset(scale_name, data=np.arange(size)).make_scale(scale_name)
                group[scale_name].attrs["units"] = "1"
            dimension.attach_scale(group[scale_name])


def read_currents(file: h5py.File) -> SurfaceCurrents | None:
    if _GROUP not in file:
        return None
    return SurfaceCurrents(*(file[_GROUP][field.name][:] for field in fields(SurfaceCurrents)))
