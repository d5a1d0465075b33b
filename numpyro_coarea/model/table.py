"""What a model is made of: its latent sites and its rows, in the order of the flat vectors."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import helpful_support_errors

from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.precision import full_precision
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.rows import check_site, is_constraint, is_hard, site_shape
from numpyro_coarea.model.sites import TAG, unwrap

Trace = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Site:
    name: str
    shape: tuple[int, ...]
    used: Indices | None = None  # a hard site's flat entries that are neither masked nor redundant

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.used is None else len(self.used)


@dataclass(frozen=True)
class Blueprint:
    latents: tuple[Site, ...]  # with their unconstrained shapes
    hard: tuple[Site, ...]
    lifted: tuple[Site, ...]

    @classmethod
    def of(cls, trace: Trace) -> "Blueprint":
        """Read a trace of the model, and refuse what CoCoS cannot sample."""
        _refuse_unsupported(trace)
        sites = [site for site in trace.values() if is_constraint(site)]
        for site in sites:
            check_site(site)
        blueprint = cls(
            latents=tuple(_latent(trace[name]) for name in sorted(trace) if is_latent(trace[name])),
            hard=tuple(_hard(site) for site in sites if is_hard(site)),
            lifted=tuple(Site(s["name"], site_shape(s)) for s in sites if not is_hard(s)),
        )
        if blueprint.num_rows == 0:
            raise ConstraintError(
                "The model has no constraint site with data (one with obs=None, or wholly masked, "
                "conditions on nothing). Add a `constraint` site or pass its data, wrap the model "
                "in ManifoldConstraint, or sample it with NUTS."
            )
        if blueprint.num_latents == 0:
            raise ConstraintError(
                f"{blueprint.site_names()} depends on no latent site, so there is nothing to "
                "constrain. Draw its unknowns with numpyro.sample."
            )
        return blueprint

    @property
    def num_latents(self) -> int:
        return sum(site.size for site in self.latents)

    @property
    def num_hard(self) -> int:
        return sum(site.size for site in self.hard)

    @property
    def num_lifted(self) -> int:
        return sum(site.size for site in self.lifted)

    @property
    def num_rows(self) -> int:
        return self.num_hard + self.num_lifted

    def without_rows(self, rows: Iterable[int]) -> "Blueprint":
        is_kept = _pieces(np.isin(np.arange(self.num_hard), list(rows), invert=True), self.hard)
        hard = (replace(s, used=Indices(_entries(s)[is_kept[s.name]])) for s in self.hard)
        return replace(self, hard=tuple(hard))

    def unflatten(self, latents: Array) -> dict[str, Array]:
        return _shaped(latents, self.latents)

    def unflatten_noise(self, eta: Array) -> dict[str, Array]:
        return _shaped(eta, self.lifted)

    def flatten(self, params: Mapping[str, Any]) -> Array:
        return jnp.concatenate([jnp.ravel(params[s.name]) for s in self.latents])

    def by_site(self, rows: Any) -> dict[str, Any]:
        """Split a vector with an entry for each row."""
        return _pieces(rows, self.hard + self.lifted)

    def site_names(self) -> str:
        """The subject of a sentence about all the rows."""
        return "Site " + ", ".join(f"'{site.name}'" for site in self.hard + self.lifted)

    def row_names(self, rows: Iterable[int], most: int = 6) -> str:
        """Rows as the user knows them, such as 'flow'[2]."""
        rows = list(rows)
        names = [_entry_name(self.hard + self.lifted, row) for row in rows[:most]]
        return ", ".join(names) + (f" and {len(rows) - most} more" if rows[most:] else "")

    def latent_name(self, index: int) -> str:
        return _entry_name(self.latents, index)


def _entry_name(sites: tuple[Site, ...], index: int) -> str:
    site, entry = [(site, entry) for site in sites for entry in _entries(site)][index]
    place = list(map(int, np.unravel_index(entry, site.shape)))
    return f"'{site.name}'{place or ''}"


def is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def as_sampled(model: Callable) -> Callable:
    """The model as CoCoS runs it. Simulated readings are drawn through their standard noise, since
    as latents of their own they would be as stiff as the noise is small."""

    def config(site: dict[str, Any]) -> LocScaleReparam | None:
        is_simulated = is_latent(site) and site["infer"].get(TAG) is True
        return LocScaleReparam(0) if is_simulated and "_control_flow_done" not in site else None

    return handlers.reparam(full_precision(model), config=config)


def unconstrained(trace: Trace, blueprint: Blueprint) -> Array:
    """The flat latents of a trace."""
    sites = [trace[site.name] for site in blueprint.latents]
    values = {s["name"]: biject_to(s["fn"].support).inv(jnp.asarray(s["value"])) for s in sites}
    return blueprint.flatten(values).astype(float)


@full_precision
def trace_model(model: Callable, args: tuple, kwargs: dict, seed: Any, fill: Callable) -> Trace:
    """Run the model with `fill` giving the latents' values, and with NaN allowed through."""

    def value_of(site: dict[str, Any]) -> Any:
        value = fill(site)
        return jnp.asarray(value) if isinstance(value, list) else value  # as in `init_to_value`

    with numpyro.validation_enabled(False):
        filled = handlers.substitute(handlers.seed(model, seed), substitute_fn=value_of)
        return handlers.trace(filled).get_trace(*args, **kwargs)


def _refuse_unsupported(trace: Trace) -> None:
    for name, site in trace.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ConstraintError(
                f"Plate '{name}' is subsampled, and a constraint needs all the data at every step. "
                "Remove `subsample_size`."
            )
        if is_latent(site) and site["fn"].support.is_discrete:
            raise ConstraintError(
                f"Site '{name}' is a discrete latent site, and CoCoS moves only continuous ones. "
                "Sum it out of the model, or fix it with numpyro.handlers.condition."
            )
        if is_latent(site) and isinstance(unwrap(site["fn"])[0], dist.Delta):
            raise ConstraintError(
                f"Site '{name}' is a Delta, which leaves nothing to sample. Record its value with "
                "numpyro.deterministic."
            )
        if is_latent(site) and site["infer"].get(TAG) == "lift":
            raise ConstraintError(
                f"Site '{name}' is named in `lift` but is not observed. Pass its data as `obs`."
            )


def _latent(site: dict[str, Any]) -> Site:
    with helpful_support_errors(site, raise_warnings=True):
        transform = biject_to(site["fn"].support)
    return Site(site["name"], tuple(transform.inverse_shape(np.shape(site["value"]))))


def _hard(site: dict[str, Any]) -> Site:
    shape, mask = site_shape(site), unwrap(site["fn"])[1]
    if isinstance(mask, jax.core.Tracer):
        raise ConstraintError(
            f"Site '{site['name']}' is hard and its mask is traced, so the number of rows is not "
            "known. Keep the mask out of the outer `jit`'s arguments, or give the site `noise`."
        )
    return Site(site["name"], shape, Indices(np.flatnonzero(np.broadcast_to(mask, shape))))


def _entries(site: Site) -> np.ndarray:
    return np.arange(site.size) if site.used is None else site.used.values


def _pieces(vector: Any, sites: tuple[Site, ...]) -> dict[str, Any]:
    ends = np.cumsum([site.size for site in sites])
    return {s.name: vector[end - s.size : end] for s, end in zip(sites, ends, strict=True)}


def _shaped(vector: Array, sites: tuple[Site, ...]) -> dict[str, Array]:
    pieces = _pieces(vector, sites)
    return {site.name: pieces[site.name].reshape(site.shape) for site in sites}
