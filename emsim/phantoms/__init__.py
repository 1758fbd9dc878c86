"""Parametric and MRI-derived anatomy."""
