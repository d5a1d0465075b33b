"""A model on a UM-Bridge server as NumPy functions. Its blocks of inputs and outputs are joined."""

import json
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.threads import within
from numpyro_coarea.external.workers import SolverFailed

_GREETING_SECONDS = 30


@dataclass(frozen=True)
class ServedModel:
    client: Any
    config: dict[str, Any]
    input_sizes: list[int]
    output_sizes: list[int]

    @classmethod
    def at(cls, url: str, name: str, config: dict[str, Any]) -> "ServedModel":
        try:
            import umbridge
        except ImportError as error:
            raise ImportError("Install umbridge: pip install 'numpyro-coarea[umbridge]'") from error

        def greet() -> "ServedModel":
            client = umbridge.HTTPModel(url.rstrip("/"), name)
            if not client.supports_evaluate():
                raise ValueError("it does not support Evaluate")
            sizes = client.get_input_sizes(config), client.get_output_sizes(config)
            return cls(client, config, *sizes)

        try:
            return within(_GREETING_SECONDS, greet)
        except Exception as error:
            raise ConstraintError(
                f"Cannot use the UM-Bridge model '{name}' at {url} ({error}). Check the name and "
                "the config, and that its server is running, at a URL such as http://127.0.0.1:4242."
            ) from error

    def derivatives(self) -> dict[str, Callable]:
        """Those that the server supports."""
        offers = {
            "vjp": (self.vjp, self.client.supports_gradient()),
            "jvp": (self.jvp, self.client.supports_apply_jacobian()),
        }
        return {kind: fn for kind, (fn, is_supported) in offers.items() if is_supported}

    def forward(self, x: np.ndarray) -> np.ndarray:
        blocks = self._request(self.client, self._inputs(x))
        return np.concatenate([np.array(block, float) for block in blocks])

    def vjp(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        def part(source: int, weights: list[float], target: int) -> list[float]:
            return self._request(self.client.gradient, source, target, self._inputs(x), weights)

        return _by_blocks(part, _split(w, self.output_sizes), self.input_sizes).reshape(x.shape)

    def jvp(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        def part(source: int, move: list[float], target: int) -> list[float]:
            return self._request(self.client.apply_jacobian, target, source, self._inputs(x), move)

        return _by_blocks(part, _split(v, self.input_sizes), self.output_sizes)

    def _inputs(self, x: np.ndarray) -> list[list[float]]:
        if x.size != sum(self.input_sizes):
            raise ConstraintError(
                f"The UM-Bridge model '{self.client.name}' takes {sum(self.input_sizes)} numbers, "
                f"in blocks of {self.input_sizes}, but was given shape {x.shape}."
            )
        return _split(x, self.input_sizes)

    def _request(self, method: Callable, *arguments: Any) -> Any:
        try:
            return method(*arguments, self.config)
        except json.JSONDecodeError as error:
            text = " ".join(error.doc.split())[:200]
            status = _status_of(error)
            if status != 500 and not text.startswith('{"output"'):  # as from a gateway
                raise ConnectionError(f"the server replied {text or status!r}") from error
            self.client.get_input_sizes(self.config)  # one that is going down raises here
            if text.startswith("{"):
                raise SolverFailed("the server returned NaN or infinity") from error
            raise SolverFailed(f"the server replied {text!r}; its log has the cause") from error
        except OSError:
            raise
        except Exception as error:  # the protocol's own errors, which no other point would escape
            raise ConstraintError(f"The UM-Bridge model '{self.client.name}': {error}") from error


def _status_of(error: Exception) -> int | None:
    """The client hides the reply, which only the frame that failed to read it still holds."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next(filter(None, (getattr(each, "status_code", None) for each in owners)), None)


def _split(values: np.ndarray, sizes: list[int]) -> list[list[float]]:
    return [part.tolist() for part in np.split(values.ravel(), np.cumsum(sizes)[:-1])]


def _by_blocks(part: Callable, blocks: list[list[float]], sizes: list[int]) -> np.ndarray:
    totals = [np.zeros(size) for size in sizes]
    for source, block in enumerate(blocks):
        for target, total in enumerate(totals if any(block) else []):
            total += np.array(part(source, block, target), float)
    return np.concatenate(totals)
