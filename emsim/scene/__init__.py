"""The parts of a scene, and the layout that both solvers take."""
