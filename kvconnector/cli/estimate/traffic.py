"""Joins the samples of all scopes into one sequence of requests, in which an engine's shards count as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvconnector.backend import Scope
from kvconnector.base.pages import whole_pages
from kvconnector.recording import sample
from kvconnector.recording.sample import SampledRequest

BLOCKS = (
    0,
    *((before + after + 1) / 2 for before, after in pairwise((*sample.CHECKPOINTS, sample.CHECKPOINTS[-1] + 1))),
)
"""The length that a chain with so many checkpoints is taken to have: the mean of the lengths that it can have."""

_MOST_REQUESTS = 1 << 14
_MOST_KEYS = 400_000
_COMPARED_BYTES = 64 << 10


@dataclass(eq=False)
class Stream:
    """The requests of one model and layout. `block_bytes` is the sum over all the scopes that serve them."""

    block_tokens: int
    block_bytes: int


@dataclass(frozen=True)
class Traffic:
    """Requests in their order. The first `warm_up` only fill the cache, as it was not empty when they came."""

    requests: list[tuple[Stream, SampledRequest]]
    warm_up: int

    @classmethod
    def of(cls, samples: Mapping[Scope, Sequence[bytes]]) -> "Traffic":
        """Return the latest requests in `samples`, which has the contents of each scope's files, oldest first."""
        requests, since = [], 0.0
        for stream, files in _streams(samples).items():
            own = sample.requests(b"".join(files))
            requests += [(stream, request) for request in own if request.keys]
            if own and len(files) > 1:  # before that, this stream's requests may have been dropped
                since = max(since, own[0].time)
        requests.sort(key=lambda item: item[1].time, reverse=True)
        kept, keys = [], 0
        for stream, request in requests[:_MOST_REQUESTS]:
            if request.time < since or (keys := keys + len(request.keys)) > _MOST_KEYS:
                break
            kept.append((stream, request))
        return cls(kept[::-1], len(kept) // 3 if since or len(kept) < len(requests) else 0)


def _streams(samples: Mapping[Scope, Sequence[bytes]]) -> dict[Stream, Sequence[bytes]]:
    """Return each stream's files. Scopes of one model that have mostly the same latest prompts are one engine's."""
    by_model: dict[object, dict[Stream, set[int]]] = {}
    found = {}
    for scope, files in sorted(samples.items(), key=lambda item: (-sum(map(len, item[1])), item[0].digest)):
        prompts = {request.prompt for request in sample.requests(b"".join(files)[-_COMPARED_BYTES:])}
        tokens, size = scope.layout.block_size, whole_pages(scope.layout.block_bytes)
        streams = by_model.setdefault((scope.namespace, scope.model, scope.weights_version), {})
        if same := next((each for each, its in streams.items() if 2 * len(prompts & its) > len(prompts)), None):
            same.block_bytes += size * same.block_tokens // tokens
        elif prompts:
            stream = Stream(tokens, size)
            streams[stream], found[stream] = prompts, files
    return found
