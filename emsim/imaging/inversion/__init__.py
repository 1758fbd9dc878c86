"""Quantitative inversion: maps of permittivity and conductivity from S."""
