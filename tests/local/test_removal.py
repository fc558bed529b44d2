"""A removed block stays removed, even if a connector was in the middle of writing it to the disk."""

import threading

import pytest

from kvconnector.local.disk.store import Disk
from kvconnector.testing.client import Client, Engine, prompt


@pytest.mark.parametrize("how", ["clear", "remove"])
def test_blocks_on_their_way_to_the_disk_do_not_outlive_their_removal(monkeypatch, how):
    reached, released, append = threading.Event(), threading.Event(), Disk.append

    def held(*arguments, **options):
        reached.set()
        released.wait(60)
        return append(*arguments, **options)

    writer, remover = Client(Engine()), Client(Engine())
    remover.backend._writeback.stop()  # so that it is the writer's thread that is held
    with remover.connector:
        with writer.connector:
            monkeypatch.setattr(Disk, "append", held)
            writer.save(prompt(4))
            assert reached.wait(60)
            remover.connector.clear() if how == "clear" else remover.remove(prompt(4), [2])
            released.set()
        assert remover.load(prompt(4)).blocks == (0 if how == "clear" else 2)
    if how == "remove":
        with (on_disk := Client(Engine(), dram_size=0)).connector:
            assert on_disk.load(prompt(4)).blocks == 2
