"""Hashes of a traced program: one for this process, and one that may be stored."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.extend.linear_util import WrappedFun

from numpyro_coarea._util import jaxprs

_PLAIN = str, bytes, int, float, complex, np.generic, np.dtype, Enum, slice, type(None)
# Derivatives are traced on demand, so these hold closures, which are new at every tracing.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}


class Digest:
    """Equal for equal contents. Objects that it cannot read are compared as `jit` would.

    Shared code goes on reading the arrays and closures of whichever program came first. So once one
    of those has changed, its digest is equal to no other.
    """

    def __init__(self, *values: Any) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # kept, or a new object could take the address
        self._opaque: list[Hashable] = []
        self._checks: dict[int, Callable[[], bool]] = {}
        self._add(values)
        self._key = self._hash.digest(), tuple(self._opaque)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Digest) or self._key != other._key:
            return False
        return self is other or all(c() for each in (self, other) for c in each._checks.values())

    def __hash__(self) -> int:
        return hash(self._key[0])

    def _add(self, value: Any, is_live: bool = False) -> None:
        """A callback's closure `is_live`: it is read when the code runs, not when it is traced."""
        if isinstance(value, Digest):
            self._write(value._key[0])
            self._opaque.append(value)
        elif isinstance(value, _PLAIN):
            self._write(value)
        elif isinstance(value, jax.core.Tracer):
            self._write(jax.typeof(value))
        elif isinstance(value, tuple) or (isinstance(value, list) and not is_live):
            self._write(len(value))
            for each in value:
                self._add(each, is_live)
        elif isinstance(value, Mapping) and not is_live:
            self._add(list(value.items()))
        elif _is_array(value) and not is_live:
            array = _in_numpy(value)
            self._write((array.shape, array.dtype))
            self._hash.update(array.tobytes())
            if not isinstance(value, jax.Array):
                self._checks[id(array)] = _check_of(array)
        elif hasattr(jaxprs.opened(value)[0], "eqns"):
            self._add_program(*jaxprs.opened(value))
        elif id(value) in self._seen:
            self._write(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._write(type(value))
            if (contents := _contents(value)) is not None:
                self._checks[id(value)] = _check_of(value)
                self._add(contents, is_live or callable(value))
            else:
                self._opaque.append(value if _is_hashable(value) else id(value))

    def _add_program(self, jaxpr: Any, consts: list) -> None:
        numbers: dict[Any, int] = {}

        def named(atoms: list) -> list:
            return [
                a.val if isinstance(a, Literal) else numbers.setdefault(a, len(numbers))
                for a in atoms
            ]

        inputs = [*jaxpr.constvars, *jaxpr.invars]
        self._add((list(consts), named(inputs), [str(each.aval) for each in inputs]))
        for equation in jaxpr.eqns:
            params = {k: v for k, v in equation.params.items() if k not in _RULES}
            self._watch(tuple(v for k, v in equation.params.items() if k in _RULES))
            operands, results = named(equation.invars), named(equation.outvars)
            self._add((equation.primitive.name, operands, results, params))
        self._add(named(jaxpr.outvars))

    def _watch(self, value: Any) -> None:
        """What a rule closes over. It may be traced at any later time."""
        if id(value) not in self._checks:
            self._checks[id(value)] = _check_of(value)
            inner = (value.f,) if isinstance(value, WrappedFun) else _contents(value)
            for each in value if isinstance(value, tuple) else inner or ():
                self._watch(each)

    def _write(self, value: Any) -> None:
        self._hash.update(f"{value!r},".encode())


def portable_digest(program: Any) -> tuple[str, np.ndarray]:
    """A hash of its operations, and a number for each constant, to be compared to rounding.

    Both are sorted, since NumPyro orders some operands by a set, which differs between processes.
    """
    operations = sorted(
        f"{each.primitive.name} {sorted(str(atom.aval) for atom in each.outvars)}"
        for each in jaxprs.equations(program)
    )
    sizes = []
    for constant in map(np.ravel, _constants(program)):
        weights = np.random.default_rng(0).uniform(1, 2, len(constant))
        sizes.append(np.abs(np.nan_to_num(constant, posinf=0, neginf=0)) @ weights)
    return hashlib.sha256(repr(operations).encode()).hexdigest(), np.sort(sizes)


def are_alike(a: tuple[str, np.ndarray], b: tuple[str, np.ndarray]) -> bool:
    """Of two portable digests. Another machine may round a model's constants otherwise."""
    share = np.finfo(jax.numpy.result_type(float)).eps ** 0.5
    return a[0] == b[0] and a[1].shape == b[1].shape and np.allclose(a[1], b[1], share, share**1.5)


def _constants(program: Any) -> Iterator[np.ndarray]:
    jaxpr, consts = jaxprs.opened(program)
    atoms = (atom for each in jaxpr.eqns for atom in each.invars)
    literals = (atom.val for atom in atoms if isinstance(atom, Literal))
    yield from map(_in_numpy, [*filter(_is_array, consts), *literals])
    for equation in jaxpr.eqns:
        for part in jaxprs.parts(equation):
            yield from _constants(part)


def _check_of(value: Any) -> Callable[[], bool]:
    """Whether an array, a closure's variable or a dataclass is still as it is now."""
    if isinstance(value, np.ndarray):
        data = value.tobytes()
        return lambda: value.tobytes() == data
    contents = _contents(value)
    if contents is None or not (isinstance(value, CellType) or dataclasses.is_dataclass(value)):
        return lambda: value is value  # kept, or a new object could take the address
    return lambda: list(map(id, _contents(value))) == list(map(id, contents))


def _contents(value: Any) -> Any:
    if isinstance(value, CellType):
        with suppress(ValueError):  # its name is not bound
            return (value.cell_contents,)
        return ()
    if isinstance(value, FunctionType):
        if value.__module__ == "equinox._errors":  # it closes over the text of a traceback
            return (value.__qualname__,)
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return id(value.__code__), id(value.__globals__), defaults, value.__closure__
    if isinstance(value, partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if dataclasses.is_dataclass(type(value)) and _is_frozen(value):
        return tuple(getattr(value, each.name, None) for each in dataclasses.fields(value))
    return None


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except Exception:
        return False
    return True


def _is_frozen(value: Any) -> bool:
    return value.__dataclass_params__.frozen or not jax.tree_util.all_leaves([value])


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "dtype")


def _in_numpy(value: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    with jax.core.eval_context():
        return np.asarray(jax.random.key_data(value) if is_key else value)
