"""Anatomy that is generated from parameters and seeds."""
