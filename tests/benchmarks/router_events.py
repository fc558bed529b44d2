"""What KV events add to a host's bookkeeping: 8 shards, prompts of 32,768 tokens, DRAM and disk.

One process plays all ranks and the scheduler, so its CPU time has the journal's writers, the watch and the write-back.
Rounds with and without a watch take turns, each on a new store.
"""

import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

import kvconnector as kvc
from kvconnector.cli.bench.host import _BLOCKS, _GENERATED, _SETTLE_SECONDS, _SHARDS, _TABLE, _cache, _prompt
from kvconnector.cli.bench.rig import MODEL, require_complete, scratch

CACHES = [_cache(shard) for shard in range(_SHARDS)]
PROMPT, ABSENT = _prompt(0), _prompt(1)
GROWN = [_prompt(0, generated=count + 1) for count in range(_GENERATED)]


def play(is_watched, seconds):
    announced = []

    @contextmanager
    def timed(name, settle=_SETTLE_SECONDS):
        began = time.process_time()
        yield
        time.sleep(settle)
        seconds[name][is_watched].append(time.process_time() - began)

    with (
        scratch(dram_size=1 << 30, disk_size=2 << 30) as settings,
        kvc.connect(MODEL, CACHES[0], **settings) as first,
        kvc.connect(MODEL, [cache.layout for cache in CACHES], **settings) as scheduler,
    ):
        ranks, watch = list(map(first.with_cache, CACHES)), is_watched and scheduler.watch(announced.extend)

        def follow(prefix):
            if watch:
                watch.follow(prefix, prefix.keys, lambda *_: None)

        follow(_prompt(2, 4))  # so that the journal is on
        time.sleep(_SETTLE_SECONDS)
        with timed("Save on 8 ranks", 2 * _SETTLE_SECONDS):
            follow(PROMPT)
            for rank in ranks:
                require_complete(rank.save(PROMPT, _TABLE))
        with timed("Load on 8 ranks"):
            follow(PROMPT)
            for rank in ranks:
                require_complete(rank.load(PROMPT, _TABLE))
        with timed(f"{_GENERATED} generated blocks on 8 ranks"):
            for start, longer in enumerate(GROWN, _BLOCKS):
                for rank in ranks:
                    require_complete(rank.save(longer, _TABLE, start))
                time.sleep(0.02)
            follow(GROWN[-1])
        for name, prefix, blocks in ("20 lookups that hit", PROMPT, _BLOCKS), ("20 lookups that miss", ABSENT, 0):
            with timed(name, 0):
                assert [scheduler.lookup(prefix) for _ in range(20)] == [blocks] * 20
        with timed("Prefetch of what is in DRAM"):
            queued = scheduler.prefetch(PROMPT)
            time.sleep(_SETTLE_SECONDS)
            queued.withdraw()
        in_dram = sum(len(change.names) for change in announced if change.tier == "dram")
        assert in_dram == is_watched * (_BLOCKS + _GENERATED)


def main(rounds=7):
    seconds = defaultdict(lambda: {False: [], True: []})
    for number in range(2 * int(rounds)):
        play(number % 4 in (1, 2), seconds)
    print("| Work | CPU time without events, ms | With events, ms | Ratio |\n|---|---|---|---|")
    for name, runs in seconds.items():
        off, on = (1000 * statistics.median(runs[is_watched]) for is_watched in (False, True))
        print(f"| {name} | {off:.0f} | {on:.0f} | {on / off:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
