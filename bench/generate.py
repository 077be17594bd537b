"""Measures greedy generate() of Pythia-12B in FP16 at batch 1, against eager transformers.

The weights are random. A rate leaves out the prompt: it is the further tokens over the further time
that a long generation takes beside one of a single token.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

import burnish
from verdicts import verdict
from workloads import making_weights, pythia

PROMPT = 128
TOLERANCE = 2e-2


def seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """The shortest of several runs, after one that warms up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def rate(name: str, model: Any, prompt: torch.Tensor, count: int, device: str) -> float:
    def generate(tokens: int) -> object:
        return model.generate(prompt, max_new_tokens=tokens, do_sample=False)

    first = seconds(lambda: generate(1), device, 3)
    step = (seconds(lambda: generate(count), device, 2) - first) / (count - 1)
    print(
        f"{name}: first token {1e3 * first:.1f} ms, then {1e3 * step:.2f} ms a token, "
        f"{1 / step:.1f} tokens/s",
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, help="the default is 36, or 2 with --tiny")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script")
    parser.add_argument("--weights", default="borrow", choices=("auto", "borrow", "copy"))
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    device = arguments.device
    with making_weights(device, torch.float16):
        model = pythia(arguments.layers or (2 if arguments.tiny else 36), arguments.tiny)
    model.requires_grad_(False)
    ids = torch.randint(0, model.config.vocab_size, (1, PROMPT + 31), device=device)
    prompt = ids[:, :PROMPT]

    eager = rate("eager", model, prompt, min(arguments.tokens, 32), device)
    fast = burnish.compile(model, {"input_ids": prompt}, weights=arguments.weights)
    print(fast.report, flush=True)
    wanted = model(ids, use_cache=False).logits[:, PROMPT - 1 :].float()
    error = float((step_by_step(fast, ids) - wanted).norm() / wanted.norm())
    passed = verdict(error < TOLERANCE, f"32 steps: {error:.1e} relative L2 from eager FP16")
    print(f"speed-up: {rate('burnish', fast, prompt, arguments.tokens, device) / eager:.2f}x")
    whole = seconds(lambda: step_by_step(fast, ids), device, 2)
    alone = seconds(lambda: fast(prompt, logits_to_keep=1), device, 2)
    print(f"without generate's own work and waits: {1e3 * (whole - alone) / 31:.2f} ms a token")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
