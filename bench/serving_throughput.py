"""Measures what batching gives `burnish serve`, on MiniLM and sentences of mixed lengths.

Each setting gets a server of its own, and they take turns under the same load. It exits with 1
unless padded batches beat single requests.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from huggingface_hub import hf_hub_download

import burnish
import server
from verdicts import verdict

NAMES = ("input_ids", "attention_mask", "token_type_ids")
SETTINGS = {
    "One at a time": "--max-batch 1",
    "Equal lengths": "",
    "Padded": " ".join(f"--pad {name}=0" for name in NAMES),
}

Arrays = dict[str, np.ndarray]


def sentences(count: int, shortest: int, longest: int) -> list[Arrays]:
    random, made = np.random.default_rng(0), []
    for length in random.integers(shortest, longest + 1, count):
        ids = random.integers(1000, 30000, (1, length))
        made.append(dict(zip(NAMES, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True)))
    return made


def drive(address: str, requests: list[Arrays], clients: int) -> tuple[float, list]:
    """Returns the requests a second, and the results."""
    bodies = [server.triton_inputs(request) for request in requests]
    with triton.InferenceServerClient(address, concurrency=clients) as client:
        start = time.perf_counter()
        # The client's own pool pauses 10 ms after each call that it starts.
        results = client._pool.map(lambda inputs: client.infer("minilm", inputs), bodies)
        return len(requests) / (time.perf_counter() - start), results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--lengths", type=int, nargs=2, default=[4, 32])
    parser.add_argument("--requests", type=int, default=600, help="in each turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--model", type=Path, help="an encoder with MiniLM's inputs and output")
    args = parser.parse_args()
    model = args.model or Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    requests = sentences(args.requests, *args.lengths)
    engine = burnish.build(model, device=args.device, progress=False)
    wanted = [engine.run(request)["last_hidden_state"] for request in requests]

    common = f"--name minilm --device {args.device} --threads {args.threads}"
    common += "".join(f" --shape {name}=1x1:4x16:32x{args.lengths[1]}" for name in NAMES)
    rates, sizes, errors = ({name: [] for name in SETTINGS} for _ in range(3))
    with contextlib.ExitStack() as stack:
        addresses = {
            name: stack.enter_context(server.serving(model, f"{common} {flags}"))[0]
            for name, flags in SETTINGS.items()
        }
        for turn in range(1 + args.turns):
            for name, address in addresses.items():
                rate, results = drive(address, requests, args.clients)
                rates[name] += [rate] * (turn > 0)
                sizes[name] += [x.get_response()["parameters"]["batch_size"] for x in results]
                for result, states in zip(results, wanted, strict=True):
                    error = np.linalg.norm(result.as_numpy("last_hidden_state") - states)
                    errors[name].append(error / np.linalg.norm(states))

    print("| Batches | Requests a second | Over one at a time, by turn | Mean batch | Error |")
    print("| --- | ---: | ---: | ---: | ---: |")
    gains = {name: np.divide(rates[name], rates["One at a time"]) for name in SETTINGS}
    for name, gain in gains.items():
        print(
            f"| {name} | {statistics.median(rates[name]):.0f} | {np.median(gain):.2f} "
            f"({gain.min():.2f} to {gain.max():.2f}) | {statistics.harmonic_mean(sizes[name]):.1f} "
            f"| {np.max(errors[name]):.1e} |"
        )
    passed = verdict(gains["Padded"].min() > 1, "padded batches win every turn")
    error = np.max(list(errors.values()))
    return 0 if passed & verdict(error < 1e-4, f"the largest error is {error:.1e}") else 1


if __name__ == "__main__":
    sys.exit(main())
