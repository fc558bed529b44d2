"""Users, groups, bad settings and the commands."""

import errno
import os
import stat

import pytest

import kvconnector as kvc
from tests.cli import LLAMA, NASTY, QWEN, held, put
from tests.plugins.files.support import MIB, large_engine, on_host, settle
from tests.support import Engine, chain

GROUP = 5000


def share(loaded, saved, group=GROUP):
    with (engine := large_engine(2)).connect(group=group, files_size="8m") as connector:
        for name, blocks in loaded.items():
            assert engine.load(connector, chain(2, name)).blocks == blocks
            settle(connector)
        for name in saved:
            assert engine.save(connector, chain(2, name)).blocks == 2
            settle(connector)


def refused(words, group=None):
    with pytest.raises(kvc.ConfigError, match=words):
        Engine().connect(group=group)


def test_members_of_a_group_read_renew_and_evict_each_others_packs(folder, monkeypatch):
    folder.data.chmod(0o1777)
    monkeypatch.setenv("KVC_FILES_DIR", str(folder.data / "new/folders"))
    on_host(share, {}, [0, 1, 2], user=1001, groups=[GROUP])
    on_host(share, {0: 2}, [3, 4], user=1002, groups=[GROUP])
    on_host(share, {0: 2, 1: 0, 2: 0, 4: 2}, [5], user=1001, groups=[GROUP])
    assert {(path.stat().st_gid, path.stat().st_mode & 0o007) for path in folder.data.rglob("*")} == {(GROUP, 0)}


def test_without_a_group_each_user_has_a_private_store_and_doctor_says_so(folder, cli):
    folder.data.chmod(0o777)
    on_host(share, {}, [0], None, user=1001)
    on_host(share, {0: 0}, [0], None, user=1002)
    assert {path.stat().st_mode & 0o077 for path in folder.data.rglob("*")} == {0}
    assert "also holds files-1001, files-1002" in " ".join(cli("doctor").out.split())


def test_store_that_kubernetes_opened_is_closed_again(folder):
    put(chain(1))
    (store,) = folder.data.iterdir()
    store.chmod(0o2770)
    assert held(chain(1)) == 1
    assert stat.S_IMODE(store.stat().st_mode) == 0o700


@pytest.mark.parametrize("group", [None, GROUP])
def test_store_that_a_stranger_made_is_refused(folder, group):
    store = folder.data / (f"files-group-{group}" if group else "files-0")
    store.mkdir()
    os.chown(store, 666, GROUP)
    store.chmod(0o2777)
    refused("belongs to user 666", group)
    assert list(store.iterdir()) == []


@pytest.mark.parametrize("group", [None, GROUP])
def test_volume_with_one_owner_and_no_modes_or_links_works(mount, group):
    mount.set(owner=65534, has_links=False)
    mount.fail(errno.EPERM, "chmod", "chown")
    put(chain(4), group=group)
    assert held(chain(4), group=group) == 4


def test_what_the_user_must_change_is_a_config_error(folder, monkeypatch):
    on_host(refused, "KVC_FILES_DIR names .*Permission denied", user=1001)
    monkeypatch.setenv("KVC_FILES_SIZE", "0")
    refused("KVC_FILES_SIZE=0")
    monkeypatch.delenv("KVC_FILES_SIZE")
    (file := folder.data / "file").touch()
    monkeypatch.setenv("KVC_FILES_DIR", str(file))
    refused("KVC_FILES_DIR names .*Not a directory")
    monkeypatch.delenv("KVC_FILES_DIR")
    refused("needs KVC_FILES_DIR")


def test_read_only_mount_is_told_from_a_failing_one(mount):
    put(chain(1))
    mount.fail(errno.EROFS, "create", "mkdir", "rename")
    refused("Read-only file system")
    for error in (errno.EIO, errno.ESTALE):
        mount.fail(error)
        with pytest.raises(kvc.BackendUnavailable):
            Engine().connect()


def test_folder_may_have_any_name_and_be_a_link(folder, monkeypatch):
    (real := folder.data / f"*[a] {NASTY}").mkdir()
    (link := folder.data / "link").symlink_to(real)
    put(chain(3), files_dir=real)
    assert held(chain(3), files_dir=link) == 3


def test_commands_count_verify_and_clear(folder, cli):
    put(chain(5), LLAMA)
    put(chain(3), QWEN)
    put(chain(2), QWEN, namespace="other")
    (tier,) = cli("doctor", "--json").json["tiers"]
    assert (tier["capacity_bytes"], tier["free_bytes"] > 0) == (1024 * MIB, True)
    assert 10 * 16384 < tier["bytes"] < 11 * 16384
    assert [(tier["tier"], tier["blocks"]) for tier in cli("stats", "--json").json["tiers"]] == [("files", 8)]
    assert cli("verify").status == 0
    assert "80 of 96 tokens" in cli("explain", "llama", "--token-ids", ",".join(map(str, range(96)))).out
    assert cli("clear", "--model", "qwen", "--yes").status == 0
    assert (held(chain(5), LLAMA), held(chain(3), QWEN), held(chain(2), QWEN, namespace="other")) == (5, 0, 2)
    folder.damage()
    assert cli("verify").status == 1
    cli("verify", "--drop")
    assert cli("verify").status == 0
