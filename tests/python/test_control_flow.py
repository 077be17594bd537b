"""If, Loop, Scan, sequences and functions, against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import helper, numpy_helper

import burnish
from exporting import export
from graphs import assert_matches, normal, reference, references

CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.array(2),
    "three": np.array(3),
    "last": np.array(-1),
    "forever": np.array(2**63 - 1),
    "axis0": np.array([0]),
    "axis1": np.array([1]),
    "yes": np.array(True),
    "no": np.array(False),
    "nothing": np.array(0, np.float32),
    "half": np.array(0.5, np.float32),
    "w": normal(4, 4) / 2,
    "row": normal(4),
    "no_rows": np.zeros((0, 4), np.float32),
}

# What the cases share: x has `rows` rows, and is `positive` or not.
PREAMBLE = """
    shape = Shape(x) rows = Gather(shape, zero) total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, nothing) long = Greater(rows, two)
"""
TRIP = "int64 i, bool go"

CASES = {
    "if_on_data": """
        y = If(positive) <
            then_branch = t () => (float[] a) { p = MatMul(x, w) a = Relu(p) },
            else_branch = e () => (float[] b) { b = Concat<axis=0>(x, x) }>""",
    "if_on_size": """
        r = If(long) <
            then_branch = t () => (float[] a) { a = Transpose(x) },
            else_branch = e () => (float[] b) { b = Identity(w) }>
        y = Softmax(r)""",
    "if_gives_a_shape": """
        s = If(positive) <
            then_branch = t () => (int64[] a) { a = Constant<value_ints=[2, -1]>() },
            else_branch = e () => (int64[] b) { b = Identity(shape) }>
        y = Reshape(x, s)""",
    "if_finds_sizes": """
        y = If(long) <
            then_branch = t () => (int64[] a) { m = Greater(x, half) a = NonZero(m) },
            else_branch = e () => (int64[] b) { b = Cast<to=7>(x) }>""",
    "if_in_if": """
        y = If(long) <
            then_branch = t () => (float[] a) {
                twice = Add(x, x)
                a = If(positive) <
                    then_branch = tt () => (float[] c) { c = Mul(twice, total) },
                    else_branch = te () => (float[] d) { d = Identity(x) }> },
            else_branch = e () => (float[] b) { b = Neg(x) }>""",
    "if_gives_sequences": """
        s = If(positive) <
            then_branch = t () => (seq(float[]) a) { a = SequenceConstruct(x, w) },
            else_branch = e () => (seq(float[]) b) { b = SequenceConstruct(w, w) }>
        y = ConcatFromSequence<axis=0>(s)""",
    "counted_loop": f"""
        y, z = Loop(count, yes, x) <body = b ({TRIP}, float[] h)
            => (bool on, float[] g, float[] s) {{
            on = Identity(go) p = MatMul(h, w) f = Cast<to=1>(i) q = Add(p, f) g = Tanh(q)
            s = ReduceSum<keepdims=0>(g) }}>""",
    "while_loop": f"""
        y, z = Loop(forever, positive, total) <body = b ({TRIP}, float v)
            => (bool on, float u, int64 s) {{
            u = Mul(v, half) on = Greater(u, half) s = Identity(i) }}>""",
    "loop_without_a_count": f"""
        y = Loop("", yes, zero) <body = b ({TRIP}, int64 k) => (bool on, int64 j) {{
            j = Add(k, two) on = Less(j, rows) }}>""",
    "loop_that_grows": f"""
        y = Loop(rows, "", no_rows) <body = b ({TRIP}, float[] h) => (bool on, float[] g) {{
            on = Identity(go) r = Gather(x, i) u = Unsqueeze(r, axis0)
            g = Concat<axis=0>(u, h) }}>""",
    "loop_that_swaps": f"""
        y, z = Loop(count, "", x, w) <body = b ({TRIP}, float[] p, float[] q)
            => (bool on, float[] r, float[] s) {{
            on = Identity(go) r = Identity(q) s = Identity(p) }}>""",
    "loop_carries_its_weights": f"""
        y, z = Loop(count, "", x, w) <body = b ({TRIP}, float[] h, float[] m)
            => (bool on, float[] g, float[] n) {{
            on = Identity(go) g = MatMul(h, m) n = Identity(m) }}>""",
    "loop_slices_by_trip": f"""
        y, z = Loop(rows, "", row) <body = b ({TRIP}, float[] h)
            => (bool on, float[] g, float[] r) {{
            on = Identity(go) from = Unsqueeze(i, axis0) to = Add(from, axis1)
            r = Slice(x, from, to) flat = Squeeze(r, axis0) g = Add(h, flat) }}>""",
    "loop_in_loop": f"""
        y = Loop(count, "", row) <body = b ({TRIP}, float[] h) => (bool on, float[] g) {{
            on = Identity(go)
            g = Loop(i, "", h) <body = c (int64 j, bool more, float[] p)
            => (bool again, float[] q) {{
                again = Identity(more) k = Mod(j, rows) r = Gather(x, k) q = Add(p, r) }}> }}>""",
    "if_in_loop": f"""
        y = Loop(rows, "", row) <body = b ({TRIP}, float[] h) => (bool on, float[] g) {{
            on = Identity(go) r = Gather(x, i) s = ReduceSum<keepdims=0>(r) up = Greater(s, nothing)
            g = If(up) <
                then_branch = t () => (float[] c) {{ c = Add(h, r) }},
                else_branch = e () => (float[] d) {{ d = MatMul(h, w) }}> }}>""",
    "loop_never_starts": f"""
        y = Loop(count, no, x) <body = b ({TRIP}, float[] h) => (bool on, float[] g) {{
            on = Identity(go) g = Neg(h) }}>""",
    "loop_changes_rank": f"""
        y = Loop(three, "", x) <body = b ({TRIP}, float[] h) => (bool on, float[] g) {{
            on = Identity(go) g = Unsqueeze(h, axis1) }}>""",
    "loop_appends_unequal_elements": f"""
        e = SequenceEmpty()
        s = Loop(three, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) from = Unsqueeze(i, axis0) to = Unsqueeze(forever, axis0)
            part = Slice(x, from, to, axis1) g = SequenceInsert(h, part) }}>
        y = ConcatFromSequence<axis=1>(s)""",
    "loop_appends_for_each_row": f"""
        e = SequenceConstruct(row)
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) r = Gather(x, i) m = Neg(r) k = SequenceInsert(h, r)
            g = SequenceInsert(k, m) }}>
        y = ConcatFromSequence<axis=1, new_axis=1>(s) z = SequenceLength(s)""",
    "loop_appends_unequal_elements_for_each_row": f"""
        e = SequenceConstruct(w)
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) to = Unsqueeze(i, axis0) part = Slice(x, axis0, to)
            g = SequenceInsert(h, part) }}>
        y = ConcatFromSequence<axis=0>(s) z = SequenceAt(s, last)""",
    "loop_appends_elements_that_turn_out_equal": f"""
        e = SequenceEmpty()
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) to = Unsqueeze(count, axis0) part = Slice(x, axis0, to, axis1)
            g = SequenceInsert(h, part) }}>
        y = ConcatFromSequence<axis=1, new_axis=1>(s)""",
    "loop_reads_the_sequence_that_it_extends": f"""
        e = SequenceConstruct(row)
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) r = Gather(x, i) p = SequenceAt(h, last) q = Add(p, r)
            g = SequenceInsert(h, q) }}>
        y = ConcatFromSequence<axis=0, new_axis=1>(s)""",
    "loop_reads_its_sequence_after_the_first_trip": f"""
        e = SequenceEmpty()
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) r = Gather(x, i) later = Greater(i, zero)
            q = If(later) <
                then_branch = t () => (float[] c) {{ p = SequenceAt(h, last) c = Add(p, r) }},
                else_branch = e () => (float[] d) {{ d = Identity(r) }}>
            g = SequenceInsert(h, q) }}>
        y = ConcatFromSequence<axis=0, new_axis=1>(s)""",
    "loop_prepends": f"""
        e = SequenceEmpty()
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) r = Gather(x, i) g = SequenceInsert(h, r, zero) }}>
        y = ConcatFromSequence<axis=0>(s)""",
    "loop_erases": f"""
        e = SplitToSequence(w)
        s = Loop(count, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) g = SequenceErase(h, zero) }}>
        r = Unsqueeze(row, axis0) t = SequenceInsert(s, r) y = ConcatFromSequence<axis=0>(t)""",
    "loop_appends_some_rows": f"""
        e = SequenceEmpty()
        s = Loop(rows, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go) r = Gather(x, i) m = ReduceMax<keepdims=0>(r) up = Greater(m, half)
            g = If(up) <
                then_branch = t () => (seq(float[]) c) {{ c = SequenceInsert(h, r) }},
                else_branch = e () => (seq(float[]) d) {{ d = Identity(h) }}> }}>
        u = SequenceInsert(s, row) y = ConcatFromSequence<axis=0>(u)""",
    "loop_in_loop_appends": f"""
        e = SequenceConstruct(row)
        s = Loop(count, "", e) <body = b ({TRIP}, seq(float[]) h) => (bool on, seq(float[]) g) {{
            on = Identity(go)
            g = Loop(rows, "", h) <body = c (int64 j, bool more, seq(float[]) p)
            => (bool again, seq(float[]) q) {{
                again = Identity(more) r = Gather(x, j) q = SequenceInsert(p, r) }}> }}>
        y = ConcatFromSequence<axis=0>(s)""",
    "loop_slices_between_offsets": f"""
        end = Add(rows, one) offsets = Range(zero, end, one)
        k, y = Loop(rows, "", axis0) <body = b ({TRIP}, int64[] a)
            => (bool on, int64[] c, float[] s) {{
            on = Identity(go) c = Add(a, one) d = Add(a, two)
            from = Slice(offsets, a, c) to = Slice(offsets, c, d) s = Slice(x, from, to) }}>""",
    "if_gives_sequences_of_two_lengths": """
        s = If(positive) <
            then_branch = t () => (seq(float[]) a) { a = SequenceConstruct(x, x) },
            else_branch = e () => (seq(float[]) b) { b = SequenceConstruct(x) }>
        y = ConcatFromSequence<axis=1>(s)""",
    "split_by_sizes_of_any_number": """
        sizes = Range(zero, rows, one) sum = ReduceSum<keepdims=0>(sizes)
        all = Range(zero, sum, one)
        s = SplitToSequence(all, sizes) y = SequenceAt(s, last) z = SequenceLength(s)""",
    "scan_directions_and_axes": """
        t = Transpose(x)
        y, z = Scan(row, x, t) <num_scan_inputs=2, scan_input_axes=[0, -1],
            scan_input_directions=[0, 1], scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[] h, float[] p, float[] q) => (float[] g, float[] s) {
                m = MatMul(h, w) g = Add(m, p) s = Mul(g, q) }>""",
    "sequence_of_rows": """
        s = SplitToSequence<keepdims=0>(x) t = SequenceInsert(s, row, zero) u = SequenceErase(t)
        y = ConcatFromSequence<axis=0>(u) z = SequenceAt(s, last)""",
    "sequence_at_run_time_positions": """
        s = SplitToSequence<axis=1>(x) k = Sub(count, two) a = SequenceAt(s, k)
        t = SequenceErase(s, k) u = SequenceInsert(t, a, k) v = SequenceInsert(u, a, count)
        y = ConcatFromSequence<axis=1>(t) z = ConcatFromSequence<axis=1>(v)""",
    "sequence_with_a_short_end": """
        s = SplitToSequence<axis=-1>(x, three) y = SequenceAt(s, last) z = SequenceAt(s, zero)""",
    "sequence_of_any_length_with_a_short_end": """
        s = SplitToSequence(x, two) y = SequenceAt(s, last) z = ConcatFromSequence<axis=0>(s)""",
    "sequence_as_pytorch_unbinds": """
        s = SplitToSequence<keepdims=0>(x, one) y = SequenceAt(s, last)
        t = SplitToSequence<axis=1, keepdims=0>(x, one) z = SequenceAt(t, two)""",
    "sequence_map": """
        s = SplitToSequence(x)
        t = SequenceMap(s, w) <body = b (float[] p, float[] m) => (float[] q) { q = MatMul(p, m) }>
        y = ConcatFromSequence<axis=0>(t)""",
    "optional": """
        o = Optional(x) has = OptionalHasElement(o)
        y = If(has) <
            then_branch = t () => (float[] a) { a = OptionalGetElement(o) },
            else_branch = e () => (float[] b) { b = Identity(w) }>""",
}


def parse(text, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> model {text}'
    )


def model_of(body, outputs=("y",), shape="n, 4"):
    model = parse(f"(float[{shape}] x, int64 count) => () {{ {PREAMBLE} {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in CONSTANTS.items())
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
    return model


def case(name):
    model = model_of(CASES[name])
    if any("z" in node.output for node in model.graph.node):
        model.graph.output.append(helper.make_empty_tensor_value_info("z"))
    return model


def feed(rows, count=0, shift=0):
    return {"x": normal(rows, 4) + shift, "count": np.array(count)}


BATCHES = [feed(5, 3, 2), feed(1, 0, -2), feed(2, 1, 2), feed(7, 4, -2), feed(5, 3, 1)]


def build(model, device="cpu", **options):
    return burnish.build(model, device=device, optimization_level=0, **options)


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime_also_after_loading(name, device, tmp_path):
    model = case(name)
    built = build(model, device)
    built.save(tmp_path / "model.engine")
    for engine in (built, burnish.load(tmp_path / "model.engine", device=device)):
        for inputs, expected in zip(BATCHES, references(model, BATCHES), strict=True):
            assert_matches(engine.run(inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime_with_fixed_shapes_in_fp16(name, device):
    model = case(name)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 5
    engine = build(model, device, precision="fp16")
    assert_matches(engine.run(BATCHES[0]), reference(model, BATCHES[0]), "fp16")


def test_scan_of_opset_8_has_a_length_for_each_row(device):
    model = parse(
        """(int64[b] lengths, float[b, 2] first, float[b, t, 2] x)
            => (float[b, 2] y, float[b, t, 2] z) {
            y, z = Scan(lengths, first, x) <num_scan_inputs=1, directions=[1],
                body = b (float[2] h, float[2] p) => (float[2] g, float[2] s) {
                    g = Add(h, p) s = Identity(g) }> }""",
        opset=8,
    )
    inputs = {"lengths": np.array([4, 1, 3]), "first": normal(3, 2), "x": normal(3, 4, 2)}
    assert_matches(build(model, device).run(inputs), reference(model, inputs))


def test_elements_that_turn_out_unequal_cannot_be_stacked():
    body = CASES["loop_appends_unequal_elements_for_each_row"]
    engine = build(model_of(body.replace("<axis=0>", "<axis=0, new_axis=1>")))
    with pytest.raises(burnish.InputError, match="does not accept"):
        engine.run(feed(3))


def test_a_scan_output_that_nothing_reads_is_not_computed():
    body = f"""
        unread, y = Loop(rows, "") <body = b ({TRIP}) => (bool on, float[] p, float[] r) {{
            on = Identity(go) r = Gather(x, i) p = MatMul(x, w) }}>"""
    engine = build(model_of(body))
    assert "matmul" not in [layer.kind for layer in engine.layers()]
    assert_matches(engine.run(feed(3)), {"y": feed(3)["x"]})


SQUEEZE = """
    single = Equal(rows, one)
    r = If(single) <
        then_branch = t () => (float[] a) { a = Squeeze(x, axis0) },
        else_branch = e () => (float[] b) { b = Identity(x) }>
