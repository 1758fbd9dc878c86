"""Recipes, their parallel execution, and the stored dataset."""
