"""Probe: finds out, by running a model on made-up prompts, which of its calls can use stored KV."""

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
    """What is known of an experiment that holds up to some length."""

    holds: Callable[[int], bool]
    good: int
    bad: float = float("inf")

    def reach(self, length: int, ahead: int = 0) -> bool:
        """Say whether it holds at `length`. Trying the greater length `ahead` first spares later calls a run."""
        for attempt in max(length, ahead), length:
            if self.good < length and attempt < self.bad:
                if self.holds(attempt):
                    self.good = attempt
                else:
                    self.bad = attempt
        return length <= self.good


class Probe:
    """Raises `ConfigError` for a model whose hits would be wrong even for one short, plain prompt.

    `sample` is the KV of a few tokens. `pads` says whether a padded row has the KV that it has alone, and `unsafe`
    holds the special tokens that change the KV around them. Longer lengths are tried when a call first reaches them.
    The model's attributes and torch's random state are left as they were.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._settled: list[Any] | None = None
        self._references: dict[ModelIdentity, Run] = {}
        self._known: dict[object, bool] = {}
        try:
            self._subject = Subject(model)
            self._first = Trial(self._subject, 0, self._reset)
            with self._trying():
                settled = self._examine()
            if self.pads:
                self._stretched.reach(min(_FIRST_LENGTH, self._subject.positions))
            self._settled = settled
        except Irregular as reason:
            raise support.refusal(model, str(reason)) from None
        except Exception as error:  # the model's code may raise anything
            raise support.refusal(model, f"a trial with a text prompt and a cache raised {error!r}") from error

    @property
    def suspect(self) -> bool:
        """Whether blocks of this model that were stored without these checks may be wrong, and must not be read."""
        return (
            any(hasattr(module, "rope_deltas") for module in self._model.modules())
            or (not self.pads and support.accepts(self._model, "position_ids"))
            # Llama 4 scales its queries by their column, so padding changes its KV only in a very long batch.
            or bool(getattr(self._model.config.get_text_config(decoder=True), "attn_temperature_tuning", False))
        )

    def admit(self, call: Call) -> None:
        """Raise `Uncacheable` unless the call's prompt has the same KV as in any other call that is admitted."""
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
        """Raise `Uncacheable` if a token's KV changes in a call with this many columns."""
        if self.pads and self._stretched.reach(length, min(2 * length, self._subject.positions)):
            return
        if padded:
            raise Uncacheable("it has padding, which changes this model's KV in a call this long")
        if not self._lengthened.reach(length, min(2 * length, self._subject.positions)):
            raise Uncacheable("it is so long that this model's KV depends on the total length")

    def settle(self, identify: Callable[[], ModelIdentity], distrust: bool) -> None:
        """Make sure that nothing which earlier calls left in the model reaches the next, or raise `Uncacheable`.

        A hit skips the step in which a model resets what it keeps. So if its attributes have changed, or on
        `distrust`, it first computes a few tokens from nothing, and must give the KV that these weights gave before.
        """
        if not distrust and self._settled == attributes.summary(self._model) and identify() in self._references:
            return
        restore = attributes.checkpoint(self._model)
        run = self._short_run()
        reference = self._references.setdefault(identify(), run)  # after the run, which may reset a buffer
        if len(self._references) > _REFERENCES:
            del self._references[next(iter(self._references))]
        if not self._first.repeats(reference, run):
            restore()
            self._settled = None
            raise Uncacheable("the model computes other KV than before, although its weights are the same")

    def remember(self, identity: ModelIdentity) -> None:
        """Note that `sample` is what the weights `identity` compute."""
        self._references[identity] = self.sample

    def _examine(self) -> list[Any] | None:
        """Run the trials that every model gets, and return its attributes as they were for `sample`."""
        subject = self._subject
        self.sample = self._short_run()
        settled = self._settled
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
        # Doge attends to its best keys only, and breaks ties by the length of the row. It would take a whole prefill
        # of that many tokens to see it.
        self._kept_keys = getattr(self._model.config.get_text_config(decoder=True), "keep_window_size", None) or 0
        tried = min(LONG, subject.positions)
        self._stretched = _Lengths(lambda length: self._try(lambda trial: trial.stretched(length)), MEDIUM)
        self._lengthened = _Lengths(lambda length: self._try(lambda trial: trial.lengthened(length)), tried)
        return settled

    def _unsafe(self, tokens: list[int]) -> list[int]:
        fits = len(tokens) == 1 or 4 * len(tokens) + 16 <= self._subject.positions
        if not tokens or (fits and self._holds(lambda trial: trial.with_tokens(tokens))):
            return []
        half = len(tokens) // 2
        return self._unsafe(tokens[:half]) + self._unsafe(tokens[half:]) if half else tokens

    def _short_run(self) -> Run:
        with _isolated(self._model):
            run = self._first.short_run()
        self._settled = attributes.summary(self._model)
        return run

    def _reset(self) -> None:
        if self._settled != attributes.summary(self._model):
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
        """Say whether no token disagrees in every trial.

        Rounding can send a token to another expert, which changes its KV a lot. That strikes other tokens in each
        prompt, whereas a fault strikes the same ones.
        """
        common: Disagreements | None = None
        for trial in self._trials:
            common = experiment(trial) if common is None else common & experiment(trial)
            if not common:
                return True
        return False

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Start new trials, since the weights may have changed, and afterwards put back what they disturbed."""
        restore, settled = attributes.checkpoint(self._model), self._settled
        self._trials = [Trial(self._subject, seed, self._reset) for seed in range(_TRIALS)]
        try:
            with _isolated(self._model):
                yield
        finally:
            self._trials, self._settled = [], settled
            restore()


@contextmanager
def _isolated(model: Any) -> Iterator[None]:
    """Run the model without autocast, and put back the random state afterwards."""
    devices = {weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cpu")
    with torch.random.fork_rng(devices, device_type=kind), torch.autocast(kind, enabled=False):
        yield
