"""The two measurements. Each starts every engine, then gives them turns in a new order each round."""

import json
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from kvconnector import BackendUnavailable
from tests.benchmarks.vllm_contenders import CHUNK, CONTENDERS, LIMIT
from tests.benchmarks.vllm_engine import Engine, Failed

WARM_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HITS_PER_TURN = 3
TURNS_PER_STORE = 4
SAVES_CHECKED = 4
# Wide heads on a narrow model, for the most KV from the least compute. A block is 2 MiB, as Llama-3-8B's is on a GPU.
MISS_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "tie_word_embeddings": True,
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}


class Warm:
    """The first token of a prompt whose full blocks are all cached."""

    def __init__(self, model, tokens, names):
        config = json.loads(Path(model, "config.json").read_text())
        self._tokens, self._lefts = tokens, sorted({CONTENDERS[name].left for name in names})
        self._text = random.Random(0).choices(range(config["vocab_size"]), k=tokens + self._lefts[-1])
        self.arguments = _arguments(model, config, len(self._text), 1)
        self.store_bytes = max(256 << 20, 4 * tokens * _token_bytes(config))
        self.facts = {"model": WARM_MODEL, "tokens": tokens, "bytes": tokens * _token_bytes(config)}

    def prepare(self, name, engine, setup):
        if (cached := engine.ask([self._prompt(CONTENDERS[name].left)]).cached) != [0]:
            raise Failed(f"{cached[0]} tokens were cached in a new store")

    def turn(self, name, engine, setup):
        """Return a result for each number of tokens left. The limit has one for every contender to be held against."""
        lefts = self._lefts if name == LIMIT else [CONTENDERS[name].left]
        return {left: self._hits(engine, self._prompt(left), forget=name != LIMIT) for left in lefts}

    def compare(self, name, turn, limits_turn):
        left = CONTENDERS[name].left
        (seconds, token, logprob), (limit, right_token, right_logprob) = turn[left], limits_turn[left]
        if token != right_token or not abs(logprob - right_logprob) < 1e-3:
            raise Failed(f"it gave token {token} at {logprob:.4f}, and vLLM alone {right_token} at {right_logprob:.4f}")
        return {"ms": seconds * 1e3, "overhead_ms": (seconds - limit) * 1e3, "ratio": seconds / limit}

    def _hits(self, engine, prompt, forget):
        # The first wakes the engine and is not timed. Its log-probability would show wrong KV that a token may hide.
        first, *timed = answers = [
            engine.ask([prompt], forget=forget, logprobs=not number) for number in range(HITS_PER_TURN + 1)
        ]
        for answer in answers:
            if answer.cached != [self._tokens]:
                raise Failed(f"{answer.cached[0]} tokens were cached, of {self._tokens}")
            if answer.tokens != first.tokens:
                raise Failed(f"the same prompt gave token {first.tokens[0]}, then {answer.tokens[0]}")
        return statistics.median(answer.seconds for answer in timed), first.tokens[0], first.logprobs[0]

    def _prompt(self, left):
        return self._text[: self._tokens + left]