"""


def test_of_branches_that_differ_in_rank_the_one_that_the_model_accepts_is_kept():
    engine = build(model_of(SQUEEZE + "y = Transpose<perm=[1, 0]>(r)"))
    assert engine.run(feed(3))["y"].shape == (4, 3)
    with pytest.raises(burnish.InputError, match=r"1 <= max\(.*n"):
        engine.run(feed(1))


def test_where_the_model_accepts_both_ranks_the_profile_decides():
    model = model_of(SQUEEZE + "y = Relu(r)")
    engine = build(model)
    assert engine.run(feed(1))["y"].shape == (4,)
    with pytest.raises(burnish.InputError, match="n == 1"):
        engine.run(feed(3))
    engine = build(model, shapes={"x": ((1, 4), (3, 4), (8, 4))})
    assert engine.run(feed(3))["y"].shape == (3, 4)


def test_a_declared_rank_outweighs_the_profile():
    model = model_of(SQUEEZE + "y = Relu(r)", outputs=())
    model.graph.output.append(helper.make_tensor_value_info("y", 1, ["n", 4]))
    assert build(model).run(feed(3))["y"].shape == (3, 4)


REFUSED = {
    "data decides between": """
        y = If(positive) <
            then_branch = t () => (float[] a) { a = Identity(x) },
            else_branch = e () => (float[] b) { b = Identity(row) }>""",
    "changes in rank": CASES["loop_changes_rank"].replace("three", "count"),
    "must agree in shape": "s = SequenceConstruct(w, row) y = SequenceAt(s, count)",
    "join it with ConcatFromSequence": "y = SplitToSequence(x)",
    "leaves out strings": "y = StringNormalizer(x)",
    "leaves out image decoding": "y = ImageDecoder(x)",
    "leaves out training": "y = ai.onnx.preview.training.Adam(x)",
    "classical models": "y = ai.onnx.ml.Binarizer(x)",
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_built_is_refused_with_its_reason(words):
    with pytest.raises(burnish.UnsupportedError, match=words):
        build(model_of(REFUSED[words]))


INVALID = {
    "position 2 is outside": "s = SequenceConstruct(w, row) y = SequenceAt(s, two)",
    "sequence is empty": "s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)",
    "needs a tensor": "s = SequenceConstruct(w) y = Relu(s)",
    "not a sequence": "y = SequenceLength(x)",
    "optional is empty": "o = Optional() y = OptionalGetElement(o)",
    "its body has": CASES["loop_never_starts"].replace("no, x", "no, x, x"),
    'produces "missing"': CASES["if_on_data"].replace("(x, w)", "(x, missing)"),
    "one branch gives": CASES["if_finds_sizes"].replace("to=7", "to=1"),
}


@pytest.mark.parametrize("words", INVALID)
def test_an_invalid_model_is_explained(words):
    with pytest.raises(burnish.InputError, match=words):
        build(model_of(INVALID[words]))


def test_unsupported_nodes_are_listed_wherever_they_lie():
    branches = """<
        then_branch = t () => (float[] a) { a = local.Twiddle(x) },
        else_branch = e () => (float[] b) { b = local.Frob(x) }>"""
    model = model_of(f"flag = local.Decide(x) y = If(flag) {branches}")
    with pytest.raises(burnish.UnsupportedError, match=r"(?s)3 unsup.*Decide.*Frob.*Twiddle"):
        build(model)
    with pytest.raises(burnish.UnsupportedError, match=r"(?s)2 unsup.*Frob.*Twiddle"):
        build(model_of(f"y = If(positive) {branches}"))


def test_a_branch_that_is_never_taken_may_hold_anything():
    model = model_of(
        """odd = local.Frob(x)
        y = If(long) <
            then_branch = t () => (float[] a) { a = Neg(x) },
            else_branch = e () => (float[] b) { b = local.Twiddle(odd) }>""",
        shape="3, 4",
    )
    np.testing.assert_array_equal(build(model).run(feed(3))["y"], -feed(3)["x"])


def test_a_sequence_is_an_output_for_each_element_and_no_input():
    outputs = build(model_of("y = SequenceConstruct(x, row)")).run(feed(2))
    assert {name: value.shape for name, value in outputs.items()} == {"y.0": (2, 4), "y.1": (4,)}
    with pytest.raises(burnish.UnsupportedError, match='input "s": it is a sequence'):
        build(parse("(seq(float[2]) s) => (int64 y) { y = SequenceLength(s) }"))


FUNCTIONS = """
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Leak <slope: float = 0.25> (x, low) => (y, unused) {
        l = LeakyRelu<alpha: float = @slope>(x) y = Clip(l, low) unused = Neg(y)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Either <steep> (x, flag) => (y) {
        y = If(flag) <
            then_branch = t () => (float[] a) { a, u = local.Leak<slope: float = @steep>(x) },
            else_branch = e () => (float[] b) { b = Elu<alpha: float = @steep>(x) }>
    }
"""


def test_functions_take_attributes_defaults_and_optional_inputs(device):
    model = parse(
        """(float[n] x, float low, bool flag) => (float[n] a, float[n] b, float[n] c) {
            a = local.Leak(x, low) b = local.Either<steep=3.0>(x, flag) c = local.Either(x, flag)
        }"""
        + FUNCTIONS
    )
    engine = build(model, device)
    x = normal(9)
    low = np.array(-0.1, np.float32)
    for flag in (True, False):
        negative = x if flag else np.expm1(x)
        expected = {
            "a": np.maximum(np.maximum(x, x / 4), low),
            "b": np.where(x > 0, x, 3 * negative),
            "c": np.where(x > 0, x, negative / 4 if flag else negative),
        }
        assert_matches(engine.run({"x": x, "low": low, "flag": np.array(flag)}), expected)


def test_endless_nesting_is_refused():
    recursive = parse(
        """(float[2] x) => (float[2] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }"""
    )
    with pytest.raises(burnish.InputError, match="recursive"):
        build(recursive)

    def field(tag, payload):
        size, length = len(payload), b""
        while size >= 128:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([tag << 3 | 2]) + length + bytes([size]) + payload

    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(burnish.UnsupportedError, match="nested more than"):
        build(b"\x08\x08" + field(7, graph))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_constants_become_dense(indices):
    model = parse("(float[2, 3] x) => (float[2, 3] y) { s = Add(x, a) y = Add(s, b) }")
    values = numpy_helper.from_array(np.array([2, 3], np.float32), "a")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["b"], sparse_value=sparse))
    y = build(model).run({"x": np.zeros((2, 3), np.float32)})["y"]
    assert y.tolist() == [[0, 4, 0], [0, 0, 6]]
    model.graph.sparse_initializer[0].dims[1] = 2
    with pytest.raises(burnish.InputError, match="outside the shape"):
        build(model)


def test_opsets_before_7_keep_their_own_broadcasting():
    model = parse(
        """(float[2, 3, 3] x, float[3] v) => (float[6, 3] y) {
            a = Add<broadcast=1, axis=1>(x, v) b = PRelu(a, v) y = Reshape<shape=[6, -1]>(b) }""",
        opset=4,
    )
    x, v = normal(2, 3, 3), normal(3)
    a = x + v[:, None]
    expected = np.where(a > 0, a, a * v[:, None]).reshape(6, 3)
    assert_matches(build(model).run({"x": x, "v": v}), {"y": expected})


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)

    def forward(self, x):
        state = torch.zeros_like(x[0])
        states = []
        for i in range(x.size(0)):
            state = torch.tanh(self.mix(state) + x[i])
            if bool(state.sum() < 0):
                state = state * 2
            states.append(state)
        return torch.stack(states)


def test_a_scripted_pytorch_loop(device, tmp_path):
    torch.manual_seed(0)
    module = Decoder().eval()
    path = tmp_path / "decoder.onnx"
    torch.onnx.export(
        torch.jit.script(module),
        (torch.zeros(3, 2, 4),),
        str(path),
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "steps", 1: "batch"}},
        dynamo=False,
    )
    engine = build(path, device)
    for x in (normal(1, 1, 4), normal(9, 3, 4)):
        expected = module(torch.from_numpy(x)).detach().numpy()
        assert_matches(engine.run({"x": x}), {"y": expected})


class Repeat(torch.nn.Module):
    def forward(self, *inputs):
        return torch.repeat_interleave(*inputs, dim=0)


def test_repeat_interleave_as_pytorch_exports_it(device, tmp_path):
    batches = [{"x": normal(n, 3), "repeats": np.arange(n) % 4} for n in (3, 9)]
    engine = build(export(Repeat(), batches[0], tmp_path / "m.onnx", "script", {0: "n"}), device)
    for inputs in batches:
        assert_matches(engine.run(inputs), {"output": np.repeat(*inputs.values(), axis=0)})
