"""Models and indices that were made to do harm."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import burnish
import node_damage
from command_line import call
from graphs import MLP, assert_matches, mlp_inputs, normal, parse, reference

pytestmark = pytest.mark.usefixtures("scratch")


def build(model, device="cpu"):
    return burnish.build(model, device=device, optimization_level=0, progress=False)


def with_data_at(location, model_path):
    """Writes the model, and returns the bytes that `location` should hold."""
    model, data = onnx.ModelProto.FromString(MLP.SerializeToString()), b""
    for tensor in model.graph.initializer[:3]:
        onnx.external_data_helper.set_external_data(
            tensor, location, len(data), len(tensor.raw_data)
        )
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    put(model_path, model.SerializeToString())
    return data


def put(path, content):
    """`content` is bytes, or the target of a link."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        Path(path).write_bytes(content)
    else:
        Path(path).symlink_to(content)


def assert_builds_mlp(path):
    assert_matches(build(path).run(mlp_inputs()), reference(MLP, mlp_inputs()))


@pytest.mark.parametrize(
    ("location", "link"),
    [
        ("../secret/data", None),
        ("inner/../../secret/data", None),
        ("{}/secret/data", None),
        ("..\0", None),
        ("data", ("model/data", "../secret/data")),
        ("inner/data", ("model/inner", "../secret")),
    ],
)
def test_data_outside_the_folder_is_refused(location, link):
    put("secret/data", with_data_at(location.format(os.getcwd()), "model/m.onnx"))
    if link:
        put(*link)
    with pytest.raises(burnish.InputError, match="outside the model's folder"):
        build("model/m.onnx")


def test_links_inside_the_folder_and_to_it_are_followed():
    put("real/weights/all", with_data_at("data", "real/m.onnx"))
    put("real/data", "weights/all")
    put("alias", "real")
    assert_builds_mlp("alias/m.onnx")


@pytest.mark.parametrize("blob", ["own", "shared", "elsewhere"])
def test_a_hugging_face_cache(blob):
    repository = Path("hub/models--maker--name")
    data = with_data_at("m.onnx_data", repository / "blobs/1")
    if blob == "own":
        put(repository / "blobs/2", data)
    else:
        target = "blobs/ab/abcd" if blob == "shared" else "../secret"
        put(f"hub/{target}", data)
        put(repository / "blobs/2", f"../../{target}")
    folder = repository / "snapshots/f00d/onnx"
    put(folder / "m.onnx", "../../../blobs/1")
    put(folder / "m.onnx_data", "../../../blobs/2")
    if blob == "elsewhere":
        with pytest.raises(burnish.InputError, match="is a link to"):
            build(folder / "m.onnx")
    else:
        assert_builds_mlp(folder / "m.onnx")


def many_axes(count=1000):
    return parse("(float[1] x) => (float y) { y = Reshape(x, s) }", s=np.ones(count, np.int64))


def long_list_of_sizes():
    return parse("(float[1] x, int64[2000000000] s) => (float y) { y = Reshape(x, s) }")


def doubling_constant():
    nodes = "\n".join(f"c{i + 1} = Concat<axis = 0>(c{i}, c{i})" for i in range(45))
    return parse(f"(float[1] x) => (float[n] y) {{ {nodes} y = Add(x, c45) }}", c0=normal(4))


def wide_constant():
    text = "(float[1] x) => (float[n] y) { c = Pad(w, pads) y = Add(x, c) }"
    return parse(text, w=normal(4), pads=np.array([0, 1 << 50]))


def sparse_constant():
    model = parse("(float[1] x) => (float[n] y) { y = Add(x, w) }")
    values, indices = (
        numpy_helper.from_array(normal(1), "w"),
        numpy_helper.from_array(np.array([0])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 40]))
    return model


