"""What the ATen table does with whole graphs: sizes, mutation, wrappers and refusals."""

import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F  # noqa: N812

import burnish
from burnish._torch import aten
from exported import Converted, assert_all_close, check, export, network_of, refusals

ops = torch.ops.aten


def test_sizes_stay_formulas(device, tmp_path):
    def function(x):
        n, length = x.shape[0], x.shape[2]
        y = F.conv1d(x, torch.ones(3, 3, 3), stride=2)
        return [
            *(y.flatten(1), y + torch.arange(y.shape[2]), x / length**0.5, x * (n / length)),
            *(x[..., : length // 2], x[..., -1], x.roll(n, 2), x.new_ones(math.ceil(length / 4))),
            *(F.pad(x, (0, -length % 4)), torch.cat([x, y], 2), F.interpolate(x, scale_factor=1.5)),
            *(F.adaptive_avg_pool2d(x, (2, 3)), x.var(2), torch.sym_max(n, 3) * length),
        ]

    program = export(function, [torch.randn(2, 3, 9)], [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}])
    converted = Converted(program, device, shapes={"inputs_0": ((1, 3, 5), (2, 3, 9), (9, 3, 99))})
    for shape in ((2, 3, 9), (5, 3, 16)):
        converted.check(function, torch.randn(shape))
    assert not converted.reads_sizes(tmp_path)


def test_derived_sizes(device):
    def function(x, y):
        return x.view(-1, 8).sum(1) + y[1:]

    n = Dim("n", min=2, max=50)
    program = export(function, [torch.randn(24), torch.randn(4)], [{0: 8 * n}, {0: n + 1}])
    ranges = {"inputs_0": ((16,), (24,), (400,)), "inputs_1": ((3,), (4,), (51,))}
    converted = Converted(program, device, shapes=ranges)
    converted.check(function, torch.randn(40), torch.randn(6))
    for lengths in ((41, 6), (40, 7)):
        with pytest.raises(burnish.InputError):
            converted(*map(torch.randn, lengths))


def test_sizes_from_data(device, tmp_path):
    def function(x, n):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        return x[:count] * count, torch.zeros(count)

    converted = check(function, torch.randn(6), torch.tensor(3), device=device)
    converted.check(function, torch.randn(6), torch.tensor(0))
    assert converted.reads_sizes(tmp_path)


def test_a_check_on_sizes_is_kept():
    def function(x):
        return x * 2 if x.shape[0] % 3 == 1 else x

    options = {"prefer_deferred_runtime_asserts_over_guards": True}
    converted = Converted(export(function, [torch.randn(4)], [{0: Dim.DYNAMIC}], **options))
    converted.check(function, torch.randn(7))
    with pytest.raises(burnish.InputError, match="Runtime assertion"):
        converted(torch.randn(5))


def test_cond(device):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.flip(0) * 2, (x,)) * 2

    converted = Converted(export(function, [torch.rand(3)], [{0: Dim.DYNAMIC}]), device)
    for x in (torch.rand(4), -torch.rand(5)):
        converted.check(function, x)


