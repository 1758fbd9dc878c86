"""The breast-density study's three deep classifiers, and the metasurface study's comparator."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from emsim.learn.networks.maps import Shape

_MAX_SEQUENCE_LENGTH = 80


def build_dense_layers(
    sizes: Sequence[int], create_trailing_layers: Callable[[int], list[nn.Module]] = lambda size: []
) -> nn.Sequential:
    """Build a linear layer, a ReLU and `create_trailing_layers(size)` for each of `sizes[1:]`."""
    return nn.Sequential(
        *(
            layer
            for input_size, output_size in pairwise(sizes)
            for layer in (nn.Linear(input_size, output_size), nn.ReLU(), *create_trailing_layers(output_size))
        )
    )


class Dnn(nn.Sequential):
    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        super().__init__(
            build_dense_layers([input_shape[0], 256, 128, 64, 32]), nn.Dropout(0.3), nn.Linear(32, output_shape[0])
        )


class Lstm(nn.Module):
    """Reads the feature vector as a sequence of at most `_MAX_SEQUENCE_LENGTH` equal steps."""

    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        super().__init__()
        self.memory = nn.LSTM(-(-input_shape[0] // _MAX_SEQUENCE_LENGTH), 64, batch_first=True)
        self.head = nn.Sequential(build_dense_layers([64, 32]), nn.Dropout(0.2), nn.Linear(32, output_shape[0]))

    def forward(self, features: Tensor) -> Tensor:
        step_size = self.memory.input_size
        sequence = functional.pad(features, (-features.shape[1] % step_size, 0)).unflatten(1, (-1, step_size))
        return self.head(self.memory(sequence)[0][:, -1])


class Cnn(nn.Sequential):
    def __init__(self, input_shape: Shape, output_shape: Shape) -> None:
        pool_size = max(2, input_shape[0] // 256)  # limits the size of the dense layer
        super().__init__(
            nn.Unflatten(1, (1, input_shape[0])),
            nn.Conv1d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv1d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool1d(pool_size),
            nn.Flatten(),
            build_dense_layers([64 * (input_shape[0] // pool_size), 64]),
            nn.Linear(64, output_shape[0]),
        )


class Comparator(nn.Module):
    """Takes (side, stream, point). Each stream has one subnetwork for both sides, and the outputs are concatenated."""

    def __init__(self, input_shape: Shape, output_shape: Shape, width: int = 1001) -> None:
        super().__init__()
        (side_count, stream_count, point_count), (class_count,) = input_shape, output_shape
        layer_sizes = [width, width, width // 2, width // 3, 263 * width // 1001]
        self.paths = nn.ModuleList(
            nn.Sequential(nn.Linear(point_count, width), nn.Tanh(), build_dense_layers(layer_sizes))
            for _ in range(stream_count)
        )
        self.head = nn.Sequential(
            build_dense_layers([side_count * stream_count * layer_sizes[-1], 3 * class_count, 2 * class_count]),
            nn.Linear(2 * class_count, class_count),
        )

    def forward(self, pairs: Tensor) -> Tensor:
        return self.head(torch.cat([path(pairs[:, :, index]).flatten(1) for index, path in enumerate(self.paths)], 1))
