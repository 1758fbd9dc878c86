"""Spectra, fields and radiation."""
