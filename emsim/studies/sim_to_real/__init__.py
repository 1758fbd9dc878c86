"""Trains on simulated scans of the BRIGID scanner, and tests on its measured scans."""
