"""SAR, absorbed power density, and their limits."""

from emsim.exposure.averaging import AveragedSar, average_sar

__all__ = ["AveragedSar", "average_sar"]
