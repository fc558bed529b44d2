"""Seeded traces, as lists of block ids."""

import heapq
import itertools
import json
import random

from kvconnector.cli.replay import caches, runs


def chat(requests, seed=0, first_id=1):
    """Most prompts never come back. A conversation that has come back goes on, after a while."""
    chooser, fresh, due, trace = random.Random(seed), itertools.count(first_id), [], []
    for now in range(requests):
        if due and due[0][0] <= now:
            ids, goes_on = [*heapq.heappop(due)[1], *itertools.islice(fresh, chooser.randint(0, 2))], 0.85
        else:
            ids, goes_on = [0, *itertools.islice(fresh, chooser.randint(1, 20))], 0.1
        if chooser.random() < goes_on:
            heapq.heappush(due, (now + chooser.randint(20, 50), ids))
        trace.append(ids)
    return trace


def documents(requests, seed=0):
    """Questions about documents, a few of which are popular."""
    chooser, fresh = random.Random(seed), itertools.count(1)
    texts = [list(itertools.islice(fresh, chooser.randint(3, 20))) for _ in range(400)]
    picks = chooser.choices(texts, [1 / place for place in range(1, 401)], k=requests)
    return [[*text, *itertools.islice(fresh, chooser.randint(1, 4))] for text in picks]


def recent(requests, seed=0, first_id=1):
    """LRU's best case: the more recent a chain, the likelier it is next."""
    chooser, fresh, stack, trace = random.Random(seed), itertools.count(first_id), [], []
    for _ in range(requests):
        depth = int(chooser.expovariate(1 / 15))
        old = depth < len(stack) and chooser.random() < 0.7
        stack.insert(
            0, [*stack.pop(depth), next(fresh)] if old else list(itertools.islice(fresh, chooser.randint(2, 20)))
        )
        trace.append(stack[0])
    return trace


def chains(trace):
    return [[block.to_bytes(8, "little") for block in ids] for ids in trace]


def hit_rate(trace, policy, capacity):
    named = chains(trace)
    return runs.hit_rate(named, caches.make(policy, capacity, named, 16), lambda _: None)


def as_lines(trace, block_tokens=512):
    requests = ({"timestamp": 0, "input_length": len(ids) * block_tokens, "hash_ids": ids} for ids in trace)
    return "".join(f"{json.dumps(request)}\n" for request in requests)
