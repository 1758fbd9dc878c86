"""Classifiers that are not neural networks."""
