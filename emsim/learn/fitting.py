"""The documented import path of `Network`."""

from emsim.learn.network_training import Network

__all__ = ["Network"]
