"""The bugs that `tests.soak.planted` plants, each with the run that must find it and the expected finding."""

import re
import textwrap
from dataclasses import dataclass


class StaleBug(Exception):
    """The product has changed, and a bug has to be written anew."""


@dataclass(frozen=True)
class Bug:
    name: str
    finder: str  # a stage of the short campaign, or a fuzzer's file
    finding: str  # a pattern
    edits: dict[str, str]  # new code by the code that it replaces, which may be in any file, with any line breaks

    def applied_to(self, sources):
        """Given the text of each source file by its path, return the new text of those that change."""
        changed = {}
        for old, new in self.edits.items():
            pattern, texts = re.compile(r"\s+".join(map(re.escape, old.split()))), sources | changed
            found = [(path, match) for path, text in texts.items() for match in pattern.finditer(text)]
            if len(found) != 1:
                raise StaleBug(f"{self.name!r} replaces {old!r}, which the product has {len(found)} times, not once")
            ((path, match),) = found
            before, after = texts[path][: match.start()], texts[path][match.end() :]
            margin = re.match(" *", before.rpartition("\n")[2])[0]
            changed[path] = before + textwrap.indent(new, margin).lstrip() + after
            compile(changed[path], path, "exec")
        return changed


def _key_without(part, old, new):
    return Bug(f"A key without its {part}", "processes", "wrong bytes", {old: new})


