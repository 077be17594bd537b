"""What is particular to engines on the CPU: its tactics, and the memory that weights take."""

import numpy as np
import onnx
import pytest

import burnish
from graphs import assert_matches, normal, parse, reference

BLOCK = parse(
    """(float[1,32,h,w] x) => (float[1,32,h,w] y) {
        first = Conv<pads=[1,1,1,1]>(x, filters, bias)
        active = Relu(first)
        second = Conv<pads=[1,1,1,1], group=32>(active, slices)
        y = Add(second, x)
    }""",
    filters=normal(32, 32, 3, 3) / 17,
    bias=normal(32),
    slices=normal(32, 1, 3, 3),
)
TABLE = normal(3000, 64)
TIED = parse(
    """(int64[1] token) => (float[1,3000] y) {
        row = Gather(table, token)
        hidden = Tanh(row)
        head = Transpose(table)
        y = MatMul(hidden, head)
    }""",
    table=TABLE,
)
TOKEN = {"token": np.array([2718])}


@pytest.mark.parametrize("tactic", ["cpu.panels", "cpu.winograd2:rows=24", "cpu.winograd4:rows=24"])
def test_a_tactic_serves_every_shape_and_thread_count_after_saving(tactic, tmp_path):
    shapes = {"x": ((1, 32, 1, 1), (1, 32, 28, 28), (1, 32, 50, 50))}
    built = burnish.build(BLOCK, device="cpu", shapes=shapes, layer_tactics={"/first": tactic})
    built.save(tmp_path / "m.engine")
    for threads in (1, 3):
        engine = burnish.load(tmp_path / "m.engine", device="cpu", threads=threads, tune="error")
        first, second = (layer.tactic for layer in engine.layers() if layer.kind == "conv")
        assert (first, second.partition(":")[0]) == (tactic, "cpu.depthwise")
        for sides in [(1, 1), (28, 28), (13, 50)]:
            inputs = {"x": normal(1, 32, *sides)}
            assert_matches(engine.run(inputs), reference(BLOCK, inputs))


def test_a_tied_embedding_is_held_once():
    engine = burnish.build(TIED, device="cpu")
    assert engine.stats.weight_bytes == TABLE.nbytes
    assert_matches(engine.run(TOKEN), reference(TIED, TOKEN))


def test_only_a_borrowing_engine_reads_the_models_file(tmp_path):
    path = tmp_path / "m.onnx"
    model = onnx.ModelProto.FromString(TIED.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="m.data")
    borrowing, copying = (burnish.build(path, device="cpu", weights=x) for x in ("borrow", "auto"))
    assert (borrowing.stats.borrowed_bytes, copying.stats.borrowed_bytes) == (TABLE.nbytes, 0)
    assert_matches(borrowing.run(TOKEN), reference(TIED, TOKEN))
    (tmp_path / "m.data").write_bytes(b"")
    assert_matches(copying.run(TOKEN), reference(TIED, TOKEN))


@pytest.mark.parametrize(("quantize", "share"), [("int8-weights", 0.3), ("int4-weights", 0.2)])
def test_quantized_weights_stay_small(quantize, share):
    wide = normal(512, 1024) / 23
    model = parse(
        """(float[n,512] x) => (float[n,2] y) {
            hidden = MatMul(x, wide)
            active = Relu(hidden)
            y = MatMul(active, head)
        }""",
        wide=wide,
        head=normal(1024, 2),
    )
    engine = burnish.build(model, device="cpu", quantize=quantize)
    head_bytes = 1024 * 16 * 4
    assert engine.stats.weight_bytes < share * wide.nbytes + head_bytes
    x = normal(7, 512)
    one_by_one = np.concatenate([engine.run({"x": row[None]})["y"] for row in x])
    assert_matches({"y": one_by_one}, engine.run({"x": x}))
