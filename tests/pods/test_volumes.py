"""Volumes that belong to root, used by pods under different user ids, by root, and by strangers."""

import os
import signal
import stat
import struct

import pytest

A, B, STRANGER, GROUP = 54321, 54322, 54323, 5000
SAVE = "with engine.connect() as connector: print(engine.save(connector, chain(8)).by_tier)"
LOAD = "with engine.connect() as connector: print(engine.load(connector, chain(8)).by_tier)"
ENTER = "print([os.access(path, os.R_OK) or os.access(path, os.X_OK) for path in Path('/kv').iterdir()])"


def on(volume, folder="/kv", **more):
    return {"volumes": {"/kv": volume}, "KVC_DRAM_DIR": folder, "KVC_DISK_DIR": folder, **more}


@pytest.mark.parametrize(
    ("mode", "folder"), [(0o777, "/kv"), (0o2770, "/kv"), (0o1777, "/kv/cache"), (0o777, "/kv/a/b")], ids=str
)
def test_each_user_id_gets_a_store_of_its_own_in_a_volume_of_roots(node, mode, folder):
    pod = on(node.volume(mode, GROUP), folder, groups=[GROUP])
    assert node.run(SAVE, user=A, **pod).logged("WARNING") == []
    second = node.run(f"{LOAD}\nlogging.disable()\n{SAVE}\n{LOAD}", user=B, **pod)
    assert second.out.splitlines() == ["{}", "{'dram': 8}", "{'dram': 8}"]
    dram, disk = second.logged("WARNING")
    assert "belongs to another user" in dram and "KVC_GROUP" in disk
    for user in (A, B):
        assert node.run(LOAD, user=user, KVC_DRAM_SIZE="0", **pod).out == "{'disk': 8}"


def test_a_folder_that_fs_group_has_opened_is_closed_again_and_kept(node):
    volume = node.volume(0o2770, GROUP)
    pod = on(volume, groups=[GROUP], KVC_DRAM_SIZE="0")
    node.run(SAVE, **pod)
    node.apply_fs_group(volume, GROUP)
    node.run("os.mkdir('/kv/disk/v9-0')", user=STRANGER, **pod)
    assert node.run(LOAD, **pod).out == "{'disk': 8}"
    assert stat.S_IMODE((volume / "disk").stat().st_mode) == 0o700


def test_members_of_a_group_share_one_store_at_once_whatever_their_umask(node):
    volume = node.volume()
    pod = on(volume, "/kv/cache", groups=[GROUP], KVC_GROUP=str(GROUP), KVC_DRAM_SIZE="256k", KVC_DISK_SIZE="8m")
    code = """
        os.umask(0o077)
        with engine.connect() as connector:
            print(flush=True)
            input()
            for name in range(os.getuid() % 2, 40, 2):
                assert engine.save(connector, chain(8, name)).blocks == 8
    """
    pods = [node.spawn(code, user=user, **pod) for user in (A, B)]
    for each in pods:
        each.stdout.readline()
    for each in pods:
        each.stdin.write("\n")
        each.stdin.flush()
    assert [(outcome.status, outcome.logged("WARNING")) for outcome in map(node.finish, pods)] == [(0, [])] * 2
    node.apply_fs_group(volume, GROUP)
    code = "with engine.connect() as c: print({engine.load(c, chain(8, name)).blocks for name in range(40)})"
    assert node.run(code, user=54329, **pod).out == "{8}"
    assert node.command("clear", "--yes", user=54330, **pod).status == 0
    assert node.run(code, user=A, **pod).out == "{0}"


@pytest.mark.parametrize("shared", [{}, {"KVC_GROUP": str(GROUP)}], ids=["private", "group"])
def test_a_stranger_can_read_nothing(node, shared):
    volume = node.volume(0o2777, GROUP)
    node.run(SAVE, groups=[GROUP], **on(volume, **shared))
    assert node.run(ENTER, user=STRANGER, **on(volume)).out == "[False, False]"
    seen = node.command("stats", "--json", user=STRANGER, **on(volume))
    assert seen.json["identities"] == [] if shared else "belongs to another user" in seen.err
    assert "one of this user's groups" in node.command("stats", user=STRANGER, **on(volume, KVC_GROUP=str(GROUP))).err


PLANT = f"""
    {SAVE}
    for path in (Path("/kv/disk"), *Path("/kv/disk").rglob("*")):
        path.chmod(0o6777)
"""


def test_a_strangers_store_is_not_used_under_any_of_its_names(node):
    volume = node.volume(0o2777, GROUP)
    pod = on(volume, KVC_DRAM_SIZE="0")
    node.run(PLANT, user=STRANGER, **pod)
    assert node.run(LOAD, user=A, **pod).out == "{}"
    (volume / "disk").rename(volume / f"disk-group-{GROUP}")
    (volume / "disk").symlink_to(f"disk-group-{GROUP}")
    (volume / f"disk-{B}").symlink_to(f"disk-group-{GROUP}")
    for options in ({"user": B}, {"user": B, "groups": [GROUP], "KVC_GROUP": str(GROUP)}):
        assert "it belongs to another user" in node.finish(node.spawn(LOAD, **options, **pod)).err


