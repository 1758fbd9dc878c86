"""Computes one coordinate of one point of a Sobol sequence, so that no sample depends on the earlier ones."""

from functools import cache

_BIT_COUNT = 30


@cache
def _get_direction_number(dimension: int, bit: int) -> int:
    """Return the direction number of `bit` in `dimension`, as an integer of _BIT_COUNT bits.

    SciPy generates the points in Gray-code order, in which point 2^(bit + 1) - 1 is that direction number.
    """
    from scipy.stats.qmc import Sobol  # slow to import

    engine = Sobol(dimension + 1, scramble=False, bits=_BIT_COUNT).fast_forward(2 ** (bit + 1) - 1)
    return int(engine.random(1)[0, dimension] * 2**_BIT_COUNT)


def draw_sobol_coordinate(point_index: int, dimension: int, shift: float) -> float:
    """Return a coordinate in (0, 1): the XOR of `shift` and the direction numbers of the set bits of `point_index`.

    `shift` is in (0, 1). A digital shift preserves the balance of the sequence.
    """
    digits = int(shift * 2**_BIT_COUNT)
    for bit in range(point_index.bit_length()):
        if point_index >> bit & 1:
            digits ^= _get_direction_number(dimension, bit)
    return float((digits + 0.5) / 2**_BIT_COUNT)
