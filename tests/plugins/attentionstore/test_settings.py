"""The choice of driver, the variables, the constructor's shapes and the wait for the service."""

import threading

import pytest

import kvconnector as kvc
from kvconnector_attentionstore import readiness
from tests.support import Engine, chain
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


def round_trip(**settings):
    engine = Engine()
    with engine.connect(timeout=60, **settings) as connector:
        for prefix in (chain(4), chain(4, salt="s")):
            assert engine.save(connector, prefix).blocks == 4
            assert connector.lookup(prefix, start=1) == 3
            assert engine.load(connector, prefix, start=1).by_tier == {"attentionstore": 3}


def test_without_the_sdk_the_embedded_driver_serves_after_one_warning(caplog):
    round_trip(backend="attentionstore")
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "attentionstore_sdk cannot be imported" in warning and "AS_DRIVER=embedded" in warning


def test_sdk_is_taken_when_it_imports(sdk, store, caplog):
    round_trip()
    assert sdk.calls and not list(store["dram"].iterdir()) and not caplog.records


def test_embedded_driver_when_asked_for_leaves_the_sdk_alone(sdk, monkeypatch, caplog):
    monkeypatch.setenv("AS_DRIVER", " Embedded ")
    round_trip()
    assert not sdk.calls and not caplog.records


@pytest.fixture(params=["ImportError('no module')", "OSError('libas.so: cannot open')", "TypeError('an old protobuf')"])
def broken_sdk(request, monkeypatch, tmp_path):
    (tmp_path / "attentionstore_sdk.py").write_text(f"raise {request.param}")
    monkeypatch.syspath_prepend(tmp_path)


def test_embedded_driver_stands_in_for_an_sdk_that_does_not_import(broken_sdk, caplog):
    round_trip(backend="attentionstore")
    assert "attentionstore_sdk cannot be imported" in caplog.text


def test_sdk_that_is_asked_for_and_does_not_import_is_refused_with_the_cause(broken_sdk, monkeypatch):
    monkeypatch.setenv("AS_DRIVER", "sdk")
    with pytest.raises(kvc.ConfigError, match=r"AS_DRIVER=sdk.*(no module|libas\.so|protobuf).*AS_DRIVER=embedded"):
        Engine().connect(backend="attentionstore")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AS_DRIVER", "fast"),
        ("ENABLE_EP_DP_IN_FD", "maybe"),
        ("AS_WRITE_SLICE_BLOCK_NUM", "0"),
        ("AS_WRITE_SLICE_TIMEOUT", "-1"),
        ("AS_WRITE_TOTAL_TIMEOUT", "nan"),
        ("AS_SDK_SHAPE", "round"),
        ("AS_SDK_H2H_COPY", "maybe"),
        ("AS_SDK_GPU_COUNT", "-1"),
        ("AS_SDK_READ_OLD_NAMESPACE", "maybe"),
    ],
)
def test_bad_value_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(kvc.ConfigError, match=f"{name}='{value}' is not valid"):
        Engine().connect(backend="attentionstore")


@pytest.mark.parametrize(
    ("value", "pod"),
    [(value, "test_pod_prefill_1") for value in ("", " ", "1", "2", "true", " Yes ", "ON")]
    + [(value, "test_pod") for value in ("0", "False", "no", " off ")],
)
def test_pod_name_gets_role_and_dp_id_unless_switched_off(sdk, monkeypatch, value, pod):
    monkeypatch.setenv("AS_POD_NAME", "test_pod")
    monkeypatch.setenv("ENABLE_EP_DP_IN_FD", value)
    Engine().connect(role="prefill", dp_id=1, rank=3).close()
    assert {(call.instance.pod_name, call.instance.dp_id, call.instance.device_id) for call in sdk.calls} == {
        (pod, 1, 3)
    }


def test_variables_are_read_from_the_env_file_too(sdk, tmp_path):
    (tmp_path / "env").write_text("AS_NAMESPACE=team\r\nAS_MODEL_VERSION=v7\r\nENABLE_EP_DP_IN_FD=no\r\n")
    Engine().connect(env_file=tmp_path / "env").close()
    instances = {call.instance for call in sdk.calls}
    assert {(who.namespace.partition("-")[0], who.pod_name, who.model_version[:3]) for who in instances} == {
        ("team", "default_pod", "v7-")
    }


