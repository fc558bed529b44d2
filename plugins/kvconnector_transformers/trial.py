"""Defines the probe's experiments. Each computes the KV of a synthetic prompt in two ways, and compares them."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig, cache_utils

from kvconnector_transformers import caches, support
from kvconnector_transformers.caches import KV

LONG, MEDIUM, _SHORT = 100, 24, 8
_NOT_PER_TOKEN = "its cache is not one key and one value for each token in each layer"
Disagreements = set[tuple[str, int]]  # what was compared, and at which token


class Irregular(Exception):
    """The model does not behave as a decoder with a KV cache does. The message says how."""


@dataclass(frozen=True)
class Run:
    kv: KV
    layers: list[int]
    logits: torch.Tensor  # [batch, steps, vocabulary]


class Subject:
    """The model being tested, with the limits and special tokens that every trial needs to know."""

    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config.get_text_config(decoder=True)
        names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
        limits = [limit for name in names if isinstance(limit := getattr(config, name, None), int) and limit > 0]
        # Some position embeddings begin with rows for padding, hence the margin. Reading past the end is fatal on a
        # GPU.
        self.positions = min(limits, default=1 << 30) - 4
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self.vocabulary = _vocabulary(model)
        self.special = _special_tokens(model.config.to_dict()) | _special_tokens(model.generation_config.to_dict())
        pad = getattr(config, "pad_token_id", None)
        self.pad = pad if isinstance(pad, int) and 0 <= pad < self.vocabulary else 0
        self.epsilon = _epsilon(model)
        defaults = GenerationConfig._get_default_generation_params()
        standard = vars(GenerationConfig())  # type: ignore[no-untyped-call]
        changed = model.generation_config.to_diff_dict().keys() & standard.keys()
        self._greedy = {name: defaults.get(name) for name in changed if name[0] != "_"}
        self._greedy |= {"max_length": None, "use_cache": True, "pad_token_id": self.pad}
        self._greedy |= {"output_logits": True, "return_dict_in_generate": True}
        self._greedy.pop("transformers_version", None)

    def generate(
        self,
        rows: Sequence[Sequence[int]],
        cache: Any,
        answers: Sequence[Sequence[int]] | None = None,
        *,
        zeros: str | None = None,
        last_position: int | None = None,
        hidden: int = 0,
    ) -> Run:
        """Generate from the left-padded `rows`, forcing each row's `answers`, and return the KV and the logits.

        If `cache` is None, this is a plain call and returns no KV. `zeros` names an input to pass with a zero for each
        token. `last_position` replaces the last token's position, and `hidden` adds columns of padding. Raises
        `Irregular` if the model does not behave as a decoder does.
        """
        width = hidden + max(map(len, rows))
        tokens = torch.tensor([[self.pad] * (width - len(row)) + list(row) for row in rows], device=self.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=self.device)
        extra = {"attention_mask": mask} if cache is None else caches.arguments(self.model, tokens, mask, cache)
        if zeros:
            extra[zeros] = torch.zeros_like(tokens)
        if last_position is not None and "position_ids" in extra:
            extra["position_ids"] = extra["position_ids"].clone()
            extra["position_ids"][..., -1] = last_position
        dictated = torch.tensor(answers or [[] for _ in rows], dtype=torch.long)
        steps = dictated.shape[1] + 1

        def dictate(row: int, so_far: torch.Tensor) -> list[int]:
            if (step := len(so_far) - width) >= steps:
                raise Irregular("its generate does not stop at max_new_tokens")
            return [int(dictated[row, step]) if step < steps - 1 else self.pad]

        extra |= {"max_new_tokens": steps, "prefix_allowed_tokens_fn": dictate}
        output = self.model.generate(tokens, **self._greedy | extra)
        sequences = getattr(output, "sequences", output)
        expected = torch.cat([tokens.cpu(), dictated], 1)
        if not isinstance(sequences, torch.Tensor) or not torch.equal(sequences[:, :-1].cpu(), expected):
            raise Irregular("its generate does not return the prompt followed by the new tokens")
        logits = torch.stack(output.logits, 1).cpu()
        if cache is None:
            return Run([], [], logits)
        kv = caches.read(cache)
        if not kv or cache.get_seq_length() != expected.shape[1] or any(tensor.ndim != 4 for tensor in kv):
            raise Irregular(_NOT_PER_TOKEN)
        return Run(kv, caches.filled_layers(cache), logits)


class Trial:
    """Runs experiments on one random prompt, made from `seed`. Each returns where its two computations differ.

    `reset` resets the model's state, as is done before a real hit.
    """

    def __init__(self, subject: Subject, seed: int, reset: Callable[[], object]) -> None:
        self._subject, self._reset, self._random = subject, reset, random.Random(seed)
        # Tokenizers put their special and unused tokens at the ends, and multimodal ones their codebooks last.
        ordinary = range(subject.vocabulary // 64, min(subject.vocabulary * 3 // 4, 20_000))
        self._ordinary = [token for token in ordinary if token not in subject.special] or [subject.vocabulary - 1]
        words = self._random.choices(self._ordinary, k=40)  # real text repeats tokens, which causes ties in a top-k
        self._tokens = self._random.choices(words, k=min(LONG, subject.positions))
        self._medium = min(MEDIUM, len(self._tokens) - 2)
        self._short = min(_SHORT, self._medium // 2)
        self._cut = self._medium * 2 // 3

    def short_run(self) -> Run:
        return self._subject.generate([self._tokens[: self._short]], caches.empty())

    def repeats(self, before: Run, again: Run) -> bool:
        """Say whether two short runs agree within the tolerance for runs of the same shape."""
        if [tensor.shape for tensor in before.kv] != [tensor.shape for tensor in again.kv]:
            return False
        return float(_errors(before.kv, again.kv).amax(0).median()) <= self._same_shape_tolerance

    def causal(self) -> Disagreements:
        """Check that changing the last tokens of a prompt does not change the KV of the earlier ones."""
        tokens, shared = self._tokens[: self._short], self._short - 2
        changed = [*tokens[:shared], *self._random.choices(self._ordinary, k=2)]
        run = self._subject.generate([changed], caches.empty())
        one, other = (_part(kv, 0, 0, shared) for kv in (run.kv, self._short_run.kv))
        # The shapes are the same, so the first two layers must agree closely. Later ones get the usual tolerance,
        # because experts still see batches of different sizes.
        return _above("kv", _errors(one[:4], other[:4]), self._same_shape_tolerance) | self._compare("kv", one, other)

    def lengthened(self, length: int | None = None) -> Disagreements:
        """Check that a short prompt has the same KV alone and at the start of a prompt of `length` tokens."""
        run = self._long_run
        if length:
            tokens = self._tokens + self._random.choices(self._ordinary, k=max(0, length - len(self._tokens)))
            run = self._subject.generate([tokens], caches.empty())
        return self._compare("kv", _part(run.kv, 0, 0, self._short), self._short_run.kv)

    def resumed(self, zeros: str | None = None) -> Disagreements:
        """Check that continuing from another call's KV agrees with a plain call and with one long prefill."""
        tokens, long_run = self._tokens, self._long_run
        rows, answers = [tokens[: self._medium]], [tokens[self._medium : self._medium + 2]]
        run = self._subject.generate(rows, self._restored(long_run.kv, self._cut), answers, zeros=zeros)
        plain = self._subject.generate(rows, None, answers, zeros=zeros)
        found = self._compare("kv", run.kv, _part(long_run.kv, 0, 0, self._medium + 2))
        if zeros:
            cold = self._subject.generate(rows, caches.empty(), zeros=zeros)
            found |= self._compare("cold", cold.kv, _part(long_run.kv, 0, 0, self._medium))
        return found | self._compare_logits(run.logits, plain.logits)

    def resumed_late(self) -> Disagreements:
        """Check continuing from most of the long prompt, since some models attend differently to a longer context."""
        long_run, tokens = self._long_run, self._tokens
        run = self._subject.generate([tokens[:-3]], self._restored(long_run.kv, len(tokens) * 3 // 4))
        return self._compare("kv", run.kv, _part(long_run.kv, 0, 0, len(tokens) - 3))

    def with_tokens(self, special: Sequence[int]) -> Disagreements:
        """Do as `resumed`, with each of the `special` tokens twice in the restored part and twice after it."""
        head, pairs = self._tokens[:3], [token for token in special for _ in range(2)]
        restored = [*head, *pairs, *head[::-1], special[0]]
        tokens = [*restored, special[0], *head, *pairs, *self._tokens[3:8]]
        earlier = self._subject.generate([restored], caches.empty())
        found = self._compare("head", _part(earlier.kv, 0, 0, 3), _part(self._long_run.kv, 0, 0, 3))
        whole = self._subject.generate([tokens], caches.empty())
        found |= self._compare("earlier", earlier.kv, _part(whole.kv, 0, 0, len(restored)))
        cache = self._restored(earlier.kv, len(restored))
        run = self._subject.generate([tokens], cache)
        return found | self._compare("kv", run.kv, whole.kv) | self._compare_logits(run.logits, whole.logits)

    def padded(self) -> Disagreements:
        """Check that a row has the same KV alone and padded in a batch, both without a cache and continuing one."""
        lengths = self._medium, self._medium - self._medium // 3 + 1
        rows = [self._tokens[:length] for length in lengths]
        answers = [self._tokens[length : length + 1] for length in lengths]
        padding = lengths[0] - lengths[1]
        cold = self._subject.generate(rows, caches.empty(), answers)
        shifted = (torch.nn.functional.pad(tensor, (0, 0, padding, 0))[:, :, :-padding] for tensor in self._long_run.kv)
        batch = [torch.cat(pair) for pair in zip(self._long_run.kv, shifted, strict=True)]
        warm = self._subject.generate(rows, self._restored(batch, self._cut), answers)
        found = self._compare_logits(warm.logits, cold.logits)
        for name, run in ("cold", cold), ("warm", warm):
            for row, length in enumerate(lengths):
                own = _part(run.kv, row, lengths[0] - length, lengths[0] + 1)
                found |= self._compare(f"{name} {row}", own, _part(self._long_run.kv, 0, 0, length + 1))
        return found

    def stretched(self, length: int) -> Disagreements:
        """Check a short prompt's KV in a call whose cache, mask and last position look `length` tokens long.

        This is cheaper than a real prefill: only a few tokens attend to that many columns.
        """
        sample, hidden = self._short_run, max(1, length - self._short)
        cache = caches.empty()
        cache.layers += [_AfterPadding(hidden * (layer in sample.layers)) for layer in range(max(sample.layers) + 1)]
        self._reset()
        run = self._subject.generate([self._tokens[: self._short]], cache, hidden=hidden, last_position=length - 1)
        shared = self._short - 1
        return self._compare("kv", _part(run.kv, 0, 0, shared), _part(sample.kv, 0, 0, shared))

    def windowed(self, window: int) -> Disagreements:
        """Check that the first token past `window` is the same with the model's own cache and a complete one."""
        sample, own, runs = self._short_run, caches.models_own(self._subject.model), []
        if len(own.layers) <= max(sample.layers):  # a model that loops over its layers adds to the cache on first use
            self._subject.generate([self._tokens[:2]], own)
            own.reset()
        sliding = [getattr(layer, "sliding_window", None) == window for layer in own.layers]
        tokens = (self._tokens[: self._short] * window)[: window + 1]
        for cache in own, caches.empty():
            for layer, keys, values in zip(sample.layers, sample.kv[::2], sample.kv[1::2], strict=True):
                columns = torch.arange(window, device=keys.device) % self._short
                keys, values = keys[:, :, columns], values[:, :, columns]
                if layer < len(sliding) and sliding[layer]:
                    values[:, :, 0] = 1e4  # so that any attention outside the window shows
                cache.update(keys, values, layer)
            self._reset()
            runs.append(self._subject.generate([tokens], cache).logits)
            cache.layers.clear()  # it is as large as a real call's
        return self._compare_logits(*runs)

    @cached_property
    def _short_run(self) -> Run:
        return self.short_run()

    @cached_property
    def _long_run(self) -> Run:
        run = self._subject.generate([self._tokens], caches.empty())
        if any(tensor.shape[::2] != (1, len(self._tokens)) for tensor in run.kv):
            raise Irregular(_NOT_PER_TOKEN)
        return run

    @property
    def _same_shape_tolerance(self) -> float:
        return max(4 * self._subject.epsilon, 1e-5)

    def _restored(self, kv: KV, columns: int) -> Any:
        cache = caches.fill(caches.empty(), self._short_run.layers, list(kv), columns)
        self._reset()
        return cache

    def _compare(self, name: str, one: KV, other: KV) -> Disagreements:
        """Return the tokens whose KV differs. The first layer's tolerance is tight, to detect a wrong position."""
        errors = _errors(one, other)
        allowed = torch.tensor([self._tolerance(number // 2) for number in range(len(errors))])
        allowed[:2] = max(self._same_shape_tolerance, 1e-4)
        return _above(name, errors / allowed[:, None], 1)

    def _compare_logits(self, one: torch.Tensor, other: torch.Tensor) -> Disagreements:
        # A model may rule tokens out with a huge negative logit, which would hide all other differences.
        kept = [logits.masked_fill(logits < -1e4, 0).flatten(0, 1)[None, None] for logits in (one, other)]
        return _above("logits", _errors(kept[:1], kept[1:]), self._tolerance(len(self._short_run.layers)))

    def _tolerance(self, depth: int) -> float:
        """Return the relative error that rounding may cause after `depth` layers, in batches of different shapes."""
        return math.sqrt(self._subject.epsilon * (2 + depth))


class _AfterPadding(cache_utils.DynamicLayer):
    """A cache layer that begins with `hidden` columns of padding, which take memory only while the layer runs."""

    def __init__(self, hidden: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hidden = hidden

    def update(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (torch.nn.functional.pad(kv, (0, 0, self._hidden, 0)) for kv in super().update(*args, **kwargs))
        return keys, values

    def get_seq_length(self) -> int:
        return self._hidden + super().get_seq_length()


def _part(kv: KV, row: int, start: int, end: int) -> KV:
    return [tensor[row : row + 1, :, start:end] for tensor in kv]


def _errors(one: KV, other: KV) -> torch.Tensor:
    """Return the relative difference of each token in each tensor."""
    found = []
    for first, second in zip(one, other, strict=True):
        if first.shape != second.shape:
            raise Irregular(_NOT_PER_TOKEN)
        first, second = (tensor[0].cpu().double().transpose(0, 1).flatten(1) for tensor in (first, second))
        size = second.norm(dim=1)
        found.append((first - second).norm(dim=1) / size.clamp(min=max(float(size.median()), 1e-30)))
    return torch.stack(found).nan_to_num(nan=math.inf)


def _above(name: str, errors: torch.Tensor, tolerance: float) -> Disagreements:
    return {(name, token) for token, error in enumerate(errors.amax(0).tolist()) if error > tolerance}


def _vocabulary(model: Any) -> int:
    sizes = [getattr(model.config.get_text_config(decoder=True), "vocab_size", None)]
    with suppress(NotImplementedError):
        sizes.append(getattr(support.unwrapped(model).get_input_embeddings(), "num_embeddings", None))
        sizes.append(getattr(support.unwrapped(model).get_output_embeddings(), "out_features", None))
    return min(size for size in sizes if isinstance(size, int))


def _special_tokens(config: dict[Any, Any]) -> set[int]:
    found = set()
    for name, value in config.items():
        if isinstance(value, dict):
            found |= _special_tokens(value)
        elif str(name).endswith(("token_id", "token_ids", "token_index")):
            found |= {token for token in (value if isinstance(value, list) else [value]) if type(token) is int}
    return found


def _epsilon(model: Any) -> float:
    """Return the rounding error of the coarsest arithmetic in the model. Quantized layers count as bfloat16."""
    weights = list(model.parameters())
    packed = getattr(model, "hf_quantizer", None) is not None or any(
        type(weight) is not torch.nn.Parameter or weight.element_size() == 1 or not weight.is_floating_point()
        for weight in weights
    )
    kinds = {torch.float32, torch.bfloat16} if packed else {torch.float32, *(weight.dtype for weight in weights)}
    if torch.get_float32_matmul_precision() != "highest":
        kinds.add(torch.float16 if torch.get_float32_matmul_precision() == "high" else torch.bfloat16)
    return max(torch.finfo(kind).eps for kind in kinds)
