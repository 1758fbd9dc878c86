"""Ports, loads, pulses and plane waves."""
