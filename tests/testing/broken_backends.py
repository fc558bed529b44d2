"""Two sound backends over files, and backends that each break one in one way. All of them get through warm-up."""

import ctypes
import hashlib
import os
import shutil
import threading
from pathlib import Path

import numpy as np

from kvconnector.backend import Backend, BlockCount, Inventory, Scope, Status, checksum


class Sound(Backend):
    """Uses only what release 7654a92 offered, and so has none of the optional methods for the commands."""

    can_remove = True

    def __init__(self, settings):
        super().__init__(settings)
        self.root = Path(os.environ["FILES_DIR"])
        self.folder = self.root / settings.namespace.encode().hex()

    def lookup(self, request):
        request.report(self.stored(request), Status.OK)

    def load(self, request):
        for place in self.stored(request):
            record = np.fromfile(self.file(request, place), dtype=np.uint8)
            (good,) = request.scatter([place], [record.ctypes.data], record[-4:].view("<u4").tolist())
            request.report([place], Status.OK if good else Status.CORRUPT)
            if not good:
                self.discard(self.file(request, place))

    def save(self, request):
        self.check()
        for place in request.wanted:
            if not (file := self.file(request, place)).exists():
                record = self.buffer(request.layout.block_bytes + 4)
                record[-4:].view("<u4")[:] = request.gather([place], [record.ctypes.data])
                file.parent.mkdir(exist_ok=True)
                record.tofile(draft := file.with_suffix(f".{os.getpid()}-{threading.get_ident()}"))
                draft.rename(file)
            request.report([place], Status.OK)

    def remove(self, request):
        for place in request.wanted:
            self.file(request, place).unlink(missing_ok=True)

    def clear(self):
        shutil.rmtree(self.folder)
        return True

    def check(self):
        if (self.root / "down").exists():
            raise OSError("the store is down")

    def stored(self, request):
        self.check()
        return [place for place in request.wanted if self.file(request, place).exists()]

    def file(self, request, place):
        return self.folder / request.keys[place].hex()

    def buffer(self, size):
        return np.empty(size, dtype=np.uint8)

    def discard(self, file):
        file.unlink()


class GoesByTokensAlone(Sound):
    def file(self, request, place):
        if request.token_ids is None:
            return super().file(request, place)
        tokens = request.token_ids[: (place + 1) * request.layout.block_size]
        return self.folder / hashlib.sha256(repr(tokens).encode()).hexdigest()


class StopsAtHoles(Sound):
    def stored(self, request):
        return [
            place for place, wanted in zip(super().stored(request), request.wanted, strict=False) if place == wanted
        ]


class NeedsTheHead(Sound):
    def stored(self, request):
        return [
            place for place in super().stored(request) if all(self.file(request, at).exists() for at in range(place))
        ]


class TakesPlacesForDepths(Sound):
    def file(self, request, place):
        return self.folder / f"{place}-{request.keys[place].hex()}"


class DropsLongBatches(Sound):
    def stored(self, request):
        return super().stored(request)[:256]


class KeepsCorruptBlocks(Sound):
    def discard(self, file):
        pass


class AnswersBeforeStoring(Sound):
    def save(self, request):
        request.report(request.wanted, Status.OK)
        super().save(request)


class HidesOutages(Sound):
    def save(self, request):
        try:
            super().save(request)
        except OSError:
            request.report(request.wanted, Status.OK)


class SharesNothingBetweenProcesses(Sound):
    def file(self, request, place):
        return self.folder / f"{os.getpid()}-{request.keys[place].hex()}"


class OnlyClaimsToRemove(Sound):
    def remove(self, request):
        request.report(request.wanted, Status.OK)


class ClearsEveryNamespace(Sound):
    def clear(self):
        for folder in self.root.iterdir():
            shutil.rmtree(folder)
        return True


class ReusesABufferInUse(Sound):
    def buffer(self, size):
        return vars(self).setdefault(f"buffer of {size}", super().buffer(size))


