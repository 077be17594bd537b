"""A GPU engine among torch's streams and CUDA graphs."""

import pytest
import torch

import burnish
from graphs import MLP, assert_matches, mlp_engine, mlp_inputs, reference

pytestmark = pytest.mark.gpu


@pytest.fixture
def engine():
    return mlp_engine("cuda")


def on_gpu(rows=5, seed=0):
    return {name: torch.from_numpy(x).cuda() for name, x in mlp_inputs(rows, seed).items()}


def assert_right(outputs, rows=5, seed=0):
    on_host = {name: value.cpu().numpy() for name, value in outputs.items()}
    assert_matches(on_host, reference(MLP, mlp_inputs(rows, seed)))


def overwrite(targets, sources):
    for name, source in sources.items():
        targets[name].copy_(source)


def stall_current_stream():
    """Work on the wrong stream overtakes this, and so reads its inputs too early."""
    torch.cuda._sleep(20_000_000)


def test_runs_on_the_current_stream(engine):
    inputs, streams = on_gpu(), [torch.cuda.Stream() for _ in range(2)]
    for seed in range(1, 6):
        fresh = on_gpu(seed=seed)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[seed % 2]):
            stall_current_stream()
            overwrite(inputs, fresh)
            assert_right(engine.run(inputs), seed=seed)


def test_streams_in_flight_together_do_not_disturb_each_other(engine):
    batches = [on_gpu(4096, seed) for seed in range(8)]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    results = []
    for stream, inputs in zip(streams, batches, strict=True):
        with torch.cuda.stream(stream):
            stall_current_stream()
            results.append(engine.run(inputs))
    torch.cuda.synchronize()
    for seed, outputs in enumerate(results):
        assert_right(outputs, 4096, seed)


def test_a_context_runs_on_the_stream_that_it_is_given(engine):
    inputs, fresh, stream = on_gpu(), on_gpu(seed=1), torch.cuda.Stream()
    outputs = engine.run(inputs)
    context = engine.create_context()
    for name, tensor in (inputs | outputs).items():
        context.bind(name, tensor)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        stall_current_stream()
        overwrite(inputs, fresh)
    context.enqueue(stream)
    context.synchronize()
    assert_right(outputs, seed=1)


def test_buffers_may_move_while_earlier_runs_are_queued(engine):
    batches = [on_gpu(seed=seed) for seed in range(12)]
    stall_current_stream()
    results = [engine.run(inputs) for inputs in batches]
    for seed, outputs in enumerate(results):
        assert_right(outputs, seed=seed)


def test_runs_inside_a_torch_cuda_graph(engine):
    inputs = on_gpu()
    for _ in range(3):
        engine.run(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = engine.run(inputs)
        second = engine.run(inputs)
    # A much larger run must not move the memory that the graph points into.
    assert_right(engine.run(on_gpu(20_000)), 20_000)
    for seed in (1, 2):
        overwrite(inputs, on_gpu(seed=seed))
        graph.replay()
        assert_right(first, seed=seed)
        assert_right(second, seed=seed)


def test_a_cpu_engine_refuses_gpu_tensors():
    with pytest.raises(burnish.InputError, match="cuda"):
        mlp_engine("cpu").run(on_gpu())