_ROOT = "block_size=block_size, salt=salt, adapter=adapter"
BUGS = (
    Bug("The checksum is not compared", "files", "wrong bytes", {"moved &= batch.crcs == batch.expected": "pass"}),
    Bug(
        "Write-back takes a new checksum of damaged bytes",
        "files",
        "wrong bytes",
        {
            "if not (good := readable and readable[dram.read(blocks, readable, staged.scatter, remaining)[0]]):": (
                "def sink(places, addresses, _):\n"
                "    readable.crcs[:] = staged._move(True, places, addresses)[0]\n"
                "    return [True] * len(places)\n"
                "if not (good := readable and readable[dram.read(blocks, readable, sink, remaining)[0]]):"
            ),
        },
    ),
    Bug(
        "A read skips the check that its blocks are still there",
        "processes",
        "wrong bytes|false alarm",
        {
            "self.to_remove.add(entries.serials[corrupt := kept & ~verified])": (
                "kept[:] = True\nself.to_remove.add(entries.serials[corrupt := ~verified])"
            )
        },
    ),
    Bug(
        "A reused slot keeps its serial number",
        "processes",
        "wrong bytes|false alarm",
        {"serial=first + at * SECTION_BLOCKS)": "serial=int.from_bytes(run.positions[:8], 'little'))"},
    ),
    _key_without("salt", _ROOT, "block_size=block_size, adapter=adapter"),
    _key_without("adapter", _ROOT, "block_size=block_size, salt=salt"),
    _key_without("media", "contents[block - first] += encoded", "pass"),
    _key_without("earlier tokens", "before + key + content", "before + content"),
    _key_without("namespace", '"scope", namespace=self.namespace,', '"scope",'),
    _key_without("weights", "weights=self.model.weights, config=self.model.config,", "config=self.model.config,"),
    _key_without("configuration", "config=self.model.config, version=", "version="),
    _key_without("shard", "fields = asdict(self)", 'fields = asdict(self) | {"shard": ""}'),
    Bug(
        "A checksum does not start from its key",
        "objects",
        "wrong bytes",
        {"map(google_crc32c.value, keys)": "[0 for key in keys]"},
    ),
    Bug(
        "A block is published before it is copied",
        "processes",
        "wrong bytes|false alarm",
        {
            "crcs = self.arena.write(access.blocks, places, reserved.positions, source)": (
                "scratch = np.empty(access.blocks.slot, 'u1')\n"
                "crcs = np.array(source(places, [scratch.ctypes.data] * len(places)))"
            ),
            "is_stored = self._publish(access, places, reserved, crcs, born[: len(places)], dirty, remaining)": (
                "is_stored = self._publish(access, places, reserved, crcs, born[: len(places)], dirty, remaining)\n"
                "self.arena.write(access.blocks, places, reserved.positions, source)"
            ),
        },
    ),
    Bug(
        "A live writer's slots are reclaimed",
        "processes",
        "wrong bytes|false alarm",
        {"if other != owner.id and not owner.is_alive(other): space": "if other != owner.id:\n    space"},
    ),
    Bug(
        "A copy may start after the deadline",
        "processes",
        "stray write",
        {"return self._mover.move(self._gate, cache,": "return self._mover.move(Gate(float('inf')), cache,"},
    ),
    Bug(
        "A call ends while its copy is running",
        "processes",
        "stray write",
        {"timed_out: bool = True) -> None: gate.shut()": "timed_out: bool = True) -> None:\n    gate._shut = True"},
    ),
    Bug(
        "No alarm is set for the deadline",
        "objects",
        "late",
        {"alarm.set(when, partial(": "alarm.set(when + 3600, partial("},
    ),
    Bug(
        "A backend's error is not caught",
        "processes",
        "exception",
        {
            "BaseException as error: # noqa: BLE001 - the backend boundary reason: Reason": (
                "ValueError as error:\n    reason: Reason"
            )
        },
    ),
    Bug(
        "DRAM grows past its cap",
        "processes",
        "over the cap: the dram",
        {'min(wanted, released or tables.counter(self.txn, "capacity") - end)': "wanted"},
    ),
    Bug(
        "The disk's cap leaves out its index",
        "processes",
        "over the cap: the disk",
        {"max(self.capacity - reserved, self.capacity // 2)": "self.capacity"},
    ),
    Bug(
        "A dead writer's slots are never reclaimed",
        "processes",
        "leak: .* reservations",
        {"space.cancel(txn, self.arena, other)": "pass"},
    ),
    Bug(
        "A segment's descriptor is leaked",
        "processes",
        "leak: .*segment-",
        {"open_private(self.path(segment), flags)": "os.dup(open_private(self.path(segment), flags))"},
    ),
    Bug(
        "The alarm's thread outlives close",
        "processes",
        "leak: .*kvconnector-alarm",
        {"self.alarm.close()": "pass"},
    ),
    Bug(
        "A block is as young as its last copy",
        "tenants",
        "expired",
        {"good.places, good.crcs, good.born, staged": "good.places, good.crcs, good.born + 1_000_000, staged"},
    ),
    Bug(
        "A quota is not kept on the disk",
        "tenants",
        "over the quota",
        {"evict and blocks.tenant.has_quota and len(waiting) > 0": "False"},
    ),
    Bug(
        "A salt is not erased from DRAM",
        "tenants",
        "erased",
        {
            "return self._remove(erasure.covers, erasure.salt_digest)": (
                "is_spared = erasure.salt_digest and self.tier == 'dram'\n"
                "return iter(()) if is_spared else self._remove(erasure.covers, erasure.salt_digest)"
            )
        },
    ),
    Bug(
        "A copy sends blocks that its source did not give",
        "valkey",
        "wrong bytes",
        {"written = read.only(_usable(read))": "written = read.only(wanted)"},
    ),
    Bug(
        "A copy sends its buffer in the wrong order",
        "valkey",
        "wrong bytes",
        {"read.only(_usable(read))": "read.only(_usable(read))\nwritten.table = read.table[::-1].copy()"},
    ),
    Bug(
        "A pack's keys are not compared",
        "s3",
        "false alarm",
        {"map(bytes.__eq__, header.keys,": "map(lambda *_: True, header.keys,"},
    ),
    Bug(
        "A pack's repair takes new checksums",
        "s3",
        "wrong bytes",
        {
            "block) and checksum(self.keys[entry], block) == expected:": (
                "block) and (expected := checksum(self.keys[entry], block)):"
            )
        },
    ),
    Bug(
        "An object's trailer is not checked",
        "test_objects.py",
        "wrong result",
        {"checksum if (magic, size) == (_MAGIC, block_bytes) else None": "checksum"},
    ),
    Bug(
        "A damaged object is not deleted",
        "test_objects.py",
        "not mended",
        {"if bad and self.can_remove:": "if False:"},
    ),
    Bug(
        "The index's values are not checked for their type",
        "test_store.py",
        "TypeError",
        {"if not set(map(type, chain.from_iterable(rows))) <= {int}:": "if False:"},
    ),
    Bug(
        "An unreadable env file raises the wrong error",
        "test_settings.py",
        "ValueError: ",
        {'ValueError as error: raise ConfigError(f"{var': 'EOFError as error:\n    raise ConfigError(f"{var'},
    ),
)
