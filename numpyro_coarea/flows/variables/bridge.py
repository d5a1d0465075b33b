"""A NumPyro model with its arguments, as functions of a flow's two flat vectors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.infer import init_to_uniform

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.variables.schema import Input, Latent, Schema
from numpyro_coarea.flows.variables.supports import Support
from numpyro_coarea.model.handlers import ManifoldConstraint
from numpyro_coarea.model.rows import is_hard, site_shape
from numpyro_coarea.model.sites import TAG, unwrap
from numpyro_coarea.model.table import Trace, is_latent, trace_model


class Densities(NamedTuple):
    """What a model says of one point, with the latents' density in the unconstrained space."""

    log_prior: Array
    log_likelihood: Array  # of every observed site but the hard ones
    residual: Array  # of the hard sites


class Bridge:
    """Reads the model once, and refuses what no flow can stand for.

    Args:
        observed: sites to read as data although these arguments give them none. None finds them:
            noisy constraints or, if nothing is observed, the only deterministic site.
    """

    def __init__(
        self,
        model: Callable,
        args: Iterable = (),
        kwargs: Mapping[str, Any] | None = None,
        observed: str | Iterable[str] | None = (),
    ) -> None:
        if not callable(model) or not isinstance(args, tuple | list):
            raise ConstraintError(
                f"A flow takes a model function and a tuple of its arguments, not "
                f"{type(model).__name__} and {type(args).__name__}. Write model_args=(value,)."
            )
        self.model, self.args, self.kwargs = model, tuple(args), dict(kwargs or {})
        self.trace = trace_model(model, self.args, self.kwargs, 0, _start)
        names = _input_names(self.trace, observed)
        if exact := [name for name in names if self.trace[name]["type"] == "deterministic"]:
            # As constraints, they show their masks and need no case of their own below.
            self.model = ManifoldConstraint(model, dict.fromkeys(exact, 0.0))
            self.trace = trace_model(self.model, self.args, self.kwargs, 0, _start)
        latents = [n for n in sorted(self.trace) if is_latent(self.trace[n]) and n not in names]
        _refuse_unsupported(self.trace, latents)
        inputs = tuple(_input(self.trace[name]) for name in names)
        self.schema = Schema(tuple(_latent(self.trace[name], None) for name in latents), inputs)
        self.schema = Schema(self._latents_with_supports(), inputs)

    @property
    def hard_sites(self) -> list[str]:
        return [name for name in self.schema.input_names if is_hard(self.trace[name])]

    @property
    def has_constraints(self) -> bool:
        return any(self.trace[name]["infer"].get(TAG) for name in self.schema.input_names)

    def own_data(self) -> np.ndarray:
        """The data that the model's arguments give it."""
        sites = [(site, self.trace[site.name]["value"]) for site in self.schema.inputs]
        return self.schema.read_data({s.name: np.broadcast_to(v, s.shape) for s, v in sites})

    def conditioned(self, data: Any) -> Callable:
        """The model on other data."""
        readings, values = {}, {}
        for name, value in self.schema.split_data(jnp.asarray(data, float)).items():
            site = self.trace[name]
            if site["infer"].get(TAG) is True:
                readings[name] = value
            elif site["fn"].support.is_discrete:
                values[name] = jnp.round(value).astype(int)
            else:
                values[name] = value
        return ManifoldConstraint(handlers.condition(self.model, values), readings)

    def constrain(self, latents: Array, data: Array) -> dict[str, Array]:
        """The latent and deterministic sites."""
        trace = self._trace_at(latents, data)
        kept = [s for s in trace.values() if is_latent(s) or s["type"] == "deterministic"]
        return {site["name"]: site["value"] for site in kept}

    def unconstrain(self, values: Mapping[str, Array], data: Array) -> tuple[Array, Array]:
        """The flat latents, and the log-determinant of the map back from them."""
        model = self.conditioned(data)
        trace = trace_model(model, self.args, self.kwargs, 0, lambda s: values.get(s["name"]))
        return self.schema.invert(self._transforms(trace), values)

    def read_latents(self, trace: Trace) -> Array:
        """The flat latents of a run of the model."""
        values = {site.name: trace[site.name]["value"] for site in self.schema.latents}
        return self.schema.invert(self._transforms(trace), values)[0]

    def densities(self, latents: Array, data: Any) -> Densities:
        unconstrained = self.schema.split_latents(latents)
        log_prior = log_likelihood = jnp.zeros(())
        residuals = [jnp.zeros(0)]
        for name, site in self._trace_at(latents, data).items():
            if is_latent(site):
                transform = biject_to(site["fn"].support)
                stretch = transform.log_abs_det_jacobian(unconstrained[name], site["value"])
                log_prior += _log_density(site) + jnp.sum(stretch)
            elif site["type"] == "sample" and is_hard(site):
                exact, mask = unwrap(site["fn"])
                residuals.append(jnp.ravel(jnp.where(mask, exact.loc - site["value"], 0)))
            elif site["type"] == "sample":
                log_likelihood += _log_density(site)
        return Densities(log_prior, log_likelihood, jnp.concatenate(residuals))

    def _transforms(self, trace: Trace) -> dict[str, Transform]:
        return {
            site.name: biject_to(trace[site.name]["fn"].support) for site in self.schema.latents
        }

    def _trace_at(self, latents: Array, data: Array) -> Trace:
        unconstrained = self.schema.split_latents(latents)

        def fill(site: dict[str, Any]) -> Array | None:
            if site["type"] != "sample" or site["name"] not in unconstrained:
                return None
            return biject_to(site["fn"].support)(unconstrained[site["name"]])

        return trace_model(self.conditioned(data), self.args, self.kwargs, 0, fill)

    def _latents_with_supports(self) -> tuple[Latent, ...]:
        """A support is stored only if its bounds depend on no latent and on no data."""

        def bounds(latents: Array, data: Array) -> list[Array]:
            trace = self._trace_at(latents, data)
            supports = [trace[site.name]["fn"].support for site in self.schema.latents]
            return [sum(map(jnp.sum, jax.tree.leaves(each)), jnp.zeros(())) for each in supports]

        sizes = self.schema.num_latents, self.schema.num_inputs
        jaxpr = jax.make_jaxpr(bounds)(*map(np.zeros, sizes)).jaxpr
        latents = []
        for site in self.schema.latents:
            _, is_needed = dce_jaxpr(jaxpr, [other is site for other in self.schema.latents])
            traced = self.trace[site.name]
            support = None if any(is_needed) else Support.of(traced["fn"].support)
            latents.append(_latent(traced, support))
        return tuple(latents)


