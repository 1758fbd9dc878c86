"""The tumour-maps study's network, from a scattering matrix to a map of tumour probability."""

from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]


def _build_convolution_block(input_channels: int, output_channels: int, depth: int) -> nn.Sequential:
    stages = [
        (nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(out_channels))
        for in_channels, out_channels in pairwise([input_channels] + [output_channels] * depth)
    ]
    return nn.Sequential(*(layer for stage in stages for layer in stage))


class UNet(nn.Module):
    """A U-Net of three levels. The image height and width must be multiples of four."""

    def __init__(self, input_channels: int, output_channels: int, width: int, depth: int = 3) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _build_convolution_block(in_channels, out_channels, depth)
            for in_channels, out_channels in pairwise([input_channels, width, 2 * width, 4 * width])
        )
        self.up = nn.ModuleList(
            _build_convolution_block(3 * channel_count, channel_count, depth) for channel_count in (2 * width, width)
        )
        self.last = nn.Conv2d(width, output_channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        skip_connections = [self.down[0](image.contiguous(memory_format=torch.channels_last))]
        for block in self.down[1:]:
            skip_connections.append(block(functional.max_pool2d(skip_connections[-1], 2)))
        image = skip_connections.pop()
        for block in self.up:
            image = block(torch.cat([functional.interpolate(image, scale_factor=2), skip_connections.pop()], 1))
        return self.last(image)


class DenseUNet(nn.Module):
    """A U-Net on the zero-padded matrix, followed by one dense layer."""

    def __init__(self, input_shape: Shape, output_shape: Shape, width: int = 16) -> None:
        super().__init__()
        row_padding, column_padding = (-size % 4 for size in input_shape[1:])
        self.layers = nn.Sequential(
            nn.ZeroPad2d(
                (
                    column_padding // 2,
                    column_padding - column_padding // 2,
                    row_padding // 2,
                    row_padding - row_padding // 2,
                )
            ),
            UNet(input_shape[0], 1, width),
            nn.Flatten(),
            nn.Linear((input_shape[1] + row_padding) * (input_shape[2] + column_padding), prod(output_shape)),
            nn.Unflatten(1, output_shape),
        )

    def forward(self, matrices: Tensor) -> Tensor:
        return self.layers(matrices)
