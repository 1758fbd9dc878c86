"""From S back to the image: the differentiable forward model, inversion and radar."""
