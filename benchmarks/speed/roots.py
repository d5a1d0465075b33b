"""The step among roots, as the number of groups grows."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.modes import cases
from benchmarks.speed.rates import Measurement, Timer
from numpyro_coarea import CoCoS


def signs(seeds: Sequence[int]) -> Iterator[Measurement]:
    """A plate of x² + 0.2e = 4, each with a loose reading of x: two roots a row."""

    work, rates = "A plate of signs", {}
    for size in (20, 200):
        timer = Timer(CoCoS(cases.signs), (size,))
        rates[size] = np.array([timer.run(seed, 8).rate for seed in seeds])
        yield Measurement(work, f"{size} rows: effective draws per second", rates[size])
    yield Measurement(work, "200 rows: × the cost of a draw with 20", rates[20] / rates[200])