def test_a_folder_swapped_for_a_strangers_under_a_running_engine_is_left(node):
    volume = node.volume()
    pod = on(volume, KVC_DRAM_SIZE="0")
    code = """
        with engine.connect() as connector:
            print(flush=True)
            input()
            print(engine.load(connector, chain(8)).blocks, engine.save(connector, chain(8, 1)).blocks)
    """
    engine = node.spawn(code, user=A, **pod)
    engine.stdout.readline()
    engine.send_signal(signal.SIGSTOP)  # or it would make its folder again before the stranger can
    node.run("    os.rename('/kv/disk', '/kv/aside')" + PLANT, user=STRANGER, **pod)
    before = {path: path.stat().st_mtime_ns for path in (volume / "disk").rglob("*")}
    engine.send_signal(signal.SIGCONT)
    engine.stdin.write("\n")
    assert node.finish(engine).out == "0 8"
    assert {path: path.stat().st_mtime_ns for path in (volume / "disk").rglob("*")} == before


def test_a_stranger_in_the_default_folders_place_does_not_stop_the_engine(node):
    pod = {"volumes": {"/dev/shm": node.volume(0o1777)}, "KVC_DISK_SIZE": "0"}
    node.run(f"os.mkdir('/dev/shm/kvconnector-{A}', 0o755)", user=STRANGER, **pod)
    assert node.run(SAVE, user=A, **pod).out == "{'dram': 8}"


def test_root_sees_and_clears_every_users_store_and_leaves_no_file_of_its_own(node):
    volume, closed = node.volume(), node.volume(0o700)
    for user in (A, B):
        node.run(SAVE, user=user, **on(volume))
    (closed / "kv").mkdir()
    root = {**on(volume, "/closed/kv"), "volumes": {"/closed": closed, "/closed/kv": volume}, "user": 0}
    blocks = dict.fromkeys(("dram", f"dram-{B}", "disk", f"disk-{B}"), 8)
    for command in ("stats", "verify"):
        assert {row["tier"]: row["blocks"] for row in node.command(command, "--json", **root).json["tiers"]} == blocks
    assert node.command("doctor", **root).status == 0
    assert node.command("clear", "--yes", "--json", **root).json["removed_blocks"] == blocks
    assert {path.stat().st_uid for path in volume.rglob("*")} == {A, B}
    assert node.run(LOAD, user=B, **on(volume)).out == "{}"


def test_root_finds_the_store_of_a_user_whose_usual_folder_was_taken(node):
    pod = on(node.volume(), "/kv/a/b", KVC_DRAM_SIZE="0")
    for user in (A, B):
        node.run(SAVE, user=user, **pod)
    assert node.command("clear", "--yes", "--json", user=0, **pod).json["removed_blocks"] == {"disk": 8, f"disk-{B}": 8}


def test_a_volumes_default_acl_does_not_open_a_groups_store(node):
    entries = [(0x01, 7, -1), (0x02, 7, STRANGER), (0x04, 7, -1), (0x10, 7, -1), (0x20, 7, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(volume := node.volume(), "system.posix_acl_default", acl)
    node.run(SAVE, groups=[GROUP], **on(volume, KVC_GROUP=str(GROUP)))
    assert node.run(ENTER, user=STRANGER, **on(volume)).out == "[False, False]"


def test_root_does_not_write_through_a_users_link(node):
    volume = node.volume()
    pod = on(volume, KVC_DRAM_SIZE="0")
    node.run(SAVE, user=A, **pod)
    (precious := volume / "precious").write_bytes(bytes(1 << 22))
    segment = max(volume.rglob("segment-*"))
    segment.unlink()
    segment.symlink_to("/kv/precious")
    os.lchown(segment, A, A)
    assert "Permission denied" in node.command("clear", "--yes", user=0, **pod).err
    assert precious.stat().st_size == 1 << 22


def test_the_next_user_id_remembers_digests_in_a_folder_of_its_own(node):
    code = """
        from kvconnector.base.private_folder import Audience
        from kvconnector.keys.weights.file_digests import Remembered, Task, WeightFile, sha256
        task, remembered = Task(WeightFile.at(Path("/kv/weights")), sha256), Remembered([Path("/kv")], Audience())
        print(remembered.get(task) is not None)
        remembered.compute([task], 1)
    """
    ((volume := node.volume()) / "weights").write_bytes(b"weights")
    assert [node.run(code, user=user, **on(volume)).out for user in (A, B, B)] == ["False", "False", "True"]
