"""How a compiled module is called, against the module itself."""

import collections
import copy
import dataclasses
import gc
import logging
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import burnish
from command_line import json_of
from torch_cases import Twist, assert_same, mlp, quickly, rows

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Result:
    total: torch.Tensor
    pair: Pair
    extras: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, parts, mask=None, scale=2, *, flip=False):
        y = self.fc(x) * scale + parts["a"] - parts["rest"][0]
        y = y.flip(0) if flip else y
        extras = {"none": mask, "label": "y", "rows": x.shape[0], "x": x, "bias": self.fc.bias}
        return Result(y, Pair(y.min(), y.max()), extras)


def nested_inputs(count, device):
    x, a, b = torch.randn(3, count, 4, device=device)
    return x, {"a": a, "rest": [b, None]}


@pytest.fixture(scope="module")
def nested(device):
    module = Nested().to(device).eval()
    batch = {0: Dim("batch", min=1, max=8)}
    shapes = {"x": batch, "parts": {"a": batch, "rest": [batch, None]}}
    return module, quickly(module, nested_inputs(3, device), dynamic_shapes=shapes)


def assert_same_result(got, wanted):
    assert (type(got), type(got.pair)) == (Result, Pair)
    assert got.extras.pop("label") == wanted.extras.pop("label")
    assert_same((got.total, got.pair, got.extras), (wanted.total, wanted.pair, wanted.extras))


@pytest.mark.parametrize("count", [1, 3, 8])
def test_arguments_may_be_given_either_way(nested, device, count):
    module, fast = nested
    x, parts = nested_inputs(count, device)
    shuffled = dict(reversed(parts.items()))
    for got in (
        fast(x, parts),
        fast(parts=shuffled, x=x),
        fast(x, parts, None, 2, flip=False),
        fast(x.t().contiguous().t(), scale=2, parts=parts),
    ):
        assert_same_result(got, module(x, parts))
    assert (len(fast.engines), fast.report.left) == (1, ())


def test_calls_that_were_not_compiled_for_are_refused(nested, device):
    _, fast = nested
    x, parts = nested_inputs(3, device)
    for args, kwargs, message in [
        ((x, parts), {"scale": 3}, '"scale" is 3, but the module was compiled for 2'),
        ((x, parts), {"scale": 2.0}, '"scale" is 2.0'),
        ((x, parts), {"flip": True}, '"flip" is True'),
        ((x, parts, x), {}, '"mask" is a tensor, but the module was compiled for None'),
        ((x,), {}, '"parts" is missing'),
        ((x, parts), {"x": x}, "both by position and by keyword"),
        ((x, parts), {"other": 1}, 'without an argument "other"'),
        ((x, {"a": x}), {}, r"\"parts\" is a dict of \['a'\]"),
        ((x, {"a": x, "rest": [1, None]}), {}, '"parts.rest.0" is 1'),
        ((x.double(), parts), {}, '"x" is torch.float64'),
        ((x.to("meta"), parts), {}, "must be a dense tensor"),
        ((x.to_sparse(), parts), {}, "must be a dense tensor"),
        (nested_inputs(9, device), {}, '"x" is 9x4, but the module was compiled for 1x4 to 8x4'),
        ((x[:, :2], parts), {}, '"x" is 3x2'),
        ((x[:2], parts), {}, r'"parts.a" is 3x4, but its shape must be \(x.shape\[0\], 4\)'),
    ]:
        assert not fast.accepts(*args, **kwargs)
        with pytest.raises(burnish.InputError, match=message):
            fast(*args, **kwargs)


def test_a_call_like_an_earlier_one_is_still_checked(nested, device):
    class Marked(torch.Tensor):
        pass

    fast = quickly(lambda x, y: 2 * x - y, tuple(torch.randn(2, 3, 4, device=device)))
    x, y = torch.randn(2, 3, 4, device=device)
    fast(x, y)
    assert_same(fast._ways.shortcut((y, x)), [2 * y - x])
    negated = torch.complex(y, -x).conj().imag
    for same in (x, x, x.t().contiguous().t(), nn.Parameter(x), negated, x.as_subclass(Marked)):
        assert_same(fast(same, y), 2 * x - y)
    for other in (x.double(), x.view(torch.int32), x[:2], x[None], x.to("meta"), x.to_sparse(), 1):
        with pytest.raises(burnish.InputError, match='"x"'):
            fast(other, y)
    for args, kwargs in [((x,), {}), ((x, y, y), {}), ((x, y), {"y": y})]:
        with pytest.raises(burnish.InputError, match=r"missing|positional|both by"):
            fast(*args, **kwargs)
    x, parts = nested_inputs(3, device)
    nested[1](x, parts)
    with pytest.raises(burnish.InputError, match='"parts" is a tensor'):
        nested[1](x, parts["a"], parts["rest"][0])


