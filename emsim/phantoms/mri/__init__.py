"""Anatomy that is read from segmented images."""
