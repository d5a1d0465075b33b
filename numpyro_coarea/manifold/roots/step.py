"""A Gibbs step among the roots of each group. It is exact however poor its starts are.

A group draws fresh coordinates, puts its own among them, and solves its rows at each. Those roots
would be the same had it been at any other of them, so it may choose among them by weight. If its
own root is not among them, no step could come back, and it stays.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea._util.trees import joined
from numpyro_coarea.manifold.roots.groups import Groups, pick, roots
from numpyro_coarea.manifold.surface import Surface

_NUM_RANDOM = 1  # starts, so that a root which set-up missed is still visited
_RELUCTANCE = 9.0  # nats
_NUM_SOLVES, _MIN_SETS, _MAX_SETS = 48, 3, 8


def among_roots(
    key: Array, groups: Groups, surface: Surface, position: Array, *, is_exact: bool = True
) -> Array:
    """The position after each group has had its step.

    Unless it `is_exact`, a group may leave a root of next to no mass that no start reaches.
    """
    old = surface.unscaled(surface.split(position)[0])
    sweep_key, last_key = jax.random.split(key)
    values = groups.terms.values_fn(old)
    swept = sweep(sweep_key, groups, values, is_exact=is_exact)
    moved = surface.lift(groups.terms.latents_fn(last_key, swept))
    # Rounding may put a value on one of its bounds.
    is_valid = jnp.isfinite(surface.plain_potential(moved)[0] + moved.sum())
    return jnp.where(is_valid & jnp.any(swept != values), moved, position)


def sweep(key: Array, groups: Groups, values: Array, *, is_exact: bool = True) -> Array:
    size, count = len(groups), groups.num_known + _NUM_RANDOM
    num_sets = int(np.clip(_NUM_SOLVES // count, _MIN_SETS, _MAX_SETS))
    num_sets = _MIN_SETS if groups.has_followers else num_sets  # each candidate draws them all
    shape = num_sets, *groups.centre.shape
    sizes = math.prod(shape), size, size, _NUM_RANDOM, 1
    uniforms = normals_and_uniforms(key, 0, sum(sizes), values.dtype)[1]
    fresh, places, picks, spare, coin = jnp.split(uniforms, np.cumsum(sizes)[:-1])

    place = jnp.int32(places * num_sets)
    is_own = np.arange(num_sets)[:, None] == place
    drawn = groups.drawn(fresh.reshape(shape))
    coordinates = jnp.where(is_own[..., None], groups.coordinates(values), drawn)
    spare = groups.num_known + jnp.int32(spare * (len(groups.starts) - groups.num_known))
    starts = jnp.asarray(groups.starts)[joined(np.arange(groups.num_known), spare)]
    if not is_exact:
        starts = starts.at[-1].set(values.at[groups.solved].get(mode="fill", fill_value=0))
    found = roots(groups, values, coordinates, starts)
    if not is_exact:
        found = found._replace(log_weights=found.log_weights.at[:, -1].add(_RELUCTANCE))
    start = jnp.sum(jnp.where(is_own, found.present, 0), axis=0)
    present = jnp.where(start < count, place * count + start, -1)
    is_present = np.arange(num_sets * count)[:, None] == present
    offered = jax.vmap(groups.with_own, (None, 0))(values, lax.collapse(found.own, 0, 2))
    is_grouped = groups.with_own(jnp.zeros_like(values), jnp.ones_like(groups.centre)) > 0

    def move(values: Array, colour: tuple[Array, Array, Array]) -> tuple[Array, None]:
        index, members, owners = colour
        candidates = jnp.where((members < size) & is_grouped, offered, values)
        if groups.has_followers:
            # Fixed, they may prevent every move. Drawn afresh, their own readings may.
            is_fresh = (members < size) & ~is_grouped & (coin < 0.5)
            keys = jax.random.split(jax.random.fold_in(key, index), len(candidates))
            masks = is_fresh & ~is_present[:, members]
            follow, inputs = jax.vmap(groups.terms.follow_fn), (keys, candidates, masks)
            candidates = lax.cond(is_fresh.any(), follow, lambda *inputs: inputs[1], *inputs)
            cancels = is_fresh[groups.terms.followers]
            owners = jnp.where(jnp.pad(cancels, (0, len(owners) - len(cancels))), size, owners)
        terms = jax.vmap(groups.terms.terms_fn)(candidates)
        weights = lax.collapse(found.log_weights, 0, 2)
        weights += jax.vmap(groups.by_group, (0, None))(terms, owners)
        chosen = pick(weights, picks)
        goes = jnp.any(is_present & jnp.isfinite(weights), axis=0) & (chosen != present)
        new = candidates[chosen[members], np.arange(len(values))]
        return jnp.where((members < size) & goes[members], new, values), None

    colours = jnp.arange(len(groups.members)), groups.members, groups.owners
    return lax.scan(move, values, colours)[0]