def test_results_are_fresh_and_inputs_come_back_as_themselves(nested, device):
    module, fast = nested
    x, parts = nested_inputs(2, device)
    first = fast(x, parts)
    assert first.extras["x"] is x
    fast(*nested_inputs(2, device)).extras["bias"].zero_()
    assert_same_result(first, module(x, parts))
    assert_same_result(fast(x, parts), module(x, parts))


def test_threads_share_a_module(nested, device):
    module, fast = nested
    calls = [nested_inputs(1 + i % 8, device) for i in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: fast(*call), calls))
    for call, got in zip(calls, results, strict=True):
        assert_same_result(got, module(*call))


def test_a_saved_module_is_called_alike(nested, device, tmp_path):
    module, fast = nested
    burnish.save_model(fast, tmp_path)
    loaded = burnish.load_model(tmp_path)
    x, parts = nested_inputs(5, device)
    assert_same_result(loaded(x, parts=parts, scale=2), module(x, parts))
    assert loaded.report == fast.report
    with pytest.raises(burnish.InputError, match="1x4 to 8x4"):
        loaded(*nested_inputs(9, device))
    other = Nested().to(device).eval()
    loaded.refit(other)
    assert_same_result(loaded(x, parts), other(x, parts))
    with pytest.raises(burnish.UnsupportedError, match=r"use burnish\.save_model"):
        pickle.dumps(fast)


def test_it_cannot_be_converted_but_can_be_a_part_of_a_model(nested, device):
    _, fast = nested
    assert nn.Sequential(fast).to(device).float().train()[0].training is False
    with pytest.raises(burnish.InputError, match="cannot be moved or converted"):
        fast.half()


def test_forms_of_the_example():
    module, x = mlp(), torch.randn(2, 4)
    for example in (x, [x], {"input": x}, burnish.Input((2, 4))):
        assert_same(quickly(module, example)(x), module(x))

    def takes_a_dict(batch):
        return module(batch["x"]) + 1

    fast = quickly(takes_a_dict, {"x": x})
    assert_same(fast({"x": x}), module(x) + 1)

    def variadic(*tensors, **named):
        return tensors[0] - tensors[1] * named["weight"]

    fast = quickly(variadic, (x, x), kwarg_inputs={"weight": x})
    assert_same(fast(x, 2 * x, weight=3 * x), x - 6 * x * x)


def test_an_exported_program_keeps_its_ranges_and_module_paths(device):
    module, x = mlp(Twist()).to(device), torch.randn(3, 4, device=device)
    program = torch.export.export(module, (x,), dynamic_shapes=({0: Dim("n", max=6)},))
    fast = quickly(program)
    for count in (1, 6):
        y = torch.randn(count, 4, device=device)
        assert_same(fast(input=y), module(y))
    assert not fast.accepts(torch.randn(7, 4, device=device))
    assert [item.module for item in fast.report.left] == ["2"]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, log):
        before = self.total.clone()
        self.total.add_(x)
        log[0] = x * 2
        x.neg_()
        return before, self.total


@pytest.mark.parametrize("options", [{}, {"torch_executed_ops": ["aten.mul", "aten.add"]}])
def test_inputs_and_buffers_are_updated(device, options):
    module, twin = Running().to(device), Running().to(device)
    fast = quickly(
        module, (torch.ones(4, device=device), torch.zeros(2, 4, device=device)), **options
    )
    got, wanted = [], []
    for step in range(3):
        for run, results in ((fast, got), (twin, wanted)):
            x = torch.arange(4.0, device=device) + step
            log = torch.zeros(4, 2, device=device).t()
            before, total = run(x, log)
            results.append((before, total if run is fast else total.clone(), x, log))
    assert_same(got, wanted)
    assert not module.total.any()
    log = torch.zeros(2, 4, device=device)
    for row in log:
        with pytest.raises(burnish.InputError, match="shares its memory"):
            fast(row, log)