@pytest.mark.parametrize("driver", ["sdk", "embedded"])
def test_namespace_and_model_version_separate_data_and_pods_share_it(sdk, monkeypatch, driver):
    monkeypatch.setenv("AS_DRIVER", driver)
    engine = Engine()
    with engine.connect(timeout=60) as connector:
        engine.save(connector, chain(3))
    for name, blocks in [("AS_POD_NAME", 3), ("AS_NAMESPACE", 0), ("AS_MODEL_VERSION", 0), ("KVC_NAMESPACE", 0)]:
        with monkeypatch.context() as changed:
            changed.setenv(name, "other")
            with engine.connect(timeout=60, role="decode", dp_id=2) as connector:
                assert (connector.lookup(chain(3)), engine.load(connector, chain(3)).blocks) == (blocks, blocks)


@pytest.mark.parametrize("shape", ["plain", "cuda", "config"])
def test_each_shape_of_the_sdk_is_recognised(sdk, monkeypatch, shape):
    monkeypatch.setenv("FAKE_AS_SHAPE", shape)
    round_trip()


def test_build_with_the_cuda_names_but_the_plain_constructor_works(sdk, monkeypatch):
    from attentionstore_sdk import sdk as names

    monkeypatch.setattr(names, "AttentionStoreSDK", names._Plain, raising=False)
    round_trip()
    monkeypatch.setenv("AS_SDK_SHAPE", "cuda")
    with pytest.raises(kvc.ConfigError, match=r"refused its arguments \(as cuda, .*AS_SDK_SHAPE"):
        Engine().connect()
    monkeypatch.setenv("AS_SDK_SHAPE", "config")
    with pytest.raises(kvc.ConfigError, match="use cuda or plain"):
        Engine().connect()


def test_build_that_refuses_none_gets_empty_values(sdk, monkeypatch):
    monkeypatch.setenv("FAKE_AS_REFUSES_NONE", "1")
    monkeypatch.setenv("AS_SDK_REFUSES_NONE", "yes")
    round_trip()


@pytest.mark.parametrize("shape", ["cuda", "config"])
def test_host_copy_and_the_gpu_count_can_be_set(sdk, monkeypatch, shape):
    variables = {"FAKE_AS_SHAPE": shape, "FAKE_AS_NO_H2H": "1", "AS_SDK_H2H_COPY": "off", "AS_SDK_GPU_COUNT": "8"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    round_trip()
    assert {call.instance.gpu_count for call in sdk.calls} == {8}


def test_service_that_refuses_the_old_namespace_serves_all_the_same(sdk, caplog):
    def construct(call, proceed):
        if call.instance.namespace == "default_ns":
            raise sdk.AttentionStoreSDKError("registered with another layout")
        proceed()

    sdk.hooks["construct"] = construct
    round_trip()
    assert not caplog.records


def test_old_namespace_is_left_alone_on_request(sdk, monkeypatch):
    monkeypatch.setenv("AS_SDK_READ_OLD_NAMESPACE", "off")
    round_trip()
    assert "default_ns" not in {call.instance.namespace for call in sdk.calls}


def refuse(sdk, text, times):
    left = iter(range(times))

    def hook(call, proceed):
        if next(left, None) is not None:
            raise sdk.AttentionStoreSDKError(text)
        return proceed()

    sdk.hooks["match"] = hook


def test_connect_waits_until_the_service_is_ready(sdk):
    refuse(sdk, "error 7: cuda memory not ready", 3)
    round_trip()
    probes = [(call.verb, call.tokens, call.start, call.timeout) for call in sdk.calls[1:5]]
    assert probes == [("match", list(range(sdk.calls[0].instance.block_size + 1)), 0, 5.0)] * 4


def test_later_instance_is_waited_for_too(sdk):
    engine = Engine()
    with engine.connect(timeout=60) as connector:
        refuse(sdk, "cuda memory not ready", 2)
        assert engine.save(connector, chain(2)).blocks == 2


def test_service_that_never_gets_ready_is_unavailable(sdk, monkeypatch):
    monkeypatch.setenv("AS_READY_TIMEOUT", "0.1")
    refuse(sdk, "cuda memory not ready", 1000)
    with pytest.raises(kvc.BackendUnavailable, match=r"cuda memory not ready' after 0\.1 s"):
        Engine().connect()


def test_any_other_error_ends_the_wait_at_once(sdk):
    refuse(sdk, "permission denied", 1000)
    with pytest.raises(kvc.BackendUnavailable, match="permission denied"):
        Engine().connect()
    assert [call.verb for call in sdk.calls] == ["construct", "match"]


def test_constructor_that_hangs_does_not_hang_connect(sdk, monkeypatch):
    monkeypatch.setenv("AS_READY_TIMEOUT", "0.1")
    monkeypatch.setattr(readiness, "PROBE_SECONDS", 0.1)
    released = threading.Event()
    sdk.hooks["construct"] = lambda call, proceed: released.wait()
    try:
        with pytest.raises(kvc.BackendUnavailable, match="gave no answer"):
            Engine().connect()
    finally:
        released.set()
