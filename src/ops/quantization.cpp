// Linear quantization, and the operators on quantized tensors.
#include "core/narrow.h"
#include "ops/coded.h"
#include "ops/compose.h"
#include "ops/conversion.h"
#include "ops/signature.h"
#include "ops/sliding.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

Value as_float(Value x) { return cast(x, DType::float32); }

/// Lines a tensor up with its scales and zero points: one for the whole, one for each position on
/// an axis, or one for each block of positions. Blocks get an axis of their own.
class Granularity {
 public:
  explicit Granularity(const OnnxNode& node) : shape_(node.input(0).shape()) {
    const Value scale = node.input(1);
    const int64_t block = node.integer("block_size", 0);
    if (block < 0) fail("its block_size is {}, which is negative", block);
    if (product(scale.shape()) == 1) return;
    axis_ = shape_.size() == 1 ? 0 : node.axis(1, std::ssize(shape_));
    if (scale.rank() != (block > 0 ? std::ssize(shape_) : 1)) {
      fail(
          "the scale's shape {} does not fit {}; give one value, a vector along the axis, or a "
          "block_size and a scale of the same rank",
          to_string(scale.shape()), to_string(shape_));
    }
    if (block == 0) return;
    blocks_ = shape_;
    blocks_[axis_] = ceil_div(shape_[axis_], Dim(block));
    block_ = blocks_[axis_] == 1 ? shape_[axis_] : Dim(block);
  }

  Value parameter(Value given) const {
    if (product(given.shape()) == 1) return reshape(given, {});
    if (axis_ < 0) fail("the zero point is {}, but there is one scale", to_string(given.shape()));
    const Dims wanted = blocks_.empty() ? Dims{shape_[axis_]} : blocks_;
    bool fits = given.shape().size() == wanted.size();
    for (size_t i = 0; fits && i < wanted.size(); ++i) {
      const Dim surplus = given.shape()[i] - wanted[i];
      fits = surplus == 0 || !surplus.is_constant();
      if (fits) given.builder->require(Kind::equal, given.shape()[i], wanted[i]);
    }
    if (!fits) {
      fail("a scale or zero point has the shape {}, but {} needs {}", to_string(given.shape()),
           to_string(shape_), to_string(wanted));
    }
    given = reshape(given, wanted);
    return blocks_.empty() ? along_axis(given, axis_, std::ssize(shape_))
                           : reshape(given, with_block_axis(1));
  }

  /// Of the node's scale and zero point, which `parameter` has checked.
  Scaling scaling(const OnnxNode& node) const {
    const auto given = [&](size_t index) {
      return blocks_.empty() ? parameter(node.input(index)) : node.input(index);
    };
    Scaling result{given(1)};
    if (node.has_input(2)) result.zero = given(2);
    if (blocks_.empty() || blocks_[axis_] == 1) return result;
    result.axis = axis_;
    result.block = block_.value();
    return result;
  }

  Value split(Value x) const {
    if (blocks_.empty()) return x;
    Dims after(shape_.size(), 0);
    after[axis_] = blocks_[axis_] * block_ - shape_[axis_];
    return reshape(pad_with_zeros(x, Dims(shape_.size(), 0), after), with_block_axis(block_));
  }

  Value join(Value y) const {
    if (blocks_.empty()) return y;
    Dims padded = shape_;
    padded[axis_] = blocks_[axis_] * block_;
    return slice(reshape(y, padded), axis_, 0, shape_[axis_]);
  }

 private:
  Dims with_block_axis(Dim size) const {
    Dims shape = blocks_;
    shape.insert(shape.begin() + axis_ + 1, size);
    return shape;
  }

  Dims shape_;
  int64_t axis_ = -1;
  Dims blocks_;  ///< The shape of a blocked scale, and else empty.
  Dim block_ = 1;
};

