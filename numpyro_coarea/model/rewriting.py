"""Handlers that change some of a model's sites, and add sites of their own once it has run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from numpyro_coarea.model.sites import TAG, Exact, unwrap


class Rewriting(Messenger, ABC):
    @abstractmethod
    def add_sites(self) -> None:
        """Called outside the handler, so that it does not meet them."""

    @classmethod
    def around(cls, fn: Callable, *options: Any) -> Callable:
        """Each run gets a handler of its own, which gathers that run's values."""

        def model(*args: Any, **kwargs: Any) -> Any:
            with (handler := cls(*options)):
                result = fn(*args, **kwargs)
            handler.add_sites()
            return result

        return model


def add_rows(name: str, fn: dist.Distribution) -> None:
    """A hard site whose value must be zero, or an inequality."""
    fill = np.zeros if isinstance(unwrap(fn)[0], Exact) else np.ones
    numpyro.sample(name, fn, obs=fill(fn.shape()), infer={TAG: True})
