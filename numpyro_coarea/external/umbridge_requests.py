"""Requests to a UM-Bridge server, and whether a failed one is the point's fault or the server's.

UM-Bridge's own client hides the status and the headers of a reply, which tell the two apart.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.workers import SolverFailed

_MISUSES = ("InvalidInput", "InvalidOutput", "ModelNotFound", "UnsupportedFeature")
_LOST_JOB = "failed with error type"  # as the load balancer says that it cannot reach its job
_NOT_FINITE = re.compile(r"-?\b(nan|inf)\b")  # as the Python server prints them


@dataclass
class Connection:
    url: str
    name: str
    config: dict[str, Any]
    timeout: float | None
    control: tuple[str, dict[str, Any]] | None = None  # the latest request that was answered

    def ask(self, route: str, **fields: Any) -> Any:
        """Raises `SolverFailed` if the model fails at this point, and `OSError` if it is lost.

        A 500 may be either. It is the point's only if it comes again at once, as one bad server
        among several would not, and again after a control has shown that there is no outage.
        """
        for _ in range(2):
            with suppress(SolverFailed):
                return self._answer(route, fields)
        try:
            self._post(*self.control or ("InputSizes", {}))
        except SolverFailed as error:
            raise ConnectionError(f"{error}, even to what it had answered before") from error
        return self._answer(route, fields)

    def _answer(self, route: str, fields: dict[str, Any]) -> Any:
        output = self._post(route, fields)
        self.control = route, fields
        return output

    def _post(self, route: str, fields: dict[str, Any]) -> Any:
        import requests  # it comes with the extra

        body = {"name": self.name, "config": self.config, **fields}
        reply = requests.post(f"{self.url}/{route}", json=body, timeout=self.timeout)
        status, text = reply.status_code, reply.content.decode(errors="replace")
        match _parsed(text):
            case {"output": answer} | {"inputSizes": answer} if status == 200:
                return answer
            case {"error": {"type": kind, "message": cause}} if kind in _MISUSES:
                raise ConstraintError(f"The UM-Bridge model '{self.name}': {kind}: {cause}")
        cause = " ".join([*reply.headers.get("EXCEPTION_WHAT", "").split(), *text.split()])
        is_of_model = status == 500 and _LOST_JOB not in cause
        error = SolverFailed if is_of_model else ConnectionError
        raise error(f"the server replied {status} {cause[:200]!r}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(_NOT_FINITE.sub("NaN", text))
    except ValueError:
        return None