std::optional<DType> type_attribute(const OnnxNode& node, std::string_view name) {
  const int64_t code = node.integer(name, 0);
  return code == 0 ? std::nullopt : std::optional(require_dtype(code));
}

void require_same_type(Value zero_point, DType dtype) {
  if (zero_point.dtype() == dtype) return;
  fail("a zero point is {}, but its tensor is {}; give them one type",
       to_string(zero_point.dtype()), to_string(dtype));
}

/// A value that is scaled already. Integers round before the zero point is added.
Value quantized(Value x, const std::optional<Value>& zero_point, DType dtype,
                bool saturate = true) {
  if (is_float(dtype) || dtype == DType::boolean || size_of(dtype) > 2) {
    fail("it cannot quantize to {}; use an integer of up to 16 bits, or a float of up to 8",
         to_string(dtype));
  }
  if (!is_narrow_float(dtype)) x = map(Fn::round, {x});
  if (zero_point) x = x + cast(*zero_point, x.dtype());
  if (is_narrow_float(dtype)) return saturate ? saturating_cast(x, dtype) : cast(x, dtype);
  const auto [low, high] = finite_range(dtype);
  return cast(clamp(x, low, high), dtype);
}

Value quantize(const OnnxNode& node) {
  const Granularity layout(node);
  const Value scale = layout.parameter(node.input(1));
  std::optional<Value> zero_point;
  if (node.has_input(2)) zero_point = layout.parameter(node.input(2));
  const DType dtype = type_attribute(node, "output_dtype")
                          .value_or(zero_point ? zero_point->dtype() : DType::uint8);
  if (zero_point) require_same_type(*zero_point, dtype);

  DType precision = type_attribute(node, "precision").value_or(scale.dtype());
  if (!is_float(precision)) precision = is_narrow(precision) ? DType::float32 : DType::float64;
  if (precision == DType::float32 && node.flag("saturate", true)) {
    if (const auto codes = as_quantize(node.input(0), layout.scaling(node), dtype)) return *codes;
  }
  const auto rounded = [&](Value x) { return computable(cast(x, precision)); };
  const Value ratio = rounded(layout.split(rounded(node.input(0))) / rounded(scale));
  return layout.join(quantized(ratio, zero_point, dtype, node.flag("saturate", true)));
}

Value dequantize(const OnnxNode& node) {
  const Granularity layout(node);
  const Value scale = layout.parameter(node.input(1));
  const DType dtype = type_attribute(node, "output_dtype").value_or(scale.dtype());
  if (!is_float(dtype)) {
    fail("its result would be {}; set output_dtype to a float type", to_string(dtype));
  }
  if (const auto values = as_dequantize(node.input(0), layout.scaling(node), dtype)) return *values;
  const DType wide = compute_type(dtype);
  Value x = cast(layout.split(node.input(0)), wide);
  if (node.has_input(2)) {
    require_same_type(node.input(2), node.input(0).dtype());
    x = x - cast(layout.parameter(node.input(2)), wide);
  }
  return layout.join(map(Fn::mul, dtype, {x, cast(scale, wide)}));
}

Outputs quantize_dynamically(const OnnxNode& node) {
  const Value x = as_float(node.input(0));
  const Value zero = literal(x, 0);
  const auto extreme = [&](Reduction kind) {
    const Value found = reshape(reduce(kind, x, ir::axis_range(0, x.rank())), {});
    return map(combiner(kind), {found, zero});
  };
  const Value low = extreme(Reduction::min);
  const Value range = extreme(Reduction::max) - low;
  const Value scale = select(map(Fn::equal, {range, zero}), literal(x, 1), range / literal(x, 255));
  const Value zero_point = quantized(map(Fn::neg, {low / scale}), std::nullopt, DType::uint8);
  return Values{quantized(x / scale, zero_point, DType::uint8), scale, zero_point};
}

/// Where one operand of a product has the axis that a vector of scales or zero points runs along.
enum class Along : std::uint8_t { rows, columns, filters };

