"""Builds an engine from a published ONNX model, and compares a few sentences with it."""

import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import burnish

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner opens at seven.",
    "An inference engine speeds up a trained model.",
    "My laptop is slow when it starts.",
    "Fusing layers cuts the latency of deep neural networks.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def embed(engine: burnish.Engine, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """The mean over each sentence's tokens, scaled to unit length."""
    tokens = engine.run(inputs)["last_hidden_state"]
    total = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def main() -> None:
    inputs = tokenize([QUERY, *SENTENCES])
    batch, length = inputs["input_ids"].shape
    shapes = dict.fromkeys(inputs, ((1, 1), (batch, length), (32, 256)))
    built = burnish.build(hf_hub_download(MODEL, "onnx/model.onnx"), shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        built.save(Path(folder) / "minilm.engine")
        engine = burnish.load(Path(folder) / "minilm.engine")
    print(
        f"{MODEL} on {engine.device}: {len(engine.layers())} layers, "
        f"built in {built.stats.seconds:.2f} s, loaded in {engine.stats.seconds:.2f} s"
    )

    query, *others = embed(engine, inputs)
    print(f'\nSimilarity to "{QUERY}"')
    for score, sentence in sorted(zip(np.dot(others, query), SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")

    latency = engine.benchmark(inputs, seconds=1).latency
    print(
        f"\nLatency for {batch} sentences of {length} tokens: "
        f"median {latency.median:.2f} ms, p99 {latency.p99:.2f} ms"
    )


if __name__ == "__main__":
    main()
