"""Whether a stored run is of this model and these data.

A digest of the program sees every change, but itself changes with the libraries, and does not look
into an outside solver. So the sites' values at some points are compared too, and the arguments.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from numpyro_coarea._util.archive import PathLike
from numpyro_coarea._util.digests import are_alike, portable_digest
from numpyro_coarea._util.jaxprs import equations
from numpyro_coarea._util.trees import is_key
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.meter import setting_up
from numpyro_coarea.external.primitives import solvers_in
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, gist

NUM_DRAWS, _NUM_COSTLY_DRAWS, _NUM_BINS = 64, 2, 16
_MOVES = np.r_[1e-3, np.outer([0.1, 0.3, 0.6, 1, 2, 3, 10], [1, -1]).ravel()]
Point = tuple[dict[str, Any], dict[str, Any], bool]  # a draw, unconstrained latents, which to use


class Identity:
    """Of a model with its arguments. It is compiled once, however often it is asked."""

    def __init__(self, model: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        self.model = BoundModel.of(model, args, kwargs).as_sampled()
        self._arguments = _arguments(model, args, kwargs)
        self.solvers: tuple = ()  # outside JAX, once it has been described
        self._read = jax.jit(partial(_site_values, self.model))

    def describe(self, draws: Any, z: dict[str, Any]) -> dict[str, Any]:
        """At some of `draws`, by chain and draw, and about the unconstrained point `z`."""
        draws = draws if isinstance(draws, dict) else {}
        draws = {
            k: np.asarray(v) for k, v in draws.items() if k in (z or draws) and eqx.is_array(v)
        }
        draws = {k: v.reshape(v.shape[0] * v.shape[1], *v.shape[2:]) for k, v in draws.items()}
        rng, z = np.random.default_rng(0), {k: np.asarray(v) for k, v in z.items()}
        program = self._read.trace(*_points(spread(draws, 1), [z])[0]).jaxpr
        self.solvers = solvers_in(program)
        is_costly = bool(self.solvers)
        # A solver may never end far from the posterior.
        names = " ".join({each.primitive.name for each in equations(program)})
        is_tame = bool(z) and not (is_costly or "while" in names or "callback" in names)
        way = {k: rng.normal(size=v.shape) * (np.abs(v) + is_tame) for k, v in z.items()}
        moved = [
            {k: np.asarray(v + move * np.where(way[k], way[k], 1), v.dtype) for k, v in z.items()}
            for move in _MOVES[: None if is_tame else 1]
        ]
        draws = spread(draws, _NUM_COSTLY_DRAWS if is_costly else NUM_DRAWS)
        with setting_up(solvers_in(program)):
            values, allowances = measure(self._values, _points(draws, moved))
        # Files call the allowances "slacks".
        found = {"draws": draws, "moved": moved, "values": values, "slacks": allowances}
        return found | {
            "arguments": self._arguments,
            "digest": portable_digest(program),
            "by": _versions(),
        }

    def require(self, stored: dict[str, Any], path: PathLike) -> None:
        points = _points(stored["draws"], stored["moved"])
        try:
            program = self._read.trace(*points[0]).jaxpr
        except Exception as error:
            raise mismatch(path, f"the model fails at its draws ({gist(error)})") from error
        with setting_up(solvers_in(program)):
            now = _by_site([self._values(point) for point in points])
        for name in now | stored["values"]:
            ours, theirs = now.get(name), stored["values"].get(name)
            is_alike = ours is not None and ours[:, 0].shape == np.shape(theirs)
            if not is_alike or differ(now[name][:, 0], theirs, stored["slacks"][name]):
                raise mismatch(path, f"the model or the data differ at site '{name}'")
        for name, theirs in stored["arguments"].items():
            ours = self._arguments.get(name, theirs)
            # A module may have other leaves under another release.
            if ours.shape == theirs.shape and differ(ours[0], theirs[0], _eps(0.75) * theirs[1]):
                raise mismatch(path, f"the argument `{name}` differs")
        if stored["by"] == _versions() and not are_alike(
            stored["digest"], portable_digest(program)
        ):
            raise mismatch(path, "the model's program differs, though not at the stored draws")

    def _values(self, point: Point) -> dict[str, np.ndarray]:
        try:
            with catching_solver_errors():
                sites = jax.tree.map(np.asarray, self._read(*point))
        except SolverRaised:
            like = self._read.trace(*point).out_info
            sites = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan), like)
        return {name: _summary(parts) for name, parts in sites.items()}


def mismatch(path: PathLike, cause: str) -> ConstraintError:
    return ConstraintError(
        f"{path} is of another run: {cause}. It has been left as it is. Give the model and all the "
        "arguments of that run, or name another file. To fit other data, load the run with its "
        "own, and pass it to CoCoS as `init_from`."
    )


def spread(draws: dict[str, Any], count: int) -> dict[str, Any]:
    """Evenly along the first axis, and ending with the last."""
    return {k: v[np.linspace(-1, -len(v), min(count, len(v)), dtype=int)] for k, v in draws.items()}


def measure(read: Callable, points: list[Any]) -> tuple[dict, dict]:
    """Values by site and point, and how far rounding could move each.

    `read` gives values above their sizes. A nudge shows what a chaotic model makes of rounding.
    """

    def nudged(leaf: Any) -> Any:
        factor = 1 + _eps(0.75) * rng.uniform(-1, 1, np.shape(leaf))
        return leaf if isinstance(leaf, bool) else np.asarray(leaf * factor, leaf.dtype)

    rng, found = np.random.default_rng(0), _by_site([read(point) for point in points])
    near, allowances = _by_site([read(jax.tree.map(nudged, point)) for point in points]), {}
    for name, both in found.items():
        change = np.abs(near[name] - both)[:, 0] / _eps(0.25)
        typical = np.median(np.nan_to_num(change), axis=0)  # one nudge may cancel by chance
        allowances[name] = np.maximum(change, typical) + _eps(0.5) * np.abs(both[:, 1])
    return {name: both[:, 0] for name, both in found.items()}, allowances


def differ(ours: Any, theirs: Any, allowance: Any) -> bool:
    """A solver may fail at some points, but not at all those where it once did not."""
    is_known = np.isfinite(theirs + allowance)
    has_failed = is_known.any() and np.isnan(ours[is_known]).all()
    return bool(has_failed or np.any(np.abs(ours - theirs) > allowance))


def _site_values(model: BoundModel, draw: dict, z: dict, is_draw: Any) -> dict[str, list]:
    """Only what the posterior depends on, which no release of a library may change."""

    def fill(site: traces.Message) -> Any:
        name, shape = site["name"], site["fn"].shape()
        value: Any = traces.transform_of(site)(z[name]) if name in z else draw.get(name)
        if value is not None and value.shape[value.ndim - len(shape) :] != shape:
            raise ConstraintError(f"site '{name}' has shape {shape}, and had {value.shape}")
        is_drawn = value is not None and name in draw and draw[name].shape == value.shape
        return jnp.where(is_draw, draw[name], value) if is_drawn else value

    found: dict[str, list] = {}
    for name, site in model.trace(fill=fill).items():
        if traces.is_constraint(site):  # the residual alone is zero at the draws
            rows = read_rows(site)
            data = jnp.where(rows.mask, site["value"], 0)
            kind = traces.is_hard(site), traces.is_inequality(site), rows.df, rows.log_jacobian
            found[name] = [rows.residual + data, data, rows.noise, *kind]
        elif site["type"] == "sample":
            scale = 1 if site["scale"] is None else site["scale"]
            found[name] = [scale * site["fn"].log_prob(site["value"]), len(site["fn"].shape())]
        elif site["type"] == "deterministic":
            found[name] = [site["value"]]
    return found


def _summary(arrays: Any) -> np.ndarray:
    """A few weighted sums of each array, above the sums of sizes. They keep a file small."""
    sums = [np.zeros((2, 0))]
    for array in jax.tree.leaves(arrays):
        flat = np.real(np.ravel(array)).astype(float)
        flat = np.where(np.isinf(flat), np.pi * np.sign(flat), flat)
        flat *= 1.5 + np.cos(np.arange(flat.size)) / 2  # so that the order matters
        bins = np.arange(flat.size) % _NUM_BINS
        sums.append(np.array([np.bincount(bins, flat), np.bincount(bins, np.abs(flat))]))
    return np.hstack(sums)


def _arguments(model: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
    named = {f"#{i}": each for i, each in enumerate(args)} | kwargs
    with suppress(TypeError, ValueError):
        bound = inspect.signature(model).bind(*args, **kwargs)
        bound.apply_defaults()
        named = bound.arguments
    found = {}
    for name, value in named.items():
        leaves = (a for a in jax.tree.leaves(value) if eqx.is_array_like(a) and not is_key(a))
        numbers = [np.ravel(a) for a in leaves if np.asarray(a).dtype.kind in "biuf"]
        found[name] = _summary(np.concatenate([[], *numbers]))
    return found


def _points(draws: dict[str, Any], moved: list[dict[str, Any]]) -> list[Point]:
    each = [dict(zip(draws, row, strict=True)) for row in zip(*draws.values(), strict=True)]
    first = each[0] if each else {}
    return [(draw, moved[0], True) for draw in each] + [(first, z, False) for z in moved if z]


def _by_site(found: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([each[name] for each in found]) for name in found[0]}


def _eps(power: float) -> float:
    return float(np.finfo(jnp.result_type(float)).eps) ** power


def _versions() -> dict[str, str]:
    names = ("jax", "numpyro", "equinox", "numpyro_coarea")
    return {name: sys.modules[name].__version__ for name in names}
