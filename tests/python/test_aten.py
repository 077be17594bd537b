"""Each family of ATen operators against eager PyTorch. One export holds many operators."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import burnish
from exported import check

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:Using padding")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_arithmetic(device):
    def function(x, y):
        return [
            *(x + y, torch.add(x, y, alpha=3), 2 - x, x * y, x / y, x**2, x**3, 2**x, y**-0.5),
            *(x // y, x % y, x % -0.75, x.fmod(y), x.div(y, rounding_mode="trunc"), x.frac()),
            *(x.sign(), x.round(), x.round(decimals=1), x.exp2(), y.log2(), y.rsqrt(), x.erf()),
            *(torch.atan2(x, y - 1), x.logaddexp(y), x.lerp(y, 0.7), x.addcmul(x, y, value=2)),
            *(x.clamp(-1, 1), x.clamp(max=y), x.maximum(y), x.isinf(), x.isfinite(), x.isnan()),
            *(x.nan_to_num(), x.where(x > y, 0.5), x.masked_fill(x <= 0, -math.inf), x != x),
        ]

    x = torch.tensor([[-2.5, -0.0, 0.0, 0.5], [1.0, math.nan, math.inf, 7.25]])
    check(function, x, torch.tensor([0.1, 1.0, 2.0, 0.5]), device=device)


def test_activations(device):
    def function(x, slopes):
        plain = (F.relu, F.relu6, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.hardswish)
        more = (F.hardsigmoid, F.hardtanh, F.leaky_relu, F.logsigmoid, F.glu, F.softplus)
        return [
            *(activation(x) for activation in plain + more),
            *(F.gelu(x, approximate="tanh"), F.softplus(x, 2, 3), F.threshold(x, 0.5, -1)),
            *(F.prelu(x, slopes), x.softmax(0), x.log_softmax(-1), x[0, 0, 0].softmax(0)),
        ]

    check(function, torch.randn(2, 3, 8) * 4, torch.rand(3), device=device)


def test_integers_and_booleans(device):
    def function(n, m, p):
        small, q = n.to(torch.int8), n > 0
        return [
            *(n // m, n % m, n / m, n.fmod(m), n.div(m, rounding_mode="trunc"), n // -2, n**2),
            *(small // 3, small * 100, n & m, n | 3, n ^ m, ~n, n << 2, n >> 1, n.floor(), n.sin()),
            *(p + q, p * q, p + 1, p * 2.5, ~p, p ^ q, p.maximum(q), p.logical_and(n), p < q),
            *(p.sum(), p.cumsum(0), p.any(), q.all(0), small.sum(), n > 0.5, n.clamp(min=0.5)),
        ]

    n = torch.tensor([-128, -7, 0, 7, 9])
    check(function, n, torch.tensor([3, -2, 5, -2, 3]), n % 2 == 1, device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats_meet_scalars_unrounded(dtype, device):
    def function(x, wide, n):
        return [x * 1e5, x * 0.1, x / 1e5 * 1e-3, 1 - x, x * wide, x + n, x == 0.1, x + wide[None]]

    x = torch.tensor([0.1, -0.3, 1e-3, 0.6], dtype=dtype)
    check(function, x, torch.tensor(0.5), torch.arange(4), device=device, tolerance=1e-7)


def test_movement(device):
    def function(x):
        written = x.clone()
        written[:, 1:3] = 5
        written[0, ::2] += x[1, :2]
        return [
            *(x.view(-1, 2), x.flatten(1), x.unflatten(2, (2, 3)), x[:1].squeeze(), x.mT, x[0].T),
            *(x[:, -9:99], x[..., -4::3], x[:, 3:1], x[-1, 2, -1], x.narrow(2, -3, 2), written),
            *(*x.split(3, 1), *x.chunk(4, 2), *x.unbind(), x.movedim(0, 2), x.flip(0, -1)),
            *(torch.cat([x, x[:, :0], x.long()], 1), torch.stack([x, -x], -1), x.tile(2, 1)),
            *(x[:, None].expand(-1, 2, -1, -1), x.repeat_interleave(2, 1), x.roll((1, -8), (1, 2))),
            *(F.pad(x, (1, 2), mode) for mode in ("reflect", "replicate", "circular")),
            *(F.pad(x, (1, -2, 0, 1), value=3), x.triu(1), x.tril(-1), x.diagonal(-1, 2, 1)),
            *(x.unfold(1, 2, 2), F.pixel_unshuffle(x, 2), F.pixel_shuffle(x.transpose(0, 1), 2)),
            *(x.as_strided((3, 2), (5, 2), 1), x.view(torch.int32)),
        ]

    check(function, torch.randn(2, 4, 6), device=device)


def test_creation(device):
    def function(x):
        return [
            *(torch.arange(5), torch.arange(9, 0, -2), torch.arange(0.5, 2, 0.4), torch.eye(2, 3)),
            *(torch.linspace(-1, 2, 7), torch.linspace(3, 4, 1), torch.tensor([1.5, 2]) + x),
            *(x.new_full((2, 0), 3), torch.ones_like(x, dtype=torch.bool), torch.full((), 2**40)),
            *(F.one_hot(x.argsort(), 3), *torch.meshgrid(x, torch.arange(3.0), indexing="xy")),
        ]

    check(function, torch.randn(2), device=device)


def test_indexing(device):
    def function(x, i, j):
        spread, mask, cells = i.view(1, 2, 1).expand(3, 2, 5), x > 0, j[:, None]
        put = torch.ops.aten.index_put
        return [
            *(x[j], x[:, cells, i], x[cells, :, i], x[j, j, j], x.index_select(2, i), x[mask]),
            *(F.embedding(spread, x[0]), x.gather(1, spread), x[mask[..., 0]], mask.nonzero()),
            *(x.masked_select(mask[0]), x.masked_scatter(mask, -x), *torch.where(mask[0])),
            *(put(x, [None, i], x[0, :2]), put(x, [cells, None, i], x[0, :, 0], True)),
            *(put(x, [mask], x.max()), put(x, [mask], x[mask] * 2), x.index_fill(2, i, 7)),
            *(x.index_copy(1, i, x[:, :2]), x.index_add(0, i, x[:2], alpha=2)),
            *(x.scatter(1, spread, -x), x.scatter(1, spread, 2), x.scatter_add(1, spread * 0, x)),
            *(x.scatter_reduce(1, spread * 0, x, k, include_self=False) for k in ("mean", "amax")),
        ]

    inputs = torch.randn(3, 4, 5), torch.tensor([2, 0]), torch.tensor([-1, 0, -1])
    check(function, *inputs, device=device)


def test_searching_and_bags(device):
    def function(x, i, starts):
        edges = x[0].sort()[0]
        return [
            *(torch.bucketize(x, edges), torch.searchsorted(x.sort()[0], x, right=True)),
            *(
                torch.isin(i, starts),
                x.repeat_interleave(starts, 0),
                *x.median(1),
                torch.cdist(x, -x),
            ),
            *(F.embedding_bag(i, x, starts, mode=m, padding_idx=1) for m in ("sum", "mean", "max")),
        ]

    inputs = torch.randn(3, 4), torch.tensor([2, 0, 1, 2, 2]), torch.tensor([0, 3, 3])
    check(function, *inputs, device=device)


def test_detection(device):
    from torchvision import ops

    def function(x, boxes, scores, offsets, w):
        return [
            ops.nms(boxes, scores, 0.3),
            *(
                ops.roi_align(x, [boxes], 2, 0.5, n, aligned)
                for n, aligned in ((-1, True), (2, False))
            ),
            ops.deform_conv2d(x, offsets, w, padding=(1, 0)),
        ]

    corners = torch.rand(12, 2) * 8
    boxes = torch.cat([corners, corners + torch.rand(12, 2) * 6], 1)
    others = torch.rand(12), torch.randn(1, 6, 6, 6), torch.randn(4, 2, 3, 1)
    check(function, torch.randn(1, 2, 6, 6), boxes, *others, device=device)


def test_reductions(device):
    def function(x, odd):
        return [
            *(x.sum(), x.sum((0, -1), True), x.mean(1), x.prod(0), x.amax((0, 1)), x.logsumexp(2)),
            *(x.var(), x.std(1, False), *torch.var_mean(x, (1, 2), correction=2, keepdim=True)),
            *(x.norm(p, 1) for p in (0, 1, 2, 3, math.inf)),
            *(
                x.cumsum(1),
                x.cumprod(-1),
                x.logcumsumexp(1),
                x.diff(2, 1),
                x.argmin(),
                x.count_nonzero(1),
            ),
            *(*x.topk(2, 1), *x.sort(0, descending=True), x[0, 0, 0].sum(0), x[:0].sum(0)),
            *(x[:0].mean(0), odd.max(), *odd.min(1), *odd.max(0, True), odd.argsort(stable=True)),
        ]

    odd = torch.tensor([[1, math.nan, 3], [2, 2, -math.inf]])
    check(function, torch.randn(3, 4, 5), odd, device=device)


def test_products_and_norms(device):
    def function(x, w, b):
        return [
            *(F.linear(x, w, b), F.linear(x[0, 0], w), x @ b, x @ x.mT, b.outer(b)),
            *(torch.addmm(b, w, w, beta=2, alpha=3), torch.addmm(b / 0, w, w, beta=0)),
            *(torch.einsum("...ij, jk -> k...i", x, w), F.normalize(x), F.rms_norm(x, [4], b)),
            *(F.layer_norm(x, [4], b, b), *torch.native_layer_norm(x, [4, 4], None, w, 0.1)),
            *(F.group_norm(x, 2, b), F.instance_norm(x, bias=b), F.batch_norm(x, b, b * b, b, -b)),
            *(F.batch_norm(x, None, None, training=True), torch._weight_norm(w, b[:, None])),
        ]

    check(function, torch.randn(2, 4, 4), torch.randn(4, 4), torch.randn(4), device=device)


def test_convolutions_and_pools(device):
    def function(x, w, b):
        return [
            *(F.conv2d(x, w, b, 2, 1, groups=2), F.conv2d(x[0, :2], w, padding="same", dilation=3)),
            *(F.conv1d(x[:, :2, 0], w[:, :, 0]), F.conv_transpose2d(x, w, b, 2, 1, 1, groups=2)),
            *(F.max_pool2d(x, 2), *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)),
            *(F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool1d(x[0], 3, 2, 1, count_include_pad=False)),
            *(F.avg_pool3d(x, 2, divisor_override=3), F.adaptive_max_pool2d(x, (3, 5))),
            *(F.adaptive_avg_pool2d(x, size) for size in (1, (7, 2), (3, 11))),
            F.fold(F.unfold(x, 3, padding=1, stride=2), (7, 8), 3, padding=1, stride=2),
        ]

    inputs = torch.randn(2, 4, 7, 8), torch.randn(4, 2, 2, 3), torch.randn(4)
    check(function, *inputs, device=device)


def test_resampling(device):
    def function(x, theta):
        grid = F.affine_grid(theta, (2, 3, 4, 5), align_corners=False)
        modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
        return [
            *(F.interpolate(x, scale_factor=(2, 1.7), mode=mode) for mode in modes),
            *(F.interpolate(x, (4, 9), mode=mode) for mode in modes),
            *(F.interpolate(x, (3, 9), mode=mode, antialias=True) for mode in modes[2:]),
            F.interpolate(x[0], 4, mode="linear", align_corners=True),
            *(F.grid_sample(x, grid, "bilinear", edge, False) for edge in ("zeros", "reflection")),
        ]

    check(function, torch.randn(2, 3, 7, 6), torch.randn(2, 2, 3), device=device)


def test_attention(device):
    def function(q, k, v, allowed):
        attend = F.scaled_dot_product_attention
        pair = q[:, :2]
        return [
            *(attend(pair, k, v, allowed), attend(pair, k, v, allowed[:, :1], scale=0.3)),
            *(attend(q, k, v, is_causal=True, enable_gqa=True), attend(pair[0], k[0], v[0])),
            *(attend(pair, k[:1], v[:1], allowed.log()), attend(q[:, :, None], k[0], v[0])),
        ]

    allowed = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [1] * 5]).bool()
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    check(function, q, k, v, allowed, device=device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(3, 4),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers(make, device):
    check(make().eval(), torch.randn(2, 5, 3), device=device)


def test_the_final_states_of_an_lstm_have_their_true_shape(device):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, bidirectional=True)

        def forward(self, x):
            last = self.lstm(x)[1][0]
            return torch.cat([last[0], last[1]], 1).view(last.shape[1], -1)

    model, x = Classifier().eval(), torch.randn(5, 2, 3, device=device)
    compiled = burnish.compile(model.to(device), (x,), require_full_compilation=True)
    torch.testing.assert_close(compiled(x), model(x), rtol=2e-3, atol=2e-3)
