#include "kernel/coded_products.h"

#include <algorithm>
#include <numeric>

#include "core/narrow.h"
#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/origin.h"
#include "kernel/packed_weights.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Value;
using ir::WeightRef;

/// int32 holds the sum of this many products of a uint8 and an int8.
constexpr int64_t kLongestSum = 65793;
/// With fewer channels most of each vector of codes would be padding.
constexpr int64_t kLeastChannels = 8;

/// The codes less their zero points, as int8 or float8_e4m3fn, or null if some do not fit.
WeightRef centered(const ir::CodedWeight& weight) {
  const WeightRef& codes = weight.codes;
  if (is_narrow_float(codes->dtype)) return weight.zero ? nullptr : codes;
  if (codes->dtype == DType::int8 && !weight.zero) return codes;
  ir::CodedWeight plain = weight;
  plain.op.dtype = DType::float32;
  plain.scale = ir::resident_weight(filled(DType::float32, weight.scale->shape, {.real = 1}));
  const WeightRef differences = ir::folded_weight(plain.op, plain.operands());
  const Tensor values = differences->load();
  const bool fits = std::all_of(values.data<float>(), values.data<float>() + values.size(),
                                [](float value) { return value >= -128 && value <= 127; });
  return fits ? ir::folded_weight(ir::Map{Fn::cast, DType::int8}, {differences}) : nullptr;
}

/// The sum of each output channel's int8 weights, which lie along `axis`.
WeightRef channel_sums(const WeightRef& codes, int64_t axis) {
  const WeightRef lines = axis == 0 ? codes : ir::transposed(codes, {1, 0});
  const int64_t count = lines->shape[0];
  return ir::derived_weight("channel sums", {lines}, DType::float32, {count}, [lines, count] {
    const Tensor given = lines->load();
    const int64_t length = given.size() / count;
    Tensor sums(DType::float32, {count});
    for (int64_t i = 0; i < count; ++i) {
      const auto* line = given.data<std::int8_t>() + i * length;
      sums.data<float>()[i] = static_cast<float>(std::accumulate(line, line + length, 0));
    }
    return sums;
  });
}

/// Kernels pad with code 0, so any other zero point has to be in memory.
Value with_padding(const CodedActivation& x, ir::Sliding& sliding) {
  if (x.zero == 0) return x.codes;
  ir::Pad pad{{0, 0}, {0, 0}};
  for (size_t i = 0; i < sliding.rank(); ++i) {
    pad.before.push_back(std::exchange(sliding.before[i], 0));
    pad.after.push_back(std::exchange(sliding.after[i], 0));
  }
  ir::Builder& builder = *x.codes.builder;
  return builder.emit(pad, {x.codes, builder.scalar(x.zero, x.codes.dtype())});
}

}  // namespace

Value as_parameter(Value constant) {
  return constant.node().is<ir::Constant>() && product(constant.shape()) == 1 ? stored(constant)
                                                                              : constant;
}

bool is_parameter(const ir::Graph& graph, const ir::Node& node) {
  return (node.is<ir::Stage>() ? graph.operand(node, 0) : node).is<ir::Constant>();
}

bool decodes(const ir::Graph& graph, const ir::Node& node) {
  const ir::Node* at = &node;
  for (const Fn fn : {Fn::mul, Fn::sub}) {
    if (at->is(fn) && is_parameter(graph, graph.operand(*at, 1))) at = &graph.operand(*at, 0);
  }
  return at->is(Fn::cast) && at->type.dtype == DType::float32 &&
         is_code(graph.operand(*at, 0).type.dtype);
}

std::optional<Value> multiply_codes(const ir::Node& layer, const CodedActivation& x,
                                    const ir::CodedWeight& weight, const Target& target) {
  const auto* conv = layer.as<ir::Conv>();
  const Shape& shape = weight.codes->shape;
  const int64_t weight_axis = conv != nullptr ? 0 : 1;
  const bool is_fp8 = x.codes.dtype() == DType::float8_e4m3fn;
  if (!(is_fp8 ? target.multiplies_fp8 : target.multiplies_int8) ||
      is_fp8 != is_narrow_float(weight.codes->dtype) || element_count(shape) == 0 ||
      (conv != nullptr ? shape[1] < kLeastChannels : shape.size() != 2) ||
      element_count(shape) / shape[weight_axis] > kLongestSum ||
      !weight.is_scaled_along(weight_axis)) {
    return std::nullopt;
  }
  const WeightRef codes = centered(weight);
  if (!codes) return std::nullopt;

  ir::Builder& builder = *x.codes.builder;
  const bool shifted = x.codes.dtype() == DType::uint8 && x.zero != 0;
  Value sums;
  if (conv != nullptr) {
    ir::Conv op{
        .sliding = conv->sliding, .groups = conv->groups, .codes = true, .shifted = shifted};
    const Value padded = with_padding(x, op.sliding);
    sums = builder.emit(op, {padded, builder.constant(codes)});
  } else {
    sums = builder.emit(ir::MatMul{.codes = true, .shifted = shifted},
                        {x.codes, builder.constant(codes)});
  }
  const auto by_channel = [&](const WeightRef& vector) {
    return along_axis(builder.constant(vector), conv != nullptr ? 1 : sums.rank() - 1, sums.rank());
  };
  const Value scale = by_channel(weight.scale) * x.scale;
  if (x.zero == 0) return map(Fn::mul, layer.type.dtype, {sums, as_parameter(scale)});
  const Value shift = by_channel(channel_sums(codes, weight_axis)) * -x.zero * scale;
  return map(Fn::add, layer.type.dtype, {sums * as_parameter(scale), shift});
}

std::optional<Value> multiply_packed(const ir::Node& layer, Value x, const ir::CodedWeight& weight,
                                     const Target& target) {
  // A GPU unpacks them for its tensor cores alone.
  const bool takes_type =
      is_half(layer.type.dtype) || (layer.type.dtype == DType::float32 && !target.vector_operands);
  if (!target.unpacks_weights || !layer.is<ir::MatMul>() || !takes_type) return std::nullopt;
  const std::optional<ir::PackedMatMul> op = plan_packing(weight);
  if (!op) return std::nullopt;
  ir::Builder& builder = *x.builder;
  ir::Values operands{x, builder.constant(pack_codes(weight))};
  if (op->group > 0) operands.push_back(builder.constant(pack_table(weight, op->group)));
  const Value sums = builder.emit(*op, operands);
  if (op->group > 0) return cast(sums, layer.type.dtype);
  const Value scale = with_rank(builder.constant(weight.scale), sums.rank());
  return map(Fn::mul, layer.type.dtype, {sums, as_parameter(scale)});
}

}  // namespace burnish::kernel
