#include "ops/coded.h"

#include <algorithm>

#include "core/bands.h"
#include "core/narrow.h"
#include "core/tensor.h"
#include "ir/origin.h"
#include "ops/compose.h"

namespace burnish::ops {
namespace {

std::optional<Values> operands_of(Value x, const Scaling& scaling, DType codes) {
  const auto is_constant = [](Value value) { return value.node().is<ir::Constant>(); };
  const auto& [scale, zero, axis, block] = scaling;
  if ((!is_code(codes) && codes != DType::int4 && codes != DType::uint4) || !is_constant(scale) ||
      scale.dtype() == DType::float64 || scale.rank() > x.rank() ||
      (zero && (!is_constant(*zero) || zero->dtype() != codes))) {
    return std::nullopt;
  }
  Values operands{x, with_rank(cast(scale, DType::float32), x.rank())};
  const Dims& layout = operands[1].shape();
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (layout[i] != 1 && layout[i] != ceil_div(x.shape()[i], Dim(i == axis ? block : 1)))
      return std::nullopt;
  }
  if (!zero) return operands;
  const Tensor points = constant_of(*zero).value().converted(DType::float32);
  if (std::none_of(points.data<float>(), points.data<float>() + points.size(),
                   [](float each) { return each != 0; }))
    return operands;
  if (zero->rank() > x.rank() ||
      (points.size() != 1 && with_rank(*zero, x.rank()).shape() != layout))
    return std::nullopt;
  const ir::WeightRef given = with_rank(*zero, x.rank()).node().as<ir::Constant>()->weight;
  operands.push_back(x.builder->constant(
      points.size() == 1 ? ir::kept(ir::folded_weight(ir::Broadcast{layout}, {given})) : given));
  return operands;
}

/// The first `length` fields of each of `rows` rows of bytes, lowest bits first.
Value unpacked(const OnnxNode& node, size_t index, int64_t rows, int64_t length, int64_t bits) {
  const Value given = node.input(index);
  const auto* constant = given.node().as<ir::Constant>();
  if (constant == nullptr)
    fail<UnsupportedError>("input {} is not a constant; store it in the model", index);
  const ir::WeightRef packed = constant->weight;
  const int64_t bytes = element_count(packed->shape);
  if (packed->dtype != DType::uint8 || bytes % rows != 0 || bytes / rows * 8 / bits < length) {
    fail("input {} is {}, but must be uint8, with {} rows of {} values of {} bits", index,
         to_string(given.node().type), rows, length, bits);
  }
  const DType dtype = bits == 8 ? DType::uint8 : DType::uint4;
  const auto recipe = [=] {
    const Tensor source = packed->load();
    Tensor codes(dtype, {rows, length});
    for_each_band(rows, length, [&](int64_t first, int64_t count) {
      for (int64_t row = first; row < first + count; ++row) {
        const std::uint8_t* from = source.data<std::uint8_t>() + row * (bytes / rows);
        std::uint8_t* to = codes.data<std::uint8_t>() + row * length;
        for (int64_t i = 0; i < length; ++i)
          to[i] = from[i * bits / 8] >> (i * bits % 8) & ((1U << bits) - 1);
      }
    });
    return codes;
  };
  return node.builder().constant(
      ir::derived_weight(fmt::format("{} x {} fields of {} bits", rows, length, bits), {packed},
                         dtype, {rows, length}, recipe));
}

}  // namespace

std::optional<Value> as_quantize(Value x, const Scaling& scaling, DType codes) {
  // ONNX divides in the scale's type.
  if (scaling.scale.dtype() != DType::float32 || compute_type(x.dtype()) != DType::float32)
    return std::nullopt;
  const std::optional<Values> operands = operands_of(x, scaling, codes);
  if (!operands) return std::nullopt;
  return x.builder->emit(ir::Quantize{codes, scaling.axis, scaling.block}, *operands);
}

std::optional<Value> as_dequantize(Value codes, const Scaling& scaling, DType dtype) {
  const std::optional<Values> operands = operands_of(codes, scaling, codes.dtype());
  if (!operands || compute_type(dtype) != DType::float32) return std::nullopt;
  return codes.builder->emit(ir::Dequantize{dtype, scaling.axis, scaling.block}, *operands);
}

Value multiply_by_bits(const OnnxNode& node) {
  accept_only(node, {"K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked"}, 6);
  refuse_flag(node, "weight_prepacked");
  const int64_t depth = node.attribute<int64_t>("K");
  const int64_t columns = node.attribute<int64_t>("N");
  const int64_t block = node.attribute<int64_t>("block_size");
  const int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8)
    fail<UnsupportedError>("it has {} bits; use 2, 4 or 8", bits);
  if (depth <= 0 || columns <= 0 || block <= 0) fail("its K, N and block_size must be positive");
  const Value a = node.input(0);
  const Value codes = unpacked(node, 1, columns, depth, bits);
  const int64_t blocks = ceil_div(Dim(depth), Dim(block)).value();
  const Value scale = reshape(node.input(2), {columns, blocks});
  Value zero = node.builder().scalar(static_cast<double>(1U << (bits - 1)), codes.dtype());
  if (node.has_input(3)) {
    zero = is_float(node.input(3).dtype()) ? reshape(node.input(3), {columns, blocks})
                                           : unpacked(node, 3, columns, blocks, bits);
  }
  std::optional<Value> weights;
  if (!node.has_input(4)) weights = as_dequantize(codes, {scale, zero, 1, block}, a.dtype());
  if (!weights) {
    const Value positions = iota(node.builder(), depth);
    const Value groups = node.has_input(4)
                             ? reshape(node.input(4), {depth})
                             : positions / literal(positions, static_cast<double>(block));
    const auto spread = [&](Value x) {
      x = cast(x, DType::float32);
      return x.rank() == 0 ? x : node.builder().emit(ir::Gather{1}, {x, groups});
    };
    weights = cast((cast(codes, DType::float32) - spread(zero)) * spread(scale), a.dtype());
  }
  const Value y = matmul(a, swap_last_axes(*weights));
  return node.has_input(5) ? y + broadcast(node.input(5), y.shape()) : y;
}

}  // namespace burnish::ops
