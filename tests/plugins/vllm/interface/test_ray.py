"""The variables that vLLM copies to the Ray actors of data-parallel engines. Ray itself is not installed."""

import pytest
from vllm import envs
from vllm.ray import ray_env

from kvconnector_vllm import register
from kvconnector_vllm.ray_variables import forward_to_ray
from tests.plugins.vllm.interface.rig import configure


def test_settings_of_the_core_and_the_backends_are_copied_but_not_those_of_one_machine(llama_config):
    configure(llama_config)
    copied = ray_env.get_env_vars_to_copy()
    assert {"KVC_BACKEND", "KVC_ENV_FILE", "MOONCAKE_MASTER", "MOONCAKE_TE_META_DATA_SERVER", "AS_NAMESPACE"} <= copied
    assert not {"KVC_RANK", "MOONCAKE_LOCAL_HOSTNAME", "MOONCAKE_DEVICE"} & copied


@pytest.mark.parametrize("is_used", [False, True])
def test_registering_alone_copies_them_only_if_a_setting_is_set(monkeypatch, is_used):
    monkeypatch.setattr(ray_env, "DEFAULT_EXTRA_ENV_VARS", set())
    monkeypatch.setattr("os.environ", {"KVC_BACKEND": "mooncake"} if is_used else {})
    register()
    assert ("MOONCAKE_MASTER" in ray_env.get_env_vars_to_copy()) == is_used


def test_key_of_vllms_compilation_cache_stays_the_same():
    before = envs.compile_factors()
    forward_to_ray()
    assert envs.compile_factors() == before
    assert not envs.VLLM_RAY_EXTRA_ENV_VARS_TO_COPY


@pytest.mark.parametrize("uses_s3", [False, True])
def test_aws_keys_are_copied_only_for_the_s3_backend_and_a_pods_role_never(monkeypatch, uses_s3):
    monkeypatch.setattr(ray_env, "DEFAULT_EXTRA_ENV_VARS", set())
    monkeypatch.setenv("KVC_S3_URL", "s3://bucket" * uses_s3)
    forward_to_ray()
    copied = ray_env.DEFAULT_EXTRA_ENV_VARS
    assert ("AWS_SECRET_ACCESS_KEY" in copied, "AWS_WEB_IDENTITY_TOKEN_FILE" in copied) == (uses_s3, False)
