"""Which inputs each output can depend on at all: through comparisons and indices too.

A pattern of the Jacobian would miss that `where(x * y > 0, a, b)` ties x to y.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from scipy import sparse

from numpyro_coarea._util.jaxprs import opened, shape_of
from numpyro_coarea.manifold.jacobian import links
from numpyro_coarea.manifold.jacobian.links import Links, TooFull, is_linked
from numpyro_coarea.manifold.jacobian.sparsity import Reader


def dependence(fn: Callable[[Array], Array], x: Array) -> Links | None:
    """It may be too full, but never too empty. None if it is too full to follow."""
    program, reader = jax.make_jaxpr(fn)(x), _ValueReader(len(x), is_fine=True)
    try:
        (result,) = reader.run(program, [sparse.eye_array(len(x), dtype=bool, format="csr")])
    except TooFull:
        return None
    return reader.as_links(result, program.jaxpr.outvars[0])


class _ValueReader(Reader):
    def _linked(self, equation: JaxprEqn, operands: list[Any], is_pure: bool) -> list[Any]:
        name, shapes = equation.primitive.name, list(map(shape_of, equation.outvars))
        if name == "while" and not is_pure:
            raise TooFull
        if name == "while":
            return self._while(equation, operands)
        # Since JAX 0.11 this is one operation, and `interp` is built on it.
        is_search = any(type(each).__name__ == "SearchSorted" for each in equation.params.values())
        if is_search and not is_linked(operands[0]) and shapes == [shape_of(equation.invars[1])]:
            return [operands[1]]
        if name == "gather" and is_linked(operands[1]):
            offsets = equation.params["dimension_numbers"].offset_dims
            axes = [axis for axis in range(len(shapes[0])) if axis not in offsets]
            indices = links.merged(operands[1], shape_of(equation.invars[1]), range(len(axes)))
            table = super()._linked(equation, [operands[0], None], is_pure)[0]
            return [links.union([table, links.spread(indices, shapes[0], axes)])]
        results = super()._linked(equation, operands, is_pure)
        if name == "cond":
            pairs = zip(results, shapes, strict=True)
            return [links.union([a, links.spread(operands[0], shape, ())]) for a, shape in pairs]
        return results

    def _while(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Under `vmap` each lane has a condition of its own, along the carry's leading axes."""
        params = equation.params
        test, ends = (
            params["cond_jaxpr"],
            np.cumsum([params["cond_nconsts"], params["body_nconsts"]]),
        )
        constants, body = operands[ends[0] : ends[1]], params["body_jaxpr"]
        lanes, state = shape_of(opened(test)[0].outvars[0]), operands[ends[1] :]
        shapes, count = list(map(shape_of, equation.outvars)), -1
        while count < (count := sum(each.nnz for each in filter(is_linked, state))):
            carry = slice(len(constants), len(constants) + len(state))
            state = self._sweep(body, constants + state, carry, np.inf)
            (goes_on,) = self.run(test, operands[: ends[0]] + state)
            state = [
                links.union([each, links.spread(goes_on, shape, range(len(lanes)))])
                for each, shape in zip(state, shapes, strict=True)
            ]
        return state
