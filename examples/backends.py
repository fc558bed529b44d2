"""Saves a prompt's KV, looks it up and loads it back, on whichever backend the environment names.

python examples/backends.py                                         # the local backend
KVC_BACKEND=attentionstore python examples/backends.py
KVC_BACKEND=mooncake MOONCAKE_MASTER=host:50051 python examples/backends.py
python examples/backends.py --throwaway-mooncake                    # starts a Mooncake Store on loopback
KVC_BACKEND=local,mooncake python examples/backends.py --throwaway-mooncake
"""

import argparse
import logging
import os
import secrets
import sys
from contextlib import ExitStack

import numpy as np

import kvconnector as kvc

BLOCK_SIZE, LAYERS, HEADS, HEAD_SIZE = 16, 4, 2, 64
TOKENS = 100


def round_trip() -> bool:
    blocks = TOKENS // BLOCK_SIZE
    shape = (2 * blocks, BLOCK_SIZE, HEADS, HEAD_SIZE)
    arrays = np.random.randn(2 * LAYERS, *shape).astype(np.float16)  # a K and a V for each layer
    # With torch tensors, PagedCache.from_tensors works these out: the address, the stride and the size of a block.
    regions = [(array.ctypes.data, array.strides[0], array[0].nbytes) for array in arrays]
    cache = kvc.PagedCache.from_addresses(regions, BLOCK_SIZE, num_blocks=2 * blocks, dtype="float16", owner=arrays)
    model = kvc.ModelIdentity(weights=f"random numbers {secrets.token_hex(8)}")  # so that no earlier run's KV matches
    prefix = kvc.Prefix.from_tokens(range(TOKENS), block_size=BLOCK_SIZE)
    computed, empty = list(range(blocks)), list(range(blocks, 2 * blocks))

    with kvc.connect(model, cache) as connector:
        print("Settings in force:")
        for name, value in connector.settings.model_dump(mode="json", exclude_none=True).items():
            print(f"  KVC_{name.upper()}={value!r}")
        aligned = len(prefix.token_ids)
        print(
            f"Token alignment: {TOKENS} tokens make {blocks} blocks of {BLOCK_SIZE}; {TOKENS - aligned} are left over"
        )
        print(f"Lookup before saving: {connector.lookup(prefix)} blocks")
        print(f"Save: {connector.save(prefix, computed)}")
        print(f"Lookup: {connector.lookup(prefix)} blocks")
        print(f"Load: {connector.load(prefix, empty)}")

    same = np.array_equal(arrays[:, computed], arrays[:, empty])
    print("The loaded blocks equal the saved ones." if same else "Not every block came back.")
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--throwaway-mooncake", action="store_true", help="start a Mooncake Store for this run")
    options = parser.parse_args()
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("kvconnector").setLevel(logging.INFO)  # shows each backend's own settings, and its warm-up
    try:
        with ExitStack() as stack:
            if options.throwaway_mooncake:
                from kvconnector_mooncake import throwaway_cluster

                os.environ.update(stack.enter_context(throwaway_cluster("64MB")).environment)
                os.environ["KVC_BACKEND"] = os.environ.get("KVC_BACKEND", "").strip() or "mooncake"
            return 0 if round_trip() else 1
    except (kvc.ConfigError, kvc.BackendUnavailable) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
