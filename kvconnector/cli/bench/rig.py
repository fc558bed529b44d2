"""Sets up what the benchmarks need: a paged cache of random bytes, and temporary stores."""

import ctypes
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvconnector as kvc
from kvconnector.base import defaults, mounts
from kvconnector.base.pages import whole_pages
from kvconnector.cli.bench.shapes import BLOCK_SIZE, SHAPES
from kvconnector.settings import Settings

MODEL = kvc.ModelIdentity("benchmark")


class InvalidMeasurement(OSError):
    """A transfer was incomplete or wrong, so its time would be meaningless."""


def prefix(number: int, blocks: int) -> kvc.Prefix:
    """Return a prefix of `blocks` blocks. Prefixes with different values of `number` share no block."""
    return kvc.Prefix.from_tokens(np.arange(blocks * BLOCK_SIZE) + (number << 24), BLOCK_SIZE)


def require_complete(transfer: kvc.Transfer) -> None:
    """Raise `InvalidMeasurement` if `transfer` stopped early."""
    if transfer.reason:
        raise InvalidMeasurement(
            f"a transfer stopped after {transfer.blocks} blocks ({transfer.reason}): try a smaller --size"
        )


class Rig:
    """A paged cache of about `size` random bytes on `device`, with the block shape named `shape`.

    It has one tensor for each piece of a block. `ids` is a block table of all its blocks in shuffled order.
    """

    def __init__(self, shape: str, size: int, device: str = "cpu") -> None:
        self.name, self.shape = shape, SHAPES[shape]
        self.blocks = max(1, size // self.shape.block_bytes)
        self.size = self.blocks * self.shape.block_bytes
        self.stored_size = self.blocks * whole_pages(self.shape.block_bytes)
        self.tensors = [self._random(piece).to(device, copy=True) for piece in range(self.shape.pieces)]
        self.cache = kvc.PagedCache.from_tensors(self.tensors, BLOCK_SIZE)
        self.ids: list[int] = np.random.default_rng(0).permutation(self.blocks).tolist()
        self._plain: list[torch.Tensor] = []

    def memmove(self) -> None:
        """Copy as many bytes as the cache has with one `memmove`. The first call also allocates the buffers."""
        self._plain = self._plain or [torch.ones(self.size, dtype=torch.uint8) for _ in range(2)]
        ctypes.memmove(self._plain[0].data_ptr(), self._plain[1].data_ptr(), self.size)

    def check_round_trip(self, connector: kvc.Connector, stored: kvc.Prefix) -> None:
        """Zero the cache and load `stored`. Raises `InvalidMeasurement` unless the original bytes come back."""
        for tensor in self.tensors:
            tensor.zero_()
        require_complete(connector.load(stored, self.ids))
        if not all(torch.equal(tensor.cpu(), self._random(piece)) for piece, tensor in enumerate(self.tensors)):
            raise InvalidMeasurement("a load brought back other bytes than were saved")

    def _random(self, piece: int) -> torch.Tensor:
        words = np.random.default_rng(piece).integers(1 << 63, size=(self.blocks, self.shape.piece_bytes // 8))
        return torch.from_numpy(words).view(torch.uint8)


@contextmanager
def scratch(**overrides: Any) -> Iterator[dict[str, Any]]:
    """Yield the settings of a temporary store, with `overrides`. It is on the same file systems as the real one."""
    settings = Settings.load()
    with ExitStack() as stack:

        def beside(folder: Path) -> str:
            existing = mounts.nearest_existing(folder)
            return stack.enter_context(tempfile.TemporaryDirectory(prefix="kvconnector-bench-", dir=existing))

        dram = beside(settings.dram_dir or defaults.default_dram_dir())
        disk = beside(settings.disk_dir or defaults.default_disk_dir()) if overrides.get("disk_size") else dram
        yield {
            "namespace": f"bench-{secrets.token_hex(4)}",
            "dram_dir": dram,
            "disk_dir": disk,
            "disk_size": 0,
            "timeout": 120,
            "trace_file": os.devnull,
            **dict.fromkeys(("max_age", "quota", "salt_quota"), " "),  # a blank unsets one
            **overrides,
        }
