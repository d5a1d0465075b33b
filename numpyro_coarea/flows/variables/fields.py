"""Latent sites that hold the standard normal coefficients of a Gaussian field."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.stats import norm

from numpyro_coarea._util.batching import in_batches
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.schema import Schema
from numpyro_coarea.pde import GaussianField, Grid

Fields = tuple[tuple[str, GaussianField], ...]  # by site; a tuple, so that it can be static


def read_fields(given: Any) -> Fields:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(field, GaussianField) for field in given.values()
    ):
        raise ConstraintError(
            "`fields` must be a dict from latent sites to their pde.GaussianField, as in "
            "{'theta': forward.field}. For any other prior, leave it out."
        )
    return tuple(sorted(given.items()))


def check_fields(fields: Fields, schema: Schema, bridge: Bridge | None, on_grid: bool) -> None:
    """`on_grid` says that the flow will work on the field's values, and not its coefficients."""
    shapes = {site.name: site.shape for site in schema.latents}
    for name, field in fields:
        if shapes.get(name) != (field.num_modes,):
            raise ConstraintError(
                f"Site '{name}' is not a latent site of shape ({field.num_modes},): the latents "
                f"are {shapes}. `fields` names the site of the field's coefficients, and "
                "`field.coefficients` finds those from values."
            )
        if bridge and not _is_standard_normal(bridge.trace[name]):
            raise ConstraintError(
                f"Site '{name}' is marked as a field, but its prior is not standard normal. Move "
                "its mean and scale into the model, or leave it out of `fields`."
            )
        if on_grid and len(shapes) > 1:
            raise ConstraintError(
                f"Operators and white noise draw one field, but the latents are {list(shapes)}. "
                "Use the default backbone and reference."
            )
        if on_grid:
            require_resolved(field)


def require_resolved(field: GaussianField) -> None:
    try:
        field.check_resolved()
    except ValueError as error:
        raise ConstraintError(f"This flow works on the field's grid, and {error}") from error


def regridded(field: GaussianField, resolution: int) -> GaussianField:
    return field.on(Grid(resolution, field.grid.ndim, field.grid.points))


def values_of(field: GaussianField, coefficients: np.ndarray) -> np.ndarray:
    """The field on its grid, for each row."""
    if not len(coefficients):
        return np.zeros((0, *field.grid.shape), coefficients.dtype)
    return in_batches(lambda rows: _evaluate(field, rows), coefficients)


def describe(field: GaussianField) -> dict[str, Any]:
    """As plain data, for a file."""
    truncation = field.truncation
    return {
        "grid": _describe_grid(field.grid),
        "modes": _describe_grid(truncation) if isinstance(truncation, Grid) else truncation,
        "settings": {"boundary": field.boundary, "kappa": field.kappa, "alpha": field.alpha},
    }


def rebuild(described: dict[str, Any]) -> GaussianField:
    grid, modes = Grid(*described["grid"]), described["modes"]
    if isinstance(modes, int):
        return GaussianField(grid, modes, **described["settings"])
    return GaussianField(Grid(*modes), **described["settings"]).on(grid)


def _describe_grid(grid: Grid) -> list:
    return [grid.num_cells, grid.ndim, grid.points]


def _is_standard_normal(site: dict[str, Any]) -> bool:
    probe = np.random.RandomState(0).normal(size=np.shape(site["value"]))
    log_prob = np.sum(site["fn"].log_prob(probe))
    return bool(np.isclose(log_prob, norm.logpdf(probe).sum(), rtol=1e-5))


@jax.jit
def _evaluate(field: GaussianField, coefficients: Array) -> Array:
    return jax.vmap(field)(coefficients)
