"""NumPyro's `scan(reverse=True)`, whose sites are recorded in one order and given in the other.

A trace, and so a draw, holds such a site by the steps' places. But a value that is substituted,
and so the site's coordinates, goes by the order in which the steps run.
"""

from collections.abc import Callable
from typing import Any

from numpyro.primitives import Messenger

_REVERSED = "_coarea_reversed"


class noting_reversal(Messenger):
    """It marks the sites of such a loop, and says whether one is running."""

    is_inside = False

    def process_message(self, msg: dict[str, Any]) -> None:
        is_scan = msg["type"] == "control_flow" and msg["fn"].__name__ == "scan_wrapper"
        if is_scan and msg["args"][4]:
            msg["fn"] = self._marking(msg["fn"])

    def _marking(self, scan: Callable) -> Callable:
        def scan_wrapper(*args: Any, **kwargs: Any) -> Any:
            self.is_inside = True
            carry, (sites, results) = scan(*args, **kwargs)
            self.is_inside = False
            for site in sites.trace.values():
                site[_REVERSED] = True
            return carry, (sites, results)

        return scan_wrapper


def in_running_order(site: dict[str, Any], values: Any) -> Any:
    """`values` have the site's first axis."""
    return values[::-1] if _REVERSED in site else values
