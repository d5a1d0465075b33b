"""A sparse positive definite system as a JAX primitive, factorised on the host by QDLDL.

Its derivatives are solves with the same matrix, so every order shares one factor. Coefficients may
have leading axes. Loads have the same ones, and may have more of their own after them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qdldl
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad
from scipy import sparse

from numpyro_coarea.external.calls import Calls
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.external.primitives import define, product_batched

_FEW_FACTORS, _MAX_BYTES = 8, 2**28  # that are kept
_MAX_ERROR = 1e-5  # of a known solution, past which rounding has spoilt a factor


class SparseSystem(Meter):
    """A(c) = Σ cₑAₑ, on the `free` entries of a vector. A solution is zero at the others.

    Args:
        terms: the row, the column, the e and the value of every entry of every Aₑ.
        change: A(δc)u in JAX, for any δc that the caller's coefficients can have.
    """

    def __init__(
        self,
        name: str,
        free: np.ndarray,
        terms: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
        change: Callable[[Array, Array], Array],
        *,
        is_costly: bool,
    ) -> None:
        super().__init__(Calls(name, is_differenced=False))
        self.is_costly, self.change, self._free = is_costly, change, free
        size, width = len(free), terms[2].max() + 1
        is_kept = np.isin(terms[0], free) & np.isin(terms[1], free) & (terms[3] != 0)
        rows, columns, which, values = (each[is_kept] for each in terms)
        rows, columns = np.searchsorted(free, rows), np.searchsorted(free, columns)
        self._known = np.random.default_rng(0).uniform(1, 2, size)
        load = values * self._known[columns], (rows, which)
        is_upper = rows <= columns
        places, slots = np.unique((columns * size + rows)[is_upper], return_inverse=True)
        entries = values[is_upper], (slots, which[is_upper])
        self._to_entries = sparse.csr_array(entries, (len(places), width))
        self._to_known_load = sparse.csr_array(load, (size, width))
        starts = np.searchsorted(places, np.arange(size + 1) * size)
        self._pattern = (places % max(size, 1)).astype(np.int32), starts.astype(np.int32)
        self._factors: dict[bytes, Any] = {}  # the latest is last
        self._most_factors = 0

    def __call__(self, coefficients: Array, load: Array) -> Array:
        """NaN unless the coefficients are positive and the matrix is well enough conditioned."""
        return _solve_p.bind(coefficients, load, solver=self)

    def on_host(self, coefficients: np.ndarray, loads: np.ndarray) -> np.ndarray:
        solutions = np.zeros(loads.shape, loads.dtype)
        if not (loads.size and self._free.size):
            return solutions
        points = np.asarray(coefficients, float).reshape(-1, coefficients.shape[-1])
        shape = len(points), -1, loads.shape[-1]
        for point, own, into in zip(points, loads.reshape(shape), solutions.reshape(shape)):  # noqa: B905
            self._solve(point, own, into, max(len(points), _FEW_FACTORS))
        return solutions

    def _solve(self, point: np.ndarray, loads: np.ndarray, into: np.ndarray, room: int) -> None:
        """A factor leaves the store while it is in use, so parallel chains need not wait."""
        if not 0 < point.min() <= point.max() < np.inf:
            into[:] = np.nan
            return
        key, spare = point.tobytes(), None
        with self._lock:
            factor = self._factors.pop(key, None)
            while factor is None and len(self._factors) >= max(min(room, self._most_factors), 1):
                spare = self._factors.pop(next(iter(self._factors)))
        is_new = factor is None
        self.count(forward=is_new, vjp=len(loads) - is_new)
        if is_new and (factor := self._factorised(point, spare)) is None:
            into[:] = np.nan
            return
        for load, solution in zip(loads, into, strict=True):
            solution[self._free] = factor.solve(load[self._free].astype(float, copy=False))
        with self._lock:
            self._factors[key] = factor

    def _factorised(self, point: np.ndarray, factor: Any) -> Any:
        """An old factor lends its ordering, which takes longer to find than the numbers do."""
        size = len(self._free)
        upper = sparse.csc_array((self._to_entries @ point, *self._pattern), (size, size))
        try:
            if factor is None:
                factor = qdldl.Solver(upper, upper=True)
            else:
                factor.update(upper, upper=True)
        except (RuntimeError, ValueError):
            return None
        if not self._most_factors:
            self._most_factors = max(_MAX_BYTES // (16 * factor.factors()[0].nnz + 256 * size), 1)
        # `update` does not report a zero pivot, and no residual shows a pivot lost to rounding.
        error = np.abs(factor.solve(self._to_known_load @ point) - self._known).max()
        return factor if error < _MAX_ERROR else None


_solve_p = Primitive("sparse_solve")


def _run(coefficients: Any, loads: Any, *, solver: SparseSystem) -> np.ndarray:
    return solver.on_host(np.asarray(coefficients), np.asarray(loads))


def _result(coefficients: Any, loads: Any, *, solver: SparseSystem) -> Any:
    return jax.core.ShapedArray(loads.shape, loads.dtype)


def _jvp(primals: tuple, tangents: tuple, *, solver: SparseSystem) -> tuple[Array, Array]:
    (coefficients, loads), (change, load_change) = primals, tangents
    solutions, load_change = solver(coefficients, loads), ad.instantiate_zeros(load_change)
    if type(change) is not ad.Zero:
        change = jnp.expand_dims(change, range(change.ndim - 1, loads.ndim - 1))
        load_change -= jnp.vectorize(solver.change, signature="(e),(n)->(n)")(change, solutions)
    return solutions, solver(coefficients, load_change)


def _transpose(cotangent: Any, coefficients: Array, _: Any, *, solver: SparseSystem) -> Any:
    return None, solver(coefficients, ad.instantiate_zeros(cotangent))


define(_solve_p, _run, _result, _jvp, partial(product_batched, _solve_p))
ad.primitive_transposes[_solve_p] = _transpose
