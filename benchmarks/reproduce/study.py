"""Where the results go, and the saved draws from which a run resumes."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.figure import Figure

from numpyro_coarea.baselines import Draws

Size = TypeVar("Size")


@dataclass(frozen=True)
class Study:
    directory: Path
    quick: bool

    def size(self, full: Size, quick: Size) -> Size:
        return quick if self.quick else full

    def draws(self, label: str, sample: Callable[[Array], Draws]) -> Draws:
        """`sample(key)`, with a key that depends on the label alone, unless it is already saved."""
        path = self._path(f"draws/{label.replace(' ', '_')}.npz")
        if not path.exists():
            print(f"Sampling {label}", flush=True)
            start = time.process_time()
            run = sample(jax.random.key(zlib.crc32(label.encode())))
            print(f"{label}: {time.process_time() - start:.0f} CPU seconds", flush=True)
            # Renamed once it is whole, so that an interruption leaves no broken file.
            partial = path.with_suffix(".partial.npz")
            np.savez(
                partial, theta=run.samples["theta"], worth=[run.effective_size, run.acceptance]
            )
            partial.replace(path)
        with np.load(path) as saved:
            return Draws({"theta": saved["theta"]}, *saved["worth"].tolist())

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        print(table.to_string(float_format="{:.4g}".format), flush=True)
        table.to_csv(self._path(f"{name}.csv"))

    def save_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self._path(f"{name}.png"), dpi=80)
        plt.close(figure)

    def _path(self, name: str) -> Path:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
