"""Real file systems that run out of space, mounted in a namespace of the child's own."""

import os

from tests.support import run

PRELUDE = """
        import logging
        logging.basicConfig(stream=sys.stdout, format="LOG %(message)s")
        def print(*values):  # in one write, or another thread's log line could land inside
            sys.stdout.write(" ".join(map(str, values)) + "\\n")
        small = Path(sys.argv[1])
        def fill():
            with (small / "ballast").open("wb", buffering=0) as file:
                try:
                    while True:
                        file.write(bytes(4096))
                except OSError:
                    pass
        engine = Engine(blocks=32, piece_bytes=65536)
"""


def on_small_file_system(tmp_path, size, code):
    (folder := tmp_path / "small").mkdir()
    mount = ["sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', str(folder)]
    launcher = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), *mount]
    lines = run(PRELUDE + code, folder, launcher=launcher).splitlines()
    return [line for line in lines if line.startswith("LOG")], [line for line in lines if not line.startswith("LOG")]


def test_a_64_mb_tmpfs_is_one_warning_and_a_smaller_cache(tmp_path):
    code = """
        with engine.connect(dram_dir=small, dram_size="4g", disk_size=0) as connector:
            for name in range(20):
                assert engine.save(connector, chain(32, name)).blocks == 32
                assert engine.load(connector, chain(32, name)).blocks == 32
            print(connector.lookup(chain(32, 0)), connector.lookup(chain(32, 15)))
    """
    (warning,), printed = on_small_file_system(tmp_path, "64m", code)
    assert "--shm-size" in warning
    assert printed == ["0 32"]


def test_a_tmpfs_that_others_fill_up_goes_on_serving(tmp_path):
    code = """
        with engine.connect(dram_dir=small, disk_size=0) as connector:
            engine.save(connector, chain(32))
            fill()
            print(engine.load(connector, chain(32)).blocks)
            for name in range(1, 6):
                saved = engine.save(connector, chain(32, name))
                assert saved.reason in (None, "full") and engine.load(connector, chain(32, name)).blocks == saved.blocks
            (small / "ballast").unlink()
            print(engine.save(connector, chain(32, 9)).blocks, engine.load(connector, chain(32, 9)).blocks)
    """
    assert on_small_file_system(tmp_path, "64m", code)[1] == ["32", "32 32"]


def test_a_full_disk_is_counted_and_reads_go_on(tmp_path):
    code = """
        with engine.connect(disk_dir=small, disk_size="1g", dram_size=0) as connector:
            engine.save(connector, chain(32))
            fill()
            print({engine.save(connector, chain(32, name)).reason for name in range(1, 6)})
            print(metric(connector, "backend_faults_total", backend="local", kind="full") >= 5)
            print(engine.load(connector, chain(32)).blocks)
            (small / "ballast").unlink()
            print(engine.save(connector, chain(32, 1)).blocks)
    """
    warnings, printed = on_small_file_system(tmp_path, "64m", code)
    assert printed == ["{'full'}", "True", "32", "32"]
    assert len(warnings) == 1


def test_a_log_larger_than_its_disk_still_turns_over(tmp_path):
    code = """
        with engine.connect(disk_dir=small, disk_size="1g", dram_size=0) as connector:
            print({engine.save(connector, chain(16, name)).blocks for name in range(40)})
            print(engine.load(connector, chain(16, 39)).blocks)
    """
    assert on_small_file_system(tmp_path, "64m", code)[1] == ["{16}", "16"]


def test_either_tier_serves_when_the_other_is_full_from_the_start(tmp_path):
    code = """
        fill()
        for name, full in enumerate(["disk_dir", "dram_dir"]):
            with engine.connect(dram_size="16m", **{full: small}) as connector:
                for turn in range(4):
                    engine.save(connector, chain(32, 10 * name + turn))
                print(engine.load(connector, chain(32, 10 * name + 3)).by_tier)
    """
    assert on_small_file_system(tmp_path, "1m", code)[1] == ["{'dram': 32}", "{'disk': 32}"]
