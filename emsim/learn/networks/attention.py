"""The conformal-array study's regressors. Each takes (sub-band, feature), and they differ only in their attention."""

import numpy as np
import torch
from torch import Tensor, nn

from emsim.core.constants import Array
from emsim.learn.networks.dense import build_dense_layers
from emsim.learn.networks.maps import Shape

_EMBEDDING_SIZE = 32
_MIN_RMS = 1e-6  # about the rounding error of S


def separate_pattern_and_level(deviations: Array) -> Array:
    """Divide each sample's `deviations` by their RMS, and append ln(RMS) to the features of each sub-band.

    A deep tumour changes S by orders of magnitude less than a shallow one, so a common scale would hide it.
    """
    rms = np.sqrt(np.mean(deviations**2, axis=(1, 2), keepdims=True)).clip(_MIN_RMS)
    return np.concatenate([deviations / rms, np.log(rms).repeat(deviations.shape[1], axis=1)], axis=2)


class _BranchedRegressor(nn.Module):
    """Shared dense layers of widths 128, 64 and 32, followed by a branch of widths 32 and 16 for each output."""

    def __init__(self, attended_size: int, output_shape: Shape) -> None:
        super().__init__()
        self.shared = build_dense_layers([attended_size, 128, 64, 32], lambda size: [nn.BatchNorm1d(size)])
        self.branches = nn.ModuleList(
            nn.Sequential(build_dense_layers([32, 32, 16], lambda size: [nn.Dropout(0.2)]), nn.Linear(16, 1))
            for _ in range(output_shape[0])
        )

    def apply_attention(self, bands: Tensor) -> Tensor:
        """Return (sample, branch, feature). The branch axis has size 1 if all branches use the same features."""
        raise NotImplementedError

    def augment_batch(self, bands: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Interpolate each sample towards its nearest in target space, so estimates do not snap to a training grid."""
        nearest_indices = torch.cdist(targets, targets).fill_diagonal_(torch.inf).argmin(1)
        mixing_weights = torch.rand(len(bands), 1, device=bands.device)
        return bands.lerp(bands[nearest_indices], mixing_weights[..., None]), targets + mixing_weights * (
            targets[nearest_indices] - targets
        )

    def forward(self, bands: Tensor) -> Tensor:
        attended_features = self.apply_attention(bands)
        shared_features = self.shared(attended_features.flatten(0, 1)).unflatten(0, attended_features.shape[:2])
        shared_features = shared_features.expand(-1, len(self.branches), -1)
        return torch.cat([branch(shared_features[:, index]) for index, branch in enumerate(self.branches)], 1)


class _Embedding(nn.Module):
    """A separate linear map for each sub-band."""

    def __init__(self, band_count: int, feature_count: int) -> None:
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(feature_count, _EMBEDDING_SIZE) for _ in range(band_count))

    def forward(self, bands: Tensor) -> Tensor:
        return torch.stack([linear(bands[:, index]) for index, linear in enumerate(self.maps)], 1)


class Abfs(_BranchedRegressor):
    """Each branch receives Σ α_n X_n, for the embedding X_n of sub-band n and that branch's attention weights α."""

    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        super().__init__(_EMBEDDING_SIZE, output_shape)
        self.embed = _Embedding(*input_shape)
        self.score = nn.Sequential(nn.Tanh(), nn.Linear(_EMBEDDING_SIZE, output_shape[0]))

    def compute_band_weights(self, bands: Tensor) -> Tensor:
        """Return α, with the shape (sample, branch, sub-band)."""
        return self.score(self.embed(bands)).softmax(1).mT

    def apply_attention(self, bands: Tensor) -> Tensor:
        return self.compute_band_weights(bands) @ self.embed(bands)


class SqueezeExcitation(_BranchedRegressor):
    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        super().__init__(input_shape[0] * input_shape[1], output_shape)
        hidden_size = max(2, input_shape[0] // 2)
        self.excite = nn.Sequential(
            build_dense_layers([input_shape[0], hidden_size]), nn.Linear(hidden_size, input_shape[0])
        )

    def apply_attention(self, bands: Tensor) -> Tensor:
        return (bands * self.excite(bands.mean(2)).sigmoid()[..., None]).flatten(1)[:, None]


class Cbam(SqueezeExcitation):
    """Gates the sub-bands by their mean and maximum, and then gates the features in the same way."""

    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        super().__init__(input_shape, output_shape)
        self.across = nn.Conv1d(2, 1, 7, padding=3)

    def apply_attention(self, bands: Tensor) -> Tensor:
        bands = bands * (self.excite(bands.mean(2)) + self.excite(bands.amax(2))).sigmoid()[..., None]
        return (bands * self.across(torch.stack([bands.mean(1), bands.amax(1)], 1)).sigmoid()).flatten(1)[:, None]


class Transformer(_BranchedRegressor):
    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        super().__init__(_EMBEDDING_SIZE, output_shape)
        self.encode = nn.Sequential(
            _Embedding(*input_shape), nn.TransformerEncoderLayer(_EMBEDDING_SIZE, 4, 64, batch_first=True)
        )

    def apply_attention(self, bands: Tensor) -> Tensor:
        return self.encode(bands).mean(1, keepdim=True)
