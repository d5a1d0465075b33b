"""Solvers that misbehave, in a module that a worker's process can import."""

import os
import time
from functools import partial

import numpy as np

_WORK = np.zeros(())


def slow_once(mark):
    """2x by one work array. The first call of all never ends, and goes on writing to it."""
    return partial(_doubled, mark)


def _doubled(mark, x):
    try:
        with mark.open("x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        _WORK[...] = x
        time.sleep(0.02)
        return 2 * _WORK
    while True:
        _WORK[...] = -1
        time.sleep(0.001)


def dying(x):
    os._exit(1)
