"""Which sites a flow draws and which it reads, and how they lie in its two flat vectors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import Transform

from numpyro_coarea._util.arguments import require_dict
from numpyro_coarea._util.tracing import array_module, is_traced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.variables.supports import Support
from numpyro_coarea.model.sites import as_floats
from numpyro_coarea.model.table import split_sites


@dataclass(frozen=True)
class Latent:
    name: str
    shape: tuple[int, ...]
    unconstrained_shape: tuple[int, ...]
    support: Support | None  # None if only the model knows it


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    masked: tuple[int, ...] = ()  # flat entries that the model leaves out

    @property
    def used(self) -> np.ndarray:
        return np.delete(np.arange(math.prod(self.shape)), self.masked)


@dataclass(frozen=True)
class Schema:
    """Latents are in the order of their sorted names, as in CoCoS."""

    latents: tuple[Latent, ...]
    inputs: tuple[Input, ...]

    @property
    def num_latents(self) -> int:
        return sum(math.prod(site.unconstrained_shape) for site in self.latents)

    @property
    def num_inputs(self) -> int:
        return sum(len(site.used) for site in self.inputs)

    @property
    def input_names(self) -> list[str]:
        return [site.name for site in self.inputs]

    @property
    def has_supports(self) -> bool:
        return all(site.support for site in self.latents)

    @property
    def outline(self) -> dict[str, tuple]:
        """All but the supports' bounds, whose last digits depend on the precision."""
        latents = {s.name: (s.shape, s.support and s.support.name) for s in self.latents}
        return latents | {site.name: (site.shape, site.masked) for site in self.inputs}

    def split_latents(self, vectors: Array) -> dict[str, Array]:
        return split_sites(vectors, {site.name: site.unconstrained_shape for site in self.latents})

    def constrain(self, latents: Array, data: Array) -> dict[str, Array]:
        """As `Bridge.constrain`, from the stored supports."""
        unconstrained = self.split_latents(latents)
        return {name: each(unconstrained[name]) for name, each in self._transforms().items()}

    def unconstrain(self, values: Mapping[str, Array], data: Array) -> tuple[Array, Array]:
        """As `Bridge.unconstrain`, from the stored supports."""
        return self.invert(self._transforms(), values)

    def invert(
        self, transforms: Mapping[str, Transform], values: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        """Flat latents, NaN outside their supports, and the transforms' log-determinant."""
        pieces, log_det = [], jnp.zeros(())
        for site in self.latents:
            transform, value = transforms[site.name], values[site.name]
            inverse = transform.inv(value)
            # Some inverses clip, and would turn an impossible value into an extreme one.
            pieces.append(jnp.where(jnp.all(transform.codomain(value)), inverse, jnp.nan).ravel())
            log_det += jnp.sum(transform.log_abs_det_jacobian(inverse, value))
        return jnp.concatenate(pieces, dtype=float), log_det

    def split_data(self, vector: Array) -> dict[str, Array]:
        """Masked entries are filled with ones."""
        data, start = {}, 0
        for site in self.inputs:
            entries = vector[start : start + len(site.used)]
            filled = jnp.ones(math.prod(site.shape), vector.dtype).at[site.used].set(entries)
            data[site.name], start = filled.reshape(site.shape), start + len(site.used)
        return data

    def join_data(self, data: Mapping[str, Any], batch: tuple[int, ...] = ()) -> Any:
        module = array_module(dict(data))
        pieces = [module.reshape(data[s.name], (*batch, -1))[..., s.used] for s in self.inputs]
        return module.concatenate([np.zeros((*batch, 0)), *pieces], axis=-1)

    def read_data(self, data: Mapping[str, Any] | None) -> Any:
        """One data set of a user's, checked, as a vector."""
        vector = self._joined(self._arrays(data), ())
        if not is_traced(vector):
            self.require_finite(vector)
        return vector

    def read_batch(self, data: Mapping[str, Any] | None) -> np.ndarray | None:
        """Data with a leading axis, as rows, or None without one. They may hold NaN."""
        arrays = self._arrays(data)
        counts = {
            site.name: len(arrays[site.name])
            for site in self.inputs
            if arrays[site.name].ndim and arrays[site.name].shape[1:] == site.shape
        }
        if len(set(counts.values())) > 1 or 0 in counts.values():
            raise ConstraintError(
                f"The sites hold these numbers of data sets: {counts}. Give each the same number, "
                "at least one, or a single data set that all share."
            )
        return self._joined(arrays, (max(counts.values()),)) if counts else None

    def require_finite(self, vector: np.ndarray) -> None:
        names = np.repeat(self.input_names, [len(site.used) for site in self.inputs])
        for name in names[~np.isfinite(vector)]:
            raise ConstraintError(
                f"Site '{name}': the data hold NaN or infinity. For missing readings, "
                "train a flow with the site under numpyro.handlers.mask."
            )

    def _arrays(self, data: Mapping[str, Any] | None) -> dict[str, Any]:
        data = {} if data is None else data
        arrays = _read("data", data, {site.name: site.shape for site in self.inputs})
        if stray := sorted(data.keys() - arrays.keys()):
            raise ConstraintError(
                f"`data` names {stray}, but the flow reads only {self.input_names}. Remove them, "
                "or train a flow with these sites named in `observed`."
            )
        return arrays

    def _joined(self, arrays: dict[str, Any], batch: tuple[int, ...]) -> Any:
        whole = {}
        for site in self.inputs:
            values = arrays[site.name]
            # A scalar fills a site only if it cannot be meant for one entry of it.
            is_filler = values.shape == () and (math.prod(site.shape) == 1 or _is_zero(values))
            if values.shape not in (site.shape, batch + site.shape) and not is_filler:
                raise ConstraintError(
                    f"Site '{site.name}': the data have shape {values.shape}, but the flow was "
                    f"trained on {site.shape}. Pass one data set of that shape. `sample`, "
                    "`log_prob` and `correct` also take many, along a new first axis."
                )
            whole[site.name] = values + np.zeros(batch + site.shape, values.dtype)
        return self.join_data(whole, batch)

    def read_samples(self, samples: Mapping[str, Any]) -> dict[str, Any]:
        """The latent sites of a user's draws, checked to share one leading axis."""
        return _read_batch("samples", samples, {site.name: site.shape for site in self.latents})

    def read_sample_sets(self, samples: Mapping[str, Any], count: int) -> dict[str, Any]:
        """Draws for each of `count` data sets, or the same for all, with one set after another."""
        shapes = {site.name: site.shape for site in self.latents}
        arrays = _read("samples", samples, shapes)
        for name, values in arrays.items():
            if values.ndim <= 1 + len(shapes[name]):
                values = np.broadcast_to(values, (count, *values.shape))
            if len(values) != count or values.ndim < 2:
                raise ConstraintError(
                    f"Site '{name}': `samples` has shape {arrays[name].shape}, but there are "
                    f"{count} data sets. Give draws for each on a first axis, or one set for all."
                )
            arrays[name] = np.concatenate(values)
        return self.read_samples(arrays)

    def read_data_sets(self, data: Mapping[str, Any], count: int) -> np.ndarray:
        """A user's data sets, one for each of `count` draws, as rows."""
        arrays = _read_batch("data", data, {site.name: site.shape for site in self.inputs}, count)
        return self.join_data(arrays, (count,))

    def _transforms(self) -> dict[str, Transform]:
        if unknown := [site.name for site in self.latents if site.support is None]:
            raise ConstraintError(
                f"The support of {unknown} depends on other sites or is the model's own, so the "
                "flow needs its model. Use CoCoFlow.load(path, model, model_args)."
            )
        return {site.name: site.support.transform() for site in self.latents if site.support}


def _is_zero(value: Any) -> bool:
    return not is_traced(value) and value == 0


def _read(role: str, given: Mapping[str, Any], shapes: dict[str, tuple]) -> dict[str, Any]:
    require_dict(role, given)
    if missing := [name for name in shapes if given.get(name) is None]:
        raise ConstraintError(
            f"`{role}` lacks {missing}: it has {list(given)}. Give values for {list(shapes)}."
        )
    return {name: as_floats(name, role, given[name]) for name in shapes}


def _read_batch(
    role: str, given: Mapping[str, Any], shapes: dict[str, tuple], count: int | None = None
) -> dict[str, Any]:
    arrays = _read(role, given, shapes)
    for name, values in arrays.items():
        count = count or (len(values) if values.ndim else 0)
        if count == 0 or values.shape != (count, *shapes[name]):
            raise ConstraintError(
                f"Site '{name}': `{role}` has shape {values.shape}, but it needs one row of shape "
                f"{shapes[name]} for each draw. Give every site the same leading axis."
            )
    return arrays
