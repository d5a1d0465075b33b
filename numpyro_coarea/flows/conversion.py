"""A flow's draws for ArviZ."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_coarea.flows.checks import require_dict

if TYPE_CHECKING:
    from xarray import Dataset


def to_arviz(samples: Mapping[str, Any]) -> "Dataset":
    """Independent draws as ArviZ's posterior group, with one chain."""
    import arviz as az

    require_dict("samples", samples)
    return az.dict_to_dataset({name: np.asarray(values)[None] for name, values in samples.items()})
