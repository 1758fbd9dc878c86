"""The complete Scene, and its expansion, solution and labels."""
