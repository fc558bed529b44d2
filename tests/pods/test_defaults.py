"""With no setting at all, a pod serves from what it has, and says once what it gave up."""

import pytest

SERVE = """
    for attempt in range(2):
        with engine.connect() as connector:
            engine.save(connector, chain(8, attempt))
            print(engine.load(connector, chain(8, attempt)).by_tier)
            assert not any(sample.value for family in connector.metrics.collect() for sample in family.samples
                           if sample.name == "kvconnector_backend_faults_total")
        if not attempt:
            logging.disable()
"""


@pytest.mark.parametrize("home", [None, "/", "/user", "relative"])
def test_without_a_writable_home_it_serves_from_dram(node, home):
    work = node.volume()
    volumes = {"/user:ro": node.volume(), "/cwd": work}
    code = "    os.chdir('/cwd')\n" + SERVE
    outcome = node.run(code, volumes=volumes, **({"HOME": home} if home else {}))
    assert outcome.out.splitlines() == ["{'dram': 8}"] * 2
    (warning,), (line,) = outcome.logged("WARNING"), outcome.logged("INFO")
    assert warning.startswith("there is no disk tier") and "read-only" in warning and "KVC_DISK_DIR" in warning
    assert "dram 512.0 MiB in '/dev/shm/kvconnector-54321/dram', no disk tier" in line
    assert not list(work.iterdir())


@pytest.mark.parametrize("mode", [0o700, 0o755])
def test_a_home_that_belongs_to_root_costs_only_the_disk_tier_and_doctor_agrees(node, mode):
    pod = {"volumes": {"/user": node.volume(mode)}, "HOME": "/user"}
    (warning,) = node.run(SERVE, **pod).logged("WARNING")
    assert "user 54321 cannot write to '/user'" in warning
    doctor = node.command("doctor", "--json", **pod)
    assert (doctor.status, doctor.json["problems"]) == (0, [{"severity": "warning", "message": warning}])
    assert [trip["tier"] for trip in doctor.json["round_trips"]] == ["dram"]
    assert node.command("stats", **pod).status == 0


def test_a_64_mb_shm_is_half_used_and_named_once(node):
    outcome = node.run(SERVE, shm="64m", volumes={"/user": node.volume()}, HOME="/user")
    (warning,) = outcome.logged("WARNING")
    assert outcome.out.splitlines() == ["{'dram': 8}"] * 2
    assert "takes only 32.0 MiB" in warning and "--shm-size" in warning and "medium: Memory" in warning


def test_a_small_shm_keeps_the_room_that_vllm_needs_to_restart(node):
    (line,) = node.run(SERVE, shm="256m", KVC_DISK_SIZE="0").logged("INFO")
    assert "dram 32.0 MiB" in line


def test_without_a_writable_shm_it_serves_from_the_disk(node):
    outcome = node.run(SERVE, volumes={"/user": node.volume(), "/dev/shm:ro": node.volume()}, HOME="/user")
    (warning,) = outcome.logged("WARNING")
    assert outcome.out.splitlines() == ["{'disk': 8}"] * 2
    assert warning.startswith("there is no dram tier") and "KVC_DRAM_DIR" in warning


def test_with_nowhere_to_write_the_error_names_both_folders(node):
    pod = {"volumes": {"/dev/shm:ro": node.volume()}}
    error = node.finish(node.spawn("engine.connect()", **pod)).err.splitlines()[-1]
    assert "BackendUnavailable" in error and "KVC_DRAM_DIR" in error and "KVC_DISK_DIR" in error
    assert "has no tier" in node.command("doctor", **pod).err


@pytest.mark.parametrize(
    ("folder", "cause"), [("~/kv", "this user has no home"), ("/kv", "Permission denied"), ("/kv/a/b", "user 54321")]
)
def test_a_chosen_folder_that_cannot_be_made_is_an_error(node, folder, cause):
    pod = node.spawn("engine.connect()", volumes={"/kv": node.volume(0o755)}, KVC_DISK_DIR=folder)
    error = node.finish(pod).err.splitlines()[-1]
    assert "ConfigError" in error and "KVC_DISK_DIR" in error and cause in error


FILL = """
    engine = Engine(blocks=16, piece_bytes=1 << 18)
    ballast = np.ones(int(os.environ["BALLAST"]) << 20, np.uint8)
    with engine.connect(disk_size=0) as connector:
        for name in range(48):
            assert connector.save(chain(16, name), engine.ids).blocks == 16
        assert engine.save(connector, chain(16, 99)).blocks == engine.load(connector, chain(16, 99)).blocks == 16
    print(next(Path("/dev/shm").rglob("arena")).stat().st_size >> 20)
"""


def test_the_default_size_is_a_quarter_of_an_enclosing_cgroups_limit(node):
    outcome = node.run(FILL, shm="8g", cgroup=node.cgroup(512 << 20), BALLAST="0")
    (warning,) = outcome.logged("WARNING")
    assert outcome.out == "128" and "raise the container's limit" in warning


@pytest.mark.parametrize("size", [{}, {"KVC_DRAM_SIZE": "4GB"}], ids=["default", "too large"])
def test_dram_stops_growing_before_the_kernel_would_kill_the_engine(node, size):
    outcome = node.run(FILL, shm="8g", cgroup=node.cgroup(1 << 30), BALLAST="750", **size)
    (warning,) = outcome.logged("WARNING")
    assert 16 <= int(outcome.out) < 200 and "memory limit" in warning
