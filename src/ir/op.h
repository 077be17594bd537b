// The primitives. Each struct's `fields` gives its printing, parsing, equality and saving. Names
// and meanings are stored in engine files: add to them, with defaults that keep the old meaning.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/dim.h"
#include "ir/scalar_function.h"
#include "ir/weight.h"

namespace burnish::ir {

struct Type {
  DType dtype = DType::float32;
  Dims shape;

  int64_t rank() const { return std::ssize(shape); }
  friend bool operator==(const Type&, const Type&) = default;
};

/// "f32[n,3]".
using burnish::to_string;
std::string to_string(const Type& type);

inline Dims to_dims(const Shape& shape) { return {shape.begin(), shape.end()}; }
bool is_static(const Dims& shape);

struct Input {
  static constexpr std::string_view kName = "input";
  Type type;
  void fields(auto&& f) { f("type", type); }
};

struct Constant {
  static constexpr std::string_view kName = "constant";
  WeightRef weight;
  void fields(auto&& /*f*/) {}
};

/// 0, 1, ..., length - 1 as int64.
struct Iota {
  static constexpr std::string_view kName = "iota";
  Dim length;
  void fields(auto&& f) { f("length", length); }
};

/// A small integer tensor whose elements are formulas in the input sizes.
struct DimValue {
  static constexpr std::string_view kName = "dim_value";
  Type type;
  Dims values;
  void fields(auto&& f) {
    f("type", type);
    f("values", values);
  }
};

/// An elementwise function. The operands have one rank, and each size is the result's or 1. Float
/// operands may differ in type: the function is computed in at least float32 and rounded to
/// `dtype`.
struct Map {
  static constexpr std::string_view kName = "map";
  Fn fn = Fn::cast;
  DType dtype = DType::float32;
  void fields(auto&& f) {
    f("fn", fn);
    f("dtype", dtype);
  }
};

struct Reshape {
  static constexpr std::string_view kName = "reshape";
  Dims shape;
  void fields(auto&& f) { f("shape", shape); }
};

struct Transpose {
  static constexpr std::string_view kName = "transpose";
  Shape perm;
  void fields(auto&& f) { f("perm", perm); }
};

/// Keeps the rank. Each of the operand's sizes is the result's or 1, perhaps only at run time.
struct Broadcast {
  static constexpr std::string_view kName = "broadcast";
  Dims shape;
  void fields(auto&& f) { f("shape", shape); }
};

/// result[i] = x[start + i * step], on every axis.
struct Slice {
  static constexpr std::string_view kName = "slice";
  Dims start;
  Shape step;
  Dims shape;
  void fields(auto&& f) {
    f("start", start);
    f("step", step);
    f("shape", shape);
  }
};

/// The second operand is the scalar to pad with. Negative amounts crop.
struct Pad {
  static constexpr std::string_view kName = "pad";
  Dims before;
  Dims after;
  void fields(auto&& f) {
    f("before", before);
    f("after", after);
  }
};

/// A window that slides over the trailing axes.
struct Sliding {
  Shape size;
  Shape step;
  Shape dilation;
  Dims before;
  Dims after;

