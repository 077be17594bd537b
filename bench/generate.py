"""Checks that greedy generate() of Pythia-12B in FP16 gives 110 tokens a second at batch 1.

The weights are random. A rate leaves out the prompt: it is the further tokens over the further time
that a long generation takes beside one of a single token. Only the full model has a target.
With --quantize it also checks what INT8 and INT4 weights gain, and the memory that INT4 takes.
"""

from __future__ import annotations

import argparse
import gc
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import burnish
from timing import wall_ms
from verdicts import verdict
from workloads import making_weights, pythia

PROMPT = 128
LAYERS = 36
LEAST_RATE = 110
TOLERANCE = 2e-2
# The least gain over FP16, and a limit on the error that only a wrong engine would pass.
QUANTIZED = {"int8-weights": (1.6, 0.1), "int4-weights": (2.2, 0.6)}
MOST_INT4_BYTES = 10e9


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The shortest of several runs, so that one of them may warm up."""
    return min(wall_ms(work) for _ in range(repeats)) / 1e3


def rate(name: str, model: Any, prompt: torch.Tensor, count: int) -> float:
    def generate(tokens: int) -> object:
        return model.generate(prompt, max_new_tokens=tokens, do_sample=False)

    first = seconds(lambda: generate(1), 3)
    whole = seconds(lambda: generate(count), 2)
    step = (whole - first) / (count - 1)
    print(
        f"{name}: first token {1e3 * first:.1f} ms, then {1e3 * step:.2f} ms a token, "
        f"{1 / step:.1f} tokens/s; {count / whole:.1f} tokens/s over all {count}, with the prompt",
        flush=True,
    )
    return 1 / step


def step_by_step(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """The logits after the prompt and after each further token. Nothing waits for the device."""
    output = model(ids[:, :PROMPT], logits_to_keep=1)
    logits = [output.logits]
    for token in ids[:, PROMPT:].split(1, dim=1):
        logits.append(model(token, past_key_values=output.past_key_values).logits)
    return torch.cat(logits, dim=1)


def one_row() -> burnish.Input:
    shape = (1, PROMPT)
    return burnish.Input(min_shape=(1, 1), opt_shape=shape, max_shape=shape, dtype=torch.long)


def print_step(fast: Any) -> None:
    """The tuned times of the layers that serve one token, summed by tactic."""
    times = defaultdict(list)
    for layer in fast.engines[0].layers():
        times[layer.kind, layer.tactic].append(layer.tuned_microseconds)
    for (kind, tactic), each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(each):9.1f} us in {len(each):3} of {kind}: {tactic}")


def free_bytes(device: str) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] if device != "cpu" else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, help=f"the default is {LAYERS}, or 2 with --tiny")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script")
    parser.add_argument("--weights", default="borrow", choices=("auto", "borrow", "copy"))
    parser.add_argument(
        "--any-shape", action="store_true", help="also tune for batches and longer prompts"
    )
    parser.add_argument("--quantize", action="store_true", help="also run INT8 and INT4 weights")
    parser.add_argument("--optimization-level", type=int, default=3)
    parser.add_argument("--timing-cache", help="a file that spares later runs the tuning")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    device, layers = arguments.device, arguments.layers or (2 if arguments.tiny else LAYERS)
    with making_weights(device, torch.float16):
        model = pythia(layers, arguments.tiny)
    model.requires_grad_(False)
    ids = torch.randint(0, model.config.vocab_size, (1, PROMPT + 31), device=device)
    prompt = ids[:, :PROMPT]

    wanted = model(ids, use_cache=False).logits[:, PROMPT - 1 :].float()
    has_targets = layers == LAYERS and not arguments.tiny
    rates: dict[str | None, float] = {}
    passed = True
    for quantize in [None, *QUANTIZED] if arguments.quantize else [None]:
        name, free = quantize or "fp16", free_bytes(device)
        fast = burnish.compile(
            model,
            {"input_ids": prompt if arguments.any_shape else one_row()},
            device=device,
            quantize=quantize,
            weights="copy" if quantize else arguments.weights,
            optimization_level=arguments.optimization_level,
            timing_cache=arguments.timing_cache,
        )
        print(fast.report, flush=True)
        print_step(fast)
        gain, tolerance = QUANTIZED.get(name, (1, TOLERANCE))
        error = float((step_by_step(fast, ids) - wanted).norm() / wanted.norm())
        passed &= verdict(error < tolerance, f"32 steps: {error:.1e} relative L2 from eager FP16")
        ours = rates[quantize] = rate(name, fast, prompt, arguments.tokens)
        whole = seconds(partial(step_by_step, fast, ids), 2)
        alone = seconds(partial(fast, prompt, logits_to_keep=1), 2)
        print(f"the steps alone, without generate: {1e3 * (whole - alone) / 31:.2f} ms a token")
        # PyTorch's allocator still has what the key-value caches took.
        taken = free - (torch.cuda.mem_get_info(device)[0] if device != "cpu" else 0)
        del fast
        if has_targets and not quantize:
            passed &= verdict(ours >= LEAST_RATE, f"{ours:.1f} tokens/s, against {LEAST_RATE}")
        elif has_targets:
            ratio = ours / rates[None]
            passed &= verdict(ratio >= gain, f"{name}: {ratio:.2f} times FP16, against {gain}")
            fits = name != "int4-weights" or taken <= MOST_INT4_BYTES
            passed &= verdict(fits, f"{name} takes {taken / 1e9:.2f} GB of the card")
    eager = rate("eager", model, prompt, min(arguments.tokens, 12))
    print(f"speed-up in FP16: {rates[None] / eager:.2f}x")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