def test_a_deep_copy_has_its_own_state(device):
    def step(run):
        return run(torch.ones(4, device=device), torch.zeros(2, 4, device=device))[1].tolist()

    example = (torch.ones(4, device=device), torch.zeros(2, 4, device=device))
    fast = quickly(Running().to(device), example)
    step(fast)
    copied = copy.deepcopy(nn.Sequential(fast))[0]
    assert copied.engines == fast.engines
    assert [step(run) for run in (copied, copied, fast)] == [4 * [2], 4 * [3], 4 * [2]]


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(4))
        self.register_buffer("older", torch.zeros(4))

    def forward(self, x):
        result, self.older, self.last = self.older, self.last, x + self.older
        return result


def test_an_assignment_to_a_buffer_is_kept():
    module = nn.Sequential(Delay()).eval()
    fast, calls = quickly(module, torch.ones(4)), torch.randn(5, 4)
    assert (fast.report.left, fast.report.notes) == ((), ())
    assert_same([fast(x) for x in calls], [module(x) for x in calls])


def test_shapes_gives_profiles(device):
    module = mlp().to(device)
    shapes = [{"input": (1, 4)}, {"input": ((4, 4), (5, 4), (6, 4))}]
    fast = quickly(module, torch.randn(1, 4, device=device), shapes=shapes)
    assert len(fast.engines[0].profiles) == 2
    for count in (1, 4, 6):
        x = torch.randn(count, 4, device=device)
        assert_same(fast(x), module(x))
    with pytest.raises(burnish.InputError, match="compiled for 1x4 or 4x4 to 6x4"):
        fast(torch.randn(2, 4, device=device))


def branches_on_one(x):
    return x + 100 if x.shape[0] == 1 else x - x.mean(0)


def harmless_branch(x):
    return x.cumsum(0) if x.shape[0] > 1 else x * 1


@pytest.mark.parametrize(
    ("function", "engines"),
    [(branches_on_one, 2), (lambda x: x.squeeze().sum(0), 2), (harmless_branch, 1)],
)
def test_size_one_takes_the_modules_own_path(function, engines):
    fast = quickly(function, rows(1, 1, 5))
    for count in (1, 2, 5):
        x = torch.randn(count, 4)
        assert_same(fast(x), function(x))
    assert len(fast.engines) == engines


def test_many_doubtful_axes_are_each_right_or_refused():
    def function(*tensors):
        return [x + 100 if x.shape[0] == 1 else x * 2 for x in tensors]

    fast = quickly(function, [rows(1, 2, 3)] * 20)
    accepted = []
    for ones in ([], [0], [0, 1], [19], range(20)):
        call = [torch.randn(1 if i in ones else 3, 4) for i in range(20)]
        accepted.append(fast.accepts(*call))
        if accepted[-1]:
            assert_same(fast(*call), function(*call))
    assert accepted == [True, True, True, False, False]


def test_what_the_trace_assumed_is_checked():
    fast = quickly(lambda x: x * 2 if x.shape[0] < 6 else x * 3, rows(2, 3, 9))
    assert "x.shape[0] < 6" in str(fast.report)
    assert_same(fast(torch.ones(5, 4)), torch.full((5, 4), 2.0))
    with pytest.raises(burnish.InputError, match=r"x.shape\[0\] < 6, but x.shape\[0\] is 6"):
        fast(torch.ones(6, 4))


def dtype_for(device):
    """PyTorch has the most kernels to choose from for these."""
    return torch.half if device == "cuda" else torch.float


def test_convolution_and_pooling_take_every_size_in_the_range(device):
    layers = [nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 4, 1)]
    module = nn.Sequential(*layers).to(device, dtype_for(device))
    shape = burnish.Input(
        min_shape=(1, 8, 2, 2), opt_shape=(2, 8, 8, 8), max_shape=(130, 8, 60, 60)
    )
    fast = quickly(module, shape)
    assert fast.report.notes == ()
    for shape in ((1, 8, 2, 2), (3, 8, 9, 16), (130, 8, 7, 7), (1, 8, 60, 59)):
        x = torch.randn(shape, device=device, dtype=dtype_for(device))
        assert_same(fast(x), module(x), tolerance=5e-3)