class Miss:
    """Prefill of prompts that nobody has seen, until the last is saved, in a store that has to evict for each."""

    def __init__(self, folder, prompts):
        config = MISS_MODEL
        _save_random_llama(Path(folder), config)
        # Prompts are short because attention's cost for each byte of KV grows with their length.
        self._count, self._length = prompts, CHUNK + max(contender.left for contender in CONTENDERS.values())
        self._random = random.Random(0)
        self._turn_bytes = prompts * CHUNK * _token_bytes(config)
        self.arguments = _arguments(str(folder), config, self._length, 8, resident=prompts)
        self.store_bytes = max(128 << 20, TURNS_PER_STORE * self._turn_bytes)
        self.facts = {"prompts": prompts, "tokens": self._length, "bytes": self._turn_bytes}

    def prepare(self, name, engine, setup):
        for _ in range(1 if name == LIMIT else self.store_bytes // self._turn_bytes + 1):
            setup.make_room()
            engine.ask(self._prompts(self._count))

    def turn(self, name, engine, setup):
        setup.make_room()
        engine.ask(self._prompts(1))  # wakes the engine
        prompts = self._prompts(self._count)
        answer = engine.ask(prompts)
        if any(answer.cached):
            raise Failed(f"{sum(answer.cached)} tokens of new prompts were cached")
        if name == LIMIT:
            return answer.settled, None
        # A connector that drops its saves would otherwise look fast.
        again = engine.ask(self._random.sample(prompts, min(SAVES_CHECKED, self._count)), forget=True)
        return answer.settled, statistics.mean(again.cached) / CHUNK

    def compare(self, name, turn, limits_turn):
        (seconds, saved), (limit, _) = turn, limits_turn
        figures = {"tokens_per_s": self._count * self._length / seconds, "lost_percent": 100 * (1 - limit / seconds)}
        return figures if saved is None else figures | {"saved_percent": 100 * saved}

    def _prompts(self, count):
        return [list(self._random.randbytes(self._length)) for _ in range(count)]


def measure(figure, names, rounds):
    """Return the figure's facts, and each contender's rounds or the reason why it has none."""
    stacks = {name: ExitStack() for name in names}
    results = {name: {"label": CONTENDERS[name].label, "ours": CONTENDERS[name].ours} for name in names}
    running, order = {}, random.Random(0)

    def attempt(name, action, *arguments):
        try:
            return action(name, *arguments)
        except (Failed, BackendUnavailable, OSError) as error:
            if name == LIMIT:
                raise SystemExit(f"vLLM does not run without a connector: {error}") from None
            results[name].pop("rounds", None)
            results[name]["failed"] = str(error)
            running.pop(name, None)
            stacks[name].close()
            _progress(f"{name} failed: {error}")

    def start(name):
        stack = stacks[name]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvc-bench-")))
        setup = stack.enter_context(CONTENDERS[name].start(folder, figure.store_bytes))
        arguments = figure.arguments | {"kv_transfer_config": setup.transfer}
        engine = Engine(arguments, setup.variables | {"VLLM_RPC_BASE_PATH": str(folder)}, folder / "engine.log")
        stack.callback(engine.close)
        engine.wait_until_ready()
        figure.prepare(name, engine, setup)
        running[name] = engine, setup
        _progress(f"{name} is ready")

    def turn(name):
        engine, setup = running[name]
        with engine.turn():
            return figure.turn(name, engine, setup)

    try:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda name: attempt(name, start), names))
        for number in range(rounds + 1):  # the first is not counted
            turns = {name: attempt(name, turn) for name in order.sample(sorted(running), len(running))}
            for name in list(running):
                if (figures := attempt(name, figure.compare, turns[name], turns[LIMIT])) and number:
                    results[name].setdefault("rounds", []).append(figures)
            _progress(f"round {number} of {rounds}")
    finally:
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(ExitStack.close, stacks.values()))
    return figure.facts | {"store_bytes": figure.store_bytes, "contenders": results}


def _token_bytes(config):
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return config["num_hidden_layers"] * config["num_key_value_heads"] * head * 2 * 4


def _save_random_llama(folder, config):
    """Written directly, since importing transformers for it would take longer than the rounds do."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"] * config["head_dim"]
    layer = {f"self_attn.{name}_proj": (heads, hidden) for name in "qkv"} | {
        "self_attn.o_proj": (hidden, heads),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    normal = numpy.random.default_rng(0).standard_normal
    weights = {f"model.{name}.weight": normal(shape, numpy.float32) / 5 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _arguments(model, config, length, at_once, resident=2):
    """A step takes `at_once` prompts, all whole, since ExampleConnector cannot save a prompt in parts."""
    return {
        "model": model,
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "max_model_len": length + 1,
        "max_num_seqs": at_once,
        "max_num_batched_tokens": at_once * (length + 1),
        "kv_cache_memory_bytes": max(resident, at_once) * (length + CHUNK) * _token_bytes(config),
        "gpu_memory_utilization": 0.05,
    }


def _progress(text):
    print(text, file=sys.stderr, flush=True)
