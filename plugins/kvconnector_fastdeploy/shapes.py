"""Works out the shape of one rank's blocks, and checks every size that FastDeploy passes against it."""

from dataclasses import dataclass
from typing import Any

import kvconnector as kvc
from kvconnector_fastdeploy.launch import Launch
from kvconnector_fastdeploy.model_config import text_config

_ITEM_BYTES = {"block_wise_fp8": 1, "uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class BlockShape:
    """A block's shape. A field that neither FastDeploy nor config.json gives is None or empty, and is not checked."""

    layers: int | None  # with those of the draft model
    heads: int | None
    tokens: int | None
    head_bytes: tuple[int, ...]  # the possible sizes of one head of one token; uint8 may be int8 or int4
    scale_bytes: int | None  # of one scale, where blocks have them
    is_transposed: bool  # whether tokens come before heads; FastDeploy then confuses the two

    @classmethod
    def of(cls, launch: Launch, ranks: int) -> "BlockShape":
        """Return the shape that `launch` announces. Raises `ConfigError` if it is not the model's on `ranks` ranks."""
        config, dtype = text_config(launch.folder), launch["cache_dtype"]
        depths, widths = _depths(config), _widths(config, dtype)
        kv_heads = _number(config, "num_key_value_heads")
        heads = kv_heads and max(1, kv_heads // ranks)  # with more ranks than heads, each rank has a copy of one
        layers, tokens, is_transposed = launch.layers or next(iter(depths), None), launch["block_size"], False
        if depths and layers not in depths:
            raise kvc.ConfigError(
                f"FastDeploy announces a cache of {layers} layers, but the model has {depths[0]} layers"
            )
        if shape := launch.cache_shape:
            if len(shape) != 4 or (heads and heads not in shape[1:3]) or (widths and shape[3] not in widths):
                raise kvc.ConfigError(
                    f"FastDeploy announces a {dtype} cache of the shape {list(shape)}, but on each of {ranks} ranks "
                    f"the model has {heads or 'its'} KV heads of width {widths[0] if widths else 'unknown'}"
                )
            is_transposed, heads, tokens, widths = heads not in (None, shape[1]), shape[1], shape[2], shape[3:]
        layers = layers and layers + _draft_layers(launch.draft)
        head_bytes = tuple(width * _ITEM_BYTES[dtype] for width in widths if dtype in _ITEM_BYTES)
        scale_bytes = _ITEM_BYTES.get(launch.compute_dtype) if dtype == "block_wise_fp8" else None
        if dtype == "block_wise_fp8" and not (layers and heads and head_bytes and scale_bytes):
            raise kvc.ConfigError(
                "the size of a block_wise_fp8 block's scales is in neither FastDeploy's flags nor config.json"
            )
        return cls(layers, heads, tokens, head_bytes, scale_bytes, is_transposed)

    def check_slot(self, size: int) -> None:
        """Raise `ConfigError` unless a staging slot of `size` bytes holds exactly one block's K, or its scales."""
        if not (self.layers and self.heads and self.tokens and self.head_bytes):
            return
        rows = self.layers * self.heads * self.tokens
        if size not in [rows * each for each in (*self.head_bytes, self.scale_bytes or 0)]:
            scales = f", and {rows * self.scale_bytes} of scales" if self.scale_bytes else ""
            raise kvc.ConfigError(
                f"FastDeploy's staging buffer has slots of {size} bytes, but a block of {self.layers} layers, "
                f"{self.heads} heads and {self.tokens} tokens has {rows * self.head_bytes[0]} bytes of K{scales}"
            )

    def check_layers(self, layers: int, tokens: int, layer_bytes: int) -> None:
        """Raise `ConfigError` unless a block has these layers and tokens, and `layer_bytes` of K in each layer."""
        if self.is_transposed:
            raise kvc.ConfigError(
                "this attention backend puts tokens before heads, so FastDeploy gives attention_store the wrong block "
                "size: use --kvcache-storage-backend mooncake"
            )
        sizes = [self.heads * tokens * each for each in self.head_bytes] if self.heads else []
        for what, given, allowed in (
            ("layers", layers, [self.layers or layers]),
            ("tokens", tokens, [self.tokens or tokens]),
            ("bytes of K in each layer", layer_bytes, sizes or [layer_bytes]),
        ):
            if given not in allowed:
                raise kvc.ConfigError(f"FastDeploy hands over blocks of {given} {what}, but they have {allowed[0]}")


def _number(config: dict[str, Any], name: str) -> int | None:
    value = config.get(name)
    return value if isinstance(value, int) and value > 0 else None


def _depths(config: dict[str, Any]) -> tuple[int, ...]:
    """Return the possible layer counts. FastDeploy drops `remove_tail_layer` layers, except from a pooling model."""
    layers = _number(config, "num_hidden_layers")
    return (layers - (_number(config, "remove_tail_layer") or 0), layers) if layers else ()


def _widths(config: dict[str, Any], dtype: str) -> tuple[int, ...]:
    hidden, heads = _number(config, "hidden_size"), _number(config, "num_attention_heads")
    if not (width := _number(config, "head_dim") or (hidden // heads if hidden and heads else None)):
        return ()
    return (width, width // 2) if dtype == "uint8" else (width,)


def _draft_layers(draft: dict[str, Any]) -> int:
    return int(draft.get("num_extra_cache_layer", draft.get("method") == "mtp"))
