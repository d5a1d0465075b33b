"""Many draws at once, between dicts of sites and rows of NumPyro's unconstrained coordinates."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numpyro_coarea._util.batching import map_rows
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.table import SiteTable
from numpyro_coarea.model.traces import require_no_inequality, unconstrained


class FlatModel:
    def __init__(self, model: Callable, args: tuple, kwargs: dict | None) -> None:
        self.model = BoundModel.of(model, args, kwargs).as_sampled()
        self.trace = self.model.first_trace()
        require_no_inequality(self.trace, "this method", "Use CoCoS or CoCoSMC")
        self.table = SiteTable.of(self.trace)
        # Of the latent sites' values, which a simplex makes larger than the flat vector.
        self.shapes = {s.name: np.shape(self.trace[s.name]["value"]) for s in self.table.latents}

    def latents(self, samples: Mapping[str, Any]) -> dict[str, Any]:
        """The draws of the latent sites alone."""
        names = list(self.shapes)
        if not isinstance(samples, Mapping) or not set(names) <= set(samples):
            raise ConstraintError(
                f"The draws must be a dict with the latent sites {names}, as from `get_samples()`."
            )
        return {name: np.asarray(samples[name]) for name in names}

    def flatten(self, samples: Mapping[str, Any]) -> np.ndarray:
        latents, model = self.latents(samples), self.model
        if (found := {name: values.shape[1:] for name, values in latents.items()}) != self.shapes:
            raise ConstraintError(
                f"One draw has the shapes {found}, but the model's sites have {self.shapes}. The "
                "first axis counts the draws, so do not group them by chain."
            )
        return map_rows(lambda x: self.table.flatten(unconstrained(model.trace_with(x))), latents)

    def unflatten(self, points: Any) -> dict[str, np.ndarray]:
        """Draws as `get_samples()` gives them, deterministic sites included."""
        return map_rows(lambda point: self.model.constrain(self.table.unflatten(point)), points)
