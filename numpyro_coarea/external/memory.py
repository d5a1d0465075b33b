"""A solver's latest answers, so that it is not asked the same thing twice."""

import hashlib
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

_MAX_BYTES = 2**27
_OVERHEAD = 300  # bytes of an entry, beside its numbers
_RECENT = 256  # requests


class _Entry(NamedTuple):
    answer: Any
    used: int


class Memory:
    """The answer that has gone unused for longest is the first to be dropped."""

    def __init__(self) -> None:
        self.num_requests = 0
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._size = 0

    def recall(self, key: bytes) -> Any:
        if key not in self._entries:
            return None
        answer = self._entries.pop(key).answer
        self._entries[key] = _Entry(answer, self.num_requests)
        return answer

    def is_old(self, key: bytes) -> bool:
        return key in self._entries and self.num_requests - self._entries[key].used > _RECENT

    def age(self) -> None:
        """All that it holds counts as old."""
        self.num_requests += _RECENT + 1

    def keep(self, key: bytes, answer: Any) -> None:
        if key not in self._entries:
            self._entries[key] = _Entry(answer, self.num_requests)
            self._size += _bytes_of(answer)
        while self._size > _MAX_BYTES:
            self._size -= _bytes_of(self._entries.popitem(last=False)[1].answer)


def key_of(kind: str, arguments: tuple[np.ndarray, ...]) -> bytes:
    digest = hashlib.blake2b(f"{kind}{arguments[0].shape}".encode(), digest_size=16)
    for argument in arguments:
        digest.update(argument.tobytes())
    return digest.digest()


def is_sparse(answer: Any) -> bool:
    return hasattr(answer, "tocsr") and answer.ndim == 2


def _bytes_of(answer: Any) -> int:
    return _OVERHEAD + (16 * answer.nnz if is_sparse(answer) else answer.nbytes)
