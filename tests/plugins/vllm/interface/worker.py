"""A stand-in for a GPU worker: vLLM's own tensors and connector calls around a model whose right KV is known.

Each token's KV is a digest of all that it depends on. Every step checks all the KV that attention would read.
"""

import copy
import hashlib
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface
from vllm.v1.kv_cache_interface import ChunkedLocalAttentionSpec, CircularBufferSpec, MambaSpec, SlidingWindowSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin
from vllm.v1.worker.utils import allocate_kv_cache

from tests.plugins.vllm.models import VOCABULARY


def mix(*parts):
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def next_token(state):
    return 2 + state % (VOCABULARY - 2)


def answer(tokens, count, context=None):
    """What the model generates for plain tokens."""
    state, generated = mix(context), []
    for token in tokens:
        state = mix(state, token, None)
    for _ in range(count):
        generated.append(next_token(state))
        state = mix(state, generated[-1], None)
    return generated


@dataclass
class Sequence:
    tokens: list
    root: int
    extras: dict  # what else enters at a position: media or an embedding
    tables: list = field(default_factory=list)
    states: list = field(default_factory=list)
    replay_start: int = 0

    def state(self, position):
        while len(self.states) <= position:
            at = len(self.states)
            self.states.append(mix(self.states[-1] if at else self.root, self.tokens[at], self.extras.get(at)))
        return self.states[position]


def module(names, heads):
    """The model as the connector sees it: a weight, and a module around each layer that knows its `heads`."""
    model = torch.nn.ModuleList(torch.nn.ModuleList([torch.nn.Module()]) for _ in names)
    model.weight = torch.nn.Parameter(torch.zeros(3, 4096, dtype=torch.int64), requires_grad=False)
    for name, around in zip(names, model, strict=True):
        around[0].layer_name, around.total_num_kv_heads = name, heads.get(name)
    return model


