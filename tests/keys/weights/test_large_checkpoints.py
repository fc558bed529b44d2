"""A large checkpoint is digested once for a host, in the background."""

import dataclasses
import hashlib
import multiprocessing
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvconnector as kvc
from kvconnector.keys.weights import file_digests
from tests.digests import Reads
from tests.support import Engine, chain, spawn

identify = kvc.ModelIdentity.from_pretrained


@pytest.fixture
def reads(monkeypatch):
    reads = Reads(monkeypatch)
    yield reads
    reads.released.set()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for shard in range(3):
        save_file({f"w{shard}": np.arange(shard, shard + 9000, dtype="<i4")}, folder / f"model-{shard}.safetensors")
    return folder


def edit(path):
    """Change one byte between the samples, in place, and set the modification time back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"\xff")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def hub_cache(folder, root, shared=False):
    """Lay the files out as the Hub's client does. With `shared`, its blobs are links into a store of Xet hashes."""
    snapshot, blobs = root / "models--a--b/snapshots/0123", root / "models--a--b/blobs"
    for made in (snapshot, blobs, root / "blobs"):
        made.mkdir(parents=True)
    for file in folder.iterdir():
        name = hashlib.sha256(file.read_bytes()).hexdigest()
        shutil.copy(file, root / "blobs" / name[::-1] if shared else blobs / name)
        if shared:
            (blobs / name).symlink_to(f"../../blobs/{name[::-1]}")
        (snapshot / file.name).symlink_to(f"../../blobs/{name}")
    return snapshot


@pytest.mark.parametrize("mode", ["auto", "full"])
def test_only_a_file_that_changed_is_read_again(folder, reads, mode):
    first = identify(folder, fingerprint=mode)
    assert identify(folder, fingerprint=mode) == first and len(reads.paths) == 3
    edit(folder / "model-1.safetensors")
    assert identify(folder, fingerprint=mode) != first
    assert reads.paths[3:] == [folder / "model-1.safetensors"]


@pytest.mark.parametrize("on_tmpfs", [False, True])
def test_a_write_through_an_open_mapping_is_noticed(folder, reads, store, on_tmpfs):
    folder = shutil.copytree(folder, store["dram"] / "model") if on_tmpfs else folder
    mapped, found = np.memmap(folder / "model-1.safetensors", mode="r+"), set()
    for _ in range(3):
        mapped[-5000] += 1
        found.add(identify(folder))
    assert len(found) == 3


def test_the_full_fingerprint_is_the_same_at_any_size(folder, monkeypatch):
    small = identify(folder, fingerprint="full")
    Reads(monkeypatch)
    assert identify(folder, fingerprint="full") == small


def test_the_digest_of_a_large_checkpoint_has_its_golden_value(folder, reads):
    assert identify(folder).weights == (
        "f106bf03a0583dd669fdb51e20e16038d24791a552ee2d7371aa5850cadecb6b"
        "+sampled:87600ecf697a6425b0a0276499131ebea69afb521a2bee959b0dbb649153a40a"
    )


def test_a_copy_on_another_machine_is_the_same_model(folder, reads, tmp_path):
    elsewhere = {"disk_dir": tmp_path / "other disk", "dram_dir": tmp_path / "other dram"}
    assert identify(shutil.copytree(folder, tmp_path / "copy"), **elsewhere) == identify(folder)


@pytest.mark.parametrize("shared", [False, True])
def test_the_hubs_digests_spare_the_read_and_match_a_plain_copy(folder, reads, tmp_path, shared):
    cached = identify(hub_cache(folder, tmp_path / "hub", shared))
    assert not reads.paths
    assert cached == identify(folder)


def test_the_real_hub_cache_has_the_digest_that_reading_gives(tmp_path):
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors", cache_dir=tmp_path))
    assert [file_digests.WeightFile.at(path).hub_digest()] == file_digests.sha256(path)


def test_a_file_edited_inside_the_hubs_cache_is_read(folder, reads, tmp_path):
    snapshot = hub_cache(folder, tmp_path / "hub")
    before, link = identify(snapshot), snapshot / "model-2.safetensors"
    while link.stat().st_ctime_ns <= link.lstat().st_ctime_ns:  # the clock of a file system moves in ticks
        edit(link)
    (later := snapshot.with_name("4567")).mkdir()
    for file in snapshot.iterdir():
        (later / file.name).symlink_to(file.readlink())
    assert before != identify(snapshot) == identify(later)
    assert reads.paths == [link]


def test_a_damaged_record_is_computed_again(folder, reads, store):
    first = identify(folder)
    records = sorted((store["disk"] / "digests").iterdir())
    records[0].write_bytes(records[1].read_bytes())
    records[1].write_bytes(b"\0" + records[1].read_bytes()[:40])
    assert identify(folder) == first and len(reads.paths) == 5


