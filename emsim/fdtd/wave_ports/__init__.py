"""Wave ports: the cross-section of a guide, its modes, and the resistive sheet that drives and terminates them."""
