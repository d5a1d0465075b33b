"""What a model is made of: its latent sites and its rows, in the order of the flat vectors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.infer.util import helpful_support_errors

from numpyro_coarea._util.indices import Indices
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.enclosure import SUBSTITUTED, substitution_error
from numpyro_coarea.model.ends import WithEnds, box_of, entrywise
from numpyro_coarea.model.pins import Pins
from numpyro_coarea.model.rows import check_site, site_shape
from numpyro_coarea.model.sites import TAG, equal_places, unwrap
from numpyro_coarea.model.traces import (
    Message,
    Trace,
    is_constraint,
    is_factor,
    is_hard,
    is_inequality,
    is_latent,
    require_continuous,
    transform_of,
)

_LOOP = "(loop)"


@dataclass(frozen=True)
class Site:
    name: str
    shape: tuple[int, ...]
    used: Indices | None = None  # a hard site's flat entries that are neither masked nor redundant
    is_added: bool = False  # for a long series; the model does not have it
    is_inequality: bool = False
    is_flat: bool = False  # a latent of real numbers with no prior, which therefore has no scale

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.used is None else len(self.used)


class DroppedRow(NamedTuple):
    """A hard row that the others imply. It is no part of the Jacobian, but it must still hold."""

    site: str
    entry: int
    tolerance: float


@dataclass(frozen=True)
class SiteTable:
    latents: tuple[Site, ...]  # with their unconstrained shapes
    hard: tuple[Site, ...]
    lifted: tuple[Site, ...]  # noisy sites and inequalities
    dropped: tuple[DroppedRow, ...] = ()
    pins: Pins = field(default_factory=Pins)
    has_factor: bool = False

    @classmethod
    def of(cls, trace: Trace) -> "SiteTable":
        """Read a trace of the model, and refuse what CoCoS cannot sample."""
        _refuse_unsupported(trace)
        sites = [site for site in trace.values() if is_constraint(site)]
        for site in sites:
            check_site(site)
        table = cls(
            latents=tuple(_latent(trace[name]) for name in sorted(trace) if is_latent(trace[name])),
            hard=tuple(_hard(site) for site in sites if is_hard(site)),
            lifted=tuple(_lifted(site) for site in sites if not is_hard(site)),
            has_factor=any(map(is_factor, trace.values())),
        )
        if table.num_rows == 0:
            raise ConstraintError(
                "The model has no constraint site with data (one with obs=None, or wholly masked, "
                "conditions on nothing). Add a `constraint` or an `inequality`, wrap the model "
                "in ManifoldConstraint, or sample it with NUTS."
            )
        if table.num_latents == 0:
            raise ConstraintError(
                f"{table.site_names()} depends on no latent site, so there is nothing to "
                "constrain. Draw its unknowns with numpyro.sample."
            )
        return table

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

    @property
    def is_slack(self) -> np.ndarray:
        """Which of the lifted rows are inequalities."""
        marks = np.array([site.is_inequality for site in self.lifted], bool)
        return np.repeat(marks, np.array([site.size for site in self.lifted], int))

    @property
    def is_flat(self) -> np.ndarray:
        return np.repeat([s.is_flat for s in self.latents], [s.size for s in self.latents])

    @property
    def hard_places(self) -> list[tuple[str, int]]:
        """Each hard row's site and flat entry."""
        return [(site.name, int(entry)) for site in self.hard for entry in _entries(site)]

    @property
    def own(self) -> "SiteTable":
        """Without what `with_series` added."""
        groups = self.latents, self.hard, self.lifted
        latents, hard, lifted = (tuple(s for s in group if not s.is_added) for group in groups)
        return replace(self, latents=latents, hard=hard, lifted=lifted)

    @property
    def is_series(self) -> bool:
        return any(site.is_added for site in self.latents)

    @property
    def is_path(self) -> np.ndarray:
        """Which latents follow from shocks: a cut loop's states, and a stepwise site's values."""
        stepwise = {site.name for site in self.lifted if site.is_added}
        marks = [site.is_added or site.name in stepwise for site in self.latents]
        return np.repeat(marks, [site.size for site in self.latents])

    def with_series(self, num_states: int, stepwise: list[str]) -> "SiteTable":
        """With the states of cut loops and their joins, and the steps of these latent sites."""
        shape, shapes = (num_states,), {site.name: site.shape for site in self.latents}
        return replace(
            self,
            latents=(*self.latents, Site(_LOOP, shape, is_added=True)),
            hard=(*self.hard, Site(_LOOP, shape, Indices(np.arange(num_states)), is_added=True)),
            lifted=(*self.lifted, *(Site(name, shapes[name], is_added=True) for name in stepwise)),
        )

    def without_rows(self, tolerances: Mapping[int, float]) -> "SiteTable":
        """`tolerances` are those of the rows to drop."""
        places = self.hard_places
        # Coarsely, so that data sets of one kind give equal tables and share compiled code.
        levels = {
            row: each and 4.0 ** math.ceil(math.log(each, 4)) for row, each in tolerances.items()
        }
        dropped = tuple(DroppedRow(*places[row], level) for row, level in levels.items())
        is_kept = self.by_site(np.isin(np.arange(self.num_rows), list(tolerances), invert=True))
        hard = (replace(s, used=Indices(_entries(s)[is_kept[s.name]])) for s in self.hard)
        return replace(self, hard=tuple(hard), dropped=tuple(sorted(self.dropped + dropped)))

    def with_all_rows(self) -> "SiteTable":
        def whole(site: Site) -> Site:
            entries = [row.entry for row in self.dropped if row.site == site.name]
            return replace(site, used=Indices(np.union1d(_entries(site), entries)))

        return replace(self, hard=tuple(map(whole, self.hard)), dropped=())

    def unflatten(self, latents: Any) -> dict[str, Array]:
        return split_sites(latents, {site.name: site.shape for site in self.latents})

    def flatten(self, params: Mapping[str, Any]) -> Array:
        return jnp.concatenate([jnp.ravel(params[s.name]) for s in self.latents])

    def by_site(self, rows: Any) -> dict[str, Any]:
        """Split a vector with an entry for each row."""
        return split_sites(rows, {site.name: (site.size,) for site in self.hard + self.lifted})

    def site_names(self) -> str:
        """The subject of a sentence about all the rows."""
        return "Site " + ", ".join(f"'{site.name}'" for site in self.own.hard + self.own.lifted)

    def row_names(self, rows: Iterable[int], most: int = 6) -> str:
        """Rows as the user knows them, such as 'flow'[2]."""
        rows = list(rows)
        return _listed(
            [_entry_name(self.hard + self.lifted, row) for row in rows[:most]], len(rows)
        )

    def place_names(self, places: Sequence[tuple]) -> str:
        """The first twenty. Each begins with a site's name and a flat entry."""
        sites = {site.name: site for site in self.latents + self.hard + self.lifted}
        return _listed([_place_name(sites[p[0]], p[1]) for p in places[:20]], len(places))

    def latent_name(self, index: int) -> str:
        return _entry_name(self.latents, index)

    def latent_names(self, is_named: np.ndarray) -> str:
        """The first twenty of those marked."""
        return ", ".join(map(self.latent_name, np.flatnonzero(is_named)[:20].tolist()))


