"""TfIdfVectorizer beyond the node suite, which has only the mode TF and fixed sizes."""

import numpy as np
import pytest

import burnish
from graphs import parse, reference

ATTRIBUTES = {
    "mode": '"TF"',
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "ngram_counts": [0, 2, 6],
    "pool_int64s": [1, 2, 0, 1, 2, 2, 0, 1, 2],
    "ngram_indexes": [3, 0, 4, 1, 2],
    "weights": [0.5, 1.0, 2.0, 4.0, 8.0],
}


def model(**changes):
    text = ", ".join(f"{name} = {value}" for name, value in (ATTRIBUTES | changes).items())
    return parse(f"(int32[n,t] x) => (float[n,5] y) {{ y = TfIdfVectorizer<{text}>(x) }}")


@pytest.mark.parametrize(("mode", "shortest"), [("TF", 2), ("IDF", 1), ("TFIDF", 1)])
def test_every_mode_at_every_length(device, mode, shortest):
    vectorizer = model(mode=f'"{mode}"', min_gram_length=shortest)
    engine = burnish.build(vectorizer, device=device, optimization_level=0)
    for length in (1, 2, 5, 40):
        inputs = {"x": np.random.default_rng(length).integers(0, 3, (3, length), np.int32)}
        np.testing.assert_array_equal(engine.run(inputs)["y"], reference(vectorizer, inputs)["y"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ngram_counts": [0, 2, 5]}, "whole 2-grams"),
        ({"ngram_indexes": [0, 1]}, "each of the pool's 5"),
        ({"mode": '"IDF"', "weights": [1.0]}, "1 weights for 5"),
        ({"min_gram_length": 0}, "min_gram_length"),
    ],
)
def test_attributes_that_do_not_fit(changes, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.build(model(**changes), device="cpu")
