"""The shape of a flow's network as plain data, from which training and loading both build it."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_coarea._util.batching import fast_key
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.networks.grid import FourierModes, GridTransform, PODModes
from numpyro_coarea.flows.networks.layers import Network, num_time_features
from numpyro_coarea.flows.networks.mlp import GatedMLP
from numpyro_coarea.flows.networks.normalisers import Normaliser
from numpyro_coarea.flows.networks.objectives import OBJECTIVES, EncodeDecodeMeanFlow, Objective
from numpyro_coarea.flows.networks.operators import NeuralOperator
from numpyro_coarea.flows.networks.subspace import Subspace
from numpyro_coarea.flows.networks.unet import UNet
from numpyro_coarea.flows.variables.fields import Fields

_OPERATOR_WIDTH = 16
_MAX_DEFAULT_WIDTH = 512
_FOURIER_MODES = 12  # along each axis
_POD_MODES = 64


@dataclass(frozen=True)
class Architecture:
    """`size` and `data_size` are those of the normalised state and data."""

    objective: str
    backbone: str
    fields: Fields
    is_white: bool
    is_centred: bool
    size: int
    data_size: int
    width: int
    depth: int
    num_modes: int

    @classmethod
    def of(cls, options: Options, size: int, data_size: int, is_centred: bool) -> "Architecture":
        width = min(max(64, min(2 * size, 128), size, data_size), _MAX_DEFAULT_WIDTH)
        num_modes = min(_POD_MODES, size) if options.backbone == "podno" else _FOURIER_MODES
        return cls(
            *(options.objective, options.backbone, options.fields, options.is_white),
            *(is_centred, size, data_size),
            width=int(options.width or (width if options.backbone == "mlp" else _OPERATOR_WIDTH)),
            depth=int(options.depth),
            num_modes=int(options.num_modes or num_modes),
        )

    @property
    def is_tied_to_grid(self) -> bool:
        return self.is_white or self.backbone in ("podno", "unet")

    def build(
        self, key: Array, latents: Normaliser, subspace: Subspace | None, states: Any = None
    ) -> Objective:
        """An untrained objective. Without training `states`, principal components are zero."""
        kind, metric = OBJECTIVES[self.objective], np.ones(self.size)
        transform = modes = None
        if self.backbone != "mlp":
            transform = GridTransform(self.fields[0][1], subspace, self.is_white)
            modes, metric = self._modes(transform, states), transform.variances()
        encoding = []
        if kind is EncodeDecodeMeanFlow:
            encoding, metric = [latents.centre, latents.scale], metric * latents.scale**2
        weights, *units = (
            jnp.asarray(each, jnp.float32) for each in (metric / metric.mean(), *encoding)
        )
        # An operator that is not centred is the published one, with nothing known in advance.
        has_drift = self.backbone == "mlp" or self.is_centred
        return kind(_network(key, self, transform, modes), weights, has_drift, *units)

    def _modes(self, transform: GridTransform, states: Any) -> FourierModes | PODModes:
        if self.backbone != "podno":
            return FourierModes(transform.field, self.num_modes)
        if states is None:
            return PODModes(np.zeros((*transform.field.grid.shape, self.num_modes), np.float32))
        return PODModes.fit(transform, states, self.num_modes)


@eqx.filter_jit
def _network(key: Array, shape: Architecture, transform: Any, modes: Any) -> Network:
    context_size = shape.data_size + num_time_features(OBJECTIVES[shape.objective].num_times)
    key, sizes = fast_key(key), (shape.width, shape.depth)
    if shape.backbone == "mlp":
        return GatedMLP(key, shape.size, context_size, shape.size, *sizes)
    kind = UNet if shape.backbone == "unet" else NeuralOperator
    return kind(key, transform, modes, context_size, *sizes)
