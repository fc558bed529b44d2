"""A real model answers from a KV cache that another process wrote.

Run it with `make demo`. It uses the backend that KVC_BACKEND names, and leaves nothing behind in it.
"""

import argparse
import multiprocessing
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

QUESTION = "According to the report, who is the harbour master of Eastmere?"


def write_document(tokenizer, tokens):
    """Make up a harbour's report of about `tokens` tokens, with the answer near its end."""
    chooser, lines = random.Random(0), ["Yearly report of the port of Eastmere."]
    while len(tokenizer.encode(" ".join(lines))) < tokens - 60:
        ship = chooser.choice(["Heron", "Northern Star", "Juniper", "Grey Seal", "Morning Tide", "Albatross"])
        cargo = chooser.choice(["timber", "salt", "barley", "wool", "slate", "apples", "copper"])
        lines.append(f"On day {len(lines)} the {ship} brought {chooser.randrange(20, 900)} tons of {cargo}.")
    return " ".join([*lines, "The harbour master of Eastmere is a retired sailor called Captain Quill."])


class FirstToken:
    """A streamer that notes when the first new token comes. Its first call brings the prompt."""

    def __init__(self):
        self.began, self.times = time.perf_counter(), []

    def put(self, _tokens):
        self.times.append(time.perf_counter() - self.began)

    def end(self):
        self.seconds = self.times[1]


def answer(options, role):
    """Run in a process of its own: load the model, and answer once."""
    import torch
    import transformers

    from kvconnector_transformers import CachedModel

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print(f"[{role}] process {os.getpid()} is loading {options.model}", flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    text = f"{write_document(tokenizer, options.tokens)}\n\n{QUESTION}"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template)
    length = inputs["input_ids"].shape[1]
    if length + 32 > getattr(model.config, "max_position_embeddings", sys.maxsize):
        raise ValueError(f"{options.model} takes only {model.config.max_position_embeddings} tokens: lower --tokens")
    arguments = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "do_sample": False}
    arguments |= {"max_new_tokens": 32, "pad_token_id": tokenizer.eos_token_id}

    with CachedModel(model) as cached:
        print(f"[{role}] answering from {length} tokens, with backend {cached.connector.settings.backend}", flush=True)
        clock = FirstToken()
        tokens = cached.generate(**arguments, streamer=clock)[0, length:].tolist()
        (loaded,), (saved,) = cached.loaded, cached.saved
        print(f"[{role}] reused {loaded.tokens} tokens and saved {saved.tokens}", flush=True)
        if role == "warm":
            cached.connector.clear()
    result = {"seconds": clock.seconds, "tokens": tokens, "loaded": loaded, "length": length}
    if role == "warm":
        print("[check] answering again with no cache at all", flush=True)
        result["plain"] = model.generate(**arguments)[0, length:].tolist()
    return result | {"text": tokenizer.decode(tokens, skip_special_tokens=True)}


def in_new_process(options, role):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(answer, options, role).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--tokens", type=int, default=2000, help="the length of the document")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with (
        tempfile.TemporaryDirectory(prefix="kvconnector-demo-", dir="/dev/shm") as dram,
        tempfile.TemporaryDirectory(prefix="kvconnector-demo-") as disk,
    ):
        os.environ.update(KVC_DRAM_DIR=dram, KVC_DISK_DIR=disk, KVC_NAMESPACE=f"demo-{secrets.token_hex(4)}")
        try:
            cold, warm = in_new_process(options, "cold"), in_new_process(options, "warm")
        except (OSError, ValueError) as error:
            sys.exit(f"The demo failed: {error}")
        except KeyboardInterrupt:
            sys.exit("Stopped.")

    tiers = ", ".join(f"{blocks} blocks from {tier}" for tier, blocks in warm["loaded"].by_tier.items())
    print(f"\nQuestion:          {QUESTION}")
    print(f"Answer:            {warm['text'].strip()!r}")
    print(f"Tokens reused:     {warm['loaded'].tokens} of {warm['length']} ({tiers or 'no hit'})")
    print(f"First token, cold: {cold['seconds']:.3f} s")
    print(f"First token, warm: {warm['seconds']:.3f} s, {cold['seconds'] / warm['seconds']:.1f} times sooner")
    if not cold["tokens"] == warm["tokens"] == warm["plain"]:
        sys.exit("FAILED: the tokens differ from those of a run with no cache.")
    if not warm["loaded"].tokens:
        sys.exit("FAILED: the second process found nothing stored.")
    print("The generated tokens equal those of a run with no cache.")


if __name__ == "__main__":
    main()
