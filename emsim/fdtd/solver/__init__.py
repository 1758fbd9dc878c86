"""The time loop and its termination criteria."""
