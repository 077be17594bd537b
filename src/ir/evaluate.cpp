#include "ir/evaluate.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/quantized.h"

namespace burnish::ir {
namespace {

template <class Body>
void for_each_position(const Shape& shape, const Body& body) {
  if (element_count(shape) == 0) return;
  Shape at(shape.size(), 0);
  int64_t flat = 0;
  do {
    body(at, flat++);
  } while (advance(at, shape));
}

int64_t dot(const Shape& position, const Shape& strides) {
  return std::inner_product(position.begin(), position.end(), strides.begin(), int64_t{0});
}

/// Dense strides, with 0 on the axes of size 1.
Shape broadcast_strides(const Shape& shape) {
  Shape strides = dense_strides(shape);
  for (size_t i = 0; i < shape.size(); ++i) strides[i] *= shape[i] == 1 ? 0 : 1;
  return strides;
}

double real(const Tensor& tensor, int64_t index) { return element(tensor, index).real; }

Tensor expanded(const Tensor& x, const Shape& shape) {
  return dense_copy(strided_view(x, shape, broadcast_strides(x.shape())));
}

/// Folding scales whole weight tensors, so this is a plain loop. One operation in float32 gives
/// the same bits as in double, rounded to float32.
template <class T>
Tensor arithmetic(Fn fn, DType dtype, const Shape& shape, const std::vector<Tensor>& x) {
  const Tensor left = x[0].converted(dtype);
  const Tensor a = left.shape() == shape ? left : expanded(left, shape);
  Tensor b = expanded(x[1].converted(dtype), shape);
  const auto combine = [&](auto operation) {
    std::transform(a.data<T>(), a.data<T>() + a.size(), b.data<T>(), b.data<T>(), operation);
  };
  if (fn == Fn::add) combine(std::plus{});
  if (fn == Fn::sub) combine(std::minus{});
  if (fn == Fn::mul) combine(std::multiplies{});
  return b;
}

Tensor map(Fn fn, DType dtype, const Shape& shape, const std::vector<Tensor>& operands) {
  if (fn == Fn::cast) return operands[0].converted(dtype);
  if (fn == Fn::bit_cast && dtype != DType::boolean) {
    return {dtype, shape, operands[0].data(), std::make_shared<Tensor>(operands[0])};
  }
  if (fn == Fn::add || fn == Fn::sub || fn == Fn::mul) {
    if (dtype == DType::int32) return arithmetic<std::uint32_t>(fn, dtype, shape, operands);
    if (compute_type(dtype) == DType::float32) {
      return arithmetic<float>(fn, DType::float32, shape, operands).converted(dtype);
    }
  }
  Tensor result(dtype, shape);
  std::vector<Shape> strides;
  for (const Tensor& operand : operands) strides.push_back(broadcast_strides(operand.shape()));
  for_each_position(shape, [&](const Shape& at, int64_t flat) {
    std::array<Scalar, 3> values{};
    for (size_t i = 0; i < operands.size(); ++i) {
      values.at(i) =
          element(operands[i], operands[i].size() == result.size() ? flat : dot(at, strides[i]));
    }
    write_scalar(dtype, result.data(), flat, apply(fn, operands.back().dtype(), dtype, values));
  });
  return result;
}

Tensor map(Fn fn, const std::vector<Tensor>& operands) {
  return map(fn, operands[0].dtype(), operands[0].shape(), operands);
}

Scalar finish(Reduction kind, DType dtype, Scalar total, int64_t count) {
  if (kind != Reduction::mean || count == 0) return total;
  return apply(Fn::div, dtype, dtype, {total, {static_cast<double>(count), count}});
}

Tensor reduce(Reduction kind, const Shape& axes, const Tensor& x) {
  Shape shape = x.shape();
  int64_t count = 1;
  for (const int64_t axis : axes) count *= std::exchange(shape[axis], 1);
  Tensor result(x.dtype(), shape);
  std::vector<Scalar> totals(result.size(), identity(kind, x.dtype()));
  const Shape strides = broadcast_strides(shape);
  for_each_position(x.shape(), [&](const Shape& at, int64_t flat) {
    Scalar& total = totals[dot(at, strides)];
    total = apply(combiner(kind), x.dtype(), x.dtype(), {total, element(x, flat)});
  });
  for (int64_t i = 0; i < result.size(); ++i) {
    write_scalar(x.dtype(), result.data(), i, finish(kind, x.dtype(), totals[i], count));
  }
  return result;
}

Tensor softmax(const Tensor& x, int64_t axis) {
  const Tensor powers = map(Fn::exp, {map(Fn::sub, {x, reduce(Reduction::max, {axis}, x)})});
  return map(Fn::div, {powers, reduce(Reduction::sum, {axis}, powers)});
}

/// In float32, as a threshold that equals the ratio must not suppress.
float intersection_over_union(const float* a, const float* b) {
  float shared = 1;
  for (const int axis : {0, 1}) {
    const float side = std::min(a[axis + 2], b[axis + 2]) - std::max(a[axis], b[axis]);
    if (!(side > 0)) return std::numeric_limits<float>::quiet_NaN();
    shared *= side;
  }
  const auto area = [](const float* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  return shared / (area(a) + area(b) - shared);
}

/// Narrow types have no arithmetic of their own.
Tensor computable(const Tensor& x) {
  if (!is_narrow(x.dtype())) return x;
  return x.converted(is_narrow_float(x.dtype()) ? DType::float32 : DType::int32);
}

class Evaluator {
 public:
  Evaluator(const Type& type, const std::vector<Tensor>& operands, const Sizes& sizes)
      : dtype_(type.dtype), shape_(evaluate(type.shape, sizes)), in_(operands), sizes_(sizes) {}

  Tensor operator()(const Input& /*op*/) const { return in_[0]; }
  Tensor operator()(const Stage& /*op*/) const { return in_[0]; }
  Tensor operator()(const Constant& op) const { return op.weight->load(); }
  Tensor operator()(const Iota& /*op*/) const {
    return generate([](const Shape& at) { return Scalar{.integer = at[0]}; });
  }
  Tensor operator()(const DimValue& op) const {
    return integer_tensor(shape_, evaluate(op.values, sizes_)).converted(dtype_);
  }
  Tensor operator()(const Map& op) const { return map(op.fn, dtype_, shape_, in_); }
  Tensor operator()(const Reshape& /*op*/) const { return in_[0].reshaped(shape_); }
  Tensor operator()(const Reduce& op) const { return reduce(op.kind, op.axes, in_[0]); }
  Tensor operator()(const Broadcast& /*op*/) const { return expanded(in_[0], shape_); }
  Tensor operator()(const Quantize& op) const { return quantize(op, in_); }
  Tensor operator()(const Dequantize& op) const { return dequantize(op, in_); }

  Tensor operator()(const Transpose& op) const {
    const Shape dense = dense_strides(in_[0].shape());
    Shape strides;
    for (const int64_t axis : op.perm) strides.push_back(dense[axis]);
    return dense_copy(strided_view(in_[0], shape_, strides));
  }

  Tensor operator()(const Slice& op) const {
    Shape strides = dense_strides(in_[0].shape());
    const int64_t offset = dot(evaluate(op.start, sizes_), strides);
    for (size_t i = 0; i < strides.size(); ++i) strides[i] *= op.step[i];
    return dense_copy(strided_view(in_[0], shape_, strides, offset));
  }

  Tensor operator()(const Pad& op) const {
    Tensor result = filled(dtype_, shape_, element(in_[1], 0));
    Shape kept = in_[0].shape();
    Shape from = evaluate(op.before, sizes_);
    Shape to = from;
    for (size_t i = 0; i < kept.size(); ++i) {
      from[i] = std::max<int64_t>(-from[i], 0);
      to[i] = std::max<int64_t>(to[i], 0);
      kept[i] = std::max<int64_t>(std::min(kept[i] - from[i], shape_[i] - to[i]), 0);
    }
    const Shape source = dense_strides(in_[0].shape());
    const Shape target = dense_strides(shape_);
    copy_elements(strided_view(in_[0], kept, source, dot(from, source)),
                  strided_view(result, kept, target, dot(to, target)));
    return result;
  }

  Tensor operator()(const Window& op) const {
    const Shape before = evaluate(op.sliding.before, sizes_);
    return generate([&](const Shape& at) {
      const auto middle = at.end() - std::ssize(before);
      const int64_t found = tap(op.sliding, before, {at.begin(), middle}, {middle, at.end()});
      return found < 0 ? element(in_[1], 0) : element(in_[0], found);
    });
  }

  Tensor operator()(const Concat& op) const {
    Tensor result(dtype_, shape_);
    const Shape strides = dense_strides(shape_);
    int64_t offset = 0;
    for (const Tensor& part : in_) {
      copy_elements(part.view(), strided_view(result, part.shape(), strides, offset));
      offset += part.shape()[op.axis] * strides[op.axis];
    }
    return result;
  }

  Tensor operator()(const Gather& op) const {
    if (in_[0].size() == 0) return filled(dtype_, shape_, {});
    Tensor result(dtype_, shape_);
    const Shape& data = in_[0].shape();
    const auto picked = data.begin() + op.axis;
    const int64_t outer = element_count({data.begin(), picked});
    const size_t run = element_count({picked + std::ssize(in_) - 1, data.end()}) * size_of(dtype_);
    for_each_position({outer, in_[1].size()}, [&](const Shape& at, int64_t flat) {
      int64_t row = at[0];
      for (size_t i = 1; i < in_.size(); ++i) {
        const int64_t extent = data[op.axis + i - 1];
        const int64_t index = element(in_[i], at[1]).integer;
        row = row * extent + std::clamp<int64_t>(index < 0 ? index + extent : index, 0, extent - 1);
      }
      std::memcpy(result.data<char>() + flat * run, in_[0].data<char>() + row * run, run);
    });
    return result;
  }

  Tensor operator()(const Scatter& op) const {
    const Tensor data = computable(in_[0]);
    const Tensor updates = computable(in_.back());
    const DType dtype = data.dtype();
    const int64_t count = std::ssize(in_) - 2;
    const int64_t outer = element_count({shape_.begin(), shape_.begin() + op.axis});
    const int64_t inner = element_count({shape_.begin() + op.axis + count, shape_.end()});
    std::vector<Scalar> values(data.size());
    for (int64_t i = 0; i < data.size(); ++i) values[i] = element(data, i);
    for_each_position({outer, in_[1].size(), inner}, [&](const Shape& at, int64_t flat) {
      int64_t row = at[0];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t extent = shape_[op.axis + i];
        const int64_t index = element(in_[i + 1], at[1]).integer;
        if (index < -extent || index >= extent) return;
        row = row * extent + (index < 0 ? index + extent : index);
      }
      Scalar& value = values[row * inner + at[2]];
      const Scalar update = element(updates, flat);
      value = op.combine ? apply(combiner(op.kind), dtype, dtype, {value, update}) : update;
    });
    const Tensor result(dtype, shape_);
    for (int64_t i = 0; i < data.size(); ++i) write_scalar(dtype, result.data(), i, values[i]);
    return result.converted(dtype_);
  }

  Tensor operator()(const Cumulate& op) const {
    const Tensor x = computable(in_[0]);
    const Tensor result(x.dtype(), shape_);
    std::vector<Scalar> totals(element_count({shape_.begin() + op.axis + 1, shape_.end()}));
    for_each_position(shape_, [&](const Shape& at, int64_t flat) {
      Scalar& total = totals[flat % totals.size()];
      const Scalar next = element(x, flat);
      total =
          at[op.axis] == 0 ? next : apply(combiner(op.kind), x.dtype(), x.dtype(), {total, next});
      write_scalar(x.dtype(), result.data(), flat, total);
    });
    return result.converted(dtype_);
  }

  Tensor operator()(const TopK& op) const {
    const Tensor x = computable(in_[0]);
    const int64_t length = x.shape().back();
    const int64_t count = shape_.back();
    if (count > length)
      fail("top_k is asked for {} of {} elements; use a smaller K", count, length);
    const auto below = [&](const Scalar& a, const Scalar& b) {
      if (is_float(x.dtype()) && std::isnan(b.real)) return !std::isnan(a.real);
      return apply(Fn::less, x.dtype(), DType::boolean, {a, b}).integer != 0;
    };
    Tensor result(dtype_, shape_);
    for (int64_t row = 0; row * count < result.size(); ++row) {
      std::multimap<Scalar, int64_t, std::function<bool(const Scalar&, const Scalar&)>> ranked(
          [&](const Scalar& a, const Scalar& b) { return op.largest ? below(b, a) : below(a, b); });
      for (int64_t i = 0; i < length; ++i) ranked.emplace(element(x, row * length + i), i);
      auto next = ranked.begin();
      std::generate_n(result.data<int64_t>() + row * count, count,
                      [&] { return (next++)->second; });
    }
    return result;
  }

  Tensor operator()(const Suppress& /*op*/) const {
    const auto threshold = static_cast<float>(real(in_[2], 0));
    Tensor result(dtype_, shape_);
    std::vector<const float*> kept;
    for_each_position(shape_, [&](const Shape& at, int64_t flat) {
      if (at[1] == 0) kept.clear();
      const float* box = in_[0].data<float>() + 4 * flat;
      const auto hides = [&](const float* other) {
        return intersection_over_union(other, box) > threshold;
      };
      const bool marked = element(in_[1], flat).integer != 0 &&
                          std::ssize(kept) < element(in_[3], 0).integer &&
                          std::ranges::none_of(kept, hides);
      if (marked) kept.push_back(box);
      result.data<bool>()[flat] = marked;
    });
    return result;
  }

  Tensor operator()(const MatMul& op) const {
    if (op.codes) return on_decoded(op);
    const Shape& b_shape = in_[1].shape();
    const int64_t depth = in_[0].shape().back();
    const int64_t columns = shape_.back();
    const int64_t rows = shape_[shape_.size() - 2];
    Tensor result(dtype_, shape_);
    for (int64_t flat = 0; flat < result.size(); ++flat) {
      const int64_t row = flat / columns;
      const int64_t matrix = b_shape.size() == 2 ? 0 : row / rows;
      Scalar sum;
      for (int64_t k = 0; k < depth; ++k) {
        const Scalar a = element(in_[0], row * depth + k);
        const Scalar b = element(in_[1], (matrix * depth + k) * columns + flat % columns);
        sum = apply(Fn::add, dtype_, dtype_, {sum, apply(Fn::mul, dtype_, dtype_, {a, b})});
      }
      write_scalar(dtype_, result.data(), flat, sum);
    }
    return result;
  }

  Tensor operator()(const Conv& op) const {
    if (op.codes) return on_decoded(op);
    const Shape before = evaluate(op.sliding.before, sizes_);
    const int64_t channels = in_[1].shape()[1];
    const int64_t taps = element_count(op.sliding.size);
    const int64_t plane = dense_strides(in_[0].shape())[1];
    return generate([&](Shape at) {
      const int64_t filter = at[1];
      at[1] = filter / (shape_[1] / op.groups) * channels;
      Scalar sum;
      for_each_position(op.sliding.size, [&](const Shape& offset, int64_t t) {
        const int64_t found = tap(op.sliding, before, at, offset);
        for (int64_t c = 0; found >= 0 && c < channels; ++c) {
          const Scalar x = element(in_[0], found + c * plane);
          const Scalar w = element(in_[1], (filter * channels + c) * taps + t);
          sum.real += x.real * w.real;
          sum.integer = static_cast<std::int32_t>(sum.integer + x.integer * w.integer);
        }
      });
      return sum;
    });
  }

  Tensor operator()(const Attention& op) const {
    const Shape& k = in_[1].shape();
    const auto key_row = [&](const Shape& at, int64_t key) {
      return (at[0] * k[1] + at[1] / (shape_[1] / k[1])) * k[2] + key;
    };
    Tensor scores(DType::float64, {shape_[0], shape_[1], shape_[2], k[2]});
    for_each_position(scores.shape(), [&](const Shape& at, int64_t flat) {
      double sum = 0;
      for (int64_t d = 0; d < k[3]; ++d) {
        sum += real(in_[0], flat / k[2] * k[3] + d) * real(in_[1], key_row(at, at[3]) * k[3] + d);
      }
      scores.data<double>()[flat] = sum * op.scale;
    });
    if (in_.size() == (op.key_counts ? 5 : 4)) scores = map(Fn::add, {scores, in_[3]});
    const auto count_of = [&](const Shape& at) {
      if (!op.key_counts) return k[2];
      const Shape& shape = in_.back().shape();
      const int64_t place = at[0] % shape[0] * shape[1] + at[2] % shape[1];
      return std::min(element(in_.back(), place).integer, k[2]);
    };
    for_each_position(scores.shape(), [&](const Shape& at, int64_t flat) {
      if (at[3] >= count_of(at)) scores.data<double>()[flat] = -INFINITY;
    });
    const Tensor weights = softmax(scores, 3);
    return generate([&](const Shape& at) {
      const int64_t row = (at[0] * shape_[1] + at[1]) * shape_[2] + at[2];
      double sum = 0;
      for (int64_t key = 0, count = count_of(at); key < count; ++key) {
        const double weight = real(weights, row * k[2] + key);
        if (op.zero_masked_rows && std::isnan(weight)) continue;
        sum += weight * real(in_[2], key_row(at, key) * shape_[3] + at[3]);
      }
      return Scalar{.real = sum};
    });
  }

  Tensor operator()(const Softmax& op) const {
    return softmax(in_[0].converted(DType::float64), op.axis).converted(dtype_);
  }

  Tensor operator()(const Norm& op) const {
    Tensor x = in_[0].converted(DType::float64);
    if (op.center) x = map(Fn::sub, {x, reduce(Reduction::mean, op.axes, x)});
    const Tensor variance = reduce(Reduction::mean, op.axes, map(Fn::mul, {x, x}));
    const Tensor epsilon = filled(DType::float64, variance.shape(), {.real = op.epsilon});
    return map(Fn::div, {x, map(Fn::sqrt, {map(Fn::add, {variance, epsilon})})}).converted(dtype_);
  }

  Tensor operator()(const Pool& op) const {
    const Shape before = evaluate(op.sliding.before, sizes_);
    return generate([&](const Shape& at) {
      Scalar total = identity(op.kind, dtype_);
      int64_t count = 0;
      for_each_position(op.sliding.size, [&](const Shape& offset, int64_t) {
        const int64_t found = tap(op.sliding, before, at, offset);
        if (found < 0) return;
        total = apply(combiner(op.kind), dtype_, dtype_, {total, element(in_[0], found)});
        ++count;
      });
      return finish(op.kind, dtype_, total, count);
    });
  }

  template <class Control>
  Tensor operator()(const Control& /*op*/) const {
    fail<UnsupportedError>("{} has no value outside a run", Control::kName);
  }

 private:
  template <class Product>
  Tensor on_decoded(Product op) const {
    op.codes = false;
    const std::vector values{in_[0].converted(DType::float32), in_[1].converted(DType::float32)};
    return evaluate(op, {dtype_, to_dims(shape_)}, values, sizes_);
  }

  template <class Element>
  Tensor generate(const Element& element_at) const {
    Tensor result(dtype_, shape_);
    for_each_position(shape_, [&](const Shape& at, int64_t flat) {
      write_scalar(dtype_, result.data(), flat, element_at(at));
    });
    return result;
  }

  /// The flat index of the first operand under a window at `at`, or -1 in the padding.
  int64_t tap(const Sliding& sliding, const Shape& before, const Shape& at,
              const Shape& offset) const {
    const Shape& shape = in_[0].shape();
    const size_t lead = shape.size() - sliding.rank();
    int64_t flat = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      int64_t index = at[axis];
      if (axis >= lead) {
        const size_t i = axis - lead;
        index = index * sliding.step[i] + offset[i] * sliding.dilation[i] - before[i];
        if (index < 0 || index >= shape[axis]) return -1;
      }
      flat = flat * shape[axis] + index;
    }
    return flat;
  }

