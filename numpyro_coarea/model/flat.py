"""A model and its data, seen in NumPyro's unconstrained coordinates."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.util import constrain_fn, unconstrain_fn

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.problem import Request
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.table import Blueprint, Trace, as_sampled, trace_model

_BATCH_SIZE = 256


class FlatModel:
    """Moves draws between dicts of sites and rows of flat vectors."""

    def __init__(self, model: Callable, args: tuple, kwargs: dict | None) -> None:
        if not callable(model):
            raise ConstraintError(f"Expected a model function, not {type(model).__name__}.")
        if not isinstance(args, tuple | list):
            raise ConstraintError("`model_args` must be a tuple. Write one argument as `(y,)`.")
        self.model, self.args, self.kwargs = as_sampled(model), tuple(args), kwargs or {}

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint.of(self._trace)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the latent sites' values, which a simplex makes larger than the flat vector."""
        return {s.name: np.shape(self._trace[s.name]["value"]) for s in self.blueprint.latents}

    @cached_property
    def _trace(self) -> Trace:
        return trace_model(self.model, self.args, self.kwargs, 0, init_to_uniform)

    @cached_property
    def surface(self) -> Surface:
        """The surface that CoCoS would sample, with every latent at unit scale."""
        surface = prepare(Request(self.model, self.args, self.kwargs)).surface
        return replace(surface, scale=jax.numpy.ones_like(surface.scale))

    def latents(self, samples: Mapping[str, Any]) -> dict[str, Any]:
        """The draws of the latent sites alone."""
        names = list(self.shapes)
        if not isinstance(samples, Mapping) or not set(names) <= set(samples):
            raise ConstraintError(
                f"The draws must be a dict with the latent sites {names}, as from `get_samples()`."
            )
        return {name: np.asarray(samples[name]) for name in names}

    def flatten(self, samples: Mapping[str, Any]) -> np.ndarray:
        def flatten_one(draw: dict[str, Array]) -> Array:
            model = handlers.seed(self.model, 0)
            return self.blueprint.flatten(unconstrain_fn(model, self.args, self.kwargs, draw))

        latents = self.latents(samples)
        if (found := {name: values.shape[1:] for name, values in latents.items()}) != self.shapes:
            raise ConstraintError(
                f"One draw has the shapes {found}, but the model's sites have {self.shapes}. The "
                "first axis counts the draws, so do not group them by chain."
            )
        return in_batches(flatten_one, latents)

    def unflatten(self, points: Any) -> dict[str, np.ndarray]:
        """Draws as `get_samples()` gives them, deterministic sites included."""

        def unflatten_one(point: Array) -> dict[str, Array]:
            model, params = handlers.seed(self.model, 0), self.blueprint.unflatten(point)
            return constrain_fn(model, self.args, self.kwargs, params, return_deterministic=True)

        return in_batches(unflatten_one, points)


def in_batches(fn: Callable, inputs: Any, progress: Callable = iter) -> Any:
    """`jax.vmap(fn)(inputs)` as NumPy arrays, in bounded memory and with one compilation."""
    count = len(jax.tree.leaves(inputs)[0])
    size, batched = min(count, _BATCH_SIZE), jax.jit(jax.vmap(fn))
    # The last batch is filled up with the first inputs.
    batches = np.arange(-(-count // size) * size).reshape(-1, size) % count
    outputs = [
        jax.device_get(batched(jax.tree.map(lambda leaf, at=at: leaf[at], inputs)))
        for at in progress(batches)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *outputs)
