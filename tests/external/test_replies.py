"""Which replies of a server, a load balancer or a gateway mean a rejection, and which a loss."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, repeat

import jax
import numpy as np
import pytest

from numpyro_coarea import ConstraintError
from numpyro_coarea.external import ExternalModel, workers

GREETINGS = {
    "/Info": {"protocolVersion": 1.0, "models": ["forward"]},
    "/ModelInfo": {"support": {"Evaluate": True, "Gradient": True}},
    "/InputSizes": {"inputSizes": [2]},
    "/OutputSizes": {"outputSizes": [2]},
}
# A status, a body, and the header in which the C++ servers give their exception.
BARE = 500, "", None
LOST = [
    (500, "", "POST Evaluate failed with error type 'Read'"),
    (500, "", "GET Info failed with error type 'Connection'"),
    (502, '{"message": "Bad Gateway"}', None),
    (503, '{"error": {"type": "Unavailable", "message": "no healthy upstream"}}', None),
    (503, '{"error": "draining"}', None),
    (504, "", None),
    (429, "<h1>Too Many Requests</h1>", None),
    (200, '{"output": [[1.0, 2', None),
    (200, "<html>Sign in</html>", None),
]
FAILED = [
    BARE,
    (500, "500 Internal Server Error\n\nServer got itself in trouble", None),
    (500, '{"detail": "diverged"}', None),
    (500, "", "Newton did not converge"),
    *((200, f'{{"output": [[1.0, {x}]] }}', None) for x in ("nan", "-inf", "null", "NaN")),
]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(workers, "_FIRST_PAUSE", 0)


@contextmanager
def served(fault, **options):
    """A model that doubles its input, unless `fault(x)` gives another reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, json.dumps(GREETINGS[self.path]), None)

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path in GREETINGS:
                return self.do_GET()
            (x,) = asked["input"]
            output = [2 * w for w in asked["sens"]] if "sens" in asked else [[2 * a for a in x]]
            return self.reply(*fault(x) or (200, json.dumps({"output": output}), None))

        def reply(self, status, body, exception):
            self.send_response(status)
            if exception:
                self.send_header("EXCEPTION_WHAT", exception)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield ExternalModel.from_umbridge(f"http://127.0.0.1:{server.server_port}", **options)
        finally:
            server.shutdown()


def in_turn(replies):
    replies = iter(replies)
    return lambda x: next(replies, None)


@pytest.mark.parametrize("reply", LOST, ids=str)
def test_a_lost_job_is_sent_again_and_is_never_a_rejection(reply):
    with served(in_turn([*repeat(reply, 6), None, reply])) as solver:
        with pytest.raises(ConstraintError, match=f"no answer, after 3 retries.*{reply[0]}"):
            solver([1.0, 2.0])
        assert jax.grad(lambda x: solver(x).prod())(np.array([1.0, 2.0])).tolist() == [8, 4]
        assert solver.calls.failures == 0


@pytest.mark.parametrize("reply", FAILED, ids=str)
def test_a_failure_at_a_point_is_a_rejection(reply):
    with served(lambda x: x[0] < 0 and reply) as solver:
        found = jax.vmap(solver)(np.array([[-1.0, 0], [1, 2], [-2, 0]]))
        np.testing.assert_array_equal(found, [[np.nan] * 2, [2, 4], [np.nan] * 2])
        assert solver.calls.rejections == 2
        assert (reply[2] or "") in solver.calls.first_failure


@pytest.mark.parametrize(
    "replies",
    [cycle([None, BARE]), *([None, *repeat(BARE, count)] for count in (2, 3, 7))],
    ids=["one bad server of two", "2 in a row", "3 in a row", "7 in a row"],
)
def test_a_500_that_is_not_of_the_point_is_no_rejection(replies):
    with served(in_turn(replies)) as solver:
        points = np.arange(8.0).reshape(4, 2)
        np.testing.assert_array_equal(jax.vmap(solver)(points), 2 * points)


def test_a_server_that_has_broken_stops_the_run():
    with served(in_turn([None, *repeat(BARE, 99)])) as solver:
        solver([1.0, 2.0])
        with pytest.raises(ConstraintError, match="even to what it had answered before"):
            solver([3.0, 4.0])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, '{"error": {"type": "InvalidOutput", "message": "short"}}', None), "Output: short"),
        ((200, '{"output": [1.0]}', None), r"Gradient must return numbers in blocks of \[2\]"),
    ],
)
def test_a_breach_of_the_protocol_is_named(reply, message):
    with served(in_turn([None, reply])) as solver, pytest.raises(ConstraintError, match=message):
        jax.jacrev(solver)(np.ones(2))


def test_a_request_that_hangs_is_sent_again():
    release = threading.Event()
    stalls = iter([release.wait])
    with served(lambda x: next(stalls, bool)() and None, timeout=0.3) as solver:
        assert solver([1.0, 2.0]).tolist() == [2, 4]
        release.set()
