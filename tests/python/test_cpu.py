"""What is particular to engines on the CPU: its tactics, and the memory that weights take."""

import re
import subprocess
from pathlib import Path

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


def paged_kib(folder):
    """The sizes of this process's mappings of nameless files there, and what is resident."""
    pattern = rf"{re.escape(str(folder))}/burnish-\w+ \(deleted\)\nSize: +(\d+).*?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)
    return [(int(size), int(resident)) for size, resident in found]


@pytest.fixture
def embedding():
    table = normal(20480, 256)
    text = "(int64[3] token) => (float[3,256] y) { y = Gather(table, token) }"
    return parse(text, table=table), table, {"token": np.array([7, 20479, 9000])}


def test_a_large_table_takes_memory_only_where_it_is_read(embedding, tmp_path, monkeypatch):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs", "overlayfs"):
        pytest.skip(f"the temporary folder is on {kind}")
    model, table, inputs = embedding
    folder = tmp_path / "pages"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    onnx.save(model, tmp_path / "m.onnx")
    engine = burnish.build(tmp_path / "m.onnx", device="cpu")
    engine.save(tmp_path / "m.engine")
    loaded = burnish.load(tmp_path / "m.engine", device="cpu")
    copied = burnish.build(tmp_path / "m.onnx", device="cpu", weights="copy")
    assert paged_kib(folder) == [(table.nbytes // 1024, 0)] * 2
    assert not list(folder.iterdir())
    for name in ("m.onnx", "m.engine"):
        (tmp_path / name).write_bytes(b"")
    for each in (engine, loaded, copied):
        np.testing.assert_array_equal(each.run(inputs)["y"], table[inputs["token"]])
    del engine, loaded
    assert paged_kib(folder) == []


def test_a_paged_table_outlives_the_array_that_it_came_from(embedding, tmp_path):
    _, table, inputs = embedding
    wanted = table[inputs["token"]]
    network = burnish.Network(21)
    token = network.add_input("token", "int64", [3])
    network.add_output("y", network.add_node("Gather", [network.add_constant(table), token]))
    engine = burnish.build(network, device="cpu")
    table[:] = 0
    engine.save(tmp_path / "m.engine")
    for each in (engine, burnish.load(tmp_path / "m.engine", device="cpu")):
        np.testing.assert_array_equal(each.run(inputs)["y"], wanted)


@pytest.mark.parametrize("folder", ["/dev/shm", "/no/such/folder"])
def test_without_a_disk_a_table_is_copied_to_memory(embedding, folder, monkeypatch):
    model, table, inputs = embedding
    monkeypatch.setenv("TMPDIR", folder)
    engine = burnish.build(model, device="cpu")
    assert paged_kib(folder) == []
    np.testing.assert_array_equal(engine.run(inputs)["y"], table[inputs["token"]])


@pytest.mark.parametrize(
    ("shape", "scaled", "others", "folds"),
    [
        ((1, 24, 56, 56), "Mul(image, gate)", "", True),
        ((1, 20, 59, 64), "Mul(gate, image)", "", True),
        ((1, 16, 6, 30, 31), "Mul(image, gate)", "", True),
        ((1, 24, 56, 56), "Mul(image, gate)", "z = Neg(scaled)", False),
        ((2, 24, 56, 56), "Mul(image, gate)", "", False),
    ],
)
def test_squeeze_and_excite_scales_the_weights_of_one_large_image(shape, scaled, others, folds):
    channels, ones = shape[1], (1,) * (len(shape) - 2)
    sizes = ",".join(map(str, shape))
    model = parse(
        f"""(float[{sizes}] x) => (float[{sizes}] y{f", float[{sizes}] z" if others else ""}) {{
            image = Conv(x, first)
            mean = GlobalAveragePool(image)
            gate = Sigmoid(mean)
            scaled = {scaled}
            y = Conv(scaled, second)
            {others}
        }}""",
        first=normal(channels, channels, *ones),
        second=normal(channels, channels, *ones) + 0.5,
    )
    engine = burnish.build(model, device="cpu", threads=2)
    x = {"x": normal(*shape) + 0.2}
    assert_matches(engine.run(x), reference(model, x))
    kinds = {layer.kind for layer in engine.layers() if "/scaled" in layer.sources}
    assert (kinds == {"conv"}) == folds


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
