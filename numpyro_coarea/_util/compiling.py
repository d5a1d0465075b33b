"""Compiled code, shared by all calls whose arguments have one structure.

JAX would keep every such program for good. Here only the latest are kept.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any

import jax

from numpyro_coarea._util.precision import full_precision
from numpyro_coarea._util.tracing import is_transformed

_MAX_KEPT = 96  # programs, of which a model needs one or two dozen


@dataclass(frozen=True)
class shared_jit:
    """`jit` at full precision. `fn` is compared by value, so it must not be a new closure."""

    fn: Callable

    def __call__(self, *args: Any) -> Any:
        # Only the outermost `jit` may set options.
        nested, outermost = _jitted(self.fn, jax.tree.structure(args), self._options())
        return (nested if nested is outermost or is_transformed(args) else outermost)(*args)

    def _options(self) -> tuple:
        return ()


@dataclass(frozen=True)
class quick_jit(shared_jit):
    """For code that runs a few times, where compiling takes longer than running.

    A check of the sampler's arithmetic is `like_sampler`, to meet the same compiler faults.
    """

    like_sampler: bool = False

    def _options(self) -> tuple:
        options: dict[str, Any] = {"xla_backend_optimization_level": 0}
        if jax.__version_info__ < (0, 11) and not self.like_sampler:  # twice as fast there
            options["xla_cpu_use_fusion_emitters"] = False
        return tuple(options.items())


def by_structure(fn: Callable) -> Callable:
    """Remember what `fn` says of a pytree's shapes, which are all that it is shown."""

    @lru_cache(_MAX_KEPT)
    def cached(structure: Any, shapes: tuple, *rest: Hashable) -> Any:
        return fn(jax.tree.unflatten(structure, shapes), *rest)

    @wraps(fn)
    def wrapper(tree: Any, *rest: Hashable) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return cached(
            structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves), *rest
        )

    return wrapper


@lru_cache(_MAX_KEPT)
def _jitted(fn: Callable, structure: Hashable, options: tuple) -> tuple[Callable, Callable]:
    precise = full_precision(fn)
    precise.__name__ = getattr(fn, "__name__", type(fn).__name__)  # for logs and profiles
    nested = jax.jit(precise)
    return nested, jax.jit(nested, compiler_options=dict(options)) if options else nested
