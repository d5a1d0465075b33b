"""What a network is trained to do. In each objective, noise is at t = 0 and a draw at t = 1.

The state is in units in which the reference is a standard normal. For a field with its prior as
the reference, those are its coefficients.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_coarea.flows.records import Regularity

_INSTANTANEOUS = 5 / 8  # the share of a batch that learns the velocity itself


class Objective(eqx.Module):
    """A network, and the loss that gives it a meaning.

    Attributes:
        metric: the weight of each coordinate's squared error.
        has_drift: whether the network adds to the exact answer for a standard normal target.
    """

    num_times: ClassVar[int] = 1
    default_steps: ClassVar[int | None] = None  # None stands for an adaptive solver
    has_density: ClassVar[bool] = True  # whether `velocity` starts from a standard normal

    network: Any
    metric: Array
    has_drift: bool = eqx.field(static=True)

    @abc.abstractmethod
    def loss(self, key: Array, latents: Array, data: Array) -> Array:
        """Of a batch."""

    @abc.abstractmethod
    def velocity(self, t: Array, x: Array, data: Array) -> Array:
        """Of the ODE that carries the reference to the target."""

    def validation_loss(self, key: Array, latents: Array, data: Array) -> Array:
        return self.loss(key, latents, data)

    def start(self, base: Array) -> Array:
        """A draw from the reference, given a standard normal one."""
        return base

    def jump(self, t: Array, s: Array, x: Array, data: Array) -> Array:
        """From time t to time s. By default, a step of the classical Runge–Kutta method."""
        nodes = (s - t) * jnp.array([0, 1 / 2, 1 / 2, 1], x.dtype)
        weights = (s - t) * jnp.array([1 / 6, 1 / 3, 1 / 3, 1 / 6], x.dtype)

        # A loop over the stages compiles the network once, not four times.
        def stage(slope: Array, node: Array) -> tuple[Array, Array]:
            slope = self.velocity(t + node, x + node * slope, data)
            return slope, slope

        return x + weights @ lax.scan(stage, jnp.zeros_like(x), nodes)[1]

    def regularity(self, data: np.ndarray, num_steps: int | None = None) -> Regularity:
        """The field is smooth in (t, x, data), so finite bounds make its flow a diffeomorphism."""
        bounds = self.network.bounds(data)
        return Regularity(self.has_drift + bounds.lipschitz, bounds.growth)

    def _mean_square(self, errors: Array) -> Array:
        return jnp.mean(self.metric * errors**2)


class FlowMatching(Objective):
    """The velocity of straight lines from noise to draws."""

    def velocity(self, t: Array, x: Array, data: Array) -> Array:
        return self.has_drift * _drift(t, t) * x + self.network(t[None], x, data)

    def loss(self, key: Array, latents: Array, data: Array) -> Array:
        t, noise = _times_and_noise(key, latents)
        x = noise + t[:, None] * (latents - noise)
        return self._mean_square(jax.vmap(self.velocity)(t, x, data) - (latents - noise))


class MeanFlow(Objective):
    """Mean Flows: the velocity u averaged from t to s, by the identity u = v + (s − t)·du/dt.

    The derivative follows the path, and v is that of the pair's own straight line.
    """

    num_times: ClassVar[int] = 2
    default_steps: ClassVar[int | None] = 1

    def mean_velocity(self, t: Array, s: Array, x: Array, data: Array) -> Array:
        return self.has_drift * _drift(t, s) * x + self.network(jnp.stack([t, s]), x, data)

    def velocity(self, t: Array, x: Array, data: Array) -> Array:
        return self.mean_velocity(t, t, x, data)

    def jump(self, t: Array, s: Array, x: Array, data: Array) -> Array:
        return x + (s - t) * self.mean_velocity(t, s, x, data)

    def prediction_and_target(
        self, t: Array, s: Array, x: Array, line: Array, data: Array
    ) -> tuple[Array, Array]:
        """`line` is the velocity of the straight line through x."""
        return self._identity(t, s, x, line, line, data)

    def loss(self, key: Array, latents: Array, data: Array) -> Array:
        return self._loss(self.prediction_and_target, key, latents, data)

    def validation_loss(self, key: Array, latents: Array, data: Array) -> Array:
        # The other losses can fall by smoothing the network, or by agreeing with a wrong velocity.
        return self._loss(self._improved, key, latents, data)

    def _improved(
        self, t: Array, s: Array, x: Array, line: Array, data: Array
    ) -> tuple[Array, Array]:
        return self._identity(t, s, x, line, self.velocity(t, x, data), data)

    def _identity(
        self, t: Array, s: Array, x: Array, velocity: Array, heading: Array, data: Array
    ) -> tuple[Array, Array]:
        tangents = jnp.ones_like(t), lax.stop_gradient(heading)
        mean, change = jax.jvp(lambda t, x: self.mean_velocity(t, s, x, data), (t, x), tangents)
        return mean, lax.stop_gradient(velocity + (s - t) * change)

    def _interval(self, first: Array, second: Array) -> tuple[Array, Array]:
        """t and s, from two uniform draws."""
        # Stretched and clipped, so that the ends of a whole step are met often.
        second = jnp.clip(1.5 * second - 0.25, 0, 1)
        return jnp.minimum(first, second), jnp.maximum(first, second)

    def _loss(self, compare: Any, key: Array, latents: Array, data: Array) -> Array:
        key, end_key = jax.random.split(key)
        first, base = _times_and_noise(key, latents)
        split = int(_INSTANTANEOUS * len(first))
        second = jax.random.uniform(end_key, (len(first) - split,), first.dtype)
        begin, s = self._interval(first[split:], second)
        t = first.at[split:].set(begin)
        noise = jax.vmap(self.start)(base)
        line = latents - noise
        x = noise + t[:, None] * line
        instant = jax.vmap(self.velocity)(t[:split], x[:split], data[:split])
        mean, target = jax.vmap(compare)(t[split:], s, x[split:], line[split:], data[split:])
        return self._mean_square(jnp.concatenate([instant - line[:split], mean - target]))


class EncodeDecodeMeanFlow(MeanFlow):
    """Mean Flows whose noise goes through the latents' normaliser, as its loss does backwards."""

    has_density: ClassVar[bool] = False

    centre: Array
    scale: Array

    def start(self, base: Array) -> Array:
        return (base - self.centre) / self.scale


