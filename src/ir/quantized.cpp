#include "ir/quantized.h"

#include <algorithm>

#include "core/bands.h"
#include "core/narrow.h"
#include "core/saturate.h"
#include "core/tensor.h"
#include "ir/origin.h"

namespace burnish::ir {
namespace {

/// The scales and zero points of each line of a tensor, which is a run along its last axis.
class Lines {
 public:
  Lines(const std::vector<Tensor>& operands, int64_t axis, int64_t block)
      : shape_(operands[0].shape()), axis_(axis), block_(block), scale_(operands[1]) {
    if (shape_.empty()) {
      shape_ = {1};
      scale_ = scale_.reshaped(shape_);
    }
    zero_ = operands.size() > 2 ? operands[2].converted(DType::float32)
                                : filled(DType::float32, scale_.shape(), {});
    strides_ = dense_strides(scale_.shape());
    for (size_t i = 0; i < shape_.size(); ++i) strides_[i] *= scale_.shape()[i] == 1 ? 0 : 1;
  }

  int64_t length() const { return shape_.back(); }

  /// Calls `work(first element, room for a line, scales, zero points)`, on several threads.
  template <class Work>
  void for_each(const Work& work) const {
    if (element_count(shape_) == 0) return;
    for_each_band(element_count(shape_) / length(), length(), [&](int64_t first, int64_t count) {
      std::vector<float> room(3 * length());
      float* scales = room.data() + length();
      float* zeros = scales + length();
      int64_t held = -1;
      for (int64_t line = first; line < first + count; ++line) {
        if (const int64_t start = start_of(line); std::exchange(held, start) != start) {
          spread(scale_.data<float>() + start, scales);
          spread(zero_.data<float>() + start, zeros);
        }
        work(line * length(), room.data(), scales, zeros);
      }
    });
  }

 private:
  int64_t block_on(int64_t axis) const { return axis == axis_ ? block_ : 1; }

  int64_t start_of(int64_t line) const {
    int64_t start = 0;
    for (int64_t i = std::ssize(shape_) - 1; i-- > 0; line /= shape_[i])
      start += line % shape_[i] / block_on(i) * strides_[i];
    return start;
  }

  void spread(const float* given, float* line) const {
    const int64_t run = strides_.back() == 0 ? length() : block_on(std::ssize(shape_) - 1);
    for (int64_t at = 0; at < length(); at += run)
      std::fill_n(line + at, std::min(run, length() - at), *given++);
  }

  Shape shape_;
  int64_t axis_;
  int64_t block_;
  Tensor scale_;
  Tensor zero_;
  Shape strides_;
};

void widen_line(const Tensor& x, int64_t first, int64_t count, float* line) {
  convert_elements(x.dtype(), x.data<char>() + first * size_of(x.dtype()), DType::float32, line,
                   count);
}

template <class NodeOf>
std::optional<CodedWeight> find_coded(const Node& node, const NodeOf& node_of) {
  if (!node.is<Dequantize>()) return std::nullopt;
  std::vector<WeightRef> weights(3);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Node& operand = node_of(node.inputs[i]);
    if (!operand.is<Constant>()) return std::nullopt;
    weights[i] = operand.as<Constant>()->weight;
  }
  return CodedWeight{*node.as<Dequantize>(), weights[0], weights[1], weights[2]};
}

std::optional<Value> transposed_codes(const Transpose& op, Value x) {
  if (!coded_weight(x)) return std::nullopt;
  Dequantize moved = *x.node().as<Dequantize>();
  if (moved.block > 1) moved.axis = std::ranges::find(op.perm, moved.axis) - op.perm.begin();
  Values operands;
  for (size_t i = 0; i < x.node().inputs.size(); ++i)
    operands.push_back(x.builder->emit(op, {x.operand(i)}));
  return x.builder->emit(moved, operands);
}

std::optional<Value> joined_codes(const Concat& op, const Values& parts) {
  const std::optional<CodedWeight> first = coded_weight(parts[0]);
  if (!first || (first->op.block > 1 && first->op.axis == op.axis)) return std::nullopt;
  Shape layout = first->scale->shape;
  std::vector<std::vector<WeightRef>> pieces(first->operands().size());
  for (const Value part : parts) {
    const std::optional<CodedWeight> weight = coded_weight(part);
    if (!weight) return std::nullopt;
    layout[op.axis] = weight->scale->shape[op.axis];
    const std::vector<WeightRef> own = weight->operands();
    if (own.size() != pieces.size() || weight->codes->dtype != first->codes->dtype ||
        weight->op.block != first->op.block || weight->op.axis != first->op.axis ||
        weight->scale->shape != layout) {
      return std::nullopt;
    }
    layout[op.axis] = weight->codes->shape[op.axis];
    pieces[0].push_back(own[0]);
    for (size_t i = 1; i < own.size(); ++i)
      pieces[i].push_back(folded_weight(Broadcast{to_dims(layout)}, {own[i]}));
  }
  Builder& builder = *parts[0].builder;
  Values operands;
  for (const auto& each : pieces) operands.push_back(builder.constant(folded_weight(op, each)));
  return builder.emit(first->op, operands);
}

}  // namespace