  size_t rank() const { return size.size(); }
  Dim positions(size_t axis, Dim input) const {
    return (input + before[axis] + after[axis] - Dim(dilation[axis]) * (size[axis] - 1) - 1) /
               step[axis] +
           1;
  }
  void fields(auto&& f) {
    f("size", size);
    f("step", step);
    f("dilation", dilation);
    f("before", before);
    f("after", after);
  }
};

/// [..., spatial] to [..., positions, window size]. The second operand is the scalar to pad with.
struct Window {
  static constexpr std::string_view kName = "window";
  Sliding sliding;
  void fields(auto&& f) { sliding.fields(f); }
};

struct Concat {
  static constexpr std::string_view kName = "concat";
  int64_t axis = 0;
  void fields(auto&& f) { f("axis", axis); }
};

/// Reduced axes stay, with size 1.
struct Reduce {
  static constexpr std::string_view kName = "reduce";
  Reduction kind = Reduction::sum;
  Shape axes;
  void fields(auto&& f) {
    f("kind", kind);
    f("axes", axes);
  }
};

/// Takes data and k index tensors of one shape, which replaces the k axes from `axis` on. A
/// negative index counts from the end, and one that is still out of range is clamped.
struct Gather {
  static constexpr std::string_view kName = "gather";
  int64_t axis = 0;
  void fields(auto&& f) { f("axis", axis); }
};

/// Gather's inverse: takes data, k index tensors, and updates shaped as the Gather would be. A
/// negative index counts from the end, and an update that is still out of range is dropped. Of
/// several updates to one place, all are combined by `kind` if `combine`, and else the last wins.
struct Scatter {
  static constexpr std::string_view kName = "scatter";
  int64_t axis = 0;
  bool combine = false;
  Reduction kind = Reduction::sum;
  void fields(auto&& f) {
    f("axis", axis);
    f("combine", combine);
    f("kind", kind);
  }
};

/// result[i] is the reduction, never a mean, of x[0] to x[i] along the axis.
struct Cumulate {
  static constexpr std::string_view kName = "cumulate";
  Reduction kind = Reduction::sum;
  int64_t axis = 0;
  void fields(auto&& f) {
    f("kind", kind);
    f("axis", axis);
  }
};

/// The int64 positions of the `count` largest or smallest elements on the last axis, in order. Of
/// equal elements the earlier comes first, and NaN counts as the largest.
struct TopK {
  static constexpr std::string_view kName = "top_k";
  Dim count;
  bool largest = true;
  void fields(auto&& f) {
    f("count", count);
    f("largest", largest);
  }
};

/// Greedy non-maximum suppression. Takes float32 boxes [groups, n, 4] as their low and high
/// corners, best first; boolean candidates [groups, n]; a float32 scalar threshold; and an int64
/// scalar limit. It marks at most `limit` candidates in each group, skipping any whose intersection
/// over union with a marked one exceeds the threshold.
struct Suppress {
  static constexpr std::string_view kName = "suppress";
  void fields(auto&& /*f*/) {}
};

/// [..., m, k] times [k, n] or [..., k, n]. Sums are kept in at least float32.
struct MatMul {
  static constexpr std::string_view kName = "matmul";
  bool tf32 = false;
  /// Whether it multiplies 8-bit codes into float32: int8 or uint8 by int8, which is exact until
  /// the sum is rounded, or float8_e4m3fn by the same.
  bool codes = false;
  /// A hint that uint8 codes have a zero point, so that few of them are near 0.
  bool shifted = false;
  void fields(auto&& f) {
    f("tf32", tf32);
    f("codes", codes);
    f("shifted", shifted);
  }
};

/// [n, c, spatial] with weights [m, c / groups, window size], and no bias.
struct Conv {
  static constexpr std::string_view kName = "conv";
  Sliding sliding;
  int64_t groups = 1;
  bool tf32 = false;
  bool codes = false;    ///< As in MatMul.
  bool shifted = false;  ///< Likewise.
  void fields(auto&& f) {
    sliding.fields(f);
    f("groups", groups);
    f("tf32", tf32);
    f("codes", codes);
    f("shifted", shifted);
  }
};

/// softmax(scale * q kᵀ + bias) v over [batch, heads, length, width] operands. The bias is optional
/// and broadcasts. Keys and values may have fewer heads, each shared by a run of query heads.
struct Attention {
  static constexpr std::string_view kName = "attention";
  double scale = 1;
  /// Whether a row whose softmax is NaN, as a fully masked one is, gives zeros.
  bool zero_masked_rows = false;
  /// Whether a last operand, int64 that broadcasts to [batch, queries], says how many keys each
  /// query sees. Keys that none sees are never read, and a query that sees none gives zeros.
  bool key_counts = false;
  void fields(auto&& f) {
    f("scale", scale);
    f("zero_masked_rows", zero_masked_rows);
    f("key_counts", key_counts);
  }
};

struct Softmax {
  static constexpr std::string_view kName = "softmax";
  int64_t axis = 0;
  void fields(auto&& f) { f("axis", axis); }
};

/// d / sqrt(mean(d²) + epsilon), where d is x, less its mean if `center`. Scale and bias are Maps.
struct Norm {
  static constexpr std::string_view kName = "norm";
  Shape axes;
  double epsilon = 0;
  bool center = true;
  void fields(auto&& f) {
    f("axes", axes);
    f("epsilon", epsilon);
    f("center", center);
  }
};

/// Reduces each window. Padding takes no part, and is not counted in a mean.
struct Pool {
  static constexpr std::string_view kName = "pool";
  Reduction kind = Reduction::max;
  Sliding sliding;
  void fields(auto&& f) {
    f("kind", kind);
    sliding.fields(f);
  }
};

/// The code nearest to x / scale + zero, where integers round before the zero point is added, and
/// all saturate. The scale and the optional zero point are laid out as Dequantize's.
struct Quantize {
  static constexpr std::string_view kName = "quantize";
  DType dtype = DType::int8;
  int64_t axis = 0;
  int64_t block = 1;
  void fields(auto&& f) {
    f("dtype", dtype);
    f("axis", axis);
    f("block", block);
  }
};

/// (codes - zero) * scale in float32, rounded to `dtype`. The float32 scale and the optional zero
/// point have one shape, of the codes' rank. Each of its sizes is 1 or the codes', but along `axis`
/// one element serves `block` codes.
struct Dequantize {
  static constexpr std::string_view kName = "dequantize";
  DType dtype = DType::float32;
  int64_t axis = 0;
  int64_t block = 1;
  void fields(auto&& f) {
    f("dtype", dtype);
    f("axis", axis);
    f("block", block);
  }
};

/// An int64 scalar that differs from run to run, and from one trip of a loop to the next.
struct Nonce {
  static constexpr std::string_view kName = "nonce";
  void fields(auto&& /*f*/) {}
};

/// Sets `symbol` to its operand, an int64 scalar, for all the nodes after it. A negative value is
/// an error. It stays in the graph for as long as a node mentions the symbol.
struct ReadSize {
  static constexpr std::string_view kName = "read_size";
  Dim symbol;
  Dim typical = 1;  ///< The value to tune for.
  Dim bound = -1;   ///< What the value never exceeds, or -1.
  void fields(auto&& f) {
    f("symbol", symbol);
    f("typical", typical);
    f("bound", bound);
  }
};

struct Graph;
/// A graph inside a node. It sees the symbols around it, and takes tensors through its inputs.
using Body = std::shared_ptr<const Graph>;

/// Runs the first body if `condition` is not 0, and else the second. Each takes the operands. Their
/// outputs pair up in type and rank, and are read by Result nodes.
struct If {
  static constexpr std::string_view kName = "if";
  Dim condition;
  std::array<Body, 2> bodies;
  void fields(auto&& f) { f("condition", condition); }
};

/// Runs its body at most `trips` times. The body takes the trip's number as an int64 scalar, then
/// the operands. It gives a boolean scalar that says whether to go on, then values that replace the
/// first `carried` operands, then values to stack along a new first axis. Result nodes read the
/// last carried values, then the stacks.
struct Loop {
  static constexpr std::string_view kName = "loop";
  Dim trips;
  int64_t carried = 0;
  /// Sizes of the body's carried inputs that are symbols of their own, set anew on each trip.
  Dims open;
  std::array<Body, 1> bodies;
  void fields(auto&& f) {
    f("trips", trips);
    f("carried", carried);
    f("open", open);
  }
};

/// An operator that a plugin supplies. Result nodes read what it gives.
struct Custom {
  static constexpr std::string_view kName = "custom";
  std::string name;
  std::string attributes;  ///< In the form that plugin/registry.h reads.
  std::vector<Type> results;
  void fields(auto&& f) {
    f("name", name);
    f("attributes", attributes);
    f("results", results);
  }
};

/// One result of its operand: an If, a Loop or a Custom.
struct Result {
  static constexpr std::string_view kName = "result";
  int64_t index = 0;
  Type type;
  /// Sizes of `type` that are new symbols, which this node sets from the shape that it finds.
  Dims binds;
  void fields(auto&& f) {
    f("index", index);
    f("type", type);
    f("binds", binds);
  }
};

/// The identity, with a demand that the value be in memory. Only lowering adds it; it is not saved.
struct Stage {
  static constexpr std::string_view kName = "stage";
  /// The axis that must have stride 1, or -1 for any strides.
  int64_t fastest = -1;
  /// If not -1, this is the caller's dense buffer for that output.
  int64_t output = -1;
  void fields(auto&& f) {
    f("fastest", fastest);
    f("output", output);
  }
};

/// [..., m, k] in 16 bits times a matrix of integers, and perhaps a table of their scales, in the
/// forms of kernel/packed_weights.h. Only lowering adds it; it is not saved.
struct PackedMatMul {
  static constexpr std::string_view kName = "packed_matmul";
  int64_t columns = 0;
  int64_t bits = 8;
  int64_t group = 0;  ///< The depth that one entry of the table serves, or 0 without a table.
  void fields(auto&& f) {
    f("columns", columns);
    f("bits", bits);
    f("group", group);
  }
};

using Op = std::variant<Input, Constant, Iota, DimValue, Map, Reshape, Transpose, Broadcast, Slice,
                        Pad, Window, Concat, Reduce, Gather, MatMul, Conv, Attention, Softmax, Norm,
                        Pool, Scatter, Cumulate, TopK, Suppress, Nonce, ReadSize, If, Loop, Custom,
                        Result, Stage, Quantize, Dequantize, PackedMatMul>;

std::string_view name_of(const Op& op);

/// Whether the runtime carries it out between stretches of kernels.
bool is_control(const Op& op);
std::span<Body> bodies_of(Op& op);
std::span<const Body> bodies_of(const Op& op);

/// Checks the operands and attributes, and throws InputError if they do not fit together.
Type infer_type(const Op& op, const std::vector<Type>& operands);

/// Passes every Dim in the attributes, but none in a body, through `change`.
Op map_dims(Op op, const std::function<Dim(Dim)>& change);

}  // namespace burnish::ir
