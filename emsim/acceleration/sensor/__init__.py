"""A reduced model of a fixed, resonant sensor, with which each further body needs only short solves without it."""
