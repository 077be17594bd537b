"""The server's batches, without Ray."""

import asyncio

import numpy as np
import pytest

import burnish
from burnish._serve.batching import Batcher
from burnish._serve.worker import Worker
from graphs import assert_matches, normal, parse, reference
from serving import ENCODER, PAD, sentence


def batcher_of(model, device="cpu", max_batch=8, pad=None, **options):
    engine = burnish.build(model, device=device, optimization_level=0, **options)
    return Batcher(engine, max_batch, pad or {})


def batch_rows(batcher, model, requests):
    """Checks every answer, and gives the rows of the batch that each came from."""
    waiting = [batcher.admit(inputs) for inputs in requests]
    admitted = list(waiting)
    while waiting:
        batcher.run(batcher.take(waiting))
    for request, inputs in zip(admitted, requests, strict=True):
        assert_matches(request.answer, reference(model, inputs))
    return [request.batch_rows for request in admitted]


def sentences(*lengths):
    return [sentence(length, seed=seed) for seed, length in enumerate(lengths)]


def test_without_pad_values_only_equal_lengths_meet(device):
    assert batch_rows(batcher_of(ENCODER, device), ENCODER, sentences(9, 10, 9, 9)) == [3, 1, 3, 3]


def test_with_them_near_lengths_meet_and_outputs_are_cut_back(device):
    batcher = batcher_of(ENCODER, device, pad=PAD)
    assert batch_rows(batcher, ENCODER, sentences(9, 200, 10, 190, 8)) == [3, 2, 3, 2, 3]


def test_a_batch_keeps_to_the_limit_and_to_the_engines_range():
    requests = [sentence(5, rows, rows) for rows in (2, 3, 1, 3)]
    assert batch_rows(batcher_of(ENCODER, max_batch=3), ENCODER, requests) == [3, 3, 3, 3]
    assert batch_rows(batcher_of(ENCODER, max_batch=1), ENCODER, requests) == [2, 3, 1, 3]
    shapes = dict.fromkeys(PAD, ((1, 1), (2, 8), (5, 16)))
    assert batch_rows(batcher_of(ENCODER, shapes=shapes), ENCODER, requests) == [5, 5, 4, 4]


def test_a_wrong_pad_value_ends_padding_and_changes_no_answer(device, caplog):
    batcher = batcher_of(ENCODER, device, pad={"ids": 0, "mask": 1})
    assert batch_rows(batcher, ENCODER, sentences(9, 10, 8)) == [1, 1, 1]
    assert 'padding changes the output "pooled"' in caplog.text
    assert batch_rows(batcher, ENCODER, sentences(9, 10, 9)) == [2, 1, 2]


@pytest.mark.parametrize("node", ["Softmax<axis = 0>(x)", "CumSum(x, zero)"])
def test_rows_that_depend_on_each_other_are_never_stacked(node, caplog):
    model = parse(f"(float[n,4] x) => (float[n,4] y) {{ y = {node} }}", zero=np.array(0))
    batcher, requests = batcher_of(model), [{"x": normal(2, 4, seed=seed)} for seed in range(3)]
    assert batch_rows(batcher, model, requests * 2) == [2] * 6
    assert caplog.text.count("batching changes") == 1


def test_copies_of_one_request_prove_nothing():
    text = "(float[n,4] x) => (float[n,4] y) { most = ReduceMax(x, zero) y = Sub(x, most) }"
    model = parse(text, zero=np.array([0]))
    batcher, requests = batcher_of(model), [{"x": normal(1, 4, seed=seed)} for seed in range(3)]
    for _ in range(5):
        assert batch_rows(batcher, model, requests[:1] * 2) == [2, 2]
    assert batch_rows(batcher, model, requests) == [1, 1, 1]


def test_outputs_without_a_batch_axis_run_alone():
    model = parse("(float[n,4] x) => (int64[2,k] y) { positive = Relu(x) y = NonZero(positive) }")
    requests = [{"x": normal(1, 4, seed=seed)} for seed in range(3)]
    assert batch_rows(batcher_of(model), model, requests) == [1, 1, 1]


@pytest.mark.parametrize(
    ("pad", "cause"), [({"idz": 0}, "the inputs are ids, mask"), ({"ids": 0.5}, "does not fit")]
)
def test_a_bad_pad_is_named(pad, cause):
    with pytest.raises(burnish.InputError, match=cause):
        batcher_of(ENCODER, pad=pad)


def test_a_request_whose_answer_fits_no_memory_gets_an_error():
    text = "(float[n] x) => (float[n,n] y) { column = Unsqueeze(x, last) y = Mul(column, x) }"
    batcher = batcher_of(parse(text, last=np.array([1])))
    batcher.run([request := batcher.admit({"x": np.zeros(1 << 23, np.float32)})])
    assert isinstance(request.answer, burnish.OutOfMemoryError)


def test_a_bad_or_abandoned_request_does_not_hold_up_the_others():
    async def main():
        worker = Worker(batcher_of(ENCODER, pad=PAD), 0.01)
        good, uneven = sentences(9, 10), sentence(9) | {"mask": sentence(10)["mask"]}
        tasks = [asyncio.create_task(worker.run(x)) for x in (good[0], uneven, good[0], good[1])]
        await asyncio.sleep(0)
        tasks[2].cancel()
        first, refused, _, last = await asyncio.gather(*tasks, return_exceptions=True)
        assert isinstance(refused, burnish.InputError)
        for (outputs, rows), inputs in zip((first, last), good, strict=True):
            assert_matches(outputs, reference(ENCODER, inputs))
            assert rows == 2

    asyncio.run(main())
