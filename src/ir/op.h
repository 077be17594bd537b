// The primitives. Each struct's `fields` gives its printing, parsing, equality and saving. Names
// and meanings are stored in engine files: add to them, with defaults that keep the old meaning.
#pragma once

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

/// [..., m, k] times [k, n] or [..., k, n]. Sums are kept in at least float32.
struct MatMul {
  static constexpr std::string_view kName = "matmul";
  bool tf32 = false;
  void fields(auto&& f) { f("tf32", tf32); }
};

/// [n, c, spatial] with weights [m, c / groups, window size], and no bias.
struct Conv {
  static constexpr std::string_view kName = "conv";
  Sliding sliding;
  int64_t groups = 1;
  bool tf32 = false;
  void fields(auto&& f) {
    sliding.fields(f);
    f("groups", groups);
    f("tf32", tf32);
  }
};

/// softmax(scale * q kᵀ + bias) v over [batch, heads, length, width] operands. The bias is optional
/// and broadcasts. Keys and values may have fewer heads, each shared by a run of query heads.
struct Attention {
  static constexpr std::string_view kName = "attention";
  double scale = 1;
  /// Whether a row whose softmax is NaN, as a fully masked one is, gives zeros.
  bool zero_masked_rows = false;
  void fields(auto&& f) {
    f("scale", scale);
    f("zero_masked_rows", zero_masked_rows);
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

using Op = std::variant<Input, Constant, Iota, DimValue, Map, Reshape, Transpose, Broadcast, Slice,
                        Pad, Window, Concat, Reduce, Gather, MatMul, Conv, Attention, Softmax, Norm,
                        Pool, Stage>;

std::string_view name_of(const Op& op);

/// Checks the operands and attributes, and throws InputError if they do not fit together.
Type infer_type(const Op& op, const std::vector<Type>& operands);

/// Passes every Dim in the attributes through `change`.
Op map_dims(Op op, const std::function<Dim(Dim)>& change);

}  // namespace burnish::ir
