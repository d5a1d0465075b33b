"""Checkpoints of version 1. They hold a pickle, which is read without calling anything it names."""

import io
import pickle
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_coarea._util import archive
from numpyro_coarea._util.trees import stack
from numpyro_coarea.infer.plan import Reason
from numpyro_coarea.infer.run import Run
from numpyro_coarea.infer.storage import codec, identity
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.solver_errors import catching_solver_errors

# Plain records, where the release had them. This list never changes.
_RECORDS = {
    "blackjax.adaptation.mass_matrix": "WelfordAlgorithmState",
    "blackjax.adaptation.step_size": "DualAveragingAdaptationState",
    "numpyro.infer.hmc": "HMCState",
    "numpyro.infer.hmc_util": "HMCAdaptState",
    "numpyro_coarea._util.indices": "Indices",
    "numpyro_coarea.baselines.kernels": "_DampedFactor",
    "numpyro_coarea.external.calls": "Calls",
    "numpyro_coarea.infer.chain": "CoCoSState CutLatents",
    "numpyro_coarea.infer.plan": "Plan",
    "numpyro_coarea.manifold.adaptation": "AdaptState Schedule",
    "numpyro_coarea.manifold.atlas.charts": "Chart",
    "numpyro_coarea.manifold.atlas.schedule": "JumpState Tally",
    "numpyro_coarea.manifold.jacobian.banded": "Banded",
    "numpyro_coarea.manifold.jacobian.factors": "Blocks Dense Diagonal SharedColumns SharedRows",
    "numpyro_coarea.manifold.mixing": "Mixing",
    "numpyro_coarea.manifold.polytope.billiard": "Polytope",
    "numpyro_coarea.manifold.polytope.box": "Box",
    "numpyro_coarea.manifold.surface": "Point",
}
# JAX's modules of keys, and how the names of their generators' functions begin.
_GENERATORS = {
    "jax._src.prng": "threefry _rbg _unsafe_rbg",
    "jax._src.random.rbg": "_rbg _unsafe_rbg",
    "jax._src.random.threefry2x32": "threefry",
} | {f"jax._src.random.{name}": name for name in ("threefry4x32", "philox2x32", "philox4x32")}
_PARTS = "seed", "split", "random_bits", "raw_bits", "fold_in"


class _Inert:
    """Stands in for a dtype, a key or its generator, and only keeps what it is given."""

    args: tuple

    def __new__(cls, *args: Any) -> "_Inert":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def dtype(self) -> np.dtype:
        if (dtype := np.dtype(self.args[0])).kind not in "biufc":
            raise pickle.UnpicklingError(f"it holds an array of {dtype}")
        return dtype.newbyteorder(self.state[1])

    def key(self) -> jax.Array:
        data, generator = jnp.asarray(self.state["_base_array"]), self.state["_impl"].args[5]
        return jax.random.wrap_key_data(data, impl=generator)


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        super().__setstate__((*state[:2], state[2].dtype(), *state[3:]))


def _array(_: Any = None, __: Any = None, state: Any = None, ___: Any = None) -> _Array:
    """NumPy passes a code for `state`, and fills the array later."""
    array = _Array(0)
    if isinstance(state, tuple):
        array.__setstate__(state)
    return array


def _from_buffer(
    data: bytes, dtype: _Inert, shape: Any = (), order: Any = "C", axes: Any = None
) -> Any:
    array = np.frombuffer(data, dtype.dtype())
    return array.reshape(shape).transpose(axes) if axes else array.reshape(shape, order=order)


