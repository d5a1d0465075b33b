"""Index arrays that can sit in the static part of a pytree."""

import numpy as np
from numpy.typing import ArrayLike


class Indices:
    """A read-only integer array compared by value, so that equal layouts share compiled code."""

    def __init__(self, values: ArrayLike) -> None:
        self.values = np.array(values, dtype=np.int32)
        self.values.flags.writeable = False

    def __len__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indices) and np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return hash(self.values.tobytes())

    def __repr__(self) -> str:
        return f"Indices(shape={self.values.shape})"