def is_factor(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and isinstance(unwrap(site["fn"])[0], dist.Unit)


def _start(site: dict[str, Any]) -> Array | None:
    """A tame value that needs no sampler, since a prior may be improper."""
    is_continuous = is_latent(site) and not site["fn"].support.is_discrete
    return init_to_uniform(site, radius=0.1) if is_continuous else None


def _log_density(site: dict[str, Any]) -> Array:
    scale = 1.0 if site["scale"] is None else site["scale"]
    return jnp.sum(scale * site["fn"].log_prob(site["value"]))


def _input_names(trace: Trace, observed: str | Iterable[str] | None) -> list[str]:
    sites = {n: s for n, s in trace.items() if s["type"] in ("sample", "deterministic")}
    names = {n for n, s in sites.items() if s["type"] == "sample" and s["is_observed"]}
    names -= {name for name, site in sites.items() if is_factor(site)}
    if observed is not None:
        named = {observed} if isinstance(observed, str) else set(observed)
        if unknown := sorted(named - sites.keys()):
            raise ConstraintError(
                f"The model has no site {unknown} to read as data. Use one of {sorted(sites)}, or "
                "check that this is the flow's model."
            )
        return sorted(names | named)
    names |= {name for name, site in sites.items() if is_latent(site) and site["infer"].get(TAG)}
    # A hard constraint without data is recorded as a deterministic site.
    deterministic = [name for name, site in sites.items() if site["type"] == "deterministic"]
    if not names and len(deterministic) != 1:
        raise ConstraintError(
            f"With these arguments the model observes nothing, so the flow cannot tell which of "
            f"{sorted(sites)} are data. Name them, as in observed=['y'], or pass an example data "
            "set in `model_args`. To learn the prior itself, pass observed=[]."
        )
    return sorted(names) or deterministic


def _refuse_unsupported(trace: Trace, latents: list[str]) -> None:
    if not latents:
        raise ConstraintError(
            "The model has no latent site. Draw its unknowns with numpyro.sample."
        )
    for name, site in trace.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ConstraintError(
                f"Plate '{name}' is subsampled, and a flow reads whole data sets. "
                "Remove `subsample_size`."
            )
        if name in latents and site["fn"].support.is_discrete:
            raise ConstraintError(
                f"Site '{name}' is a discrete latent site, and a flow draws only continuous ones. "
                "Sum it out of the model or, if it is data, name it in `observed`."
            )


def _latent(site: dict[str, Any], support: Support | None) -> Latent:
    shape = np.shape(site["value"])
    unconstrained_shape = biject_to(site["fn"].support).inverse_shape(shape)
    return Latent(site["name"], shape, tuple(unconstrained_shape), support)


def _input(site: dict[str, Any]) -> Input:
    shape = site_shape(site)
    is_used = np.broadcast_to(unwrap(site["fn"])[1], shape)
    return Input(site["name"], shape, tuple(np.flatnonzero(~is_used).tolist()))
