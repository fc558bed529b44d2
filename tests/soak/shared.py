"""The shared stores, each with the faults that it adds to those of every stage."""

import errno
import itertools
import os
import random
from contextlib import contextmanager, suppress
from functools import partial

import redis

from tests.plugins.files import server as files_server
from tests.plugins.s3 import proxy
from tests.plugins.s3 import server as s3_server
from tests.plugins.valkey import server as valkey_server
from tests.soak.faults import Faults, tmpfs

FILES_SIZE = 12 << 20
_STORE = "store"  # it has one lasting fault at a time, as a server that is down takes no orders
_HARMED = 12  # objects at a time


class SharedFaults(Faults):
    """The faults of any store. A subclass has `running`, and `_names`, `_read`, `_write` and `_delete`."""

    tier = ""

    def kill_server(self):
        return self._for_a_while(_STORE, self._server.kill, self._server.start)

    def pause_server(self):
        return self._for_a_while(_STORE, self._server.pause, self._server.resume)

    def flip_stored(self):
        def flip(name, _):
            if content := bytearray(self._read(name)):
                reach = self._random.choice((min(len(content), 1000), len(content)))  # a pack's header comes first
                content[self._random.randrange(reach)] ^= 1 << self._random.randrange(8)
                self._write(name, content)

        return self._harm_stored(flip)

    def cut_stored(self):
        def cut(name, _):
            content = self._read(name)
            self._write(name, content[: self._random.choice((0, self._random.randint(0, len(content))))])

        return self._harm_stored(cut)

    def delete_stored(self):
        return self._harm_stored(lambda name, _: self._delete(name))

    def swap_stored(self):
        def swap(name, other):
            ours, theirs = self._read(name), self._read(other)
            self._write(name, theirs)
            self._write(other, ours)

        return self._harm_stored(swap)

    def _harm_stored(self, harm):
        """Call `harm` with the names of a few objects, each with the next one, which is probably of the same size."""
        if _STORE in self._busy:
            return False
        pairs, harmed = list(itertools.pairwise(self._names())), False
        for pair in self._random.sample(pairs, min(len(pairs), _HARMED)):
            with suppress(OSError, redis.ResponseError):  # the store moves on meanwhile
                harm(*pair)
                harmed = True
        return harmed


class Folder(SharedFaults):
    """A FUSE mount of a tmpfs. Its server is the FUSE daemon."""

    tier = "files"
    _is_paused = False

    @staticmethod
    @contextmanager
    def running(folder):
        with tmpfs(folder), files_server.running(folder, fuse=True, size=FILES_SIZE, cache_seconds=0.05) as mount:
            yield mount

    def kill_worker(self):
        """Linux lets no process end in a call that the daemon has accepted, and the campaign would wait for that."""
        return not self._is_paused and super().kill_worker()

    def pause_server(self):
        def pause(is_paused):
            self._is_paused = is_paused
            self._server.pause() if is_paused else self._server.resume()

        return self._for_a_while(_STORE, partial(pause, True), partial(pause, False))

    def slow_store(self):
        delay = partial(self._server.delay, self._random.choice((0.002, 0.02, 0.2)))
        return self._for_a_while(_STORE, delay, self._server.heal)

    def stale_handles(self):
        return self._fail(errno.ESTALE)

    def io_errors(self):
        return self._fail(errno.EIO)

    def fill_store(self):
        return self._fill(self._server.data.parent)

    def _fail(self, error):
        fail = partial(self._server.fail, error, share=self._random.choice((0.02, 0.2, 1)))
        return self._for_a_while(_STORE, fail, self._server.heal)

    def _names(self):
        return self._server.packs()

    def _read(self, path):
        return path.read_bytes()

    def _write(self, path, content):
        """No file is made or grows, or the campaign itself could take the store over its limit."""
        with path.open("r+b", buffering=0) as file:
            file.truncate(file.write(content[: os.fstat(file.fileno()).st_size]))

    def _delete(self, path):
        path.unlink()


class Bucket(SharedFaults):
    """MinIO behind a proxy."""

    tier = "s3"
    running = staticmethod(s3_server.running)

    def slow_store(self):
        return self._through_proxy(delay=self._random.choice((0.02, 0.2, 0.6)))

    def refuse_requests(self):
        return self._through_proxy(busy_share=self._random.choice((0.1, 0.5, 1)))

    def cut_bodies(self):
        pick = random.Random(self._random.random())  # the proxy's threads draw from it

        def cut(_):
            after = pick.choice((None, pick.randrange(100), pick.randrange(100_000)))
            return pick.random() < 0.3 and proxy.Cut(after, hangs=pick.random() < 0.1)

        return self._through_proxy(fault=cut)

    def fill_store(self):
        return self._for_a_while(_STORE, partial(self._server.set_quota, 1), partial(self._server.set_quota, 0))

    def _through_proxy(self, **faults):
        return self._for_a_while(_STORE, partial(vars(self._server.proxy).update, faults), self._server.proxy.reset)

    def _names(self):
        """Return a few objects that were read just now. MinIO is slow to list them all, and to change many."""
        read = [each.path for each in self._server.proxy.take() if (each.method, each.status) == ("GET", 206)]
        return [path.split("/", 2)[2] for path in dict.fromkeys(reversed(read))][:5]

    def _read(self, name):
        return self._server.read(name)

    def _write(self, name, content):
        self._server.write(name, content)

    def _delete(self, name):
        self._server.delete(name)


class Valkey(SharedFaults):
    """One server that evicts, and that comes back empty after it was killed."""

    tier = "valkey"
    _MEMORY = 16 << 20

    @classmethod
    def running(cls, folder, nodes=1):
        return valkey_server.running(
            folder, "--maxmemory", cls._MEMORY, "--maxmemory-policy", "allkeys-lru", nodes=nodes
        )

    def fill_store(self):
        node = self._node()
        usual = "maxmemory", self._MEMORY, "maxmemory-policy", "allkeys-lru"
        return self._for_a_while(_STORE, partial(node.limit, -1 << 20), partial(node.client.config_set, *usual))

    def drop_connections(self):
        return _STORE not in self._busy and bool(self._node().client.client_kill_filter(_type="normal"))

    def _node(self):
        return self._server

    def _names(self):
        node = self._node()
        return [(node.client, name) for name in node.names()]

    def _read(self, key):
        return key[0].get(key[1]) or b""

    def _write(self, key, content):
        key[0].set(key[1], bytes(content))

    def _delete(self, key):
        key[0].delete(key[1])


class ValkeyCluster(Valkey):
    """Three primaries. Their server's faults befall all at once."""

    _MEMORY = 8 << 20

    @classmethod
    def running(cls, folder):
        return super().running(folder, nodes=3)

    def kill_server(self):
        def start():  # the cluster's own `start` would keep the campaign waiting until the nodes agree
            for node in self._server.nodes:
                node.start()

        return self._for_a_while(_STORE, self._server.kill, start)

    def kill_node(self):
        return self._for_a_while(_STORE, (node := self._node()).kill, node.start)

    def pause_node(self):
        return self._for_a_while(_STORE, (node := self._node()).pause, node.resume)

    def _node(self):
        return self._random.choice(self._server.nodes)