def test_records_that_others_could_write_are_not_used(folder, reads, store):
    first = identify(folder)
    (store["disk"] / "digests").chmod(0o777)
    assert [identify(folder), identify(folder)] == [first, first] and len(reads.paths) == 6
    assert len(list((store["dram"] / "digests").iterdir())) == 3


def test_it_works_with_nowhere_to_remember(folder, reads):
    nowhere = folder / "model-0.safetensors" / "below a file"
    assert identify(folder, disk_dir=nowhere, dram_dir=nowhere) == identify(folder)


def test_files_are_read_on_several_threads(folder, reads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    together, run = threading.Barrier(3, timeout=240), file_digests.Task.run
    monkeypatch.setattr(file_digests.Task, "run", lambda task: (together.wait(), run(task))[1])
    assert identify(folder).wait()


READER = """
    from kvconnector.keys.weights import file_digests, weight_digest
    from kvconnector.keys import identity
    weight_digest.SMALL_BYTES = identity._AWAITED_BYTES = 0
    run = file_digests.Task.run
    def announce(task):
        os.write(1, b"reading\\n")
        sys.stdin.read()
        return run(task)
    file_digests.Task.run = announce
    model = kvc.ModelIdentity.from_pretrained(sys.argv[1])
    os.write(1, b"started\\n")
    print(model.weights)
"""


def test_the_processes_of_a_host_read_each_file_once_between_them(folder):
    ranks = [spawn(READER, folder) for _ in range(4)]
    firsts = [rank.stdout.readline() for rank in ranks]  # no file is finished before all are under way
    for rank in ranks:
        rank.stdin.close()
    lines = [line for first, rank in zip(firsts, ranks, strict=True) for line in (first, *rank.stdout)]
    assert [rank.wait() for rank in ranks] == [0] * 4
    assert lines.count("reading\n") == 3 and len(set(lines) - {"reading\n", "started\n"}) == 1


def test_another_process_takes_over_from_one_that_is_killed(folder, reads):
    with spawn(READER, folder) as holder:
        while holder.stdout.readline() != "reading\n":
            pass
        reads.hold()
        reads.released.set()
        model = identify(folder)
        assert not model.wait(0.2)
        holder.kill()
    assert model.wait()


def test_calls_miss_without_waiting_until_the_digest_is_known(folder, reads):
    reads.hold()
    model, engine, prefix = identify(folder), Engine(), chain(4)
    joined = kvc.ModelIdentity.derived(lambda part: kvc.ModelIdentity(f"[{part.weights}]", "with a draft"), model)
    with engine.connect(joined) as connector:
        other = connector.with_cache(engine.cache)
        assert "not known yet" in repr(joined) and joined.name == str(folder) and not joined.wait(0)
        assert (engine.save(connector, prefix).blocks, connector.lookup(prefix)) == (0, 0)
        assert engine.load(other, prefix).reason == "miss" and connector.stored(prefix) == [False] * 4
        connector.prefetch(prefix).withdraw()
        with pytest.raises(ValueError, match="block id"):
            connector.save(prefix, [1, 2, 3, 999])
        reads.released.set()
        assert joined.wait()
        assert engine.save(connector, prefix).blocks == engine.load(other, prefix).blocks == 4
    with engine.connect(kvc.ModelIdentity(f"[{identify(folder).weights}]", "with a draft")) as later:
        assert engine.load(later, prefix).blocks == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: dataclasses.replace(model, name="renamed"),
        lambda model: kvc.ModelIdentity(**dataclasses.asdict(model)),
    ],
)
def test_using_an_identity_as_a_value_waits_for_it(folder, reads, use):
    reads.hold()
    model = identify(folder)
    threading.Timer(0.05, reads.released.set).start()
    assert {use(model)} == {identify(folder)}


def test_a_forked_child_gets_the_digest_too(folder, reads):
    reads.hold()
    model = identify(folder)
    assert reads.reached.wait(240)
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def in_child():
        reads.reached, reads.released = threading.Event(), threading.Event()
        reads.released.set()
        answers.put(model.weights)

    child = context.Process(target=in_child)
    child.start()
    reads.released.set()
    assert answers.get() == model.weights
    child.join()


def test_a_file_that_changes_while_it_is_read_gives_no_identity(folder, reads, caplog):
    reads.hold()
    model, engine = identify(folder), Engine()
    assert reads.reached.wait(240)
    edit(reads.paths[0])
    reads.released.set()
    with pytest.raises(kvc.ConfigError, match="changed while"):
        model.wait()
    with engine.connect(model) as connector:
        assert engine.save(connector, chain(2)).blocks == 0
    assert "every request misses" in caplog.text