def test_masked_attention_takes_every_length(device):
    def attend(x, mask):
        return nn.functional.scaled_dot_product_attention(x, x * 2, x + 1, mask)

    def inputs(batch, length):
        shapes = (batch, 2, length, 16), (batch, 1, 1, length)
        return [torch.randn(shape, device=device, dtype=dtype_for(device)) for shape in shapes]

    free = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    fast = quickly(attend, inputs(2, 16), dynamic_shapes=free)
    for call in (inputs(1, 1), inputs(3, 13), inputs(1, 64)):
        assert_same(fast(*call), attend(*call), tolerance=1e-2)
    assert fast.report.left == ()
    assert not fast.accepts(inputs(2, 5)[0], inputs(2, 6)[1])


def test_a_module_made_in_inference_mode():
    with torch.inference_mode():
        module, x = mlp(), torch.randn(2, 4)
        wanted = module(x)
    fast = quickly(module, x, require_full_compilation=True)
    assert_same(fast(x), wanted)


def test_derived_dims():
    def function(x, y):
        return x + y[::2]

    n = Dim("n", min=1, max=5)
    fast = quickly(function, (torch.ones(3), torch.ones(6)), dynamic_shapes=({0: n}, {0: 2 * n}))
    for count in (1, 5):
        x, y = torch.randn(count), torch.randn(2 * count)
        assert_same(fast(x, y), function(x, y))
    assert not fast.accepts(torch.ones(3), torch.ones(5))


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(x)
        self.last = self.body(x)
        return self.last


def test_the_module_is_left_as_it_was_and_training_mode_is_reported(caplog):
    module, x = Forgetful(), torch.randn(3, 4)
    state = {key: value.clone() for key, value in module.state_dict().items()}
    with pytest.raises(burnish.InputError, match="itself fails"):
        quickly(module, torch.randn(3, 5))
    with caplog.at_level(logging.WARNING, "burnish"):
        fast = quickly(module, x)
    assert "training mode" in caplog.text
    assert "forward assigns to calls" in caplog.text
    assert all(part.training for part in module.modules())
    assert (module.calls, module.history, hasattr(module, "last")) == (0, [], False)
    assert_same(module.state_dict(), state, tolerance=0)
    assert_same(fast(x), module.eval()(x))


def test_tuning_for_several_streams_reaches_the_engines(device, scratch):
    module, x = mlp().to(device), torch.randn(2, 4, device=device)
    fast = quickly(module, x, tune_streams=4)
    assert_same(fast(x), module(x))
    fast.engines[0].save("m.engine")
    assert "--tune-streams=4" in json_of("inspect m.engine")["flags"]


def test_precision_by_module_path():
    module = nn.Sequential(mlp(), nn.Dropout(), nn.Linear(3, 2)).eval()
    x = torch.randn(2, 4)
    fast = quickly(
        module, x, precision="fp16", layer_precisions={"0": "fp32", "0.2": "fp16", "1": "bf16"}
    )
    products = [layer.dtype for layer in fast.engines[0].layers() if layer.kind == "matmul"]
    assert products == ["float32", "float16", "float16"]
    assert_same(fast(x), module(x), tolerance=5e-3)


@pytest.mark.parametrize("middle", [(), (Twist(), nn.LayerNorm(8))])
def test_refit(device, middle):
    old, new = (mlp(*middle, seed=seed).to(device) for seed in (0, 1))
    x = torch.randn(2, 4, device=device)
    fast = burnish.compile(
        old, x, optimization_level=1, progress=False, torch_executed_modules=[nn.LayerNorm]
    )
    state = new.state_dict()
    for wrong, message in [
        ({**state, "0.lora_A": x}, 'no weight "0.lora_A"'),
        ({**state, "0.bias": x}, r'"0.bias" has the shape \(2, 4\)'),
        ({"0.bias": state["0.bias"]}, '"0.weight".* is missing'),
        ([], "takes a module or a state_dict"),
    ]:
        with pytest.raises(burnish.InputError, match=message):
            fast.refit(wrong)
    assert_same(fast(x), old(x))
    fast.refit(new)
    assert_same(fast(x), new(x))
    assert not any(engine.stats.tactics_timed for engine in fast.engines)
    fast.refit({key: value.cpu().double() for key, value in old.state_dict().items()})
    assert_same(fast(x), old(x))


