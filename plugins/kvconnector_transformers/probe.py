"""Runs a model on synthetic prompts, to find out which of its calls can use stored KV."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvconnector import ModelIdentity
from kvconnector_transformers import attributes, caches, support
from kvconnector_transformers.call import Call, Uncacheable
from kvconnector_transformers.trial import LONG, MEDIUM, Disagreements, Irregular, Run, Subject, Trial

logger = logging.getLogger("kvconnector")

_TRIALS = 5
_FIRST_LENGTH = 4096
_REFERENCES = 8
_RESUMES_WRONGLY = "it gives other results when it continues from a cache than when it starts from nothing"
Experiment = Callable[[Trial], Disagreements]


@dataclass
class _Lengths:
    """Remembers the greatest length at which an experiment passed, and the least at which it failed."""

    holds: Callable[[int], bool]
    good: int
    bad: float = float("inf")

    def reach(self, length: int, ahead: int = 0) -> bool:
        """Say whether the experiment passes at `length`. `ahead` is tried first, to save later calls a run."""
        for attempt in max(length, ahead), length:
            if self.good < length and attempt < self.bad:
                if self.holds(attempt):
                    self.good = attempt
                else:
                    self.bad = attempt
        return length <= self.good


class Probe:
    """Tests `model`. Raises `ConfigError` if a hit would be wrong even for one short, plain prompt.

    `sample` is the KV of a few tokens. `pads` says whether a padded row has the same KV as that row alone. `unsafe`
    holds the special tokens that change the KV around them. Greater lengths are tested when a call first reaches them.
    The model's attributes and torch's random state are left unchanged.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._clean_state: list[Any] | None = None
        self._references: dict[ModelIdentity, Run] = {}
        self._known: dict[object, bool] = {}
        try:
            self._subject = Subject(model)
            self._first = Trial(self._subject, 0, self._reset)
            with self._trying():
                clean_state = self._examine()
            if self.pads:
                self._stretched.reach(min(_FIRST_LENGTH, self._subject.positions))
            self._clean_state = clean_state
        except Irregular as reason:
            raise support.refusal(model, str(reason)) from None
        except Exception as error:  # the model's code may raise anything
            raise support.refusal(model, f"a trial with a text prompt and a cache raised {error!r}") from error

    @property
    def suspect(self) -> bool:
        """Whether version 0.1, which lacked these checks, may have stored wrong blocks for this model.

        Such a model gets another layout variant, so that it never reads those blocks.
        """
        return (
            any(hasattr(module, "rope_deltas") for module in self._model.modules())
            or (not self.pads and support.accepts(self._model, "position_ids"))
            # Llama 4 scales its queries by their column, so padding changes its KV only in a very long batch.
            or bool(getattr(self._model.config.get_text_config(decoder=True), "attn_temperature_tuning", False))
        )

    def admit(self, call: Call) -> None:
        """Raise `Uncacheable` unless the prompt of `call` gets the same KV as it would in any other admitted call."""
        if any(call.padding) and not self.pads:
            raise Uncacheable("it has padding, which changes this model's KV")
        shown = call.input_ids[call.mask.to(call.input_ids.device) != 0]
        if found := self.unsafe.intersection(shown.tolist()):
            raise Uncacheable(f"its prompt has the special token {min(found)}, which changes this model's KV")
        for name in call.zeros:
            if not self._once(name, partial(Trial.resumed, zeros=name)):
                raise Uncacheable(f"it passes {name}")
        width = call.input_ids.shape[1]
        if call.longest > (kept := self._kept_keys) > 0:
            raise Uncacheable(f"it may outgrow {kept} tokens, past which this model's KV depends on the total length")
        for window in self._windows:
            reached = width > window or window < min(call.longest, self._subject.positions)
            if reached and not self._once(window, partial(Trial.windowed, window=window)):
                raise Uncacheable(f"it may outgrow a window of {window} tokens that the model's mask does not apply")
        self.admit_length(width, any(call.padding))

    def admit_length(self, length: int, padded: bool) -> None:
        """Raise `Uncacheable` if a token's KV changes in a call of `length` columns, which may be `padded`."""
        if self.pads and self._stretched.reach(length, min(2 * length, self._subject.positions)):
            return
        if padded:
            raise Uncacheable("it has padding, which changes this model's KV in a call this long")
        if not self._lengthened.reach(length, min(2 * length, self._subject.positions)):
            raise Uncacheable("it is so long that this model's KV depends on the total length")

    def reset_state(self, identify: Callable[[], ModelIdentity], force: bool) -> None:
        """Make sure that no state from earlier calls affects the next one. Raises `Uncacheable` if it would.

        A hit skips the first prefill step, in which a model normally resets its state. So if the model's attributes
        have changed, or with `force`, it first computes a few tokens with an empty cache. Their KV must equal what the
        same weights gave before. `identify` returns the present model identity.
        """
        if not force and self._clean_state == attributes.summary(self._model) and identify() in self._references:
            return
        restore = attributes.checkpoint(self._model)
        run = self._short_run()
        reference = self._references.setdefault(identify(), run)  # after the run, which may reset a buffer
        if len(self._references) > _REFERENCES:
            del self._references[next(iter(self._references))]
        if not self._first.repeats(reference, run):
            restore()
            self._clean_state = None
            raise Uncacheable("the model computes other KV than before, although its weights are the same")

    def remember(self, identity: ModelIdentity) -> None:
        """Record that `sample` is the KV that the weights with this `identity` compute."""
        self._references[identity] = self.sample

    def _examine(self) -> list[Any] | None:
        """Run the experiments that apply to every model. Returns the summary of its attributes after `sample`."""
        subject = self._subject
        self.sample = self._short_run()
        clean_state = self._clean_state
        required: list[tuple[Experiment, str]] = [
            (Trial.causal, "the KV of a token depends on the tokens after it"),
            (Trial.lengthened, "the KV of a token depends on the total length"),
            (Trial.resumed, _RESUMES_WRONGLY),
            (Trial.resumed_late, _RESUMES_WRONGLY),
        ]
        for experiment, reason in required:
            if not self._agrees(experiment):
                raise Irregular(reason)
        self.pads = self._holds(Trial.padded)
        special = sorted(token for token in subject.special if 0 <= token < subject.vocabulary)
        self.unsafe = frozenset(self._unsafe(special)) | (subject.special - set(special))
        layers = caches.models_own(self._model).layers
        self._windows = sorted({getattr(layer, "sliding_window", 0) for layer in layers} - {0})
        # Doge attends only to its highest-scoring keys, and breaks ties by the length of the row. Detecting that
        # would take a prefill of that many tokens, so the limit is read from the configuration.
        self._kept_keys = getattr(self._model.config.get_text_config(decoder=True), "keep_window_size", None) or 0
        tried = min(LONG, subject.positions)
        self._stretched = _Lengths(lambda length: self._try(lambda trial: trial.stretched(length)), MEDIUM)
        self._lengthened = _Lengths(lambda length: self._try(lambda trial: trial.lengthened(length)), tried)
        return clean_state

    def _unsafe(self, tokens: list[int]) -> list[int]:
        fits = len(tokens) == 1 or 4 * len(tokens) + 16 <= self._subject.positions
        if not tokens or (fits and self._holds(lambda trial: trial.with_tokens(tokens))):
            return []
        half = len(tokens) // 2
        return self._unsafe(tokens[:half]) + self._unsafe(tokens[half:]) if half else tokens

    def _short_run(self) -> Run:
        with _isolated(self._model):
            run = self._first.short_run()
        self._clean_state = attributes.summary(self._model)
        return run

    def _reset(self) -> None:
        if self._clean_state != attributes.summary(self._model):
            self._short_run()

    def _once(self, name: object, experiment: Experiment) -> bool:
        if name not in self._known:
            self._known[name] = self._try(experiment)
        return self._known[name]

    def _try(self, experiment: Experiment) -> bool:
        with self._trying():
            return self._holds(experiment)

    def _holds(self, experiment: Experiment) -> bool:
        try:
            return self._agrees(experiment)
        except Exception:
            logger.debug("a trial of %s failed", type(self._model).__name__, exc_info=True)
            return False

    def _agrees(self, experiment: Experiment) -> bool:
        """Say whether `experiment` passes, which it does unless the same token differs in every trial.

        Rounding can route a token to another expert, which changes its KV a lot. But that affects different tokens in
        each prompt, whereas a real fault affects the same ones.
        """
        common: Disagreements | None = None
        for trial in self._trials:
            common = experiment(trial) if common is None else common & experiment(trial)
            if not common:
                return True
        return False

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Create new trials, since the weights may have changed, and restore the model's attributes afterwards."""
        restore, clean_state = attributes.checkpoint(self._model), self._clean_state
        self._trials = [Trial(self._subject, seed, self._reset) for seed in range(_TRIALS)]
        try:
            with _isolated(self._model):
                yield
        finally:
            self._trials, self._clean_state = [], clean_state
            restore()


@contextmanager
def _isolated(model: Any) -> Iterator[None]:
    """Turn autocast off inside this context, and restore torch's random state afterwards."""
    devices = {weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cpu")
    with torch.random.fork_rng(devices, device_type=kind), torch.autocast(kind, enabled=False):
        yield