  DType dtype_;
  Shape shape_;
  const std::vector<Tensor>& in_;
  const Sizes& sizes_;
};

}  // namespace

Tensor evaluate(const Op& op, const Type& type, const std::vector<Tensor>& operands,
                const Sizes& sizes) {
  return std::visit(Evaluator(type, operands, sizes), op);
}

std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs) {
  std::vector<Tensor> values(graph.nodes.size());
  Sizes sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const NodeId id = graph.inputs[i].node;
    values[id] = inputs[i];
    for (size_t axis = 0; axis < inputs[i].shape().size(); ++axis) {
      const Dim size = graph[id].type.shape[axis];
      if (!size.is_constant()) sizes[size.name()] = inputs[i].shape()[axis];
    }
  }
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph[id].is<Input>()) continue;
    std::vector<Tensor> operands;
    for (const NodeId operand : graph[id].inputs) operands.push_back(values[operand]);
    if (const auto* read = graph[id].as<ReadSize>()) {
      sizes[read->symbol.name()] = element(operands[0], 0).integer;
      continue;
    }
    values[id] = evaluate(graph[id].op, graph[id].type, operands, sizes);
  }
  std::vector<Tensor> outputs;
  for (const Port& output : graph.outputs) outputs.push_back(values[output.node]);
  return outputs;
}

}  // namespace burnish::ir
