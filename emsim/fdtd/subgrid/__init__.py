"""Local refinement: boxes that have their own mesh and time step."""
