"""Products with a solver's Jacobian, by the route that takes the fewest calls.

The route depends on sizes alone. Were it to depend on what is remembered, a resumed run would be
rounded otherwise than an undisturbed one.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from numpyro_coarea.external.solver import Solver

_CHUNK = 2**23  # numbers


class Route(NamedTuple):
    kind: str  # the function that is called
    is_whole: bool  # whether the matrix is built, or else each product is asked for
    num_calls: float


def cheapest_route(solver: Solver, input_size: int, count: int, is_transposed: bool) -> Route:
    """For `count` products at one point."""
    if solver.calls.is_differenced:
        if is_transposed:  # a little costlier, since only forward directions tell the input's units
            return Route("forward", True, 2 * input_size + 0.5)
        return Route("forward", count > input_size, 2 * min(count, input_size))
    direct = Route("vjp" if is_transposed else "jvp", False, count)
    routes = [
        *([direct] if count == 1 else []),
        # A little less than by rows or by columns, since it may share work among them.
        Route("jacobian", True, 0.9 * min(solver.output_size, input_size)),
        Route("vjp", True, solver.output_size),
        Route("jvp", True, input_size),
        direct,
    ]
    return min((r for r in routes if r.kind in solver.functions), key=lambda r: r.num_calls)


def products(
    solver: Solver, points: np.ndarray, vectors: np.ndarray, is_transposed: bool
) -> np.ndarray:
    """J v or Jᵀv, for `points` by (point, ...) and `vectors` by (point, vector, entry)."""
    size = points[0].size
    route = cheapest_route(solver, size, vectors.shape[1], is_transposed)
    if not route.is_whole:
        return _each_product(solver, route.kind, points, vectors)
    results = np.zeros((*vectors.shape[:2], size if is_transposed else solver.output_size))
    if (is_wanted := vectors.any(axis=(1, 2))).any():
        by = _by_jacobians if route.kind == "jacobian" else partial(_by_basis, route.kind)
        results[is_wanted] = by(solver, points[is_wanted], vectors[is_wanted], is_transposed)
    return results


def _by_jacobians(
    solver: Solver, points: np.ndarray, vectors: np.ndarray, is_transposed: bool
) -> np.ndarray:
    size = points[0].size if is_transposed else solver.output_size
    results = np.full((*vectors.shape[:2], size), np.nan)
    for i, matrix in enumerate(solver.jacobians(points)):
        if matrix is not None:
            results[i] = vectors[i] @ (matrix if is_transposed else matrix.T)
    return results


def _by_basis(
    kind: str, solver: Solver, points: np.ndarray, vectors: np.ndarray, is_transposed: bool
) -> np.ndarray:
    """From the matrix's rows or columns, a chunk at a time, since the whole may not fit."""
    count, sizes = len(points), (points[0].size, solver.output_size)
    length, units = sizes[kind == "vjp"], np.ones((count, sizes[kind == "vjp"]))
    if kind == "forward":  # finite differences need the typical changes of the inputs
        units = _units(points) if is_transposed else np.abs(vectors).max(axis=1)
    results = np.zeros((*vectors.shape[:2], sizes[not is_transposed]))
    width = max(1, _CHUNK // (count * max(sizes)))
    for start in range(0, length, width):
        chunk = slice(start, start + width)
        scale = units[:, chunk, None]
        parts = _each_product(solver, kind, points, scale * np.eye(scale.shape[1], length, start))
        parts /= np.where(scale > 0, scale, 1)
        if is_transposed == (kind == "vjp"):
            results += vectors[..., chunk] @ parts
        else:
            results[..., chunk] = vectors @ parts.mT
    return results


def _each_product(solver: Solver, kind: str, points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """A zero vector takes no call."""
    shape = solver.output_shape if kind == "vjp" else points.shape[1:]
    results = np.zeros(
        (*vectors.shape[:2], points[0].size if kind == "vjp" else solver.output_size)
    )
    is_wanted, xs = vectors.any(axis=2), [points[i, ...] for i in range(len(points))]
    if calls := [(xs[i], vectors[i, j].reshape(shape)) for i, j in np.argwhere(is_wanted)]:
        results[is_wanted] = (
            central_differences(solver, calls, solver.difference_step)
            if kind == "forward"
            else solver.ask(kind, calls)
        )
    return results


def central_differences(solver: Solver, pairs: list[tuple], step: float) -> np.ndarray:
    """At each pair's point, along its direction. The step grows with an offset, as noise does."""
    with np.errstate(invalid="ignore"):
        offsets = np.array([np.abs(x * v).sum() / np.sum(v * v) for x, v in pairs])
    steps = step * np.cbrt(np.maximum(1, offsets))
    moves = zip(pairs, steps, strict=True)
    sides = solver.ask("forward", [(x + s * h * v,) for (x, v), h in moves for s in (1, -1)])
    return (sides[::2] - sides[1::2]) / (2 * steps[:, None])


def _units(points: np.ndarray) -> np.ndarray:
    """A guess from the inputs themselves: one that is near zero goes by the others."""
    sizes = np.abs(points.reshape(len(points), -1))
    largest = sizes.max(axis=1, keepdims=True)
    return np.maximum(sizes, np.where(largest > 0, np.minimum(largest, 1), 1))


def derivative_errors(solver: Solver, x: np.ndarray) -> dict[str, float]:
    """Of each given derivative, relative to the best of several central differences."""
    rng = np.random.default_rng(0)
    v = rng.normal(size=x.shape) * _units(x[None]).reshape(x.shape)
    steps = 10.0 ** -np.arange(2, 8)
    slopes = np.vstack([central_differences(solver, [(x, v)], step) for step in steps])
    sizes = np.fmax.reduce(np.abs(slopes))
    sizes = np.fmax(sizes, 1e-6 * sizes.max() or 1)
    errors = {}
    for kind in sorted(solver.functions.keys() - {"forward"}):
        if kind == "vjp":
            w = rng.normal(size=len(sizes)) / sizes
            (adjoint,) = solver.ask(kind, [(x, w.reshape(solver.output_shape))])
            misses = np.abs(slopes @ w - adjoint @ v.ravel()) / len(sizes) ** 0.5
        else:
            (found,) = (
                solver.ask(kind, [(x, v)])
                if kind == "jvp"
                else _by_jacobians(solver, x[None], v.reshape(1, 1, -1), False)
            )
            misses = np.max(np.abs(slopes - found) / sizes, axis=1)
        errors[kind] = float(np.fmin.reduce(misses))
    return errors
