"""The entries of `emsim info` that describe a model's subgrids."""

from typing import Any

from emsim.fdtd.mesh.generation import make_grid
from emsim.fdtd.model import Model
from emsim.fdtd.subgrid.cost import CostModel


def describe_subgrids(model: Model) -> dict[str, Any]:
    """Return each subgrid's box, mesh and substep count, and their estimated gain over one mesh, if there are any."""
    if not model.subgrids:
        return {}
    estimate_cost = CostModel(model.layout).estimate_cost
    return {
        "subgrids": {
            str(index): {
                "bounds_mm": subgrid.model.grid.get_interior_bounds().tolist(),
                "mesh": list(subgrid.model.grid.shape),
                "substeps": subgrid.substep_count,
                "time_step_limited_by": subgrid.model.grid.limiting_feature,
            }
            for index, subgrid in enumerate(model.subgrids)
        },
        "cell_updates_per_step": model.update_count,
        "subgrid_speedup": estimate_cost(make_grid(model.layout)) / estimate_cost(model.grid),
    }