Value aligned(Value parameter, Along along, int64_t rank) {
  if (product(parameter.shape()) == 1) return reshape(parameter, {});
  if (parameter.rank() != 1 || along == Along::columns) return parameter;
  return along_axis(parameter, 0, along == Along::rows ? 2 : rank);
}

/// An operand less its zero point: int32 for integers, and float32 for 8-bit floats.
Value centered(const OnnxNode& node, size_t index, size_t zero_index, Along along) {
  const Value x = node.input(index);
  if (size_of(x.dtype()) != 1 || x.dtype() == DType::boolean) {
    fail("input {} is {}, not an 8-bit type; quantize it first", index, to_string(x.dtype()));
  }
  if (is_narrow_float(x.dtype()) && node.proto().op_type != "QLinearMatMul") {
    fail("input {} is {}; use int8 or uint8", index, to_string(x.dtype()));
  }
  const DType wide = is_narrow_float(x.dtype()) ? DType::float32 : DType::int32;
  if (!node.has_input(zero_index)) return cast(x, wide);
  require_same_type(node.input(zero_index), x.dtype());
  const Value zero_point = cast(aligned(node.input(zero_index), along, x.rank()), wide);
  return cast(x, wide) - broadcast(zero_point, x.shape());
}

/// Input `index` through the scale and zero point after it, if they are constant.
std::optional<Value> decoded(const OnnxNode& node, size_t index, Along along) {
  const Value x = node.input(index);
  Scaling scaling{aligned(node.input(index + 1), along, x.rank())};
  if (node.has_input(index + 2)) scaling.zero = aligned(node.input(index + 2), along, x.rank());
  return is_code(x.dtype()) ? as_dequantize(x, scaling, DType::float32) : std::nullopt;
}

/// Both operands of a product with constant weights, in the form that Q/DQ files give. Kernels for
/// codes then serve it.
std::optional<Values> decoded_operands(const OnnxNode& node, Along first, Along second) {
  if (!node.input(3).node().is<ir::Constant>() || is_narrow(node.input(0).dtype()))
    return std::nullopt;
  const std::optional<Value> x = decoded(node, 0, first);
  const std::optional<Value> w = decoded(node, 3, second);
  return x && w ? std::optional(Values{*x, *w}) : std::nullopt;
}

Value encoded(Value y, Value scale, const std::optional<Value>& zero_point, DType dtype) {
  const std::optional<Value> codes = as_quantize(y, {as_float(scale), zero_point}, dtype);
  return codes ? *codes : quantized(y / as_float(scale), zero_point, dtype);
}

/// The output's scale and zero point are inputs 6 and 7 of both QLinear operators.
Value encoded_output(const OnnxNode& node, Value y) {
  const Value zero_point = aligned(node.input(7), Along::columns, 0);
  return encoded(y, aligned(node.input(6), Along::columns, 0), zero_point, zero_point.dtype());
}

Value requantized(const OnnxNode& node, Value sums, Value first_scale, Value second_scale) {
  const Value output_scale = as_float(aligned(node.input(6), Along::columns, 0));
  const Value factor = as_float(first_scale) * as_float(second_scale) / output_scale;
  const Value zero_point = aligned(node.input(7), Along::columns, 0);
  return quantized(as_float(sums) * broadcast(factor, sums.shape()), zero_point,
                   zero_point.dtype());
}

Value integer_matmul(const OnnxNode& node) {
  return matmul(centered(node, 0, 2, Along::rows), centered(node, 1, 3, Along::columns));
}

Value quantized_matmul(const OnnxNode& node) {
  if (const std::optional<Values> x = decoded_operands(node, Along::rows, Along::columns))
    return encoded_output(node, matmul((*x)[0], (*x)[1]));
  const Value a = centered(node, 0, 2, Along::rows);
  const Value b = centered(node, 3, 5, Along::columns);
  const Value sums = a.dtype() == b.dtype() ? matmul(a, b) : matmul(as_float(a), as_float(b));
  return requantized(node, sums, aligned(node.input(1), Along::rows, 2),
                     aligned(node.input(4), Along::columns, 2));
}

