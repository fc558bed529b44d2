"""Checks every generating architecture of the installed transformers: `python -m tests.plugins.transformers.sweep`.

Each is built tiny, and must be refused by name, give the plain model's logits on a hit, or run uncached with one
warning. Names of classes on the command line narrow the sweep to those.
"""

import argparse
import functools
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers

import kvconnector as kvc
from kvconnector_transformers import CachedModel
from tests.plugins.transformers import images, tiny

GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}
A, B = torch.randint(10, 300, (2, 110), generator=torch.Generator().manual_seed(0)).tolist()
EXACT, UNCACHED, REFUSED, UNBUILT, UNTRIED, WRONG = "exact", "uncached", "refused", "not built", "not tried", "WRONG"


class Wrong(Exception):
    pass


class Untried(Exception):
    """The plain model cannot run the scenario."""


@dataclass
class Result:
    outcome: str
    scenarios: dict = field(default_factory=dict)
    notes: list = field(default_factory=list)


def inputs(*rows):
    width = max(map(len, rows))
    ids = torch.tensor([[9] * (width - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": torch.tensor([[0] * (width - len(r)) + [1] * len(r) for r in rows])}


class Rig:
    """Runs calls through the wrapper and on the plain model, and compares them."""

    def __init__(self, cached, warned):
        self.cached, self.model, self.warned = cached, cached.model, warned
        self.salt, self.uncached = None, False

    def run(self, arguments, hit=None, before=lambda: None):
        """`hit` is the tokens that each row must skip, if the store is in use. `before` precedes both calls."""
        arguments = GREEDY | arguments
        try:
            before()
            plain = self.model.generate(**arguments)
        except Exception as error:
            raise Untried(repr(error)) from error
        before()
        earlier = len(self.warned)
        with computed_widths(self.model) as widths:
            output = self.cached.generate(**arguments, salt=self.salt)
        found, right = torch.stack(output.logits), torch.stack(plain.logits)
        if not torch.equal(output.sequences, plain.sequences) or not torch.allclose(found, right, 1e-3, 1e-3):
            raise Wrong(f"the logits are off by {float((found - right).nan_to_num().abs().max()):.2g}")
        skipped = [transfer.tokens for transfer in self.cached.loaded]
        if not skipped:
            self.uncached = True
            explained = any("it passes" not in message for message in self.warned)
            if not explained or len(self.warned) > earlier + 1 or len(set(self.warned)) < len(self.warned):
                raise Wrong(f"a call ran uncached, with the warnings {self.warned}")
        elif hit and not self.uncached:
            computed, width = widths[output.cache], arguments["input_ids"].shape[1]
            if skipped != hit or computed > width - max(hit):
                raise Wrong(f"it loaded {skipped} tokens instead of {hit}, and computed {computed} of {width}")
        return output.sequences

    def alone(self):
        answer = self.run(inputs(A[:63]), [0])[0].tolist()
        self.run(inputs(answer + B[:20]), [64])
        self.run(inputs(A[:33]), [32])
        self.run(inputs(A[:40]) | {"num_beams": 2}, [32])

    def saved_from_a_padded_batch(self):
        self.run(inputs(A[:70], B[:43]), [0, 0])
        self.run(inputs(B[:50]), [32])

    def loaded_into_a_padded_batch(self):
        self.run(inputs(A[:70]), [0])
        self.run(inputs(B[:43]), [0])
        self.run(inputs(A[:75], B[:48]), [48, 32])
        self.run(inputs(B[:60]), [48])

    def after_an_image(self):
        try:
            picture = images.call_with_image(self.model)
        except LookupError as error:
            raise Untried(error) from None
        self.run(inputs(A[:40]), [0])
        self.run(inputs(A[:70]), [32], before=lambda: self.model.generate(**picture, max_new_tokens=2))
        self.run(inputs(A[:100]), [64], before=lambda: self.cached.generate(**picture, max_new_tokens=2))
        self.run(inputs(A[:110]), [96])

    def with_special_tokens(self):
        special = [*range(10), *range(tiny.VOCABULARY - 12, tiny.VOCABULARY)]
        row = A[:20] + [token for token in special for _ in range(2)] + A[20:50]
        self.run(inputs(row[:49]), [0])
        self.run(inputs(row), [48])
        self.run(inputs(A[:30]), [16])


@contextmanager
def computed_widths(model):
    """Note how many tokens the first forward pass with each cache gets. A hook would turn the store off."""
    widths, forward = {}, type(model).forward

    @functools.wraps(forward)
    def noting(self, *args, **kwargs):
        given = [*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
        widths.setdefault(kwargs.get("cache"), next(value for value in given if value is not None).shape[1])
        return forward(self, *args, **kwargs)

    with mock.patch.object(type(model), "forward", noting):
        yield widths


@contextmanager
def collected_warnings():
    warned, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: "generate" in record.getMessage() and warned.append(record.getMessage())
    logging.getLogger("kvconnector").addHandler(handler)
    try:
        yield warned
    finally:
        logging.getLogger("kvconnector").removeHandler(handler)


def with_window(config, arguments):
    """Turn on a window that the architecture has but its default configuration does not use."""
    if hasattr(config, "sliding_window") and hasattr(config, "vocab_size"):
        arguments["sliding_window"] = tiny.WINDOW
        if hasattr(config, "use_sliding_window"):
            arguments |= {"use_sliding_window": True, "max_window_layers": 2, "layer_types": None}


def with_rope(kind):
    """Scale positions from the 64th on."""

    def change(config, arguments):
        if not hasattr(config, "vocab_size") or not (rope := arguments.get("rope_parameters")):
            return
        for part in [rope] if "rope_type" in rope else filter(None, rope.values()):
            part |= {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 64}
        arguments["max_position_embeddings"] = 64 if kind == "dynamic" else 256

    return change


def windowed(model):
    config = model.config.get_text_config(decoder=True)
    layers = transformers.DynamicCache(config=config).layers
    return tiny.WINDOW in [getattr(config, "window_size", 0), *(getattr(one, "sliding_window", 0) for one in layers)]


def scaled(kind):
    return lambda model: f"'{kind}'" in str(model.config.get_text_config(decoder=True).to_dict().get("rope_parameters"))


TEXT = (Rig.alone, Rig.saved_from_a_padded_batch, Rig.loaded_into_a_padded_batch)
VARIANTS = {
    "with a short sliding window": (with_window, windowed),
    "with dynamic rope scaling": (with_rope("dynamic"), scaled("dynamic")),
    "with YaRN rope scaling": (with_rope("yarn"), scaled("yarn")),
}


def run_scenarios(model, scenarios, notes, salt=""):
    """Return each scenario's outcome, or None for a model that is refused by name."""
    try:
        cached = CachedModel(model)
    except kvc.ConfigError as error:
        notes.append(f"{salt} {error}".strip())
        return None if type(model).__name__ in str(error) else {"refusal": WRONG}
    outcomes = {}
    with cached, collected_warnings() as warned:
        for scenario in scenarios:
            name, rig = scenario.__name__.replace("_", " "), Rig(cached, warned)
            rig.salt = f"{type(model).__name__} {salt} {name}"
            try:
                scenario(rig)
                outcomes[name] = UNCACHED if rig.uncached else EXACT
            except Exception as error:  # noqa: BLE001
                outcomes[name] = UNTRIED if isinstance(error, Untried) else WRONG
                notes.append(f"{salt} {name}: {error!r}".strip())
        notes += [message for message in warned if "it passes" not in message]
    return outcomes


def worst(outcomes):
    if outcomes is None:
        return REFUSED
    return next(outcome for outcome in (WRONG, UNCACHED, EXACT, UNTRIED) if outcome in outcomes.values())


def examine(name):
    """Put one architecture through every scenario that applies to it."""
    try:
        model = tiny.build(name)
    except Exception as error:  # noqa: BLE001
        return Result(UNBUILT, notes=[repr(error)])
    notes, sees = [], images.has_vision(model)
    outcomes = run_scenarios(model, [*TEXT, Rig.with_special_tokens, *[Rig.after_an_image] * sees], notes)
    if outcomes is None:
        return Result(REFUSED, notes=notes)
    for variant, (change, applies) in VARIANTS.items():
        if applies(model):
            outcomes[variant] = worst({one: outcomes[one] for one in list(outcomes)[: len(TEXT)]})
        elif variant_model := build_variant(name, change, applies):
            outcomes[variant] = worst(run_scenarios(variant_model, TEXT[::2], notes, variant))
    return Result(WRONG if WRONG in outcomes.values() else outcomes["alone"], outcomes, notes)


def build_variant(name, change, applies):
    try:
        model = tiny.build(name, change)
        if not applies(model):
            return None
        model.generate(**inputs(A[:9]), max_new_tokens=1)
    except Exception:  # noqa: BLE001
        return None  # the architecture does not take this option
    return model


def generating():
    return [name for name in tiny.architectures() if hasattr(getattr(transformers, name), "generate")]


def examine_apart(name):
    """Run `examine` in a worker process, on a store of its own."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("kvconnector").handlers = [logging.NullHandler()]
    torch.set_num_threads(1)
    for variable in [variable for variable in os.environ if variable.startswith("KVC_")]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory(prefix="kvconnector-sweep-", dir="/dev/shm") as dram:
        os.environ.update(KVC_DRAM_DIR=dram, KVC_DRAM_SIZE="32MB", KVC_DISK_SIZE="0", KVC_TIMEOUT="120")
        return examine(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="classes, such as LlamaForCausalLM")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes work at once")
    options = parser.parse_args()
    names = options.names or generating()
    if unknown := set(names) - set(tiny.architectures()):
        parser.error(f"transformers has no generating architecture called {min(unknown)}")
    totals, scenarios = Counter(), {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, result in zip(names, pool.map(examine_apart, names), strict=True):
            totals[result.outcome] += 1
            for scenario, outcome in result.scenarios.items():
                scenarios.setdefault(scenario, Counter())[outcome] += 1
            notes = (" ".join(note.split())[:260] for note in result.notes)
            print(f"{result.outcome:9} {name}", *notes, sep="\n    ", flush=True)
    print(f"\ntransformers {transformers.__version__}, {len(names)} architectures: {_listed(totals)}")
    for scenario, counts in scenarios.items():
        print(f"  {scenario}: {_listed(counts)}")
    sys.exit(bool(totals[WRONG]))


def _listed(counts):
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


if __name__ == "__main__":
    main()
