"""Aliases for the array types that every layer uses."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
Indices = NDArray[np.int64]

Parameters = dict[str, Tensor]
"""Named parameters, one float64 tensor each, all of one shape."""
Float32Array = NDArray[np.float32]
Complex64Array = NDArray[np.complex64]
