"""The Wolfcamp aquifer in Texas, from the heads in 85 wells (Harper and Furr, 1986).

It infers the log transmissivity with its amplitude and length, the heads on the boundary and the
noise, and forecasts the flow through the eastern side. The table needs the columns x_km, y_km and
head_m. The data are distributed with the R package geoR.
"""

import argparse
import csv
import re
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro.infer import MCMC
from scipy import special
from scipy.spatial import Delaunay

from numpyro_coarea import CoCoS, constraint, diagnose, diagnostics, pde

COLUMNS = ("x_km", "y_km", "head_m")
MARGIN = 25.0  # km around the wells
NUM_NODES, NUM_SAMPLES, FEW_DRAWS = 750, 6000, 150


class Aquifer:
    """A rectangle around the wells, with the head fixed all along its edge, and no recharge."""

    def __init__(self, places: np.ndarray) -> None:
        low, high = places.min(axis=0) - MARGIN, places.max(axis=0) + MARGIN
        counts = np.ceil((high - low) * (NUM_NODES / np.prod(high - low)) ** 0.5).astype(int)
        points = np.stack(np.meshgrid(*map(np.linspace, low, high, counts)), -1).reshape(-1, 2)
        self.mesh = pde.Mesh(points, Delaunay(points).simplices, {"east": points[:, 0] == high[0]})
        offsets, edge = points - (low + high) / 2, self.mesh.boundary_nodes
        self.edge = edge[np.argsort(np.arctan2(*offsets[edge].T))]  # in order around it
        self.offsets, self.wells = offsets[self.edge], pde.PointSensors(self.mesh, places)
        self.flow = pde.Diffusion(self.mesh, fixed=self.edge)

    def model(self, heads: np.ndarray, is_used: np.ndarray) -> None:
        sd = numpyro.sample("sd", dist.LogNormal(0.0, 0.5))
        length = numpyro.sample("length", dist.LogNormal(np.log(60), 0.5))  # km
        z = numpyro.sample("z", dist.Normal().expand(self.mesh.shape).to_event(1))
        # Heads cannot tell the level of the transmissivity, so it is taken as 1 m²/day.
        log_t = numpyro.deterministic("log_t", pde.MaternField(self.mesh)(z, sd=sd, length=length))

        w = numpyro.sample("w", dist.Normal().expand([3 + len(self.edge)]).to_event(1))
        edge = self.on_edge(w)
        head = numpyro.deterministic("head", self.flow(log_t, boundary=edge))
        numpyro.deterministic("east", self.flow.outflow("east", log_t, boundary=edge))
        noise = numpyro.sample("noise", dist.LogNormal(np.log(30), 1.0))  # m
        constraint("wells", self.wells(head)[is_used], obs=heads[is_used], noise=noise)

    def on_edge(self, w: Array) -> Array:
        """A level, a tilt in m/km, and waves about a fourteenth of the way around."""
        waves = pde.MaternField(pde.Grid(len(self.edge), points="periodic"))
        return 600 + 300 * w[0] + self.offsets @ (2 * w[1:3]) + waves(w[3:], sd=75, length=0.07)

    def fit(self, heads: np.ndarray, is_used: np.ndarray, num_samples: int) -> dict[str, Array]:
        mcmc = MCMC(CoCoS(self.model), num_warmup=300, num_samples=num_samples, thinning=2)
        mcmc.run(jax.random.key(0), heads, is_used)
        print(diagnose(mcmc), end="\n\n")
        return mcmc.get_samples()

    def given_the_others(self, draws: dict[str, Array], heads: np.ndarray) -> np.ndarray:
        """By draw and well: a reading's mean and log density, given the field and all others.

        The heads are linear in `w`, which is therefore integrated out.
        """

        def of_draw(draw: dict[str, Array]) -> Array:
            def at_wells(w: Array) -> Array:
                return self.wells(self.flow(draw["log_t"], boundary=self.on_edge(w)))

            root, misfit = jax.jacrev(at_wells)(0 * draw["w"]), heads - at_wells(0 * draw["w"])
            precision = jnp.linalg.inv(root @ root.T + draw["noise"] ** 2 * np.eye(len(heads)))
            mean = heads - precision @ misfit / precision.diagonal()
            return jnp.stack(
                [mean, dist.Normal(mean, precision.diagonal() ** -0.5).log_prob(heads)]
            )

        return np.array(jax.lax.map(of_draw, draws)).swapaxes(0, 1)

    def leave_one_out(self, draws: dict[str, Array], heads: np.ndarray) -> np.ndarray:
        """By well: its predicted head and the log density of its reading, from the other wells.

        The draws are reweighted, unless a well has shaped the field so much that few would count.
        """
        means, densities = self.given_the_others(draws, heads)
        weights = special.softmax(-densities, axis=0)
        found = np.array([np.sum(weights * means, 0), special.logsumexp(densities, 0, weights)])
        for well in np.flatnonzero(1 / np.sum(weights**2, axis=0) < FEW_DRAWS):
            print(f"Fitting again without well {well + 1}.")
            others = self.fit(heads, np.arange(len(heads)) != well, NUM_SAMPLES // 2)
            mean, density = self.given_the_others(others, heads)[..., well]
            found[:, well] = mean.mean(), special.logsumexp(density, b=1 / len(density))
        return found


def read_wells(path: Path, decimal: str = ".") -> np.ndarray:
    """A row of `COLUMNS` for each well. They may be among other columns, and under any title."""
    lines = path.read_text("utf-8-sig").splitlines()
    start, delimiter, header = find_header(path, lines)
    columns, table = [header.index(plain(name)) for name in COLUMNS], []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = split(line, delimiter)
        if not any(cells) or re.match(r"#(?![A-Z]+[/!?])", line):  # but #DIV/0! is a bad cell
            continue
        chosen = [cells[at] if at < len(cells) else "" for at in columns]
        if list(map(plain, chosen)) == ["km", "km", "m"]:
            continue
        row = [as_number(cell, decimal) for cell in chosen]
        if not np.isfinite(row).all() or any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {number}: expected {len(header)} cells, with numbers under "
                f"{', '.join(COLUMNS)}, but found {cells}. For decimal commas give --decimal ,"
            )
        table.append(row)
    if len(table) < 3:
        raise ValueError(f"{path} has {len(table)} wells under its header, and needs at least 3.")
    return np.array(table)


