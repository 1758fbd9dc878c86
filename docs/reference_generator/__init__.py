"""Renders the reference pages and the JSON Schema from the annotations and docstrings in `emsim`."""
