"""Printed circuit boards: Gerber, Excellon and KiCad files."""