def find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for (start, line), delimiter in product(enumerate(lines), ",;\t| "):
        header = [plain(cell) for cell in split(line.lstrip("# "), delimiter)]
        if all(header.count(plain(name)) == 1 for name in COLUMNS):
            return start, delimiter, header
    raise ValueError(f"{path} has no header that names each of {', '.join(COLUMNS)} once.")


def split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def as_number(cell: str, decimal: str) -> float:
    """NaN for anything else. A mark between thousands counts only before a decimal mark."""
    if re.fullmatch(rf"[-−+]?\d{{1,3}}([^\d{decimal}]\d{{3}})+[{decimal}]\d+", cell):
        cell = re.sub(rf"(?<=\d)[^\d{decimal}]", "", cell)
    cell = cell.translate(str.maketrans({"−": "-", ".": "?"} | {decimal: "."}))
    return float(pd.to_numeric(cell, errors="coerce"))


def main(table: np.ndarray, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    aquifer, heads = Aquifer(table[:, :2]), table[:, 2]
    draws = aquifer.fit(heads, np.ones(len(heads), bool), NUM_SAMPLES)
    units = {"sd": "", "length": " km", "noise": " m", "east": " m³/day for each m²/day"}
    for name, unit in units.items():
        low, middle, high = np.quantile(draws[name], [0.05, 0.5, 0.95])
        print(f"{name}: {middle:.4g}{unit} (90%: {low:.4g} to {high:.4g})")
    for name in ("log_t", "head"):
        figure = diagnostics.plot_field(
            aquifer.mesh, draws[name], sensors=aquifer.wells, num_draws=4
        )
        figure.savefig(folder / f"wolfcamp_{name}.png")
    predicted, densities = aquifer.leave_one_out(draws, heads)
    error, density = np.mean((predicted - heads) ** 2) ** 0.5, densities.sum()
    print(f"Leaving one well out: rms error {error:.1f} m, log density {density:.1f}.")
    print(f"Kriging on the 85 wells: 53.9 m and -454.6. The maps are in {folder}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the wells, such as heads.csv")
    parser.add_argument("--decimal", choices=".,", default=".", help="the decimal mark")
    parser.add_argument("--output", type=Path, default=Path("output"), help="for the maps")
    arguments = parser.parse_args()
    numpyro.enable_x64()
    try:
        wells = read_wells(arguments.table, arguments.decimal)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    main(wells, arguments.output)
