"""Scanners that exist: their presets, the errors of an instrument, and calibration against measurements."""
