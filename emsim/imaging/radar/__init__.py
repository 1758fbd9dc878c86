"""Radar images: qualitative maps of where a scan's echoes come from. docs/theory/radar.md derives them."""