Tensor quantize(const Quantize& op, const std::vector<Tensor>& operands) {
  Tensor codes(op.dtype, operands[0].shape());
  const Lines lines(operands, op.axis, op.block);
  const int64_t length = lines.length();
  const bool rounds = !is_narrow_float(op.dtype);
  const bool shifts = operands.size() > 2;
  lines.for_each([&](int64_t first, float* line, const float* scales, const float* zeros) {
    widen_line(operands[0], first, length, line);
    for (int64_t i = 0; i < length; ++i) {
      const float ratio = line[i] / scales[i];
      line[i] = shifts ? (rounds ? round_small(ratio) : ratio) + zeros[i] : ratio;
    }
    saturate_elements(line, op.dtype, codes.data<char>() + first, length);
  });
  return codes;
}

Tensor dequantize(const Dequantize& op, const std::vector<Tensor>& operands) {
  Tensor result(op.dtype, operands[0].shape());
  const Lines lines(operands, op.axis, op.block);
  const int64_t length = lines.length();
  // Narrow types are decoded through a table, which is made once for the whole.
  const DType given = operands[0].dtype();
  const Tensor codes = operands[0].converted(is_narrow_float(given) ? DType::float32
                                             : is_narrow(given)     ? DType::int8
                                                                    : given);
  lines.for_each([&](int64_t first, float* line, const float* scales, const float* zeros) {
    widen_line(codes, first, length, line);
    for (int64_t i = 0; i < length; ++i) line[i] = (line[i] - zeros[i]) * scales[i];
    convert_elements(DType::float32, line, op.dtype,
                     result.data<char>() + first * size_of(op.dtype), length);
  });
  return result;
}

std::vector<WeightRef> CodedWeight::operands() const {
  return zero ? std::vector{codes, scale, zero} : std::vector{codes, scale};
}

Value CodedWeight::emit(Builder& builder) const {
  Values values;
  for (const WeightRef& weight : operands()) values.push_back(builder.constant(weight));
  return builder.emit(op, values);
}

bool CodedWeight::is_scaled_along(int64_t axis) const {
  const int64_t count = element_count(scale->shape);
  return count == 1 || (count == scale->shape[axis] && count == codes->shape[axis]);
}

std::optional<CodedWeight> coded_weight(const Graph& graph, const Node& node) {
  return find_coded(node, [&](NodeId id) -> const Node& { return graph[id]; });
}

std::optional<CodedWeight> coded_weight(Value value) {
  return find_coded(value.node(),
                    [&](NodeId id) -> const Node& { return value.builder->node(id); });
}

std::optional<Value> simplify_coded(const Op& op, const Values& operands) {
  if (operands.empty() || !operands[0].node().is<Dequantize>()) return std::nullopt;
  const Value x = operands[0];
  if (const auto* transpose = std::get_if<Transpose>(&op)) return transposed_codes(*transpose, x);
  if (const auto* concat = std::get_if<Concat>(&op)) return joined_codes(*concat, operands);
  const auto* map = std::get_if<Map>(&op);
  if (map == nullptr || map->fn != Fn::cast || x.dtype() != DType::float32 || !is_half(map->dtype))
    return std::nullopt;
  return retyped(x, map->dtype);
}

Value retyped(Value dequantized, DType dtype) {
  Dequantize op = *dequantized.node().as<Dequantize>();
  op.dtype = dtype;
  Values operands;
  for (const NodeId id : dequantized.node().inputs) operands.push_back({dequantized.builder, id});
  return dequantized.builder->emit(op, operands);
}

}  // namespace burnish::ir