def deep_branches():
    """The onnx package cannot nest this deep, so the bytes are put together here."""

    def field(number, payload):
        size, digits = len(payload), b""
        while size > 127:
            digits, size = digits + bytes([size & 127 | 128]), size >> 7
        return bytes([number << 3 | 2]) + digits + bytes([size]) + payload

    graph = b""
    for _ in range(5000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    return b"\x08\x08" + field(7, graph) + field(8, b"\x10\x12")


def multiplying_functions():
    model = parse("(float[1] x) => (float[1] y) { y = own.f40(x) }")
    model.opset_import.append(helper.make_opsetid("own", 1))
    for level in range(41):
        op, domain = (f"f{level - 1}", "own") if level else ("Sin", "")
        nodes = [helper.make_node(op, [a], [b], domain=domain) for a, b in ("xt", "ty")]
        model.functions.append(
            helper.make_function("own", f"f{level}", ["x"], ["y"], nodes, model.opset_import)
        )
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (many_axes, "1000 axes, and the limit is 64"),
        (lambda: many_axes(100_000), "100000 elements, and the limit is 16384"),
        (long_list_of_sizes, "2000000000 elements, and the limit is 16384"),
        (doubling_constant, "the engine needs|the limit is"),
        (wide_constant, "(cannot allocate|Unable to allocate).*use smaller"),
        (sparse_constant, "the limit is 4294967296"),
        (deep_branches, "nested more than 64 deep"),
        (multiplying_functions, "more than 2000000 nodes"),
    ],
)
def test_a_model_beyond_a_limit_is_refused(make, cause):
    with pytest.raises(burnish.Error, match=cause):
        build(make()).run({"x": normal(1)})


def test_a_node_with_one_thing_wrong_is_built_or_refused():
    copies = [
        (f"{name}: {fault}", data)
        for name, model in node_damage.intact_models(1)
        for fault, data in node_damage.damaged_copies(model)
    ]
    outcomes, others = set(), []
    for name, data in random.Random(0).sample(copies, 3000):
        try:
            burnish.build(data, device="cpu", optimization_level=0, memory_budget=64 << 20)
            outcomes.add("built")
        except (burnish.InputError, burnish.OutOfMemoryError):
            outcomes.add("refused")
        except Exception as error:
            others.append(f"{name}: {error!r}")
    assert not others
    assert outcomes == {"built", "refused"}


# Each reads or writes the 4x3 "x" at the index "i".
INDEXERS = {
    "Gather": ("y = Gather(x, i)", (2,)),
    "GatherElements": ("y = GatherElements(x, i)", (2, 3)),
    "GatherND": ("y = GatherND(x, i)", (2, 2)),
    "ScatterElements": ("y = ScatterElements(x, i, u)", (2, 3)),
    "ScatterElements-add": ('y = ScatterElements<reduction = "add">(x, i, u)', (2, 3)),
    "ScatterND": ("y = ScatterND(x, i, u)", (2, 1)),
}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("node", "shape"), INDEXERS.values(), ids=INDEXERS)
def test_an_index_out_of_range_touches_no_other_memory(device, node, shape, dtype):
    sizes = ",".join(map(str, shape))
    text = f"(float[4,3] x, {dtype}[{sizes}] i) => (float y) {{ {node} }}"
    model = parse(text, u=np.zeros((2, 3), np.float32))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    context = build(model, device).create_context()
    limits = np.iinfo(dtype)
    for index in (4, -5, 1000, -1000, 2**30, limits.max, limits.min, limits.max // 3 + 1):
        before, after = (np.full(8192, np.nan, np.float32) for _ in range(2))
        x = before[4096 : 4096 + 12].reshape(4, 3)
        x[:] = np.arange(12).reshape(4, 3)
        context.bind("x", x)
        context.bind("i", np.full(shape, index, dtype))
        size = context.output_shape("y")
        context.bind("y", y := after[4096 : 4096 + np.prod(size)].reshape(size))
        context.enqueue()
        context.synchronize()
        assert set(y.flat) <= set(range(12))
        assert np.count_nonzero(~np.isnan(after)) == y.size


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("name", ["Gather", "ScatterElements"])
def test_a_constant_index_out_of_range_is_named(name, index):
    node, shape = INDEXERS[name]
    text = f"(float[4,3] x) => (float[?,3] y) {{ {node} }}"
    model = parse(text, i=np.full(shape, index, np.int64), u=np.zeros((2, 3), np.float32))
    with pytest.raises(burnish.InputError, match=f"index {index} is .* of size 4; correct it"):
        build(model)


def test_names_reach_neither_kernel_source_nor_paths(device):
    poison = '*/ #error "\\\n{0} %n ../../'
    model = onnx.ModelProto.FromString(MLP.SerializeToString())
    graph = model.graph
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name = poison + named.name + "x" * 300
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [poison + name + "x" * 300 for name in side]
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = poison + "n"
    inputs = dict(zip((port.name for port in graph.input), mlp_inputs().values(), strict=True))
    Path("a/b").mkdir(parents=True)
    build(model, device).save("m.engine")
    assert_matches(burnish.load("m.engine", device=device).run(inputs), reference(model, inputs))
    call(f"run m.engine --device {device} --output-dir a/b")
    assert [path.parent for path in Path().rglob("*.npy")] == [Path("a/b")] * 2
