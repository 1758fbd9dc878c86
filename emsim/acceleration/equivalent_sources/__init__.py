"""Antennas and a body that are solved apart, and coupled through the antennas' equivalent currents."""
