"""Antenna designs and arrays, which expand into metal and ports."""
