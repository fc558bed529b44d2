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


def random_returns(requests, seed=0, first_id=1, open_chats=40):
    """Each request continues one of the open conversations, chosen at random, and a tenth of them then end."""
    chooser, fresh, trace = random.Random(seed), itertools.count(first_id), []
    chats = [[] for _ in range(open_chats)]
    for _ in range(requests):
        ids = chats[chosen := chooser.randrange(open_chats)]
        trace.append([*ids, *itertools.islice(fresh, chooser.randint(1, 2) if ids else chooser.randint(2, 20))])
        chats[chosen] = trace[-1] if chooser.random() < 0.9 else []
    return trace


def agents(requests, seed=0, first_id=1):
    """Ten agents call tools, each at a pace of its own. An answer's last block is not in the next prompt."""
    chooser, fresh, trace = random.Random(seed), itertools.count(first_id), []
    due = [(chooser.random(), 0, []) for _ in range(10)]
    for _ in range(requests):
        now, pace, ids = heapq.heappop(due)
        if not ids or chooser.random() < 0.03:
            pace, ids = chooser.choice([1, 2, 8]), list(itertools.islice(fresh, chooser.randint(20, 40)))
        trace.append([*ids[:-1], *itertools.islice(fresh, 2)])
        heapq.heappush(due, (now + pace * chooser.lognormvariate(0, 0.3), pace, trace[-1]))
    return trace


def loop(requests, first_id=1, prompts=20):
    """The same prompts of ten blocks, again and again in one order."""
    return [list(range(start := first_id + now % prompts * 10, start + 10)) for now in range(requests)]


def scan(requests, first_id=1):
    """Prompts of ten blocks, of which none comes back."""
    return loop(requests, first_id, requests)


def twice(requests, first_id=1, after=8):
    """Each prompt is asked once more, soon after, and never again: the more often used, the less worth keeping."""
    prompts = scan(requests // 2 + after, first_id)
    return [ids for pair in zip(prompts[after:], prompts, strict=False) for ids in pair]


def late_forks(requests, seed=0):
    """Questions about the last few documents, where a document ends far from any power of two."""
    chooser, fresh, texts, trace = random.Random(seed), itertools.count(1), [], []
    for _ in range(requests):
        if len(texts) < 8 or chooser.random() < 0.3:
            texts.append(list(itertools.islice(fresh, chooser.randint(22, 30))))
        trace.append([*chooser.choice(texts[-8:]), next(fresh)])
    return trace


def alternating(requests, period, *workloads):
    """Traffic that changes to the next of `workloads`, with new blocks, after every `period` requests."""
    phases = zip(range(requests // period), itertools.cycle(workloads))
    return [ids for phase, workload in phases for ids in workload(period, first_id=1 + phase * 10**6)]


def adversary(requests, capacity, period):
    """Behaves like `chat`, but every `period` requests asks for all that LRU holds and the default policy lacks."""
    ours, lru = (caches.make(policy, capacity, [], 16) for policy in ("default", "lru"))
    trace, bait = [], iter(chat(requests))

    def send(ids):
        trace.append(ids)
        for cache in (ours, lru):
            runs.hit_rate(chains([ids]), cache, lambda _: None)

    while len(trace) < requests:
        send(next(bait))
        if len(trace) % period == 0:
            for ids in trace[-60:]:
                (chain,) = chains([ids])
                if (held := runs.leading(chain, lru)) > runs.leading(chain, ours):
                    send(ids[:held])
    return trace
