"""Sheets, wires and solid metal on the mesh."""