/// `convolve` pads with 0, which stands for the zero point once that is subtracted.
Value integer_conv(const OnnxNode& node) {
  return convolve(node, centered(node, 0, 2, Along::columns), centered(node, 1, 3, Along::filters));
}

Value quantized_conv(const OnnxNode& node) {
  if (const std::optional<Values> x = decoded_operands(node, Along::columns, Along::filters)) {
    const Value y = convolve(node, (*x)[0], (*x)[1]);
    if (!node.has_input(8)) return encoded_output(node, y);
    const Value bias =
        as_float(node.input(8)) * (as_float(node.input(1)) * as_float(node.input(4)));
    return encoded_output(node, y + along_axis(bias, 1, y.rank()));
  }
  Value sums =
      convolve(node, centered(node, 0, 2, Along::columns), centered(node, 3, 5, Along::filters));
  if (node.has_input(8)) sums = sums + along_axis(node.input(8), 1, sums.rank());
  return requantized(node, sums, reshape(node.input(1), {}),
                     aligned(node.input(4), Along::filters, sums.rank() - 1));
}

// ONNX Runtime's quantizer writes the operators below. Each tensor is followed by its scale and
// its zero point, which may be absent.

Value single(const OnnxNode& node, size_t index) {
  const Value given = node.input(index);
  if (product(given.shape()) != 1)
    fail("input {} is {}, but must be one value", index, to_string(given.shape()));
  return reshape(given, {});
}

Value real_input(const OnnxNode& node, size_t index) {
  if (node.has_input(index + 2)) single(node, index + 2);
  single(node, index + 1);
  const bool is_integer = !is_narrow(node.input(index).dtype());
  if (const auto values = is_integer ? decoded(node, index, Along::columns) : std::nullopt)
    return *values;
  return as_float(centered(node, index, index + 2, Along::columns)) *
         as_float(single(node, index + 1));
}

/// Without a zero point, the result has the type `usual`.
Value quantized_output(const OnnxNode& node, Value y, size_t scale_index, DType usual) {
  std::optional<Value> zero_point;
  if (node.has_input(scale_index + 1)) zero_point = single(node, scale_index + 1);
  return encoded(y, single(node, scale_index), zero_point,
                 zero_point ? zero_point->dtype() : usual);
}

Importer quantized_binary(Fn fn) {
  return [fn](const OnnxNode& node) {
    accept_only(node, {}, 8);
    return quantized_output(node, map(fn, {real_input(node, 0), real_input(node, 3)}), 6,
                            node.input(0).dtype());
  };
}

Value quantized_unary(const OnnxNode& node, std::string_view op) {
  const bool last = node.flag("channels_last");
  Value x = real_input(node, 0);
  if (last && x.rank() < 3)
    fail("its input has the shape {}, with no spatial axis", to_string(x.shape()));
  if (last) x = transpose(x, to_channels_first(x.rank()));
  Value y = apply_operator(op, {x}, node.proto().attributes);
  if (last) y = transpose(y, to_channels_last(y.rank()));
  return quantized_output(node, y, 3, node.input(0).dtype());
}

Value quantized_sigmoid(const OnnxNode& node) {
  accept_only(node, {}, 5);
  return quantized_unary(node, "Sigmoid");
}

Value quantized_leaky_relu(const OnnxNode& node) {
  accept_only(node, {"alpha"}, 5);
  return quantized_unary(node, "LeakyRelu");
}

Value quantized_pool(const OnnxNode& node) {
  accept_only(node,
              {"auto_pad", "ceil_mode", "channels_last", "count_include_pad", "kernel_shape",
               "pads", "strides"},
              5);
  return quantized_unary(node, "AveragePool");
}

