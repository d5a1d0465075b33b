"""A model on a UM-Bridge server as NumPy functions. Its blocks of inputs and outputs are joined."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.threads import begin
from numpyro_coarea.external.umbridge_requests import Connection

_GREETING_SECONDS = 30


@dataclass(frozen=True)
class ServedModel:
    client: Any
    config: dict[str, Any]
    input_sizes: list[int]
    output_sizes: list[int]
    timeout: float | None = 3600

    @classmethod
    def at(
        cls, url: str, name: str, config: dict[str, Any], timeout: float | None
    ) -> "ServedModel":
        try:
            import umbridge
        except ImportError as error:
            raise ImportError("Install umbridge: pip install 'numpyro-coarea[umbridge]'") from error

        def greet() -> "ServedModel":
            client = umbridge.HTTPModel(url.rstrip("/"), name)
            if not client.supports_evaluate():
                raise ValueError("it does not support Evaluate")
            sizes = client.get_input_sizes(config), client.get_output_sizes(config)
            return cls(client, config, *sizes, timeout)

        try:
            return begin(greet).result(_GREETING_SECONDS)
        except Exception as error:
            raise ConstraintError(
                f"Cannot use the UM-Bridge model '{name}' at {url} ({str(error) or 'no reply'}). "
                "Check the name and the config, and that its server is running, at a URL such as "
                "http://127.0.0.1:4242."
            ) from error

    def derivatives(self) -> dict[str, Callable]:
        """Those that the server supports."""
        offers = {
            "vjp": (self.vjp, self.client.supports_gradient()),
            "jvp": (self.jvp, self.client.supports_apply_jacobian()),
        }
        return {kind: fn for kind, (fn, is_supported) in offers.items() if is_supported}

    def forward(self, x: np.ndarray) -> np.ndarray:
        blocks = self._connection.ask("Evaluate", input=self._inputs(x))
        return self._joined("Evaluate", blocks, self.output_sizes)

    def vjp(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        def fields(source: int, weights: list[float], target: int) -> dict[str, Any]:
            return {"outWrt": source, "inWrt": target, "sens": weights}

        blocks = _split(w, self.output_sizes)
        return self._product("Gradient", x, fields, blocks, self.input_sizes).reshape(x.shape)

    def jvp(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        def fields(source: int, move: list[float], target: int) -> dict[str, Any]:
            return {"outWrt": target, "inWrt": source, "vec": move}

        blocks = _split(v, self.input_sizes)
        return self._product("ApplyJacobian", x, fields, blocks, self.output_sizes)

    @cached_property
    def _connection(self) -> Connection:
        return Connection(self.client.url, self.client.name, self.config, self.timeout)

    def _inputs(self, x: np.ndarray) -> list[list[float]]:
        if x.size != sum(self.input_sizes):
            raise ConstraintError(
                f"The UM-Bridge model '{self.client.name}' takes {sum(self.input_sizes)} numbers, "
                f"in blocks of {self.input_sizes}, but was given shape {x.shape}."
            )
        return _split(x, self.input_sizes)

    def _product(
        self, route: str, x: np.ndarray, fields: Callable, blocks: list[list], sizes: list[int]
    ) -> np.ndarray:
        totals, inputs = [np.zeros(size) for size in sizes], self._inputs(x)
        for source, block in enumerate(blocks):
            for target, total in enumerate(totals if any(block) else []):
                part = self._connection.ask(route, input=inputs, **fields(source, block, target))
                total += self._joined(route, [part], [len(total)])
        return np.concatenate(totals)

    def _joined(self, route: str, blocks: Any, sizes: list[int]) -> np.ndarray:
        """A reply of another shape says nothing of the point, so it must not be a rejection."""
        try:
            pairs = zip(blocks, sizes, strict=True)
            return np.concatenate([np.array(block, float).reshape(size) for block, size in pairs])
        except (TypeError, ValueError) as error:
            raise ConstraintError(
                f"The UM-Bridge model '{self.client.name}': {route} must return numbers in blocks "
                f"of {sizes}, but returned {str(blocks)[:200]}. Fix the server's model."
            ) from error


def _split(values: np.ndarray, sizes: list[int]) -> list[list[float]]:
    return [part.tolist() for part in np.split(values.ravel(), np.cumsum(sizes)[:-1])]