class Worker:
    """`layers` are specs, in order or by name. `heads` has each one's KV heads over all ranks, if a test cuts them."""

    def __init__(self, config, rank, layers, kernel_block_size=None, heads=()):
        self.config = copy.copy(config)
        self.config.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.rank = rank
        stage, self.head = divmod(rank, parallel.tensor_parallel_size)
        if not isinstance(layers, dict):
            layers = {f"model.layers.{number}.attn": spec for number, spec in enumerate(layers)}
        names = list(layers)
        mine = np.array_split(range(len(layers)), parallel.pipeline_parallel_size)[stage]
        self.specs = {names[number]: layers[names[number]] for number in mine}
        self.heads = dict(zip(names, heads, strict=False))
        self.model_runner = module(names, self.heads)
        self.draft_layer = names[-1] if config.num_prefill_lookahead_tokens else None
        self.kernel_block_size = kernel_block_size
        self.weights = None
        self.sequences, self.computed, self.drafts = {}, 0, {}
        self.before_forward = lambda: None
        self.connector = None

    def get_model(self):
        return self.model_runner

    def get_draft_model(self):
        return None

    def load_weights(self, weights):
        """Compute other KV from now on, and have other bytes in memory."""
        self.weights = weights
        self.model_runner.weight[1, 77] = 0 if weights is None else mix(weights)

    def initialize_from_config(self, cache_config):
        self.connector = KVConnectorFactory.create_connector(self.config, KVConnectorRole.WORKER, cache_config)
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        sizes = self.kernel_block_size and [self.kernel_block_size] * len(cache_config.kv_cache_groups)
        self.tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout, sizes)
        self.groups = {name: at for at, group in enumerate(cache_config.kv_cache_groups) for name in group.layer_names}
        self.block_sizes = [group.kv_cache_spec.block_size for group in cache_config.kv_cache_groups]
        self.words = {name: tensor.view(torch.int32).numpy() for name, tensor in self.tensors.items()}
        with self._current():
            self.hooks = ActiveKVConnector(self.config, self.tensors)

    def execute(self, step):
        """Call the connector as the V2 model runner does, or with synchronous scheduling as the V1 runner does."""
        with self._current():
            if self.config.scheduler_config.async_scheduling:
                self.hooks.pre_forward(step)
                sampled = self._forward(step)
                news = self.hooks.post_forward(step.finished_req_ids)
            else:
                self.connector.handle_preemptions(step.kv_connector_metadata)
                with (
                    mock.patch("vllm.v1.worker.kv_connector_model_runner_mixin.get_forward_context", lambda: None),
                    KVConnectorModelRunnerMixin.maybe_get_kv_connector_output(step) as news,
                ):
                    sampled = self._forward(step)
        order = {name: at for at, name in enumerate(sampled)}
        return ModelRunnerOutput(list(sampled), order, list(sampled.values()), kv_connector_output=news)

    def _current(self):
        return mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector)

    def _forward(self, step):
        self.before_forward()
        for name in step.finished_req_ids:
            self.sequences.pop(name, None)
        for name, words in self.words.items():
            for block in step.new_block_ids_to_zero or ():
                words[self._pages(name, block)] = 0
        starts = {}
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id] = self._sequence(new)
            starts[new.req_id] = new.num_computed_tokens
        old = step.scheduled_cached_reqs
        for name, blocks, start in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True):
            sequence, starts[name] = self.sequences[name], start
            if name in old.resumed_req_ids:
                # vLLM replays only with the V2 runner, to which it sends a resumed request as a new one.
                sequence.tables, sequence.replay_start = [[] for _ in blocks], start
            for table, more in zip(sequence.tables, blocks or (), strict=False):
                table += more
        # A request may read what another writes in the same step, so all is written before any is checked.
        sampled = {
            name: self._write(name, starts[name], count, step.scheduled_spec_decode_tokens.get(name, []))
            for name, count in step.num_scheduled_tokens.items()
        }
        for name in sampled:
            self._check(name, starts[name])
        return sampled

    def _sequence(self, new):
        tokens = new.prefill_token_ids or new.prompt_token_ids or [0] * len(new.prompt_embeds)
        known = self.sequences.get(new.req_id)
        extras = {at: row.tolist() for at, row in enumerate([] if new.prompt_embeds is None else new.prompt_embeds)}
        extras.update(new.sampling_params.extra_args.get("content", {}))
        context = new.sampling_params.extra_args.get("context", self.weights)
        tokens = known.tokens if known and len(known.tokens) > len(tokens) else list(tokens)
        return Sequence(tokens, mix(context), extras, [list(table) for table in new.block_ids], [], new.replay_start)

    def _write(self, name, start, count, drafts):
        sequence, end = self.sequences[name], start + count - len(drafts)
        self.computed += end - start
        sampled = []
        if end >= len(sequence.tokens):
            for draft in [*drafts, None]:
                sampled.append(next_token(sequence.state(len(sequence.tokens) - 1)))
                sequence.tokens.append(sampled[-1])
                if draft != sampled[-1]:
                    break
            end = len(sequence.tokens) - 1
            self.drafts[name] = self._guess(sequence)
        for layer, spec in self.specs.items():
            if isinstance(spec, MambaSpec):
                if start:
                    assert self._holds(layer, sequence, [start - 1]), f"{name} went on from a wrong state"
                states = [*self._checkpoints(spec, start, end), end - 1]
                self._put(layer, sequence, states, self._kv(layer, sequence, states))
            else:
                if isinstance(spec, CircularBufferSpec):
                    uncompressed = range(self._first_read(spec, sequence, start), start)
                    assert self._holds(layer, sequence, uncompressed), f"{name} went on from an empty ring"
                written = range(self._first_written(spec, sequence, start, end), end)
                self._put(layer, sequence, written, self._kv(layer, sequence, written))
                rejected = range(end, start + count)
                self._put(layer, sequence, rejected, np.full(len(rejected), -1))
        return sampled

    def _checkpoints(self, spec, start, end):
        """Some Mamba kernels also write the state at the last block boundary within a step."""
        size = spec.block_size
        at = kv_cache_interface.get_mamba_prefill_checkpoint_position(end, size, drop_eagle_block=False)
        alignment = spec.prefill_checkpoint_alignment if spec.num_prefill_checkpoint_blocks else None
        return (
            [at - 1]
            if kv_cache_interface.is_mamba_prefill_checkpoint_valid(start, end, at, size, size, alignment)
            else []
        )

    def _guess(self, sequence):
        """Two drafts, each right about half the time."""
        state, drafts = sequence.state(len(sequence.tokens) - 1), []
        for _ in range(2):
            drafts.append(next_token(state + state // 1024 % 2))
            state = mix(state, drafts[-1], None)
        return drafts

    def _check(self, name, start):
        for layer, spec in self.specs.items():
            if not isinstance(spec, MambaSpec | CircularBufferSpec):
                sequence = self.sequences[name]
                read = range(self._first_read(spec, sequence, start), start)
                assert self._holds(layer, sequence, read), f"{name} read wrong KV in {layer}"

    def _first_written(self, spec, sequence, start, end):
        if isinstance(spec, CircularBufferSpec):
            return max(start, end - spec.block_size)
        # A replay leaves the cached KV of its tokens alone.
        replayed = max(each.prefix_replay_tokens for each in self.specs.values())
        return (
            max(start, sequence.replay_start + replayed) if sequence.replay_start and spec.prefix_cacheable else start
        )

    def _first_read(self, spec, sequence, start):
        if isinstance(spec, SlidingWindowSpec):
            return max(sequence.replay_start if spec.prefix_replay_tokens else 0, start - spec.sliding_window + 1)
        if isinstance(spec, ChunkedLocalAttentionSpec):
            return start - start % spec.attention_chunk_size
        return start - start % spec.block_size if isinstance(spec, CircularBufferSpec) else 0

    def _kv(self, layer, sequence, positions):
        ahead = layer == self.draft_layer
        head = self.head if getattr(self.specs[layer], "max_tp_shards", None) != 1 and layer not in self.heads else 0
        return np.array([sequence.state(at + ahead) for at in positions], dtype=np.int64) ^ mix(layer, head)

    def _pages(self, layer, block):
        parts = self.block_sizes[self.groups[layer]] // (self.kernel_block_size or 1) if self.kernel_block_size else 1
        return slice(block * parts, (block + 1) * parts)

    def _slots(self, layer, sequence, positions):
        group, positions = self.groups[layer], np.array(positions, dtype=np.int64)
        size, rows = self.block_sizes[group], self.words[layer].shape[2]
        span = size * self.config.parallel_config.decode_context_parallel_size
        if isinstance(self.specs[layer], CircularBufferSpec):
            positions %= span
        blocks = np.array(sequence.tables[group], dtype=np.int64)[positions // span]
        if isinstance(self.specs[layer], MambaSpec):
            return blocks, slice(None), np.zeros_like(blocks)
        slots = (blocks * size + positions % span * size // span) // self.specs[layer].tokens_per_state
        return slots // rows, slice(None), slots % rows

    def _mine(self, layer, positions):
        """With context parallelism a rank keeps every n-th token, and a compressed layer keeps the last of a few."""
        ranks = self.config.parallel_config.decode_context_parallel_size
        positions, few = np.array(positions, dtype=np.int64), max(1, self.specs[layer].tokens_per_state)
        return (positions % ranks == self.head % ranks) & (positions % few == few - 1)

    def _cells(self, layer, values):
        _, heads, _, width = self.words[layer].shape
        first = self.head * self.heads.get(layer, 0) // self.config.parallel_config.tensor_parallel_size
        cells = np.arange(first * width, (first + heads) * width, dtype=np.int32).reshape(heads, width)
        return values.astype(np.int32)[:, None, None] + cells

    def _put(self, layer, sequence, positions, values):
        mine = self._mine(layer, positions)
        self.words[layer][self._slots(layer, sequence, np.array(positions)[mine])] = self._cells(layer, values[mine])

    def _holds(self, layer, sequence, positions):
        positions = np.array(positions, dtype=np.int64)[self._mine(layer, positions)]
        found = self.words[layer][self._slots(layer, sequence, positions)]
        return np.array_equal(found, self._cells(layer, self._kv(layer, sequence, positions)))
