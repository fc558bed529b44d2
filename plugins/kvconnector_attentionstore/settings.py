"""Reads the AS_* variables. Those that FastDeploy also has mean the same as there."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import SettingsConfigDict

from kvconnector.settings import EnvSettings, Flag, Seconds, Settings

_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

ShapeName = Literal["config", "cuda", "plain"]


class AttentionStoreSettings(EnvSettings):
    """Each field is the variable AS_<FIELD>, unless it has an alias."""

    model_config = SettingsConfigDict(env_prefix="AS_", protected_namespaces=())

    driver: Annotated[Literal["auto", "sdk", "embedded"], _Lower] = "auto"
    namespace: str = "default_ns"
    model_version: str = "v0"
    pod_name: str = "default_pod"
    pod_per_dp_rank: Flag = Field(default=True, validation_alias="ENABLE_EP_DP_IN_FD")
    device_id: int | None = Field(default=None, ge=0)
    write_total_timeout: Seconds | None = None
    write_slice_block_num: int = Field(default=100, ge=1)
    write_slice_timeout: Seconds = 10.0
    ready_timeout: Seconds = 300.0
    sdk_shape: Annotated[Literal["auto"] | ShapeName, _Lower] = "auto"
    sdk_refuses_none: Flag = False
    sdk_serial: Flag = False
    sdk_h2h_copy: Flag = True
    sdk_gpu_count: int = Field(default=0, ge=0, le=1024)
    sdk_read_old_namespace: Flag | None = None

    def pod(self, core: Settings) -> str:
        return f"{self.pod_name}_{core.role}_{core.dp_id}" if self.pod_per_dp_rank else self.pod_name

    def device(self, core: Settings) -> int:
        return (core.rank or 0) if self.device_id is None else self.device_id

    def save_limit(self, core: Settings) -> float | None:
        """Return the timeout of a whole save if an AS_WRITE_* variable changes it, and otherwise None."""
        if self.write_total_timeout is None and "write_slice_timeout" in self.model_fields_set:
            return max(self.write_slice_timeout, core.timeout)
        return self.write_total_timeout
