"""What the server's main process refuses, and what it tells the transfer processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvconnector as kvc
import kvconnector_fastdeploy
from tests.plugins.fastdeploy.engine import main_process, refusal, save_model, server, tokens, transfer_process

MOONCAKE = ("--kvcache-storage-backend", "mooncake")
REPLAY = {"enable_routing_replay": True}


def transfer_logs(model):
    return sorted(path.name for path in model.with_name("log").glob("launch_*.log"))


@pytest.mark.parametrize("way", ["flag", "abbreviated", "file", "keyword"])
def test_routing_replay_stops_the_launch_however_it_is_given(model, tmp_path, way):
    (tmp_path / "options").write_text(json.dumps({"routing_replay_config": REPLAY}))
    flags = {
        "flag": (*MOONCAKE, "--routing-replay-config", json.dumps(REPLAY)),
        "abbreviated": ("--kvcache-storage=attention_store", f"--routing={json.dumps(REPLAY)}"),
        "file": (*MOONCAKE, "--config", tmp_path / "options"),
        "keyword": (),
    }[way]
    code = f"serve({str(model)!r}, 'mooncake', routing_replay_config={REPLAY})" if way == "keyword" else None
    assert "ConfigError: kvconnector does not store the routing rows" in refusal(main_process(model, *flags, code=code))
    assert transfer_logs(model) == []


def test_a_transfer_process_refuses_routing_replay_by_itself(model):
    process = transfer_process(model, "mooncake", routing_replay_config=json.dumps(REPLAY), stderr=subprocess.PIPE)
    assert "routing rows" in refusal(process)


def test_routing_replay_is_no_obstacle_when_it_is_off_or_there_is_no_storage(model):
    with server(model, "--routing-replay-config", '{"enable_routing_replay": false}') as call:
        assert call("generate", prompt=tokens(2)) == 0
    with server(model, code=f"serve({str(model)!r}, routing_replay_config={REPLAY})") as call:
        assert call("generate", prompt=tokens(2)) == 0


def test_a_bad_setting_stops_the_launch_before_a_transfer_process_starts(model, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "lots")
    assert "KVC_DRAM_SIZE" in refusal(main_process(model, *MOONCAKE))
    assert transfer_logs(model) == []


@pytest.mark.parametrize(
    ("variable", "flags", "message"),
    [
        ("FD_KVC_TP_SIZE=0", MOONCAKE, "FD_KVC_TP_SIZE"),
        ("FD_AS_ONLY_FLUSH=1", ("--kvcache-storage-backend", "attention_store"), "FD_AS_ONLY_FLUSH"),
        ("FD_PD_TRANSFER_VIA_STORAGE=1", ("--kvcache-storage-backend", "attention_store"), "partial block"),
        ("FD_PD_TRANSFER_VIA_STORAGE=1", MOONCAKE, "names no image"),
        ("KVC_WEIGHTS_VERSION=", (*MOONCAKE, "--dynamic-load-weight"), "set KVC_WEIGHTS_VERSION"),
        ("KVC_WEIGHTS_VERSION=", (*MOONCAKE, "--load-choices", "dummy"), "set KVC_WEIGHTS_VERSION"),
    ],
)
def test_the_entry_point_refuses_what_the_command_line_shows(model, monkeypatch, variable, flags, message):
    monkeypatch.setenv(*variable.split("="))
    sys.argv[1:] = ["--model", str(save_model(model, vision_config={"depth": 2})), *flags]
    with pytest.raises(kvc.ConfigError, match=message):
        kvconnector_fastdeploy.register()


@pytest.mark.parametrize(("cause", "message"), [("backend", "KVC_BACKEND names 'lost'"), ("shape", "has 5 layers")])
def test_a_transfer_process_that_dies_stops_the_launch_with_its_reason(model, monkeypatch, cause, message):
    if cause == "backend":
        monkeypatch.setenv("KVC_BACKEND", "lost")
    else:
        save_model(model, num_hidden_layers=5)
    said = refusal(main_process(model, *MOONCAKE))
    assert message in said
    assert "log/launch_cache_transfer_manager_0.log" in said


def test_the_log_file_that_the_docs_name_says_that_the_plugin_took_effect(model):
    with server(model):
        (name,) = transfer_logs(model)
        assert "kvconnector is serving as FastDeploy's MooncakeStore" in (model.with_name("log") / name).read_text()
    assert name.replace("0", "N") in (Path(__file__).parents[3] / "docs/fastdeploy.md").read_text()


def test_the_servers_own_quantization_decides_and_keeps_the_keys_that_the_variable_gave(model, tmp_path):
    os.environ["FD_KVC_QUANTIZATION"] = "wint4"
    with server(model, "--quantization", "wint4") as call:
        call("generate", prompt=tokens(3))
    with server(model, "--quantization", "wint8") as call:
        assert call("generate", prompt=tokens(3)) == 0
    del os.environ["FD_KVC_QUANTIZATION"]
    (tmp_path / "options").write_text(json.dumps({"quantization": "wint4"}))
    with server(model, "--config", tmp_path / "options") as call:
        assert call("generate", prompt=tokens(3)) == 3


def test_a_decoder_gets_the_last_partial_block_through_the_store(model):
    os.environ["FD_PD_TRANSFER_VIA_STORAGE"] = "1"
    with server(model) as call:
        assert call("hand_over", role="prefill", prompt=tokens(2)) == 3
        assert call("hand_over", role="decode", prompt=tokens(2)) == 3
        assert call("hand_over", role="decode", prompt=tokens(2)[:-1]) == 2
