"""Distributions, sampling and splits."""