def test_a_copy_lets_the_original_weights_go(device):
    module, x = mlp(nn.LayerNorm(8)).to(device), torch.randn(2, 4, device=device)
    with torch.no_grad():
        wanted = module(x)
    fast = quickly(module, x, weights="copy", torch_executed_ops=["aten.layer_norm"])
    storages = [weakref.ref(weight.untyped_storage()) for weight in module.parameters()]
    del module
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    assert_same(fast(x), wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, 'did you mean "precision"'),
        ({"enabled_precision": {torch.half}}, 'did you mean "enabled_precisions"'),
        ({"precision": "fp17"}, "give one of"),
        ({"precision": "bf16", "enabled_precisions": {torch.half}}, "they disagree"),
        ({"device": "tpu"}, 'give "auto"'),
        ({"ir": "onnx"}, "give one of"),
        ({"min_block_size": -1}, "must be an integer"),
        ({"io_formats": {"input": "hwc"}}, "an option of burnish.build"),
        ({"torch_executed_ops": [torch.relu]}, "give an operator such as"),
        ({"inputs": [torch.ones(2, 4)]}, "are one argument"),
        ({"kwarg_inputs": {"y": 1}}, "do not fit"),
        ({"shapes": {"y": (2, 4)}}, r"the tensor inputs are \['input'\]"),
        ({"dynamic_shapes": {"y": {0: Dim.AUTO}}}, 'names "y"'),
        ({"dynamic_shapes": ({2: Dim.AUTO},)}, "some of its 2 axes"),
        ({"dynamic_shapes": ({0: Dim("n", min=3)},)}, "outside the range"),
        ({"layer_precisions": {"head": "fp32"}}, "the path of no module"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(burnish.InputError, match=message):
        quickly(mlp(), torch.ones(2, 4), **options)


def test_torch_tensorrt_makes_the_caches_folder_and_tensors_from_inputs(tmp_path):
    module, batch = mlp(), rows(1, 2, 5)
    fast = quickly(module, batch, device="cpu", timing_cache_path=tmp_path / "new" / "cache")
    x = batch.example_tensor("max_shape")
    assert x.shape == batch.shape["max_shape"] == burnish.Input((5, 4)).shape == (5, 4)
    assert_same(fast(x), module(x))


def test_bad_inputs():
    with pytest.raises(burnish.InputError, match="either shape, or min_shape"):
        burnish.Input((1, 4), max_shape=(2, 4))
    with pytest.raises(burnish.InputError, match="in that order"):
        rows(3, 2, 4)
    with pytest.raises(burnish.InputError, match="cannot compile a str"):
        burnish.compile("model.onnx")


def test_importing_burnish_does_not_import_torch():
    code = "import sys, burnish; from burnish import *; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_a_host_module_runs_on_the_gpu_without_being_moved():
    module, x = mlp(Twist(), nn.LayerNorm(8)), torch.randn(2, 4)
    fast = quickly(module, x.cuda(), device="cuda", torch_executed_ops=["aten.layer_norm"])
    assert all(weight.is_cpu for weight in module.parameters())
    assert_same(fast(x.cuda()), module(x).cuda())
    assert_same(fast(x), module(x))


@pytest.mark.gpu
def test_a_result_that_the_module_moves_to_the_host_is_there():
    module, x = mlp().cuda(), torch.randn(2, 4, device="cuda")
    assert_same(quickly(lambda x: module(x).cpu(), x)(x), module(x).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("middle", [(), (Twist(),)])
def test_calls_follow_the_current_stream_and_can_be_captured(middle):
    module, x = mlp(*middle).cuda(), torch.zeros(2, 4, device="cuda")
    fast = quickly(module, x)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):  # Loading a kernel may wait for the device.
            fast(x.fill_(0))
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        got = fast(x)
        assert not stream.query()
    stream.synchronize()
    assert_same(got, module(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = fast(x)
    x.normal_()
    fast(torch.ones_like(x))
    graph.replay()
    assert_same(got, module(x))
