"""The 2D TM method of moments."""
