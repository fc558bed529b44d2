"""Measures how far a real model's KV moves between batch shapes, and checks that audits raise no false alarm.

Run `python -m tests.benchmarks.audit_noise --help`. It exits with 1 if any right block is reported as wrong, or if a
block with one wrong token is not.
"""

import argparse
import os
import random
import sys
import tempfile
from pydoc_data.topics import topics
from unittest import mock

import torch
import transformers

import kvconnector as kvc
from kvconnector.dispatch import audit
from kvconnector_transformers import CachedModel
from tests.support import metric

BLOCK = 16
LENGTH = 384
DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


class Rounded(transformers.DynamicCache):
    """Keeps KV at the precision of `dtype`, and lets attention read it so, as an engine with an fp8 cache does."""

    def __init__(self, dtype):
        super().__init__()
        self.rounded_to = dtype

    def update(self, keys, values, *more, **named):
        return super().update(*(kv.to(self.rounded_to).to(kv.dtype) for kv in (keys, values)), *more, **named)


def pages(model, dtype, tokens, *, chunks=(LENGTH,), padding=0, kernel="sdpa"):
    """Return the KV of `tokens` in blocks, computed in the given chunks, or as the short row of a padded batch."""
    model.set_attn_implementation(kernel)
    rows = torch.cat([tokens.new_zeros(padding), tokens])[None].repeat(3 if padding else 1, 1)
    mask = torch.ones_like(rows)
    mask[0, :padding] = 0
    cache, positions, start = Rounded(dtype), (mask.cumsum(1) - 1).clamp(min=0), 0
    for size in (chunks[0] + padding, *chunks[1:]):
        given = {"input_ids": rows[:, start : start + size], "position_ids": positions[:, start : start + size]}
        model(**given, attention_mask=mask[:, : start + size], past_key_values=cache, logits_to_keep=1)
        start += size
    tensors = (kv[0, :, padding:] for layer in cache.layers for kv in (layer.keys, layer.values))
    return [kv.transpose(0, 1).reshape(LENGTH // BLOCK, -1).to(dtype).contiguous() for kv in tensors]


def distances(one, other):
    rows = (torch.cat([kv.view(torch.uint8) for kv in side], 1).numpy() for side in (one, other))
    return audit.Values.of(kvc.PagedCache.from_tensors(one, BLOCK)).distances(*rows)


def noise(name, dtype_name, text):
    """Print one row of the table, and say whether the tolerance lies between the noise and a wrong token."""
    dtype = getattr(torch, dtype_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype if dtype.itemsize > 1 else "bfloat16")
    shapes = [{"chunks": (50,) * 7 + (34,)}, {"chunks": (LENGTH - 32, *[1] * 32)}, {"padding": 21}, {"kernel": "eager"}]
    noises, least_wrong = [], float("inf")
    for tokens in (text[:LENGTH], text[20_000:][:LENGTH]):
        whole = pages(model, dtype, tokens)
        noises += [distances(whole, pages(model, dtype, tokens, **shape)) for shape in shapes]
        wrong = torch.cat([tokens[:100], tokens[100:101] + 1, tokens[101:]])
        least_wrong = min(least_wrong, distances(whole, pages(model, dtype, wrong)).mean(1).max())
    worst, in_one = max(noise.mean(1).max() for noise in noises), max(noise.max() for noise in noises)
    tolerance = audit.TOLERANCES[dtype_name]
    print(f"| `{dtype_name}` | {worst:.2g} | {tolerance:g} | {least_wrong:.2g} | {in_one:.2g} |", flush=True)
    return worst <= tolerance < least_wrong and in_one <= audit.TENSOR_TOLERANCE


def false_alarms(name, text, blocks):
    """Store prompts one by one, then audit every hit in padded batches of other sizes, and return the mismatches."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    chance, means, tensors, measure = random.Random(0), [0.0], [0.0], audit.Values.distances

    def note(*arguments):
        means.append((found := measure(*arguments)).mean(1).max())
        tensors.append(found.max())
        return found

    def generate(rows):
        batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        cached.generate(batch.clamp(min=0), attention_mask=(batch >= 0).long(), max_new_tokens=1, do_sample=False)

    with CachedModel(model, audit=1) as cached, mock.patch.object(audit.Values, "distances", note):
        while (audited := metric(cached.connector, "audit_blocks_total")) < blocks:
            prompts = [text[chance.randrange(len(text) - 512) :][: chance.randrange(300, 340)] for _ in range(6)]
            for prompt in prompts:
                generate([prompt])
            for size in (2, 3, 6):
                chance.shuffle(prompts)
                for first in range(0, len(prompts), size):
                    generate(prompts[first : first + size])
        mismatches = metric(cached.connector, "audit_mismatches_total")
    print(f"{audited:,.0f} blocks audited in bfloat16: {mismatches:.0f} mismatches")
    print(f"The largest distance was {max(means):.2g} for a block, and {max(tensors):.2g} for one tensor")
    return mismatches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="*", default=DTYPES, choices=DTYPES)
    parser.add_argument("--blocks", type=int, default=10_000, help="how many to audit; 0 for none")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)  # Python's language reference
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, torch.no_grad():
        os.environ.update(KVC_BACKEND="local", KVC_DRAM_DIR=folder, KVC_DRAM_SIZE="512MB", KVC_DISK_SIZE="0")
        os.environ.update(KVC_TIMEOUT="120")
        print("| KV dtype | Between batch shapes | Tolerance | One wrong token | One tensor between batch shapes |")
        print("|---|---|---|---|---|")
        separated = [noise(options.model, dtype, text) for dtype in options.dtypes]
        return int(bool(options.blocks and false_alarms(options.model, text, options.blocks)) or not all(separated))


if __name__ == "__main__":
    sys.exit(main())
