"""The engine's prefix cache, which starts the transfer processes and names the blocks that they move.

It also plays the model. A block's `content` is a digest of all that its KV really depends on, whatever its key says.
The methods that FastDeploy has too make the same mistakes as they do there.
"""

import hashlib
import json
import os
import pickle
import shlex
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def digest(*values):
    return hashlib.sha256(pickle.dumps(values)).hexdigest()


class PrefixCacheManager:
    def __init__(self, config, tensor_parallel_size):
        self.config, self.ranks, self.size = config, tensor_parallel_size, config.cache_config.block_size
        self.tree, self.weights, self.processes, self.replies = {}, 0, [], []

    def launch_cache_manager(self):
        """Start the transfer processes through a shell, and wait for them, even if they have died."""
        backend, logs = self.config.cache_config.kvcache_storage_backend, Path(os.environ["FD_LOG_DIR"])
        given = {"model_path": self.config.model_config.model, "kvcache_storage_backend": backend, "mp_num": self.ranks}
        given |= {"key_cache_shape": "64,2,16,8", "value_cache_shape": "64,2,16,8", "num_layers": 3}
        given |= {"cache_dtype": "bfloat16", "default_dtype": "bfloat16", "max_model_len": 500}
        if self.config.routing_replay_config.enable_routing_replay:
            given["routing_replay_config"] = json.dumps(vars(self.config.routing_replay_config))
        signals = [logs / f"ready_{os.getpid()}_{rank}" for rank in range(self.ranks if backend else 0)]
        for rank, signal in enumerate(signals):
            ours, theirs = os.pipe()
            words = [sys.executable, str(Path(__file__).with_name("cache_transfer_manager.py"))]
            words += [f"--{name}={value}" for name, value in {**given, "rank": rank, "ready": signal}.items()]
            command = f"{shlex.join(words)} --replies {theirs} >{logs}/launch_cache_transfer_manager_{rank}.log 2>&1"
            streams = {"stdin": subprocess.PIPE, "pass_fds": [theirs], "text": True}
            self.processes.append(subprocess.Popen(command, shell=True, start_new_session=True, **streams))
            self.replies.append(os.fdopen(ours))
            os.close(theirs)
        while not all(signal.exists() for signal in signals):
            time.sleep(0.02)
        return self.processes

    def get_block_hash_extra_keys(self, request, start_idx, end_idx, mm_idx):
        """Give the hash of each image in the block, which is of its bytes alone."""
        media = request.multimodal_inputs or {"mm_positions": [], "mm_hashes": []}
        pairs = zip(media["mm_positions"], media["mm_hashes"], strict=True)
        return mm_idx, [value for at, value in pairs if at.offset < end_idx and at.offset + at.length > start_idx]

    def cache_output_blocks(self, task, block_size):
        """Keep the blocks that the output has filled, the last token included, under keys that name no image."""
        tokens = task.prompt_token_ids + task.output_token_ids
        for start in range(len(task.keys) * block_size, len(tokens) - block_size + 1, block_size):
            task.keys = [*task.keys, digest(tokens[start : start + block_size], task.keys[-1:])]
            self.tree.setdefault(task.keys[-1], task.contents[start // block_size])

    def write_cache_to_storage(self, request):
        return self._transfer("write", request, request.keys, request.contents)

    def write_cache_to_storage_decode(self, request):
        keys = self._keys(request, request.prompt_token_ids + request.output_token_ids)
        return self._transfer("write", request, keys, request.contents)

    def write_all_cache_to_storage(self, request, include_output=True):
        keys = self._keys(request, request.prompt_token_ids + request.output_token_ids * include_output, partial=True)
        return self._transfer("write", request, keys, request.contents)

    def generate(self, write="write_cache_to_storage", **given):
        """Serve a request from the tree, the store and the model, and return the blocks that came from the store."""
        request = self._request(**given)
        request.keys = self._keys(request, request.prompt_token_ids)
        own = [*(key in self.tree for key in request.keys), False].index(False)
        loaded = self._transfer("read", request, request.keys, self._contents(request), own)
        request.contents = self._contents(request, [self.tree[key] for key in request.keys[:own]])
        self.tree |= dict(zip(request.keys, request.contents, strict=False))
        if write == "write_cache_to_storage":
            self.cache_output_blocks(request, self.size)
        getattr(self, write)(request)
        return loaded

    def hand_over(self, role, **given):
        """Write a whole prompt as a prefill instance does with FD_PD_TRANSFER_VIA_STORAGE, or read it as a decoder."""
        request = self._request(**given)
        request.contents = self._contents(request)
        if role == "prefill":
            return self.write_all_cache_to_storage(request, include_output=False)
        keys = self._keys(request, request.prompt_token_ids, partial=True)
        return self._transfer("read", request, keys, request.contents)

    def update_weights(self, weights):
        self.tree, self.weights = {}, weights
        return self._ask({"verb": "update"})

    def forget(self):
        """Empty the tree, as eviction or a restart does."""
        self.tree = {}

    def _request(self, prompt, output=(), image=None):
        request = SimpleNamespace(prompt_token_ids=prompt, output_token_ids=list(output), multimodal_inputs=None)
        if image:
            offset, length, width = image["offset"], image["length"], image["width"]
            positions = [[place] * 3 for place in range(len(prompt))]
            positions[offset : offset + length] = [[offset, *divmod(patch, width)] for patch in range(length)]
            request.multimodal_inputs = {
                "mm_positions": [SimpleNamespace(offset=offset, length=length)],
                "mm_hashes": [image["pixels"]],
                "position_ids": positions,
            }
        request.image = image
        return request

    def _keys(self, request, tokens, partial=False):
        keys = []
        for start in range(0, len(tokens), self.size):
            if len(block := tokens[start : start + self.size]) == self.size:
                keys.append(
                    digest(block, keys[-1:] + self.get_block_hash_extra_keys(request, start, start + self.size, 0)[1])
                )
            elif partial:
                keys.append(f"{digest(block, keys[-1:])}:partial:{len(block)}")
        return keys

    def _contents(self, request, own_hits=()):
        """The last token of the output is sampled and never fed to the model, so it has no KV."""
        tokens, contents = request.prompt_token_ids + request.output_token_ids[:-1], list(own_hits)
        for start in range(len(contents) * self.size, len(tokens) + 1, self.size):
            image = request.image if request.image and request.image["offset"] < start + self.size else None
            contents.append(digest(json.dumps([tokens[start : start + self.size], contents[-1:], image, self.weights])))
        return contents

    def _transfer(self, verb, request, keys, contents, start=0):
        tokens = request.prompt_token_ids + request.output_token_ids
        task = {"verb": verb, "id": verb, "tokens": tokens, "start": start, "ids": list(range(32))}
        return self._ask(task | {"keys": keys, "contents": contents})

    def _ask(self, task):
        for process in self.processes:
            print(json.dumps([task]), file=process.stdin, flush=True)
        return min((json.loads(replies.readline())[0] for replies in self.replies), default=0)
