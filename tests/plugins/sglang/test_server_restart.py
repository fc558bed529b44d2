"""A whole SGLang server is killed, and the next one answers from the store, bit for bit."""

import pytest

from tests.plugins.sglang import tiny_models
from tests.plugins.sglang.server import STORED, launch

pytestmark = pytest.mark.timeout(1200)
OVERLAP, NO_OVERLAP, TWO_RANKS = [], ["--disable-overlap-schedule"], ["--tp-size", 2]


@pytest.mark.parametrize(
    ("backend", "write_model", "flags"),
    [
        pytest.param("mooncake", tiny_models.llama, OVERLAP, id="mooncake"),
        pytest.param("local", tiny_models.deepseek, OVERLAP, id="local, MLA", marks=pytest.mark.slow),
        pytest.param("local", tiny_models.llama, NO_OVERLAP, id="local, no overlap", marks=pytest.mark.slow),
        pytest.param("local", tiny_models.llama, TWO_RANKS, id="local, two ranks", marks=pytest.mark.slow),
        pytest.param(
            "mooncake", tiny_models.deepseek, TWO_RANKS, id="mooncake, MLA, two ranks", marks=pytest.mark.slow
        ),
    ],
)
def test_a_restarted_server_answers_as_from_its_own_cache(request, tmp_path, backend, write_model, flags):
    if backend == "mooncake":
        request.getfixturevalue("cluster")
    model, burst = write_model(tmp_path / "model"), ["a", "b", "c", "d"]
    with launch(tmp_path / "first.log", model, *flags, KVC_AUDIT="1") as server:
        assert server.call("server_info", "GET").json()["disable_overlap_schedule"] == (flags is NO_OVERLAP)
        alone = server.compute("alone")
        # These are saved while the scheduler runs other batches. Their device hits are taken one at a time, since
        # rounding depends on the batch.
        server.ask_together(burst)
        on_device = [server.ask(name) for name in burst]
        assert [answer[:2] for answer in on_device] == [(STORED, 0)] * len(burst)
        server.flush()
        assert len(server.lines("kvconnector ignores KVC_AUDIT")) == 1
    with launch(tmp_path / "second.log", model, *flags) as server:
        assert server.ask("alone") == alone
        assert [answer[:2] for answer in server.ask_together(burst)] == [(0, STORED)] * len(burst)
        assert [server.ask(name) for name in burst] == on_device
        assert server.ask("alone", cache_salt="another tenant")[:2] == (0, 0)
