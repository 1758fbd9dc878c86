"""Grid generation, symmetry planes and the time step."""