class ImprovedMeanFlow(MeanFlow):
    """The derivative follows the network's own velocity, which has none of the line's noise."""

    def prediction_and_target(
        self, t: Array, s: Array, x: Array, line: Array, data: Array
    ) -> tuple[Array, Array]:
        return self._improved(t, s, x, line, data)


class LagrangianMeanFlow(MeanFlow):
    """The same u, from the identity at the path's far end: u + (s − t)·∂u/∂s = v(s, end).

    There v is the network's own, so the target has no noise. The derivative is trained too, and
    not held fixed, so a large error is reduced where the other variants can feed it back.
    """

    def prediction_and_target(
        self, t: Array, s: Array, x: Array, line: Array, data: Array
    ) -> tuple[Array, Array]:
        mean, change = jax.jvp(
            lambda s: self.mean_velocity(t, s, x, data), (s,), (jnp.ones_like(s),)
        )
        at_end = self.velocity(s, x + (s - t) * mean, data)
        return mean + (s - t) * change, lax.stop_gradient(at_end)

    def validation_loss(self, key: Array, latents: Array, data: Array) -> Array:
        return self.loss(key, latents, data)

    def _interval(self, first: Array, second: Array) -> tuple[Array, Array]:
        # Two in three start where a whole step does.
        return first * jnp.maximum(3 * second - 2, 0), first


class Diffusion(Objective):
    """A denoiser on the variance-preserving path sin(πt/2)·draw + cos(πt/2)·noise."""

    default_steps: ClassVar[int | None] = 320
    has_density: ClassVar[bool] = False

    def denoise(self, t: Array, x: Array, data: Array) -> Array:
        signal, spread = _angles(t)
        output = self.network(t[None], x, data)
        return signal * x + spread * output if self.has_drift else output

    def velocity(self, t: Array, x: Array, data: Array) -> Array:
        signal, spread = _angles(t)
        return jnp.pi / 2 * (self.denoise(t, x, data) - signal * x) / spread

    def regularity(self, data: np.ndarray, num_steps: int | None = None) -> Regularity:
        """Without the drift the velocity has no bound at t = 1, so this ends at the last step."""
        bounds, rate = self.network.bounds(data), np.pi / 2
        if self.has_drift:
            return Regularity(rate * bounds.lipschitz, rate * bounds.growth)
        rate /= float(np.sin(np.pi / 2 / (num_steps or self.default_steps or 1)))
        return Regularity(rate * (1 + bounds.lipschitz), rate * bounds.growth)

    def jump(self, t: Array, s: Array, x: Array, data: Array) -> Array:
        """A deterministic step, which holds the estimates of the draw and the noise fixed."""
        (signal, spread), (next_signal, next_spread) = _angles(t), _angles(s)
        draw = self.denoise(t, x, data)
        return next_signal * draw + next_spread * (x - signal * draw) / spread

    def loss(self, key: Array, latents: Array, data: Array) -> Array:
        t, noise = _times_and_noise(key, latents)
        signal, spread = _angles(t[:, None])
        x = signal * latents + spread * noise
        return self._mean_square(jax.vmap(self.denoise)(t, x, data) - latents)


OBJECTIVES: dict[str, type[Objective]] = {
    "flow_matching": FlowMatching,
    "mean_flow": LagrangianMeanFlow,
    "original_mean_flow": MeanFlow,
    "encode_decode_mean_flow": EncodeDecodeMeanFlow,
    "improved_mean_flow": ImprovedMeanFlow,
    "diffusion": Diffusion,
}


def _drift(t: Array, s: Array) -> Array:
    """The mean velocity from t to s between two standard normals, over x. At most 1 in size."""
    here, there = jnp.hypot(t, 1 - t), jnp.hypot(s, 1 - s)
    return 2 * (s + t - 1) / (here * (here + there))


def _angles(t: Array) -> tuple[Array, Array]:
    return jnp.sin(jnp.pi / 2 * t), jnp.sin(jnp.pi / 2 * (1 - t))


def _times_and_noise(key: Array, latents: Array) -> tuple[Array, Array]:
    time_key, noise_key = jax.random.split(key)
    t = jax.random.uniform(time_key, latents.shape[:1], latents.dtype)
    return t, jax.random.normal(noise_key, latents.shape, latents.dtype)
