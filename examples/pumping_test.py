"""The Oude Korendijk pumping test (Kruseman and de Ridder, 1970), with the noise inferred.

Each table holds minutes and the change of head in metres. The first was measured 30 m from the
well and the second 90 m. The files are distributed with TTim, as piezometer_h30.txt and
piezometer_h90.txt.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, constraint, diagnose

THICKNESS, DISCHARGE = 7.0, 788.0  # m and m³/day
FILES = {30.0: "piezometer_h30.txt", 90.0: "piezometer_h90.txt"}  # by distance
# A comment counts as a separator, but a spreadsheet's #DIV/0! is a bad cell.
SEPARATOR = r'#(?![A-Z]+[/!?]).*|[\s;"{comma}]+'


def well_function(u: Array) -> Array:
    """E₁(u) = ∫ exp(−u·eˢ) ds over s > 0, by a fixed rule that is cheap to differentiate twice."""
    nodes, weights = np.polynomial.legendre.leggauss(48)
    half = jnp.log1p(40 / u) / 2
    return half * (jnp.exp(-u[..., None] * jnp.exp(half[..., None] * (nodes + 1))) @ weights)


def model(distance: Array, days: Array, head: Array, noise: float | None = None) -> None:
    k = numpyro.sample("k", dist.LogNormal(np.log(50), 2))  # conductivity, m/day
    storage = numpyro.sample("storage", dist.LogNormal(np.log(1e-4), 3))  # specific, per metre
    sigma = numpyro.sample("sigma", dist.HalfNormal(0.2)) if noise is None else noise
    u = distance**2 * storage / (4 * k * days)
    theis = -DISCHARGE / (4 * np.pi * k * THICKNESS) * well_function(u)
    with numpyro.plate("reading", len(head)):
        constraint("head", theis, obs=head, noise=sigma)


def read_table(path: Path, columns: Sequence[int] | None = None, decimal: str = ".") -> np.ndarray:
    """Minutes and heads, under any title or header, split by blanks, commas or semicolons.

    `columns` says which two they are, counting from one. Without it, there must be only two.
    """
    cells = pd.read_csv(
        path, sep=SEPARATOR.format(comma="," * (decimal == ".")), engine="python", names=range(64),
        index_col=False, dtype=str, quoting=3, skip_blank_lines=False, keep_default_na=False,
        na_values="", encoding="utf-8-sig",
    )  # fmt: skip
    table, width = [], None if columns else 2
    for line, cell in cells.iterrows():
        row = cell.dropna().tolist()
        chosen = pd.Series(row, dtype=str).reindex(np.subtract(columns or (1, 2), 1))
        # Beside decimal commas a point may mark thousands, so it makes a bad cell.
        plain = str.maketrans({"−": "-", ".": "?"} | {decimal: "."})
        minutes, head = pd.to_numeric(chosen.str.translate(plain), errors="coerce")
        # A first reading whose time is spoilt still has a head, and must not pass as a title.
        is_text = np.isnan(minutes) and not re.match(r"[-−+.\d]", "".join(row[:1]))
        if not row or (
            not table and is_text and not head <= 0 and not re.fullmatch(r"[-−][\d.,]+", row[-1])
        ):
            continue
        width = width or len(row)  # an empty cell would shift the columns after it
        if len(row) != width or not (0 < minutes < np.inf and np.isfinite(head)):
            raise ValueError(
                f"{path}, line {line + 1}: expected {width} cells, with positive minutes and a "
                f"head in metres, but found {row}. For further or swapped columns give their "
                "numbers, as in --columns 2 1. For decimal commas give --decimal ,"
            )
        table.append([minutes, head])
    if not table:
        raise ValueError(f"{path} holds no readings. Check --columns and --decimal.")
    return np.array(table)


def read_data(folder: Path, *form: Any) -> tuple[np.ndarray, ...]:
    """The distance, the days and the head of every reading. `form` is as for `read_table`."""
    tables = [read_table(folder / name, *form) for name in FILES.values()]
    minutes, head = np.concatenate(tables).T
    return np.repeat(list(FILES), [len(table) for table in tables]), minutes / 1440, head


def main(data: tuple[np.ndarray, ...], noise: float | None = None) -> MCMC:
    mcmc = MCMC(
        CoCoS(model), num_warmup=500, num_samples=1000, num_chains=4, chain_method="vectorized"
    )
    mcmc.run(jax.random.key(0), *data, noise)
    summary = az.summary(az.from_numpyro(mcmc), round_to="none")
    print(summary.to_string(float_format="{:.4g}".format), diagnose(mcmc), sep="\n\n")
    print("\nTTim's least-squares fit: k = 66.09 ± 1.66 m/day, storage = 2.541e-05 /m ± 9.5%.")
    return mcmc


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the two tables are")
    parser.add_argument("--noise", type=float, help="fix the noise, in metres")
    parser.add_argument(
        "--columns", type=int, nargs=2, choices=range(1, 65), metavar=("TIME", "HEAD"),
        help="which columns these are, counting from 1",
    )  # fmt: skip
    parser.add_argument("--decimal", choices=".,", default=".", help="the decimal mark")
    arguments = parser.parse_args()
    numpyro.enable_x64()
    try:
        main(read_data(arguments.folder, arguments.columns, arguments.decimal), arguments.noise)
    except (OSError, ValueError) as error:
        parser.error(str(error))
