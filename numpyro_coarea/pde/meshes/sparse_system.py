"""A sparse positive definite system as a JAX primitive, factorised on the host.

Its derivatives are solves with the same matrix, so every order shares one factor. Coefficients may
have leading axes. Loads have the same ones, and may have more of their own after them.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad
from scipy import sparse

from numpyro_coarea.external.calls import Calls
from numpyro_coarea.external.meter import Meter
from numpyro_coarea.external.primitives import define, product_batched
from numpyro_coarea.pde.meshes.factors import Factor, fastest_kind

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
        self._factors: dict[bytes, Factor] = {}  # the latest is last

    def __call__(self, coefficients: Array, load: Array) -> Array:
        """NaN unless the coefficients are positive and the matrix is well enough conditioned."""
        return _solve_p.bind(coefficients, load, solver=self)

    def on_host(self, coefficients: np.ndarray, loads: np.ndarray) -> np.ndarray:
        solutions = np.zeros(loads.shape, loads.dtype)
        if not (loads.size and self._free.size):
            return solutions
        points = np.asarray(coefficients, float).reshape(-1, coefficients.shape[-1])
        shape, room = (len(points), -1, loads.shape[-1]), max(len(points), _FEW_FACTORS)
        free = np.asarray(loads.reshape(shape).take(self._free, axis=2), float)
        for point, own, into in zip(points, free, solutions.reshape(shape), strict=True):
            into[:, self._free] = self._solve(point, own, room)
        return solutions

    @cached_property
    def _kind(self) -> tuple[Callable[[], Factor], int]:
        size = len(self._free)
        upper = sparse.csc_array((np.ones(len(self._pattern[0])), *self._pattern), (size, size))
        upper.setdiag(size)  # any positive definite matrix of this pattern will do
        return fastest_kind(upper)

    def _solve(self, point: np.ndarray, loads: np.ndarray, room: int) -> np.ndarray | float:
        """A factor leaves the store while it is in use, so parallel chains need not wait."""
        if not 0 < point.min() <= point.max() < np.inf:
            return np.nan
        key, spare, (make, num_bytes) = point.tobytes(), None, self._kind
        room = int(np.clip(_MAX_BYTES // num_bytes, 1, room))
        with self._lock:
            factor = self._factors.pop(key, None)
            while factor is None and len(self._factors) >= room:
                spare = self._factors.pop(next(iter(self._factors)))
        is_new, factor = factor is None, factor or spare or make()
        self.count(forward=is_new, vjp=len(loads) - is_new)
        if is_new and not self._factorises(factor, point):
            return np.nan
        solutions = factor.solve(loads)
        with self._lock:
            self._factors[key] = factor
        return solutions

    def _factorises(self, factor: Factor, point: np.ndarray) -> bool:
        """No residual shows a pivot that was lost to rounding, but a known solution does."""
        try:
            factor.update(self._to_entries @ point)
        except np.linalg.LinAlgError:
            return False
        found = factor.solve((self._to_known_load @ point)[None])
        return bool(np.abs(found - self._known).max() < _MAX_ERROR)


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