def split_sites(vectors: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Cut the last axis into sites of these shapes."""
    edges = pairwise(accumulate(map(math.prod, shapes.values()), initial=0))
    return {
        name: vectors[..., start:end].reshape(vectors.shape[:-1] + shape)
        for (name, shape), (start, end) in zip(shapes.items(), edges, strict=True)
    }


def _entry_name(sites: tuple[Site, ...], index: int) -> str:
    ends = np.cumsum([site.size for site in sites])
    at = int(np.searchsorted(ends, index, side="right"))
    return _place_name(sites[at], _entries(sites[at])[index - ends[at]])


def _listed(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names)} more" if count > len(names) else "")


def _place_name(site: Site, entry: int) -> str:
    place = list(map(int, np.unravel_index(entry, site.shape)))
    return f"'{site.name}'{place or ''}"


def _refuse_unsupported(trace: Trace) -> None:
    for name in (name for name, site in trace.items() if SUBSTITUTED in site):
        raise substitution_error(name)
    latents = {name: site for name, site in trace.items() if is_latent(site)}
    require_continuous(
        trace, latents, "give it a block of its own in Gibbs, or fix it with handlers.condition"
    )
    for name, site in latents.items():
        if isinstance(unwrap(site["fn"])[0], dist.Delta):
            raise ConstraintError(
                f"Site '{name}' is a Delta, which leaves nothing to sample. Record its value with "
                "numpyro.deterministic."
            )
        ends = box_of(site["fn"].support)
        is_restated = isinstance(unwrap(site["fn"])[0], WithEnds)
        if ends and not is_restated and len(places := equal_places(*ends)):
            raise ConstraintError(
                f"The prior of '{name}'{places[0].tolist() or ''} has equal bounds. Only CoCoS "
                "and CoCoSMC hold such an entry fixed, outside `scan` and `Gibbs`, and if no "
                "latent can move its ends apart. Take it out of the site, and use its value."
            )
        if site["infer"].get(TAG) == "lift":
            raise ConstraintError(
                f"Site '{name}' is named in `lift` but is not observed. Pass its data as `obs`."
            )


def _latent(site: Message) -> Site:
    with helpful_support_errors(site, raise_warnings=True):
        transform = transform_of(site)
    shape = tuple(transform.inverse_shape(np.shape(site["value"])))
    return Site(site["name"], shape, is_flat=_is_flat(site))


def _is_flat(site: Message) -> bool:
    prior, mask = unwrap(site["fn"])
    is_masked = isinstance(mask, np.ndarray | np.bool_) and not mask.any()
    is_real = entrywise(prior.support) is dist.constraints.real
    return is_real and (is_masked or isinstance(prior, dist.ImproperUniform))


def _lifted(site: Message) -> Site:
    return Site(site["name"], site_shape(site), is_inequality=is_inequality(site))


def _hard(site: Message) -> Site:
    shape, mask = site_shape(site), unwrap(site["fn"])[1]
    return Site(site["name"], shape, Indices(np.flatnonzero(np.broadcast_to(mask, shape))))


def _entries(site: Site) -> np.ndarray:
    return np.arange(site.size) if site.used is None else site.used.values
