"""A model's readings one by one, and the density that each draw gives them."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.trees import joined
from numpyro_coarea.diagnostics.comparison.posterior import Posterior
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model import traces
from numpyro_coarea.model.rows import read_rows, site_shape
from numpyro_coarea.model.sites import LIFTABLE, unwrap
from numpyro_coarea.model.traces import Message

_PRECISE = 0.4  # the variance of a log density, which is a half where the draws follow the reading
_MAX_ENTRIES = 2**25  # draws times readings


class Readings(NamedTuple):
    """Those that are not masked, site after site."""

    is_used: dict[str, np.ndarray]  # in each site's own shape
    is_constraint: np.ndarray
    log_likelihood: np.ndarray  # by draw and reading; zero for a hard one
    leverage: np.ndarray  # the share of its prediction that rests on itself

    @property
    def places(self) -> list[tuple[str, int]]:
        return [(n, int(i)) for n, used in self.is_used.items() for i in np.flatnonzero(used)]

    def by_site(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """In the sites' shapes, with NaN where a reading is masked."""
        filled, supply = {}, iter(values)
        for name, used in self.is_used.items():
            filled[name] = np.full(used.shape, np.nan)
            filled[name][used] = np.fromiter(supply, float, used.sum())
        return filled


def readings_of(posterior: Posterior, sites: str | Iterable[str] | None) -> Readings:
    trace, table = posterior.trace, posterior.prepared.table.own
    is_used = {name: _is_used(trace[name]) for name in _names(posterior, sites)}
    count = sum(used.sum() for used in is_used.values())
    if not count:
        raise ConstraintError(f"{table.site_names()}: there is no reading to leave out.")

    def read(latents: Array) -> list[tuple[Array, Array]]:
        sites = posterior.prepared.model.trace_at(table.unflatten(latents))
        return [_entries(sites[name], used) for name, used in is_used.items()]

    draws = posterior.latents[:: -(-len(posterior.latents) * count // _MAX_ENTRIES)]
    found = jax.device_get(lax.map(read, draws.astype(posterior.scale.dtype)))
    log_likelihood, scores = (np.hstack(part).astype(float) for part in zip(*found, strict=True))
    counts = [used.sum() for used in is_used.values()]
    is_hard, is_constraint = (
        np.repeat([test(trace[name]) for name in is_used], counts)
        for test in (traces.is_hard, traces.is_constraint)
    )
    # With no residual to go by, judge by how much the log density varies.
    leverage = np.where(
        np.isnan(scores[0]), log_likelihood.var(axis=0) > _PRECISE, scores.var(axis=0)
    )
    leverage = np.where(is_hard, 1, np.minimum(leverage, 1))
    return Readings(is_used, is_constraint, log_likelihood, leverage)


def log_densities(trace: traces.Trace, is_used: dict[str, np.ndarray]) -> Array:
    return joined(*(_entries(trace[name], used)[0] for name, used in is_used.items()))


def _names(posterior: Posterior, sites: str | Iterable[str] | None) -> list[str]:
    """Sorted, so that two models' readings pair up whatever order they are written in."""
    known = sorted(name for name, site in posterior.trace.items() if _holds_readings(site))
    names = known if sites is None else sorted({sites} if isinstance(sites, str) else set(sites))
    if unknown := [name for name in names if name not in known]:
        raise ConstraintError(f"`sites` names {unknown}, but the sites with readings are {known}.")
    table = posterior.prepared.table
    if implied := [row for row in table.dropped if row.site in names]:
        raise ConstraintError(
            f"The rows {table.place_names(implied)} follow from the others, and so have no density "
            "given them. Name only the sites that hold readings, as in sites=['y']."
        )
    return names


def _holds_readings(site: Message) -> bool:
    return traces.is_observed(site) and not (traces.is_factor(site) or traces.is_inequality(site))


def _is_used(site: Message) -> np.ndarray:
    mask = unwrap(site["fn"])[1]
    if traces.is_constraint(site):
        return np.broadcast_to(mask, site_shape(site))
    shape, event = jnp.shape(site["fn"].log_prob(site["value"])), site["fn"].event_shape
    return np.asarray(np.broadcast_to(mask, shape + event).any(axis=tuple(range(-len(event), 0))))


def _entries(site: Message, is_used: np.ndarray) -> tuple[Array, Array]:
    """The log densities, and the residuals over the noise, or NaN if there are none."""
    log_density, scores = jnp.zeros(is_used.shape), jnp.full(is_used.shape, jnp.nan)
    if type(unwrap(site["fn"])[0]) in LIFTABLE and site_shape(site) == is_used.shape:
        rows = read_rows(site)
        scores = rows.residual / rows.noise
        log_density = rows.log_densities(scores) - jnp.log(rows.noise)
    elif not traces.is_hard(site):
        log_density = site["fn"].log_prob(site["value"])
    if site["scale"] is not None:
        log_density, scores = log_density * site["scale"], scores * site["scale"] ** 0.5
    return log_density[is_used], scores[is_used]
