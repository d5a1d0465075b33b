"""What CoCoS needs in order to be a block of NumPyro's `Gibbs`.

The other blocks see the density of the latents alone. That is right only if their moves leave the
hard rows, and with them the surface and its co-area factor, as they are.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import init_to_sample

from numpyro_coarea._util.jaxprs import dependent_outputs
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.rows import read_rows
from numpyro_coarea.model.sites import known, unwrap
from numpyro_coarea.model.traces import (
    Message,
    is_constraint,
    is_hard,
    is_inequality,
    is_latent,
    transform_of,
)

BY_EVIDENCE = (
    "Fix the discrete latents at each of their values with numpyro.handlers.condition, run "
    "CoCoSMC, and weigh the runs by their evidence."
)


def entering_sites(model: BoundModel, owned: Collection[str]) -> set[str]:
    """Those of other blocks that enter the lifted rows. Any that move the surface are refused."""
    others, trace = other_values(model), model.first_trace()
    own = {name: site["value"] for name, site in trace.items() if is_latent(site)}
    if stray := sorted(set(owned) - own.keys()):
        raise ConstraintError(
            f"Sites {stray} are constraints without data, which CoCoS cannot draw inside `Gibbs`. "
            "Pass their data, or leave them out and use `Predictive` afterwards."
        )
    for name in others:
        _require_counting_from_zero(trace[name])
    names = [name for name, site in trace.items() if is_latent(site) or is_constraint(site)]

    def parts(others: dict[str, Any]) -> list[Array]:
        there = with_values(model, others).trace_with(own)
        return [_part(there[name]) for name in names]

    program, entering = jax.make_jaxpr(parts)(others), set()
    for other in sorted(others):
        marks = dependent_outputs(program, [name == other for name in sorted(others)])
        for name in (name for name, is_entered in zip(names, marks, strict=True) if is_entered):
            if name in own or is_hard(trace[name]):
                raise _entered(trace[other], name, is_support=name in own)
            entering.add(other)
    return entering


def moving_ranges(model: BoundModel) -> list[str]:
    """The inequalities that may have two ends, of which other blocks move one."""
    others, trace = other_values(model), model.first_trace()
    own = {name: site["value"] for name, site in trace.items() if is_latent(site)}
    bounds = {name: unwrap(site["fn"])[0] for name, site in trace.items() if is_inequality(site)}

    def ends(others: dict[str, Any]) -> list[Array]:
        there = with_values(model, others).trace_with(own)
        pairs = (unwrap(there[name]["fn"])[0] for name in bounds)
        return [jnp.asarray(end) for each in pairs for end in (each.lower, each.upper)]

    marks = dependent_outputs(jax.make_jaxpr(ends)(others), [True] * len(others))
    exists = [
        np.isfinite(end).any() for each in bounds.values() for end in (each.lower, each.upper)
    ]
    moves, is_finite = np.array([marks, exists], bool).reshape(2, -1, 2)
    return list(compress(bounds, (moves | is_finite).all(axis=1) & moves.any(axis=1)))


def other_values(model: BoundModel) -> dict[str, Any]:
    return model.kwargs.get(_keyword(), {})


def with_values(model: BoundModel, others: dict[str, Any]) -> BoundModel:
    """Other blocks' sites that are left out are latent again."""
    return replace(model, kwargs={**model.kwargs, _keyword(): others})


def own_values(model: BoundModel, params: Mapping[str, Array]) -> dict[str, Array]:
    """The block's latents, constrained. `Gibbs` may ask without the other blocks' values."""

    def fill(site: Message) -> Any:
        name = site["name"]
        return transform_of(site)(params[name]) if name in params else init_to_sample(site)

    trace = model.trace(fill=fill)
    return {name: trace[name]["value"] for name in params}


def _require_counting_from_zero(site: Message) -> None:
    """NumPyro's `DiscreteGibbs` proposes 0 to n − 1, whatever the support."""
    first = getattr(site["fn"].support, "lower_bound", 0)
    if site["fn"].has_enumerate_support and known(first, 0).any():
        raise ConstraintError(
            f"The values of '{site['name']}' do not begin at 0, so DiscreteGibbs would leave some "
            "out. Draw it from 0, and add the offset in the model."
        )


def _keyword() -> str:
    from numpyro.infer.gibbs import GIBBS_SITES_KWARG  # NumPyro has it from 0.22, with `Gibbs`

    return GIBBS_SITES_KWARG


def _part(site: Message) -> Array:
    """A number that depends on all that the site's rows or support do."""
    leaves = site["fn"].support if is_latent(site) else read_rows(site)[:2]
    return sum((jnp.sum(jnp.asarray(leaf)) for leaf in jax.tree.leaves(leaves)), jnp.zeros(()))


def _entered(other: Message, name: str, is_support: bool) -> ConstraintError:
    part = "the support of" if is_support else "the hard site"
    advice = BY_EVIDENCE if other["fn"].support.is_discrete else "Move it into CoCoS's block."
    return ConstraintError(
        f"Site '{other['name']}' belongs to another block of Gibbs, and enters {part} '{name}', so "
        f"that block would move the surface under the chain and the draws would be wrong. {advice}"
    )
