"""A Gaussian fit to the posterior of each data set, which leaves a flow only the difference."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import polar, qr

from numpyro_coarea._util.batching import fast_key, in_batches
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.fit.training import Pairs, train
from numpyro_coarea.flows.networks.mlp import GatedMLP, regressor

_MAX_LOG_SCALE = 3.0
_MIN_SPREAD = 1e-3  # in prior standard deviations
_MAX_KURTOSIS = 5.0  # a normal's is 3
_BATCH = 4096
_TRAINING_BATCH = 1024  # rare data sets need many pairs, and most of a step's cost is fixed
_DEPTH = 3


class Adjustment(eqx.Module):
    """Shifts and scales the whitened residuals of a linear fit, as the data demand.

    A nonlinear model makes a reading more or less telling according to its own value. So the
    network sees the readings one by one, and can scale the direction that each of them informs.

    Attributes:
        colouring: from whitened data back to standardised readings.
        weight: a stack of frames, along whose rows it scales in turn. They are trained too.
    """

    network: GatedMLP
    colouring: Any
    weight: Any

    def encode(self, residual: Array, data: Array) -> tuple[Array, Array]:
        """And the log-determinant of the way back."""
        outer, inner, log_scales = self._parameters(data)
        shrunk = _stretch(residual - outer, self.weight[::-1], -log_scales[::-1])
        return shrunk - inner, log_scales.sum()

    def decode(self, adjusted: Array, data: Array) -> Array:
        outer, inner, log_scales = self._parameters(data)
        return outer + _stretch(adjusted + inner, self.weight, log_scales)

    def loss(self, key: Array, residuals: Array, data: Array) -> Array:
        """The Gaussian log loss, as the variance that would cost as much."""
        adjusted, log_stretch = jax.vmap(self.encode)(residuals, data)
        return jnp.exp(jnp.mean(adjusted**2) + 2 * log_stretch.mean() / residuals.shape[1] - 1)

    validation_loss = loss

    def _parameters(self, data: Array) -> tuple[Array, Array, Array]:
        """A shift on each side of the scaling: a reading's pull on the mean scales too."""
        outputs = self.network.regress(jnp.concatenate([data / 2, data @ self.colouring]))
        rows = outputs.reshape(2 + len(self.weight), -1)
        return rows[0], rows[1], _MAX_LOG_SCALE * jnp.tanh(rows[2:] / _MAX_LOG_SCALE)


class Centring(eqx.Module):
    """Subtracts a regression on the data, and whitens the rest without rotating it.

    Attributes:
        slopes: of the linear fit, whose last row is its intercept.
        axes: the principal axes of its residuals, as columns.
        spreads: their standard deviations.
    """

    slopes: Any
    axes: Any
    spreads: Any
    adjustment: Adjustment

    @classmethod
    def blank(cls, key: Array, size: int, data_size: int) -> "Centring":
        frames = _frames(np.zeros((size, 0)))
        network = regressor(fast_key(key), 2 * data_size, (2 + len(frames)) * size, _DEPTH)
        adjustment = Adjustment(network, np.eye(data_size), frames)
        return cls(np.zeros((data_size + 1, size)), np.eye(size), np.ones(size), adjustment)

    @classmethod
    def fit(
        cls, key: Array, training: Pairs, held_out: Pairs, colouring: np.ndarray, options: Options
    ) -> "Centring | None":
        """None if the held-out pairs show it to be useless, unless `options` insist."""
        x, data = (np.asarray(each, float) for each in training)
        design = np.column_stack([data, np.ones(len(data))])
        slopes = _least_squares(design, x)
        residuals = x - design @ slopes
        variances, axes = np.linalg.eigh(residuals.T @ residuals / len(x))
        spreads = np.sqrt(np.maximum(variances, _MIN_SPREAD**2))
        directions = (axes * spreads).T @ _least_squares(x, data) @ colouring

        network_key, training_key = jax.random.split(key)
        network = cls.blank(network_key, x.shape[1], data.shape[1]).adjustment.network
        blank = Adjustment(network, colouring, _frames(directions))
        linear = jax.tree.map(
            lambda a: np.asarray(a, np.float32), cls(slopes, axes, spreads, blank)
        )
        split = [(linear._whitened(*pairs), pairs[1]) for pairs in (training, held_out)]
        budget = options.side_budget("centring", _TRAINING_BATCH)
        best = train(training_key, linear.adjustment, split[0], split[1], budget).best
        centring = eqx.tree_at(lambda each: each.adjustment, linear, best or linear.adjustment)
        return centring if options.centre or centring._helps(held_out) else None

    def encode_rows(self, x: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centred states, and the log-determinant of `decode` at each."""
        return in_batches(lambda rows: _encode(self, *rows), (x, data), _BATCH)

    def encode(self, x: Array, data: Array) -> tuple[Array, Array]:
        adjusted, log_stretch = self.adjustment.encode(self._whitened(x, data), data)
        return self.axes @ adjusted, log_stretch + jnp.log(self.spreads).sum()

    def decode(self, centred: Array, data: Array) -> Array:
        whitened = self.adjustment.decode(centred @ self.axes, data)
        return data @ self.slopes[:-1] + self.slopes[-1] + self.axes @ (self.spreads * whitened)

    def _whitened(self, x: Any, data: Any) -> Any:
        return (x - data @ self.slopes[:-1] - self.slopes[-1]) @ self.axes / self.spreads

    def _helps(self, held_out: Pairs) -> bool:
        """It must explain something, and leave no heavy tails: those make training diverge."""
        centred, log_stretch = self.encode_rows(*held_out)
        gain = np.mean(np.sum(held_out[0] ** 2 - centred**2, axis=1) / 2 - log_stretch)
        along = np.asarray(centred @ self.axes, float)
        kurtosis = np.mean(along**4, axis=0) / np.maximum(np.mean(along**2, axis=0), 1e-30) ** 2
        return bool(gain > 0 and kurtosis.max() <= _MAX_KURTOSIS)


def _least_squares(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(inputs.T @ inputs, inputs.T @ outputs, rcond=1e-9)[0]


def _stretch(x: Array, frames: Array, log_scales: Array) -> Array:
    for frame, inverse, each in zip(frames, jnp.linalg.inv(frames), log_scales, strict=True):
        x = x + (jnp.expm1(each) * (x @ inverse)) @ frame
    return x


def _frames(directions: np.ndarray) -> np.ndarray:
    """The axes, between two orthonormal frames that lie as near as can be to these columns."""
    size = len(directions)
    informed = np.eye(size)
    if directions.size:
        # Of too many columns, the most independent are kept.
        kept = qr(directions, mode="r", pivoting=True)[1][:size]
        informed = qr(polar(directions[:, np.sort(kept)])[0])[0].T
    return np.stack([informed, np.eye(size), informed])


_encode = jax.jit(jax.vmap(Centring.encode, (None, 0, 0)))