_STAND_INS: dict[str, dict[str, Any]] = {
    "jax._src.array": {"_reconstruct_array": _array},
    "jax._src.prng": {"PRNGImpl": _Inert, "PRNGKeyArray": _Inert},
    "jax._src.random.prng": {"PRNGImpl": _Inert, "PRNGKeyArray": _Inert},
    "numpy": {"dtype": _Inert, "ndarray": _Inert},
    "numpy._core.multiarray": {"_reconstruct": _array, "scalar": lambda t, b: _from_buffer(b, t)},
    "numpy._core.numeric": {"_frombuffer": _from_buffer},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _STAND_INS.get(module, {}):
            return _STAND_INS[module][name]
        if any(name == f"{g}_{p}" for g in _GENERATORS.get(module, "").split() for p in _PARTS):
            return _Inert
        if name in _RECORDS.get(module, "").split():
            return getattr(import_module(module), name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint holds")


def read(path: archive.PathLike, kind: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """The contents as version 2 has them, but with a `point` and `readings` for an identity."""
    try:
        stored = _Unpickler(io.BytesIO(arrays["progress"].tobytes())).load()
        stored = jax.tree.map(lambda leaf: leaf.key() if type(leaf) is _Inert else leaf, stored)
        kept = stack(stored.pop("kept") or [{}])
        stored["fields"] = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), kept)
        return codec.decode(codec.encode(stored, arrays := {}), arrays)  # no stand-in gets past
    except Exception as error:
        raise archive.damaged(path, kind, error) from error


def known_options(state: Any, ours: dict[str, Any]) -> dict[str, Any]:
    """Of the kernel's options, the file shows only whether a kind of local move was asked for."""
    if (plan := getattr(state, "plan", None)) is None:
        return {}
    if state.jumps is None and np.all(state.origin.reason == Reason.ASKED_FOR):
        return {"proposal": plan.local}
    is_chosen = state.jumps is not None or plan.local != ours["proposal"]
    return {"proposal": "auto"} if is_chosen and ours["proposal"] not in ("auto", "atlas") else {}


def changed_reading(model: BoundModel, stored: dict[str, Any]) -> str | None:
    """The first site that reads otherwise at the stored point. Another machine rounds otherwise."""
    share = np.finfo(jnp.result_type(float)).eps ** 0.5

    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        a, b = a.astype(float), b.astype(float)
        allowance = share**1.5 * np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, rtol=share, atol=allowance, equal_nan=True)

    now, then = model.arrays_at(jax.device_put(stored["point"])), stored["readings"]
    for name in now | then:
        ours, theirs = now.get(name, []), then.get(name, [])
        if len(ours) != len(theirs) or not all(map(is_close, ours, theirs)):
            return name
    return None


def has_other_potential(model: BoundModel, run: Run) -> bool:
    """Whether the kept draws of CoCoS had another potential, by more than a constant in a chain."""
    state, prepared = run.state, run.prepared
    # The draws do not hold the slacks, the pins or the states of a cut loop.
    is_plain = state.polytope is None and type(state.z) is dict and not prepared.table.pins
    if not (is_plain and not prepared.surface.slacks and run.samples.keys() >= state.z.keys()):
        return False
    potential = jax.jit(partial(_potential, model, getattr(state.plan, "unlifted", ())))
    count = 3 if prepared.solvers else identity.NUM_DRAWS
    for chain in range(min(run.settings.num_chains, 1 if prepared.solvers else 4)):
        draws = identity.spread({site: run.samples[site][chain] for site in state.z}, count)
        stored = run.fields["potential_energy"][chain] - run.fields["half_log_det"][chain]
        stored = identity.spread({"": stored}, count)[""]
        points = [{site: each[i] for site, each in draws.items()} for i in range(len(stored))]
        with catching_solver_errors():
            now, allowance = identity.measure(lambda x: {"": np.full(2, potential(x))}, points)
        # A draw is on the surface only to the projection's tolerance.
        change, allowance = now[""] - stored, 0.01 + 30 * allowance[""]
        if np.any((change - allowance)[:, None] > change + allowance):
            return True
    return False


def _potential(model: BoundModel, unlifted: tuple[str, ...], draw: dict[str, Any]) -> jax.Array:
    trace = model.trace_with(draw)
    total = traces.log_prior(trace, traces.unconstrained(trace)) + traces.log_likelihood(trace)
    for name, site in trace.items():
        if traces.is_constraint(site) and not traces.is_hard(site):
            rows = read_rows(site)
            total += rows.log_density(-rows.residual / rows.noise)
            total -= jnp.log(rows.noise).sum() if name in unlifted else 0
    return -total
