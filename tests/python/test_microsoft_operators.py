"""The com.microsoft operators, alone and as ONNX Runtime's optimizers write them."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

import burnish
from graphs import TOLERANCES, normal, reference, references, worst_error
from one_node import MICROSOFT, Stored, build, check, one_node

BATCH, LENGTH, PAST, HEADS, WIDTH = 3, 5, 6, 4, 16
HIDDEN, TOTAL = HEADS * WIDTH, PAST + LENGTH
SYMBOLS = {BATCH: "batch", LENGTH: "length", PAST: "past", TOTAL: "total"}

contrib = functools.partial(one_node, domain=MICROSOFT, symbols=SYMBOLS)


def ints(*values):
    return np.array(values, np.int32)


def tokens(width=HIDDEN, seed=0, length=LENGTH):
    return normal(BATCH, length, width, seed=seed)


def gaps(*shape):
    """A mask with holes, whose last sequence is all padding."""
    mask = (normal(*shape) > -0.5).astype(np.int32)
    mask[:, ..., 0], mask[-1] = 1, 0
    return mask


def masked_tolerance(mask):
    # Beside a fill of -10000, a float32 score keeps three decimals.
    return 2e-5 if mask is None else 3e-3


MASKS = {
    "none": lambda keys: None,
    "lengths": lambda keys: ints(keys, 2, 1),
    "ends_and_starts": lambda keys: ints(keys, 4, 3, 0, 1, 2),
    "keys": lambda keys: gaps(BATCH, keys),
    "pairs": lambda keys: gaps(BATCH, LENGTH, keys),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("decoder", [False, True], ids=["encoder", "decoder"])
def test_attention(device, mask, decoder):
    mask = MASKS[mask](TOTAL if decoder else LENGTH)
    inputs = [tokens(24), Stored(normal(24, 3 * HIDDEN) / 5), Stored(normal(3 * HIDDEN)), mask]
    inputs += [normal(2, BATCH, HEADS, PAST, WIDTH)] if decoder else []
    case = contrib("Attention", inputs, 1 + decoder, num_heads=HEADS, unidirectional=decoder)
    check(device, case, tolerance=masked_tolerance(mask))


def test_attention_with_narrow_values_a_bias_and_its_own_fill(device):
    weights = [Stored(normal(24, 160) / 5), Stored(normal(160))]
    inputs = [tokens(24), *weights, gaps(BATCH, LENGTH), None, normal(1, HEADS, LENGTH, LENGTH)]
    options = {"qkv_hidden_sizes": [64, 64, 32], "scale": 0.1, "mask_filter_value": -2.0}
    check(device, contrib("Attention", inputs, num_heads=HEADS, **options))


def test_attention_slices_a_square_mask(device):
    square = gaps(BATCH, 1, 16, 16)
    inputs = [tokens(24), Stored(normal(24, 192) / 5), Stored(normal(192))]
    past = normal(2, BATCH, HEADS, PAST, WIDTH)
    case, sliced = (
        contrib("Attention", [*inputs, mask, past], 2, num_heads=HEADS)
        for mask in (square, square[:, 0, PAST:TOTAL, :TOTAL])
    )
    check(device, case, reference(*sliced).values(), 3e-3)


@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "pairs"])
@pytest.mark.parametrize("decoder", [False, True], ids=["cross", "decoder"])
def test_multi_head_attention(device, mask, decoder):
    keys, value_width = (LENGTH, HIDDEN) if decoder else (TOTAL, 32)
    mask = MASKS[mask](TOTAL)
    inputs = [tokens(), tokens(seed=1, length=keys), tokens(value_width, 2, keys)]
    inputs += [Stored(normal(2 * HIDDEN + value_width)), mask, normal(BATCH, 1, LENGTH, TOTAL)]
    inputs += [normal(BATCH, HEADS, PAST, WIDTH, seed=seed) for seed in range(2 * decoder)]
    case = contrib(
        "MultiHeadAttention", inputs, 1 + 2 * decoder, num_heads=HEADS, unidirectional=decoder
    )
    check(device, case, tolerance=masked_tolerance(mask))


@pytest.mark.parametrize(("queries", "keys"), [(1, 7), (7, 7)])
def test_causal_multi_head_attention_without_a_past(device, queries, keys):
    inputs = [tokens(length=queries), tokens(seed=1, length=keys), tokens(seed=2, length=keys)]
    check(device, contrib("MultiHeadAttention", inputs, num_heads=HEADS, unidirectional=1))


def test_multi_head_attention_over_cached_keys_gives_its_scores(device):
    cached = [normal(BATCH, HEADS, PAST, WIDTH, seed=seed) for seed in range(2)]
    inputs = [tokens(), *cached, Stored(normal(3 * HIDDEN)), gaps(BATCH, PAST)]
    model, feeds = contrib("MultiHeadAttention", inputs, [0, 3], num_heads=HEADS)
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(device, (model, feeds), tolerance=1e-4)


@pytest.mark.parametrize("packed", [2, 3])
def test_packed_multi_head_attention(device, packed):
    # ONNX Runtime reads the packed forms only on a GPU.
    parts, bias = [tokens(seed=seed) for seed in range(3)], Stored(normal(3 * HIDDEN))
    joined = np.stack([x.reshape(BATCH, LENGTH, HEADS, WIDTH) for x in parts[-packed:]], 3)
    inputs = [joined, None] if packed == 3 else [parts[0], joined]
    plain = contrib("MultiHeadAttention", [*parts, bias], num_heads=HEADS)
    case = contrib("MultiHeadAttention", [*inputs, None, bias], num_heads=HEADS)
    check(device, case, reference(*plain).values())


ANGLES = [Stored(f(normal(20, WIDTH // 2))) for f in (np.cos, np.sin)]
GROUPED = {
    "plain": ([], {}),
    "window": ([], {"local_window_size": 3, "scale": 0.4}),
    "softcap": ([], {"softcap": 1.5, "smooth_softmax": 1}),
    "rotary": (ANGLES, {"do_rotary": 1}),
    "sinks": ([*ANGLES, None, None, normal(HEADS)], {"do_rotary": 1, "rotary_interleaved": 1}),
}


@pytest.mark.parametrize("variant", GROUPED)
@pytest.mark.parametrize("step", ["prompt", "token", "chunk"])
def test_group_query_attention(device, variant, step):
    batch, length, valid = {
        "prompt": (BATCH, LENGTH, ints(5, 5, 5)),
        "token": (BATCH, 1, ints(7, 3, 5)),
        "chunk": (1, LENGTH, ints(TOTAL)),
    }[step]
    inputs = [normal(batch, length, size, seed=i) for i, size in enumerate([HIDDEN, 32, 32])]
    if variant == "rotary":
        inputs = [np.concatenate(inputs, 2), None, None]
    inputs += [None if step == "prompt" else normal(batch, 2, PAST, WIDTH, seed=i) for i in (3, 4)]
    more, options = GROUPED[variant]
    inputs += [valid - 1, valid.max(), *more]
    case = contrib("GroupQueryAttention", inputs, 3, num_heads=HEADS, kv_num_heads=2, **options)
    check(device, case)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "positions", "options"),
    [
        (tokens(), np.array([7]), {}),
        (normal(BATCH, HEADS, LENGTH, WIDTH), np.arange(15).reshape(BATCH, LENGTH)[::-1], {}),
        (tokens(48), np.array([0]), {"num_heads": 2, "rotary_embedding_dim": WIDTH}),
    ],
    ids=["offset", "ids", "partial"],
)
def test_rotary_embedding(device, x, positions, options, interleaved):
    inputs = [x, positions, *ANGLES]
    check(device, contrib("RotaryEmbedding", inputs, interleaved=interleaved, **options))


FEATURES = [Stored(normal(HIDDEN, seed=seed)) for seed in range(3)]
TABLES = [Stored(normal(rows, HIDDEN)) for rows in (50, 9, 2)]
IDS = (np.arange(BATCH * LENGTH, dtype=np.int32) * 3).reshape(BATCH, LENGTH)
MATRICES = [normal(LENGTH, 8), normal(9, 8), normal(9)]
LAYERS = {
    "gelu": contrib("Gelu", [tokens()]),
    "bias_gelu": contrib("BiasGelu", [tokens(), FEATURES[0]]),
    "fast_gelu": contrib("FastGelu", [tokens()]),
    "fast_gelu_with_bias": contrib("FastGelu", [tokens(), FEATURES[0]]),
    "quick_gelu": contrib("QuickGelu", [tokens()]),
    "silu": contrib("QuickGelu", [tokens()], alpha=1.0),
    "skip_norm": contrib("SkipLayerNormalization", [tokens(), tokens(seed=1), *FEATURES], 4),
    "skip_norm_of_one_row": contrib(
        "SkipLayerNormalization", [tokens(), normal(LENGTH, HIDDEN), FEATURES[0]], epsilon=0.1
    ),
    "skip_rms_norm": contrib(
        "SkipSimplifiedLayerNormalization", [tokens(), tokens(seed=1), *FEATURES[:2]], 4
    ),
    "rms_norm": one_node("SimplifiedLayerNormalization", [tokens(), FEATURES[0]], 2, opset=14),
    "embed_norm": contrib(
        "EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, *FEATURES[:2], gaps(BATCH, LENGTH)], 3
    ),
    "embed_norm_at_positions": contrib(
        "EmbedLayerNormalization",
        [IDS, None, *TABLES[:2], None, *FEATURES[:2], None, IDS[:1] % 9],
        2,
    ),
    "matmul": contrib(
        "FusedMatMul", [normal(BATCH, 8, LENGTH), normal(9, 8)], transA=1, transB=1, alpha=0.3
    ),
    "matmul_across_batches": contrib(
        "FusedMatMul",
        [normal(LENGTH, BATCH, 2, 8), normal(9, BATCH, 2, 8)],
        transBatchA=1,
        transBatchB=1,
        transB=1,
    ),
    "gemm_relu": contrib("FusedGemm", MATRICES, transB=1, activation="Relu", alpha=0.5, beta=2.0),
    "gemm_leaky": contrib(
        "FusedGemm", MATRICES[:2], transB=1, activation="LeakyRelu", activation_alpha=0.3
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_fused_layer(device, name):
    check(device, LAYERS[name])


def test_bias_split_gelu(device):
    left, right = np.split(tokens() + FEATURES[0].value, 2, axis=2)
    expected = left * reference(*contrib("Gelu", [right]))["y0"]
    check(device, contrib("BiasSplitGelu", [tokens(), FEATURES[0]]), [expected])


def test_skip_norm_survives_a_sum_beyond_float16(device):
    x = (np.tanh(tokens()) * 6e4).astype(np.float16)
    case, wide = (
        contrib("SkipLayerNormalization", [x.astype(t), x.astype(t), np.ones(HIDDEN, t)])
        for t in (np.float16, np.float32)
    )
    check(device, case, [reference(*wide)["y0"].astype(np.float16)], 2e-3)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "named"),
    [
        ("Attention", [tokens(), normal(HIDDEN, 192)], {"do_rotary": 1}, "do_rotary"),
        ("MultiHeadAttention", [tokens()] * 3 + [None] * 5 + [ints(1)], {}, "past_sequence_length"),
        ("MultiHeadAttention", [tokens()] * 3, {"novelty": 1}, "novelty"),
        (
            "MultiHeadAttention",
            [tokens(length=2), tokens(length=7), tokens(length=7)],
            {"unidirectional": 1},
            "unidirectional",
        ),
        ("GroupQueryAttention", [tokens()], {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
    ],
)
def test_what_is_missing_is_refused_by_name(op, inputs, options, named):
    with pytest.raises(burnish.UnsupportedError, match=named):
        build(contrib(op, inputs, num_heads=HEADS, **options)[0], "cpu")


def create_transformer(name):
    import transformers as hf

    shared = {"vocab_size": 99, "initializer_range": 0.1, "attn_implementation": "eager"}
    if name == "gpt2":
        shared |= {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
        config = hf.GPT2Config(n_embd=HIDDEN, n_layer=2, n_head=HEADS, **shared)
        return hf.GPT2Model(config)
    config = hf.BertConfig(
        hidden_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        intermediate_size=96,
        **shared,
    )
    return hf.BertModel(config, add_pooling_layer=False)


def sentences(batch, length):
    rng = np.random.default_rng(length)
    lengths = rng.integers((length + 1) // 2, length + 1, (batch, 1))
    return {
        "input_ids": rng.integers(0, 99, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
    }


@pytest.fixture(scope="module", params=["bert", "gpt2"])
def exported(request, tmp_path_factory):
    import torch

    import workloads
    from exporting import TEXT_AXES, export

    torch.manual_seed(0)
    example = sentences(2, 9)
    model = workloads.FirstOutput(create_transformer(request.param), tuple(example))
    for vector in (p for p in model.requires_grad_(False).parameters() if p.dim() == 1):
        vector += 0.1 * torch.randn_like(vector)
    path = tmp_path_factory.mktemp(request.param) / "model.onnx"
    return request.param, export(model, example, path, "script", TEXT_AXES)


def optimize(name, source, optimizer):
    from onnxruntime.transformers.optimizer import optimize_model

    path = source.with_name(f"{optimizer}.onnx")
    if optimizer == "session":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    else:
        model = optimize_model(str(source), name, HEADS, HIDDEN, opt_level=0)
        if optimizer == "transformers-fp16":
            model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(path))
    return path


@pytest.mark.parametrize("optimizer", ["session", "transformers", "transformers-fp16"])
def test_optimized_transformer(device, exported, optimizer):
    path = optimize(*exported, optimizer)
    assert any(node.domain == MICROSOFT for node in onnx.load(path).graph.node)
    batches = [sentences(2, 9), sentences(1, 1), sentences(3, 33)]
    error = worst_error(build(path, device), batches, references(exported[1], batches))
    assert error <= TOLERANCES["fp16" if optimizer.endswith("fp16") else "fp32"]
