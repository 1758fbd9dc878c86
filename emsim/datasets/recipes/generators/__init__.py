"""Datasets whose scenes come from a Python function or sequence."""
