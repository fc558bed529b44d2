"""Two vLLM engines, one for prefill and one for decode, that meet only in a Mooncake Store.

Needs vLLM and one of the `mooncake` extras. Without MOONCAKE_MASTER it starts a store of its own on loopback.
With two GPUs or more, each engine takes its own.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from kvconnector_mooncake import throwaway_cluster

PROMPT = " ".join(f"Locker {number} holds {3 * number + 1} coins." for number in range(40)) + " Locker 7 holds"

llm = None


def start_engine(model, role, number):
    global llm
    os.environ.update(KVC_BACKEND="mooncake", KVC_ROLE=role, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import torch
    from vllm import LLM

    if (gpus := torch.cuda.device_count()) > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number]
    llm = LLM(
        model,
        kv_transfer_config={"kv_connector": "kvconnector", "kv_role": "kv_both"},
        dtype="auto" if gpus else "float32",
        max_model_len=1024,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.1,
        enforce_eager=True,
        disable_log_stats=False,
    )


def generate(tokens, handed_over=None):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=tokens, extra_args={"kv_transfer_params": handed_over})
    return llm.generate(PROMPT, params, use_tqdm=False)[0]


def tokens_loaded():
    return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:kvconnector_tokens_loaded")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with ExitStack() as stack:
        if not os.environ.get("MOONCAKE_MASTER"):
            os.environ.update(stack.enter_context(throwaway_cluster()).environment)
        spawn = multiprocessing.get_context("spawn")
        prefill, decode = (stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2))
        print("starting two engines", flush=True)
        for started in [
            prefill.submit(start_engine, model, "prefill", 0),
            decode.submit(start_engine, model, "decode", 1),
        ]:
            started.result()

        # This is a proxy's whole job: ask prefill for one token, and pass what it returns on to decode.
        first = prefill.submit(generate, 1).result()
        print(f"prefill stored {first.kv_transfer_params['kvconnector_tokens']} tokens")
        rest = decode.submit(generate, 16, first.kv_transfer_params).result()
        print(f"decode loaded {decode.submit(tokens_loaded).result()} of {len(rest.prompt_token_ids)} tokens")
        same = rest.outputs[0].token_ids[0] == first.outputs[0].token_ids[0]
        print(f"decode began with the same token as prefill: {same}")
        print(f"answer: {rest.outputs[0].text!r}")


if __name__ == "__main__":
    main()
