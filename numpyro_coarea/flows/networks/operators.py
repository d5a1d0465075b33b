"""Networks on a field's grid. Every layer sees the times and the data."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._released import restore_attributes
from numpyro_coarea.flows.networks.grid import GridTransform, Modes
from numpyro_coarea.flows.networks.layers import Bound, Dense, Network, context_of, norm

_NUM_MAPS = 2  # that the context is drawn onto, beside the coordinates


class Activation(eqx.Module):
    """A nonlinearity that is shifted by maps on the grid, and shifted and scaled by the context."""

    on_maps: Dense
    shift: Dense
    gate: Dense

    def __init__(self, key: Array, width: int, context_size: int, ndim: int) -> None:
        keys = jax.random.split(key, 3)
        self.on_maps = Dense(keys[0], _NUM_MAPS + ndim, width, 0.5)
        self.shift = Dense(keys[1], context_size, width, 0.1)
        self.gate = Dense(keys[2], context_size, width, 0.1)

    def __call__(self, hidden: Array, maps: Array, context: Array) -> Array:
        shift, gate = (
            jnp.broadcast_to(each(context), hidden.shape) for each in (self.shift, self.gate)
        )
        return jax.nn.silu(hidden + self.on_maps(maps) + shift) * (1 + gate)

    def bound(self, hidden: Bound, maps: Bound, data: np.ndarray, num_points: int) -> Bound:
        hidden = hidden.plus(maps.through(self.on_maps, num_points))
        hidden = hidden.shifted(num_points**0.5 * norm(self.shift.largest(data)))
        return hidden.activated().times(1 + self.gate.largest(data).max())


class GridNetwork(Network):
    """Lifts the state's values to channels, mixes those, and projects them back to a state."""

    transform: GridTransform
    modes: Modes
    embed: Dense
    lift: Dense
    head: Dense
    __setstate__ = restore_attributes

    def __init__(
        self, key: Array, transform: GridTransform, modes: Modes, context_size: int, width: int
    ) -> None:
        keys = jax.random.split(key, 3)
        self.transform, self.modes = transform, modes
        self.embed = Dense(keys[0], context_size, modes.size * _NUM_MAPS)
        self.lift = Dense(keys[1], 1 + _NUM_MAPS + transform.field.grid.ndim, width)
        self.head = Dense(keys[2], width, 1, 0.0)

    def __call__(self, times: Array, x: Array, data: Array) -> Array:
        context = context_of(times, data)
        weights = self.embed(context).reshape(-1, _NUM_MAPS) * self._spectrum()
        places = jnp.asarray(2 * np.stack(self.transform.field.grid.coordinates, -1) - 1, x.dtype)
        maps = jnp.concatenate([self.modes.synthesise(weights), places], axis=-1)
        hidden = self.lift(jnp.concatenate([self.transform.to_values(x)[..., None], maps], axis=-1))
        return self.transform.to_state(self.head(self._mix(hidden, maps, context))[..., 0])

    def _spectrum(self) -> np.ndarray:
        """Starts the maps smooth and of unit size, as the fields are."""
        decay = 1 / (3 + np.arange(self.modes.size, dtype=np.float32)[:, None])
        return decay / np.linalg.norm(decay)

    def _bound(self, data: np.ndarray) -> Bound:
        (to_values, to_state), count = self.transform.norms(), self.transform.num_points
        drawn = self.modes.norms()[1] * norm(self.embed.largest(data))
        maps = Bound(0, drawn + math.sqrt(count * self.transform.field.grid.ndim))
        hidden = maps.plus(Bound(to_values, 0)).through(self.lift, count)
        return self._mixed_bound(hidden, maps, data).through(self.head, count).times(to_state)

    def _mix(self, hidden: Array, maps: Array, context: Array) -> Array:
        raise NotImplementedError

    def _mixed_bound(self, hidden: Bound, maps: Bound, data: np.ndarray) -> Bound:
        raise NotImplementedError


class SpectralLayer(eqx.Module):
    kernel: Array  # mixes the channels of each mode
    local: Dense
    activation: Activation


class NeuralOperator(GridNetwork):
    """An FNO with Fourier modes, and a PODNO with principal components."""

    layers: list[SpectralLayer]

    def __init__(
        self,
        key: Array,
        transform: GridTransform,
        modes: Modes,
        context_size: int,
        width: int,
        depth: int,
    ) -> None:
        keys = jax.random.split(key, (depth + 1, 2))
        super().__init__(keys[0, 0], transform, modes, context_size, width)
        self.layers = [
            SpectralLayer(
                jnp.zeros((modes.size, width, width), jnp.float32),
                Dense(local_key, width, width),
                Activation(activation_key, width, context_size, transform.field.grid.ndim),
            )
            for local_key, activation_key in keys[1:]
        ]

    def _mix(self, hidden: Array, maps: Array, context: Array) -> Array:
        for layer in self.layers:
            weights = jnp.einsum("mi,mio->mo", self.modes.analyse(hidden), layer.kernel)
            mixed = self.modes.synthesise(weights) + layer.local(hidden)
            hidden += layer.activation(mixed, maps, context)
        return hidden

    def _mixed_bound(self, hidden: Bound, maps: Bound, data: np.ndarray) -> Bound:
        count, round_trip = self.transform.num_points, math.prod(self.modes.norms())
        for layer in self.layers:
            spectral = hidden.times(round_trip * norm(layer.kernel))
            mixed = spectral.plus(hidden.through(layer.local, count))
            hidden = hidden.plus(layer.activation.bound(mixed, maps, data, count))
        return hidden
