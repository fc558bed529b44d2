"""Makes a call with an image for a tiny multimodal model, by trying the forms that such inputs take."""

import inspect
import re
from contextlib import suppress

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.models.auto import image_processing_auto

PIXELS = "pixel_values|(image|flattened)_patches$"


def _noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


def _places(side):
    return torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]


def _tiles():
    return {"pixel_values": _noise(1, 3, 3, 336, 336), "image_sizes": torch.tensor([[336, 336]])}


def _pooled():
    pooling = {"image_token_pooling": torch.arange(144).view(36, 4), "image_grids": torch.tensor([[6, 6, 0, 0]])}
    return {"pixel_values": _noise(1, 729, 3 * 14 * 14), **pooling}


# Inputs that neither the common forms nor the image processor's defaults give, by model type.
OWN_FORMS = {
    "aria": lambda: {"pixel_values": _noise(1, 3, 224, 224)},
    "deepseek_ocr2": lambda: {"pixel_values": _noise(1, 3, 1024, 1024), "num_local_patches": torch.tensor([0])},
    "deepseek_vl_hybrid": lambda: {
        "pixel_values": _noise(1, 3, 64, 64),
        "high_res_pixel_values": _noise(1, 3, 1024, 1024),
    },
    "emu3": lambda: {"pixel_values": _noise(1, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])},
    "fuyu": lambda: {"image_patches": _noise(1, 36, 2700)},
    "gemma4": lambda: {"pixel_values": _noise(1, 36, 768), "image_position_ids": _places(6)},
    "gemma4_unified": lambda: {"pixel_values": _noise(1, 36, 6912), "image_position_ids": _places(6)},
    "kosmos-2.5": lambda: {
        "flattened_patches": torch.cat([_places(6) + 1, _noise(1, 36, 768)], 2),
    },
    "lfm2_vl": lambda: {
        "pixel_values": _noise(1, 144, 768),
        "spatial_shapes": torch.tensor([[12, 12]]),
        "pixel_attention_mask": torch.ones(1, 144, dtype=torch.long),
    },
    "granite4_vision": _tiles,
    "molmo2": _pooled,
    "phi4_multimodal": lambda: {
        "image_pixel_values": _noise(1, 2, 3, 448, 448),
        "image_sizes": torch.tensor([[448, 448]]),
        "image_attention_mask": torch.ones(1, 2, 32, 32),
    },
    "llava_next": _tiles,
    "llava_next_video": _tiles,
    "mllama": lambda: {
        "pixel_values": _noise(1, 1, 4, 3, 56, 56),
        "aspect_ratio_ids": torch.tensor([[6]]),
        "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
    },
    "video_llama_3": lambda: {
        "pixel_values": _noise(144, 768),
        "image_grid_thw": torch.tensor([[1, 12, 12]]),
        "image_merge_sizes": torch.tensor([2]),
    },
}


def has_vision(model):
    names = inspect.signature(model.forward).parameters
    return any(re.search(PIXELS, name) for name in names)


def call_with_image(model):
    """Return arguments for `generate` whose logits depend on an image's pixels, or raise `LookupError`."""
    failures = []
    config = model.config
    token = _first(config, "image_token_id", "image_token_index")
    token = token or _first(getattr(config, "vision_config", None), "image_token_id")
    if token is None and hasattr(model.base_model, "vocabulary_mapping"):
        token = model.base_model.vocabulary_mapping.image_token_id
    for pixels in [OWN_FORMS[config.model_type]()] if config.model_type in OWN_FORMS else _forms(config):
        counts = [36]
        for count in counts:
            for types in ("mm_token_type_ids", None):
                arguments = pixels | _prompt(config, token, count, types)
                try:
                    if _sees(model, arguments):
                        return arguments
                except Exception as error:  # noqa: BLE001
                    failures.append(f"{list(pixels)} {count}: {error!r}")
                    if count == counts[0]:
                        counts += [found for found in _counts_named(str(error)) if found not in counts]
    raise LookupError(f"no form of image fits it: {failures}")


def _first(config, *names):
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _counts_named(message):
    """An error about the number of placeholders gives the number of features, or of their elements."""
    if not re.search("feature|token|placeholder|shape|size", message):
        return []
    numbers = [int(number) for number in re.findall(r"\d+", message)]
    counts = [*numbers, *(number // 64 for number in numbers if number % 64 == 0)]
    return [count for count in dict.fromkeys(counts) if 0 < count < 3000][:4]


def _prompt(config, token, count, types):
    start = _first(config, "vision_start_token_id", "image_start_token_id") or 12
    end = _first(config, "vision_end_token_id", "image_end_token_id") or 13
    ids = torch.tensor([[11, start, *[14 if token is None else token] * count, end, 15, 16]])
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if config.model_type == "kosmos-2.5":
        arguments["image_embeds_position_mask"] = (ids == 14).long()
    return arguments | ({types: (ids == token).long()} if types and token is not None else {})


def _sees(model, arguments):
    other = arguments | {name: value.flip(-2) for name, value in arguments.items() if re.search(PIXELS, name)}
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return not torch.equal(*(model.generate(**inputs, **options).logits[0] for inputs in (arguments, other)))


def _forms(config):
    vision = getattr(config, "vision_config", None) or getattr(config, "vq_config", None) or config
    size, patch = _first(vision, "image_size", "resolution") or 32, _first(vision, "patch_size") or 14
    size, patch = (value[0] if isinstance(value, list | tuple) else value for value in (size, patch))
    grid = {"image_grid_thw": torch.tensor([[1, 12, 12]])}
    for frames in dict.fromkeys([_first(vision, "temporal_patch_size") or 1, 1, 2]):
        yield {"pixel_values": _noise(144, 3 * frames * patch * patch), **grid}
    yield {"pixel_values": _noise(144, 3, patch, patch), **grid}
    image = _noise(1, 3, size, size)
    yield {"pixel_values": image}
    yield {"pixel_values": image[None]}
    yield {"pixel_values_images": image}
    yield {"pixel_values": image[..., : 4 * patch, : 4 * patch], "image_sizes": torch.tensor([[4 * patch] * 2])}
    yield from _processed(config)
    yield {"pixel_values": image[None].repeat(1, 2, 1, 1, 1), "image_sizes": torch.tensor([[size, size]])}


def _processed(config):
    """Yield what the architecture's own image processor makes, with and without the entries only it reads."""
    names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or {}
    picture = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 255, (112, 112, 3), dtype=np.uint8))
    made = {}
    with suppress(Exception):  # some need torchvision
        made = dict(getattr(transformers, names["pil"])()(images=[picture], return_tensors="pt"))
    made = {name: value for name, value in made.items() if isinstance(value, torch.Tensor)}
    if made:
        yield made
        yield {name: value for name, value in made.items() if not re.search("num_|rows|cols|^aspect_ratios", name)}