def test_repeated_heads_are_not_copied():
    def function(q, k, v):
        k, v = (x[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    inputs = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    layers = check(function, *inputs).engine.layers()
    assert {name for layer in layers for name in layer.sources} == {"scaled_dot_product_attention"}


def test_layers_are_named_by_module_path():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval()
    layers = check(model, torch.randn(1, 2, 5, 5)).engine.layers()
    (convolution,) = (layer for layer in layers if layer.kind == "conv")
    assert {"function.0/conv2d", "function.2/relu_"} <= set(convolution.sources)


def test_common_in_place_operators_need_no_second_trace(monkeypatch):
    def function(x):
        y = (x * 2).view(-1).relu_()
        y += torch.tensor(1.0)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            z = y.float().cos()
        return y.masked_fill_(z > 0, 3), z

    x = torch.randn(2, 3)
    program = export(function, [x])
    before = str(program.graph)
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    Converted(program).check(function, x)
    assert str(program.graph) == before


def through_a_view(x):
    y = x + 1
    y[0].zero_()
    return y


def seen_by_an_older_view(x):
    y = x + 1
    row = y[0]
    return y.mul_(2), row + 1


def through_dropout(x):
    y = x + 1
    return F.dropout(y, training=False).neg_(), y


def into_a_narrower_type(x):
    return x.half().mul(2).add_(x), (x + 1).lt_(1)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x.T


@pytest.mark.parametrize(
    "function",
    [through_a_view, seen_by_an_older_view, through_dropout, into_a_narrower_type, under_autocast],
)
def test_graphs_that_are_traced_again(function):
    x = torch.randn(2, 3)
    program = check(function, x).program
    # What stays in PyTorch runs from the prepared program.
    torch.testing.assert_close(program.module()(x), function(x))


def test_mutation_comes_out_in_the_signature():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return x.relu_() + self.calls.add_(1)

    signature = aten.prepare(torch.export.export(Counter(), (torch.randn(3),))).graph_signature
    assert list(signature.buffers_to_mutate.values()) == ["calls"]
    assert list(signature.user_inputs_to_mutate.values()) == ["x"]


def test_only_operators_without_a_row_are_decomposed():
    def function(x):
        return F.linear(F.softshrink(x), x)

    targets = {node.target for node in check(function, torch.randn(3, 3)).program.graph.nodes}
    assert ops.linear.default in targets
    assert ops.softshrink.default not in targets


def test_refusals_agree_with_conversion():
    def function(x):
        pooled = F.adaptive_max_pool1d(x, 2, return_indices=True)[1]
        return F.dropout(x), torch.rand_like(x), torch.fft.rfft(x).abs(), x.lgamma(), pooled

    program = export(function, [torch.randn(2, 4)])
    assert refusals(program) == {
        "aten.adaptive_max_pool1d.default": "its result 1 is used, and is not implemented",
        "aten.dropout.default": "it is in training mode; call eval()",
        "aten.rand_like.default": "it draws from PyTorch's random number generator",
        "aten.fft_rfft.default": "Burnish has no converter for this operator",
        "aten.abs.default": "torch.complex64 tensors are not supported",
        "aten.lgamma.default": "Burnish has no converter for this operator",
    }
    with pytest.raises(burnish.UnsupportedError, match=r"adaptive_max_pool1d.*its result 1"):
        network_of(program.graph_module, {})


def run_traced(graph, inputs, device="cpu"):
    names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
    engine = burnish.build(network_of(graph, {}), device=device, optimization_level=0)
    return list(engine.run(dict(zip(names, inputs, strict=True))).values())


def test_the_operators_below_autograd(device):
    """torch.compile hands over these, such as addmm and native_layer_norm."""

    def function(x, w, b):
        y = F.batch_norm(F.conv2d(x, w[..., None, None], b), b, b * b, b, b)
        y = F.layer_norm(F.linear(F.group_norm(F.max_pool2d(y, 2), 2, b, b), w, b), [4])
        return F.scaled_dot_product_attention(y, y, y, is_causal=True), y.softmax(1).half()

    inputs = torch.randn(2, 4, 8, 8), torch.randn(4, 4), torch.randn(4)
    graph = make_fx(function, tracing_mode="fake")(*inputs)
    assert_all_close(run_traced(graph, inputs, device), function(*inputs), range(2))


def test_the_kernels_that_cuda_tensors_choose():
    def function(q, k, bias, b):
        return (
            ops._scaled_dot_product_flash_attention(q, q, q, is_causal=True)[0],
            ops._scaled_dot_product_efficient_attention(q, k, k, bias, False, scale=0.2)[0],
            ops._scaled_dot_product_cudnn_attention(q, k, k, None, False, is_causal=True)[0],
            ops.cudnn_batch_norm(q, b, b, b, b * b, False, 0.1, 1e-5)[0],
            ops.clone(k, memory_format=torch.channels_last),
        )

    inputs = [torch.randn(shape) for shape in ((1, 2, 3, 8), (1, 2, 4, 8), (1, 2, 3, 4), (2,))]
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, device="cuda") for x in inputs]
        graph = make_fx(function)(*fakes)
    q, k, bias, b = inputs
    attend = F.scaled_dot_product_attention
    expected = [
        *(attend(q, q, q, is_causal=True), attend(q, k, k, bias, scale=0.2)),
        *(attend(q, k, k, is_causal=True), F.batch_norm(q, b, b * b, b, b), k),
    ]
    assert_all_close(run_traced(graph, inputs), expected, range(5))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_transformer_layers(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=norm_first)
    weights = [nn.init.normal_(p).detach() for p in layer.parameters()]

    def function(x, hidden, *w):
        options = (True, norm_first, 1e-5, *w[8:], *w[4:8], hidden, 1)
        return ops._transformer_encoder_layer_fwd(x, 8, 2, *w[:4], *options)

    x, hidden = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    results = run_traced(make_fx(function)(x, hidden, *weights), [x, hidden, *weights])
    assert_all_close(results, [layer(x, src_key_padding_mask=hidden).detach()], ["y"], 1e-4)