class LeaksBuffersOnErrors(Sound):
    free = 16

    def save(self, request):
        if not self.free:
            raise OSError("no buffer is free")
        self.free -= 1
        super().save(request)
        self.free += 1


class WritesLate(Sound):
    """Stands for a client that was handed the engine's own memory."""

    def load(self, request):
        try:
            super().load(request)
        except TimeoutError:
            address, stride, size = request._job.cache._regions[0].tolist()
            ctypes.memset(address + int(request._job.table[0]) * stride, 0, size)


class RemembersMisses(Sound):
    """Forgets them when it saves, so only another client's save shows the fault."""

    def lookup(self, request):
        missed = vars(self).setdefault("missed", set())
        stored = self.stored(request)
        missed.update(request.keys[place] for place in request.wanted if place not in stored)
        request.report([place for place in stored if request.keys[place] not in missed], Status.OK)

    def save(self, request):
        vars(self).get("missed", set()).difference_update(request.keys)
        super().save(request)


class FilesInventory(Inventory):
    can_remove = True

    def __init__(self, settings):
        super().__init__("files")
        self.root, self.namespace = Path(os.environ["FILES_DIR"]), settings.namespace

    def scopes(self, limit=None):
        return [Scope.from_description(file.read_text()) for file in self.root.glob("*/*.scope")][:limit]

    def files(self, scope):
        return list((self.root / scope.namespace.encode().hex()).glob(f"{scope.digest.hex()}-*"))

    def is_intact(self, file):
        record = file.read_bytes()
        return checksum(bytes.fromhex(file.name[-64:]), record[:-4]) == int.from_bytes(record[-4:], "little")

    def usage(self):
        return [BlockCount(scope, 1, file.stat().st_size) for scope in self.scopes() for file in self.files(scope)]

    def verify(self, drop):
        for scope in self.scopes():
            for file in self.files(scope):
                yield BlockCount(scope, 1, file.stat().st_size, bad := not self.is_intact(file))
                if bad and drop:
                    file.unlink()

    def verify_keys(self, scope, keys):
        found = {file.name[-64:]: Status.OK if self.is_intact(file) else Status.CORRUPT for file in self.files(scope)}
        return [found.get(key.hex(), Status.MISS) for key in keys]

    def remove(self, is_chosen):
        for scope in filter(is_chosen, self.scopes()):
            for file in self.files(scope):
                yield BlockCount(scope, 1, file.stat().st_size)
                file.unlink()


class Inventoried(Sound):
    """Sound too, and answers all of the commands' questions."""

    lists_scopes = True
    inventory = FilesInventory

    def save(self, request):
        super().save(request)
        if not request.transient:
            (self.folder / f"{request.scope.hex()}.scope").write_text(request.description)

    def file(self, request, place):
        return self.folder / f"{request.scope.hex()}-{request.keys[place].hex()}"

    @classmethod
    def open_inventories(cls, settings, open_backend):
        return [cls.inventory(settings)]


class CountsEveryNamespace(Inventoried):
    class inventory(FilesInventory):
        def usage(self):
            return [BlockCount(None, count.blocks, count.bytes) for count in super().usage()]


class CallsEveryKeyIntact(Inventoried):
    class inventory(FilesInventory):
        def verify_keys(self, scope, keys):
            return [Status.OK] * len(keys)


class ListsOneScope(Inventoried):
    class inventory(FilesInventory):
        def scopes(self, limit=None):
            return super().scopes(1)


class RemovesEveryScope(Inventoried):
    class inventory(FilesInventory):
        def remove(self, is_chosen):
            return super().remove(lambda scope: True)


class VerifiesWithoutReading(Inventoried):
    class inventory(FilesInventory):
        def verify(self, drop):
            return self.usage()


class NeverDrops(Inventoried):
    class inventory(FilesInventory):
        def verify(self, drop):
            return super().verify(False)
