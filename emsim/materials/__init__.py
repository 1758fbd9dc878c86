"""Dispersion models, the tissue table, and fitting for the time domain."""
