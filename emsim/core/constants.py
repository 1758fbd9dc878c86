"""Physical constants (SI), unit factors and array type aliases."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LIGHT_SPEED = 299_792_458.0
"""In vacuum, in m/s."""
EPSILON_0 = 8.8541878188e-12
"""The permittivity of vacuum, in F/m."""
ETA_0 = 1 / (EPSILON_0 * LIGHT_SPEED)
"""The wave impedance of vacuum, in ohms."""
MM = 1e-3
GHZ = 1e9
AXES = "xyz"
UNITS_MM = {"um": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4, "mil": 0.0254}

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Complexes = NDArray[np.complexfloating[Any, Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
