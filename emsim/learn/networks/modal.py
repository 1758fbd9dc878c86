"""emsim's network for tumour maps. Its input is the scattering matrix between the angular modes of a ring."""

from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional

from emsim.learn.networks.maps import Shape

_COARSE_GRID_SIZE = 27  # pixels per side; at the size of a breast, this is finer than the resolution of the data
_PEAK_RADIUS_FRACTION = 0.06  # the radius of a large tumour, as a fraction of the map's side


class _Gated(nn.Module):
    """A gated residual block. Its products of features model multiple scattering."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.after = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        gate, linear_term = self.before(features).chunk(2, 1)
        return features + self.after(functional.silu(gate) * linear_term)


class ModalNet(nn.Module):
    """A network for a uniform ring of line sources that is centred on the map.

    F S Fᵀ is the matrix between cylindrical waves, where F[m, n] = exp(j 2π m n / N) for the mode order m and antenna n
    of N. A breast scatters only the low orders, and reciprocity makes the matrix symmetric, so its upper triangle up to
    `order` is sufficient. The higher orders are weak but contain the detail, so each element is scaled by its RMS in
    the training data.
    """

    def __init__(
        self, input_shape: Shape, output_shape: Shape, width: int = 256, depth: int = 10, order: int = 8
    ) -> None:
        super().__init__()
        self.output_shape, self.antenna_count = output_shape, input_shape[1]
        order = min(order, (self.antenna_count - 1) // 2)
        phases = (
            2 * pi / self.antenna_count * torch.outer(torch.arange(-order, order + 1), torch.arange(self.antenna_count))
        )
        self.register_buffer("dft_matrix", torch.exp(1j * phases), persistent=False)
        self.register_buffer("upper_indices", torch.triu_indices(len(phases), len(phases)), persistent=False)
        self.register_buffer("mean", torch.zeros(input_shape[0] // 2, self.upper_indices.shape[1], 2))
        self.register_buffer("scale", torch.ones(*self.mean.shape[:2], 1))
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(self.mean.numel(), width),
            *(_Gated(width) for _ in range(depth)),
            nn.LayerNorm(width),
            nn.Linear(width, _COARSE_GRID_SIZE**2),
            nn.Unflatten(1, (_COARSE_GRID_SIZE, _COARSE_GRID_SIZE)),
        )

    def _compute_mode_matrices(self, matrices: Tensor) -> Tensor:
        """Return the symmetrised upper triangle of F S Fᵀ, as (sample, frequency, element, real or imaginary)."""
        modes = self.dft_matrix @ torch.complex(matrices[:, ::2], matrices[:, 1::2]) @ self.dft_matrix.T
        return torch.view_as_real((modes + modes.mT)[..., self.upper_indices[0], self.upper_indices[1]])

    def fit_scaling(self, matrices: Tensor) -> None:
        """Fit the scaling of the modes. Standardising each element of S instead would break the rotational symmetry."""
        modes = torch.cat([self._compute_mode_matrices(batch.to(self.scale.device)) for batch in matrices.split(4096)])
        rms = modes.var(0, correction=0).sum(-1, keepdim=True).sqrt()
        self.mean.copy_(modes.mean(0))
        self.scale.copy_(rms + 1e-5 * rms.amax(1, keepdim=True))  # the floor avoids amplifying rounding error

    def forward(self, matrices: Tensor) -> Tensor:
        """Return logits on the coarse grid."""
        return self.layers(torch.asinh((self._compute_mode_matrices(matrices) - self.mean) / self.scale))

    def downsample_masks(self, masks: Tensor) -> Tensor:
        return torch.cat(
            [functional.adaptive_avg_pool2d(batch.float(), _COARSE_GRID_SIZE) for batch in masks.split(4096)]
        )

    def augment_batch(self, matrices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        is_mirrored, rotation_steps = bool(torch.randint(2, ())), int(torch.randint(self.antenna_count, ()))
        return rotate_samples(matrices, masks, rotation_steps, is_mirrored)

    def decode_logits(self, logits: Tensor) -> Tensor:
        """Return probabilities near the maximum and near values above 0.5. Diffuse values in the gland are removed."""
        maps = functional.interpolate(logits[:, None], self.output_shape, mode="bicubic")[:, 0].sigmoid()
        peak_indices = torch.unravel_index(maps.flatten(1).argmax(1), self.output_shape)
        radius_px = _PEAK_RADIUS_FRACTION * self.output_shape[0]
        x, y = (
            ((torch.arange(size) - peak_index[:, None]) / radius_px) ** 2
            for size, peak_index in zip(self.output_shape, peak_indices, strict=True)
        )
        is_probable = functional.max_pool2d(logits[:, None], 3, 1, 1) > 0
        probable_mask = functional.interpolate(1.0 * is_probable, self.output_shape)[:, 0]
        return maps * torch.maximum(torch.exp(-((x[:, :, None] + y[:, None]) ** 2) / 2), probable_mask)


def rotate_samples(matrices: Tensor, masks: Tensor, rotation_steps: int, is_mirrored: bool) -> tuple[Tensor, Tensor]:
    """Mirror the samples in the x axis, which contains antenna 0, and rotate them anticlockwise by whole antennas."""
    antenna_count, sign = matrices.shape[-1], -1 if is_mirrored else 1
    source_indices = sign * (torch.arange(antenna_count, device=matrices.device) - rotation_steps) % antenna_count
    angle_rad = torch.tensor(2 * pi * rotation_steps / antenna_count)
    # grid_sample takes the last axis first, so this maps an output (y, x) to its source (y, x).
    inverse_transform = torch.tensor(
        [[[sign * angle_rad.cos(), -sign * angle_rad.sin(), 0], [angle_rad.sin(), angle_rad.cos(), 0]]]
    )
    grid = functional.affine_grid(inverse_transform.to(masks.device), [1, 1, *masks.shape[1:]], align_corners=False)
    rotated_masks = functional.grid_sample(masks[None], grid, align_corners=False)[0]
    return matrices[..., source_indices, :][..., source_indices], rotated_masks
