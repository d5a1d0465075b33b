"""The mass matrix that a chain begins with: its dense blocks, and what the user gave for it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from numpyro_coarea._util.indices import Indices
from numpyro_coarea._util.tracing import array_module
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.manifold.jacobian.layout import Layout
from numpyro_coarea.manifold.jacobian.sparse_layout import SparseLayout
from numpyro_coarea.manifold.mass_factors import MassFactors
from numpyro_coarea.model.table import SiteTable

Blocks: TypeAlias = tuple[tuple[str, ...], ...]  # of names of latent sites

MAX_BLOCK = 2048  # latents
_FEW = 32  # latents, whose correlations a usual warm-up can learn


def parsed_dense_mass(given: Any) -> bool | Blocks | None:
    if given is None or isinstance(given, bool | np.bool_):
        return given if given is None else bool(given)
    if not (isinstance(given, tuple | list) and all(map(_is_block, given))):
        raise ConstraintError(
            f"`dense_mass` must be True, False or a list of tuples of site names, such as "
            f"[('a', 'b'), ('c',)]: got {given!r}."
        )
    return tuple(tuple(block) for block in given if block)


def given_blocks(table: SiteTable, dense_mass: bool | Blocks | None) -> Blocks:
    names = tuple(site.name for site in table.own.latents)
    blocks = (names,) if dense_mass is True else dense_mass or ()
    listed = [name for block in blocks for name in block]
    if wrong := sorted({name for name in listed if name not in names or listed.count(name) > 1}):
        raise ConstraintError(
            f"`dense_mass` names {wrong}. It takes latent sites, each in one block: {names}."
        )
    for block in blocks:
        if (size := len(_places(table, block))) > MAX_BLOCK:
            raise ConstraintError(
                f"`dense_mass` makes a block of {size:,} latents, {block}, and the limit is "
                f"{MAX_BLOCK:,}. List the few sites that are correlated, as [('a', 'b')]."
            )
    return blocks


def few_shared(table: SiteTable, layout: Layout) -> Blocks:
    """The smallest sites, as one block. Joining them must leave the Jacobian's pattern alone."""
    sites = sorted(table.own.latents, key=lambda site: site.size)
    if isinstance(layout, SparseLayout):
        shared = layout.shared_columns.values
        sites = [site for site in sites if np.isin(_places(table, [site.name]), shared).all()]
    sites = sites[: np.count_nonzero(np.cumsum([site.size for site in sites]) <= _FEW)]
    is_several = sum(site.size for site in sites) > 1
    return (tuple(site.name for site in sites),) if is_several else ()


def full_mass_factors(table: SiteTable, blocks: Blocks) -> MassFactors | None:
    """With every entry that a block may ever have, to read the Jacobian's pattern through."""
    places = [_places(table, block) for block in blocks]
    factors = tuple(np.ones((len(each),) * 2, jnp.result_type(float)) for each in places)
    return MassFactors(factors, tuple(map(Indices, places))) if blocks else None  # type: ignore[arg-type]


def first_mass(
    table: SiteTable, blocks: Blocks, given: Any, scale: Any
) -> tuple[Any, MassFactors | None]:
    """The latents' scale and dense blocks. `scale` holds wherever nothing is given."""
    names = tuple(site.name for site in table.own.latents)
    factors = {block: np.eye(len(_places(table, block))) for block in blocks}
    if given is not None and not isinstance(given, Mapping):
        # An earlier run's diagonal goes on with the states of its loops.
        is_whole = np.shape(given) == scale.shape
        given = {names: np.asarray(given)[: table.own.num_latents] if is_whole else given}
    for sites, matrix in (given or {}).items():
        if not isinstance(sites, tuple) or not set(sites) <= set(names):
            raise ConstraintError(
                f"`inverse_mass_matrix` has the key {sites!r}. Its keys must be tuples of the "
                f"latent sites {names}."
            )
        places = _places(table, sites)
        factor = _square_root(np.asarray(matrix, float), sites, len(places), sites in blocks)
        lengths = factor if factor.ndim == 1 else np.linalg.norm(factor, axis=1)
        if factor.ndim == 2:
            factors[sites] = factor / lengths[:, None]
        new = np.full(scale.shape, np.nan, scale.dtype)
        new[places] = lengths
        scale = array_module(scale).where(np.isnan(new), scale, new)
    indices = tuple(Indices(_places(table, block)) for block in blocks)
    typed: Any = tuple(factors[block].astype(scale.dtype) for block in blocks)
    return scale, MassFactors(typed, indices) if blocks else None


def _square_root(matrix: np.ndarray, sites: tuple, size: int, may_be_dense: bool) -> np.ndarray:
    if matrix.shape == (size,) and np.all((matrix > 0) & (matrix < np.inf)):
        return np.sqrt(matrix)
    is_square = matrix.shape == (size, size) and np.isfinite(matrix).all()
    if may_be_dense and is_square and np.allclose(matrix, matrix.T, atol=1e-6 * matrix.max()):
        with suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix)
    raise ConstraintError(
        f"`inverse_mass_matrix` must be a diagonal: {size} positive numbers for the unconstrained "
        f"values of {sites}. For a block of `dense_mass` it may be a positive definite matrix. It "
        f"has shape {matrix.shape}."
    )


def _is_block(block: Any) -> bool:
    return isinstance(block, tuple | list) and all(isinstance(name, str) for name in block)


def _places(table: SiteTable, names: Any) -> np.ndarray:
    by_site = table.unflatten(np.arange(table.num_latents))
    return np.concatenate([np.zeros(0, int), *(np.ravel(by_site[name]) for name in names)])
