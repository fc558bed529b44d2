"""Shows a backend only encrypted blocks under keyed names, so that no backend needs code for that."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kvconnector.backend import checksum
from kvconnector.backend.encryption import OVERHEAD, Key, scope_under
from kvconnector.backend.request import Integers, Request
from kvconnector.base.buffers import Buffers, address_of
from kvconnector.base.lazy import cached_property
from kvconnector.memory.kernel import bytes_at

_PLAIN_BYTES = 8 << 20  # at a time, for one thread
_plain = Buffers(32 * _PLAIN_BYTES)


def serve(keys: Sequence[Key], call: Callable[[Request], None], request: Request) -> None:
    """Pass `request` to `call` under the first key and, unless it is a save, what is left of it under the others."""
    job, under = request._job, partial(_EncryptedRequest, request)
    if request._verb == "remove":
        for each in [under(key) for key in keys]:  # all at once, while every place is still pending
            call(each)
        return
    if request._verb == "save" or len(keys) == 1:
        call(under(keys[0]))
        return
    fruitless = 0
    while True:  # a chain may change keys any number of times
        for key in keys:
            if fruitless == len(keys) or not (asked := under(key)).wanted:
                return
            pending = job.pending()
            call(asked)
            fruitless = fruitless + 1 if job.pending() == pending else 1


class _EncryptedRequest(Request):
    """The pending part of `plain`, as one key stores it. The results go to the same job."""

    def __init__(self, plain: Request, key: Key) -> None:
        job = plain._job
        super().__init__(plain._verb, job, plain._gate, plain._mover, plain._tier, plain.transient, plain._allowed)
        self._follows, self._key = plain._follows, key
        self._scope, self._keys = scope_under(job.scope, key.id), key.names(job.keys)

    @cached_property
    def parent(self) -> bytes | None:
        parent = self._job.prefix._parent
        return parent and self._key.name(self._job.scope.stored_keys([parent])[0])

    @property
    def token_ids(self) -> None:
        return None

    @property
    def prompt_key(self) -> bytes | None:
        return (plain := super().prompt_key) and self._key.name(plain)

    def gather(self, places: Integers, addresses: Integers) -> list[int]:
        size, checksums = self._job.scope.layout.block_bytes, []
        for some, targets in self._batches(places, addresses):
            with _plain.lend(len(some) * size, self._seconds()) as plain:
                inner = super().gather(some, range(base := address_of(plain), base + len(plain), size))
                for at, (place, target) in enumerate(zip(some, targets, strict=True)):
                    name, sealed = self._keys[place], bytes_at(target, size + OVERHEAD).data
                    self._key.seal(name, plain[at * size : (at + 1) * size], inner[at], sealed)
                    checksums.append(checksum(name, sealed))
        return checksums

    def scatter(self, places: Integers, addresses: Integers, checksums: Integers) -> list[bool]:
        """The store's `checksums` are not needed: anyone could forge them, and the tags cover the same bytes."""
        size, verdicts = self._job.scope.layout.block_bytes, dict[int, bool]()
        for some, sources in self._batches(places, addresses):
            with _plain.lend(len(some) * size, self._seconds()) as plain:
                opened: dict[int, int] = {}
                for place, source in zip(some, sources, strict=True):
                    block = plain[len(opened) * size : (len(opened) + 1) * size]
                    inner = self._key.open(self._keys[place], bytes_at(source, size + OVERHEAD).data, block)
                    opened |= {} if inner is None else {place: inner}
                if opened:
                    blocks = range(base := address_of(plain), base + len(opened) * size, size)
                    verdicts |= zip(opened, super().scatter(list(opened), blocks, list(opened.values())), strict=True)
        return [verdicts.get(int(place), False) for place in places]

    def _batches(self, chosen: Integers, addresses: Integers) -> list[tuple[list[int], list[int]]]:
        selection = self._select(chosen)[0]
        if len(addresses) != len(selection):
            raise ValueError(f"{len(addresses)} addresses were given for {len(selection)} blocks")
        listed, at = np.array(selection).tolist(), np.array(addresses).tolist()
        step = max(1, _PLAIN_BYTES // self._job.scope.layout.block_bytes)
        return [(listed[first : first + step], at[first : first + step]) for first in range(0, len(listed), step)]
