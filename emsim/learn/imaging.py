"""Radar images at arbitrary points, as a baseline for a trained model."""

from emsim.imaging.radar.point_images import back_propagate, delay_and_sum
from emsim.imaging.setups import read_antenna_positions

__all__ = ["back_propagate", "delay_and_sum", "read_antenna_positions"]