Value quantized_global_pool(const OnnxNode& node) {
  accept_only(node, {"channels_last"}, 5);
  return quantized_unary(node, "GlobalAveragePool");
}

Value quantized_softmax(const OnnxNode& node) {
  accept_only(node, {"axis", "opset"}, 5);
  const Value x = real_input(node, 0);
  const bool flattens = node.attribute<int64_t>("opset") < 13;
  const int64_t axis = node.axis(flattens ? 1 : -1, x.rank());
  Dims rows = x.shape();
  if (flattens) {
    rows[axis] = product({rows.begin() + axis, rows.end()});
    rows.resize(axis + 1);
  }
  const Value y = node.builder().emit(ir::Softmax{axis}, {reshape(x, rows)});
  return quantized_output(node, reshape(y, x.shape()), 3, node.input(0).dtype());
}

Value quantized_concat(const OnnxNode& node) {
  accept_only(node, {"axis"}, node.input_count());
  const DType dtype = node.input(2).dtype();
  Values parts;
  for (size_t i = 2; i < node.input_count(); i += 3)
    parts.push_back(quantized_output(node, real_input(node, i), 0, dtype));
  return apply_operator("Concat", parts, node.proto().attributes);
}

Value quantized_where(const OnnxNode& node) {
  accept_only(node, {}, 9);
  const Value y = select(node.input(0), real_input(node, 1), real_input(node, 4));
  return quantized_output(node, y, 7, node.input(1).dtype());
}

Value quantized_gemm(const OnnxNode& node) {
  accept_only(node, {"alpha", "transA", "transB"}, 9);
  if (node.input(0).rank() != 2 || node.input(3).rank() != 2) fail("its operands must be matrices");
  if (node.has_input(2)) single(node, 2);
  const Along channels = node.flag("transB") ? Along::rows : Along::columns;
  const std::optional<Values> real = decoded_operands(node, Along::columns, channels);
  const Value a = real ? (*real)[0] : centered(node, 0, 2, Along::columns);
  const Value b = real ? (*real)[1] : centered(node, 3, 5, channels);
  Value y = matmul(node.flag("transA") ? swap_last_axes(a) : a,
                   node.flag("transB") ? swap_last_axes(b) : b);
  const Value scale = as_float(single(node, 1)) * as_float(node.input(4));
  if (node.has_input(6))
    y = y + broadcast(real ? as_float(node.input(6)) * scale : node.input(6), y.shape());
  y = real ? y * node.real("alpha", 1)
           : as_float(y) * broadcast(scale * node.real("alpha", 1), y.shape());
  return node.has_input(7) ? quantized_output(node, y, 7, node.input(0).dtype()) : y;
}

}  // namespace

OperatorTable quantization_operators() {
  return {
      {"ConvInteger", integer_conv},
      {"DequantizeLinear", dequantize},
      {"DynamicQuantizeLinear", quantize_dynamically},
      {"MatMulInteger", integer_matmul},
      {"QLinearConv", quantized_conv},
      {"QLinearMatMul", quantized_matmul},
      {"QuantizeLinear", quantize},
      {"com.microsoft.MatMulNBits", multiply_by_bits},
      {"com.microsoft.QGemm", quantized_gemm},
      {"com.microsoft.QLinearAdd", quantized_binary(Fn::add)},
      {"com.microsoft.QLinearAveragePool", quantized_pool},
      {"com.microsoft.QLinearConcat", quantized_concat},
      {"com.microsoft.QLinearGlobalAveragePool", quantized_global_pool},
      {"com.microsoft.QLinearLeakyRelu", quantized_leaky_relu},
      {"com.microsoft.QLinearMul", quantized_binary(Fn::mul)},
      {"com.microsoft.QLinearSigmoid", quantized_sigmoid},
      {"com.microsoft.QLinearSoftmax", quantized_softmax},
      {"com.microsoft.QLinearWhere", quantized_where},
  };
}

}  // namespace burnish::ops
