"""Seeded fuzzing of what kvconnector reads. FUZZ_SCALE multiplies the rounds, and FUZZ_SEED picks other ones."""

import os
import random
from contextlib import contextmanager


def rounds(count):
    """Yield a generator for each round, seeded so that it does not depend on the rounds before."""
    for number in range(round(count * float(os.environ.get("FUZZ_SCALE", 1)))):
        yield random.Random(f"{os.environ.get('FUZZ_SEED', 0)} {number}")


@contextmanager
def given(*inputs):
    """Name the input of a round that fails."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"given {str(inputs)[:2000]}") from error


def mutate(chooser, content, insertions=(), hot=()):
    """Return `content` with a few bytes flipped, wiped, repeated, cut or inserted, by preference at `hot` offsets."""
    content = bytearray(content)
    for _ in range(chooser.choice((1, 1, 2, 8))):
        at = chooser.choice(hot) if hot and chooser.random() < 0.8 else chooser.randint(0, len(content))
        size, other = chooser.choice((1, 2, 4, 16, 4096)), chooser.randint(0, len(content))
        old = content[at : at + size]
        match chooser.choice(["flip"] * 4 + ["wipe", "noise", "repeat", "cut"] + ["insert"] * 6 * bool(insertions)):
            case "flip":
                content[at : at + 1] = bytes(byte ^ 1 << chooser.randrange(8) for byte in old[:1])
            case "wipe":
                content[at : at + size] = chooser.choice((b"\0", b"\xff")) * len(old)
            case "noise":
                content[at : at + size] = chooser.randbytes(len(old))
            case "repeat":
                content[at : at + size] = content[other : other + size]
            case "cut":
                del content[at:]
            case "insert":
                content[at : at + chooser.randrange(2)] = chooser.choice(insertions)
    return bytes(content)
