"""Perturbation solves in a shared background, their error checks, and their cache."""
