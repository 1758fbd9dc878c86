"""Averaging of materials onto the edges of the mesh."""
