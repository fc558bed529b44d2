"""What the tests of the commands share."""

import kvconnector as kvc
from tests.local import SLOT, files, flip, query
from tests.support import Engine

LLAMA, QWEN = kvc.ModelIdentity("llama's weights", name="llama"), kvc.ModelIdentity("qwen's weights", name="qwen")
NASTY = "[bold]x'; DROP TABLE blocks; --%\x1b[2J:smile:\u202e"


def put(prefix, model=LLAMA, engine=None, start=0, **settings):
    engine = engine or Engine()
    with engine.connect(model, **settings) as connector:
        assert engine.save(connector, prefix, start).reason is None


def held(prefix, model=LLAMA, **settings):
    with (engine := Engine()).connect(model, **settings) as connector:
        return engine.load(connector, prefix).blocks


def damage(store, tier, depth):
    """Flip a bit in the last byte of the one block at `depth`."""
    ((position,),) = query(store[tier], f"SELECT position FROM blocks WHERE depth = {depth}")
    segment, offset = divmod(position, 1 << 36)
    flip(files(store[tier], f"segment-{segment:08d}" if segment else "arena")[0], offset + SLOT - 1)
