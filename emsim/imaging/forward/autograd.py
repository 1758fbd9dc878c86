"""The forward model as a function that torch can differentiate."""

from collections.abc import Callable
from typing import Any

import torch

from emsim.core.constants import Array, Complexes
from emsim.imaging.forward.jacobian import MapJacobian
from emsim.imaging.forward.maps import convert_to_array, create_type_error, detach_values, find_common_shape

Solve = Callable[[Array, Array, bool], tuple[Complexes, MapJacobian | None]]
"""Takes both maps and whether the Jacobian is required, and returns S and that Jacobian."""


def solve_tensors(solve: Solve, permittivity: Any, conductivity_s_m: Any, sample_shape: tuple[int, ...]) -> Any:
    """Return S as a tensor, on the device of the maps. At least one of them must be a tensor."""
    device = next(values.device for values in (permittivity, conductivity_s_m) if torch.is_tensor(values))
    tensors, is_double = [], False
    for name, values in (("permittivity", permittivity), ("conductivity_s_m", conductivity_s_m)):
        tensor = values if torch.is_tensor(values) else torch.tensor(convert_to_array(name, values).copy())
        if tensor.is_complex():
            raise create_type_error(name, tensor.dtype)
        is_double |= tensor.dtype == torch.float64 and not isinstance(values, float)
        tensors.append(tensor)
    shape = find_common_shape(tuple(tensors[0].shape), tuple(tensors[1].shape), sample_shape)
    maps = [tensor.to(device, torch.float64 if is_double else torch.float32).expand(shape) for tensor in tensors]
    requires_jacobian = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in maps)
    return _Scattering.apply(*maps, solve, requires_jacobian)


class _Scattering(torch.autograd.Function):  # type: ignore[misc]
    """S of the maps. The solver's steps are not traced: the gradient comes from the fields of the antennas."""

    @staticmethod
    def forward(
        context: Any, permittivity: torch.Tensor, conductivity_s_m: torch.Tensor, solve: Solve, requires_jacobian: bool
    ) -> torch.Tensor:
        s, context.jacobian = solve(detach_values(permittivity), detach_values(conductivity_s_m), requires_jacobian)
        return torch.tensor(s, device=permittivity.device)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, s_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # torch defines the gradient G of a complex value by δL = Re(Gᴴ δS).
        gradients = context.jacobian.apply_transpose(detach_values(s_gradient).conj()).real
        return *(torch.tensor(gradient, device=s_gradient.device) for gradient in gradients), None, None
