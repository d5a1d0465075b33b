"""A NumPyro model with its arguments, as functions of a flow's two flat vectors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer import init_to_uniform

from numpyro_coarea._util.jaxprs import dependent_outputs
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.variables.schema import Input, Latent, Schema
from numpyro_coarea.flows.variables.supports import Support
from numpyro_coarea.model import traces
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.handlers import ManifoldConstraint
from numpyro_coarea.model.prior import require_proper_prior
from numpyro_coarea.model.rows import read_rows, site_shape
from numpyro_coarea.model.sites import TAG, unwrap
from numpyro_coarea.model.traces import Message, Trace, is_factor, is_hard, is_latent, transform_of


class Densities(NamedTuple):
    """What a model says of one point, with the latents' density in the unconstrained space."""

    log_prior: Array
    log_likelihood: Array  # of every observed site but the hard ones
    residual: Array  # of the hard sites

    def flat(self) -> list[np.ndarray]:
        return [np.nan_to_num(np.ravel(each), posinf=0, neginf=0).astype(float) for each in self]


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
        bound = BoundModel.of(model, args, kwargs)
        self.model, self.args, self.kwargs = model, bound.args, bound.kwargs
        self.trace = bound.trace(fill=_start)
        remedy = "Write it as the support of a prior, or sample the model with CoCoS"
        traces.require_no_inequality(self.trace, "a flow", remedy)
        names = _input_names(self.trace, observed)
        if exact := [name for name in names if self.trace[name]["type"] == "deterministic"]:
            # As constraints, they show their masks and need no case of their own below.
            self.model = ManifoldConstraint(model, dict.fromkeys(exact, 0.0))
            self.trace = self.bound.trace(fill=_start)
        latents = [n for n in sorted(self.trace) if is_latent(self.trace[n]) and n not in names]
        if not latents:
            raise ConstraintError("The model has no latent site. Draw some with numpyro.sample.")
        traces.require_continuous(self.trace, latents, "name it in `observed` if it is data")
        inputs = tuple(_input(self.trace[name]) for name in names)
        self.schema = Schema(tuple(_latent(self.trace[name], None) for name in latents), inputs)
        self.schema = Schema(self._latents_with_supports(), inputs)

    @property
    def bound(self) -> BoundModel:
        return BoundModel(self.model, self.args, self.kwargs)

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

    def conditioned(self, data: Any) -> BoundModel:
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
        model = ManifoldConstraint(handlers.condition(self.model, values), readings)
        return BoundModel(model, self.args, self.kwargs)

    def constrain(self, latents: Array, data: Array) -> dict[str, Array]:
        """The latent and deterministic sites."""
        return self.conditioned(data).constrain(self.schema.split_latents(latents))

    def unconstrain(self, values: Mapping[str, Array], data: Array) -> tuple[Array, Array]:
        return self.read_latents(self.conditioned(data).trace_with(values))

    def read_latents(self, trace: Trace) -> tuple[Array, Array]:
        """The flat latents of a run of the model, and the log-determinant of the map back."""
        sites = [trace[site.name] for site in self.schema.latents]
        values = {site["name"]: site["value"] for site in sites}
        return self.schema.invert({site["name"]: transform_of(site) for site in sites}, values)

    def densities(self, latents: Array, data: Any) -> Densities:
        params = self.schema.split_latents(latents)
        trace = self.conditioned(data).trace_at(params)
        residuals = [read_rows(site).residual.ravel() for site in filter(is_hard, trace.values())]
        return Densities(
            traces.log_prior(trace, params),
            traces.log_likelihood(trace, with_lifted=True),
            jnp.concatenate([jnp.zeros(0), *residuals]),
        )

    def agrees(self, latents: Any, data: Any, theirs: list[np.ndarray], tolerance: float) -> bool:
        """Whether another model gave these `Densities.flat()` too.

        Each entry is judged by its own size, and by how it moves with the latents and the data,
        so no unit is assumed and no large row hides a small one.
        """
        nudge = 1 + 0.03 * np.cos(np.arange(len(latents)))
        points = (latents, data), (latents * nudge, data), (latents, 1.001 * data)
        ours, *nearby = (_densities(self, *point).flat() for point in points)
        if list(map(len, ours)) != list(map(len, theirs)):
            return False
        here, expected = np.concatenate(ours), np.concatenate(theirs)
        sizes = np.abs(expected) + sum(np.abs(np.concatenate(each) - here) for each in nearby)
        return bool(np.all(np.abs(here - expected) <= tolerance * sizes))

    def require_proper_prior(self) -> None:
        remedy = "train on a run with CoCoFlow.from_mcmc"
        require_proper_prior(self.trace, remedy, data=self.schema.input_names)

    def _latents_with_supports(self) -> tuple[Latent, ...]:
        """A support is stored only if its bounds depend on no latent and on no data."""

        def bounds(latents: Array, data: Array) -> list[Array]:
            trace = self.conditioned(data).trace_at(self.schema.split_latents(latents))
            supports = [trace[site.name]["fn"].support for site in self.schema.latents]
            return [sum(map(jnp.sum, jax.tree.leaves(each)), jnp.zeros(())) for each in supports]

        sizes = self.schema.num_latents, self.schema.num_inputs
        program = jax.make_jaxpr(bounds)(*map(np.zeros, sizes))
        latents = []
        for site, varies in zip(
            self.schema.latents, dependent_outputs(program, [True] * 2), strict=True
        ):
            traced = self.trace[site.name]
            latents.append(_latent(traced, None if varies else Support.of(traced["fn"].support)))
        return tuple(latents)


def _start(site: Message) -> Array | None:
    """A tame value that needs no sampler, since a prior may be improper."""
    return None if site["fn"].support.is_discrete else init_to_uniform(site, radius=0.1)


def _input_names(trace: Trace, observed: str | Iterable[str] | None) -> list[str]:
    sites = {n: s for n, s in trace.items() if s["type"] in ("sample", "deterministic")}
    names = {n for n, site in sites.items() if traces.is_observed(site) and not is_factor(site)}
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


def _latent(site: Message, support: Support | None) -> Latent:
    shape = np.shape(site["value"])
    return Latent(site["name"], shape, tuple(transform_of(site).inverse_shape(shape)), support)


def _input(site: Message) -> Input:
    shape = site_shape(site)
    is_used = np.broadcast_to(unwrap(site["fn"])[1], shape)
    return Input(site["name"], shape, tuple(np.flatnonzero(~is_used).tolist()))


_densities = eqx.filter_jit(full_precision(Bridge.densities))
