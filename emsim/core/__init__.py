"""Errors, files, specs, devices and compilation, which every other package uses."""
