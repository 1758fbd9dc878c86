"""The 3D finite-difference time-domain solver."""
