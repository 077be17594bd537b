// Type rules.
#include "ir/op.h"

#include <algorithm>

#include "core/fail.h"
#include "core/narrow.h"
#include "core/overloaded.h"
#include "core/tensor.h"

namespace burnish::ir {
namespace {

/// Whether it does more with its operands than to move or convert them.
bool computes(const Op& op) {
  return std::visit(Overloaded{[](const Map& map) {
                                 return map.fn != Fn::cast && map.fn != Fn::bit_cast &&
                                        map.fn != Fn::select;
                               },
                               [](const Scatter& scatter) { return scatter.combine; },
                               [](const MatMul& product) { return !product.codes; },
                               []<class T>(const T&) {
                                 return std::is_same_v<T, Reduce> || std::is_same_v<T, Cumulate> ||
                                        std::is_same_v<T, TopK> || std::is_same_v<T, Pool>;
                               }},
                    op);
}

class TypeRules {
 public:
  TypeRules(std::string_view name, const std::vector<Type>& operands)
      : name_(name), operands_(operands) {}

  Type operator()(const Input& op) const { return source(op.type); }
  Type operator()(const Constant& op) const {
    return source({op.weight->dtype, to_dims(op.weight->shape)});
  }
  Type operator()(const Iota& op) const { return source({DType::int64, {op.length}}); }
  Type operator()(const DimValue& op) const {
    require(!is_float(op.type.dtype) && product(op.type.shape) == std::ssize(op.values),
            "one integer per element");
    return source(op.type);
  }

  Type operator()(const Map& op) const {
    const FnInfo& function = info(op.fn);
    Dims shape = first(function.arity).shape;
    const DType last = operands_.back().dtype;
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Type& operand = operands_[i];
      require(operand.shape.size() == shape.size(), "operands of one rank");
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] == 1) shape[axis] = operand.shape[axis];
        require(operand.shape[axis] == 1 || operand.shape[axis] == shape[axis], "equal sizes");
      }
      const bool condition = op.fn == Fn::select && i == 0;
      require(condition ? operand.dtype == DType::boolean : alike(operand.dtype, last),
              condition ? "a boolean condition" : "operands of one type");
    }
    require(is_float(last) ? function.real != nullptr : function.integer != nullptr,
            is_float(last) ? "integer operands" : "float operands");
    require(op.fn != Fn::bit_cast || size_of(op.dtype) == size_of(last), "a type of equal width");
    if (op.fn == Fn::saturate) {
      require(alike(last, DType::float32) && is_code(op.dtype), "to make codes of a float32");
    } else if (op.fn != Fn::cast && op.fn != Fn::bit_cast) {
      require(alike(op.dtype, function.gives_boolean ? DType::boolean : last),
              "a result of the operands' type");
    }
    return {op.dtype, shape};
  }

  Type operator()(const Reshape& op) const {
    const Dim surplus = product(first(1).shape) - product(op.shape);
    require(surplus == 0 || !surplus.is_constant(),
            "as many elements as " + to_string(op.shape) + " has");
    return like_first(op.shape);
  }

  Type operator()(const Transpose& op) const {
    const Type& x = first(1);
    require(op.perm.size() == x.shape.size(), "a permutation of the axes");
    require_axes(op.perm);
    Dims shape;
    for (const int64_t axis : op.perm) shape.push_back(x.shape[axis]);
    return like_first(shape);
  }

  Type operator()(const Broadcast& op) const {
    const Dims& from = first(1).shape;
    require(op.shape.size() == from.size(), "a shape of the same rank");
    for (size_t i = 0; i < from.size(); ++i) {
      require(!from[i].is_constant() || !op.shape[i].is_constant() || from[i] == 1 ||
                  from[i] == op.shape[i],
              "sizes that are 1 or those of " + to_string(op.shape));
    }
    return like_first(op.shape);
  }

  Type operator()(const Slice& op) const {
    const Dims& from = first(1).shape;
    require(op.start.size() == from.size() && op.step.size() == from.size() &&
                op.shape.size() == from.size(),
            "a range for every axis");
    for (size_t i = 0; i < from.size(); ++i) {
      if (op.shape[i].range().low <= 0) continue;
      for (const Dim end : {op.start[i], op.start[i] + (op.shape[i] - 1) * op.step[i]}) {
        require(end.range().high >= 0 && (from[i] - end).range().high > 0, "a range inside it");
      }
    }
    return like_first(op.shape);
  }

  Type operator()(const Pad& op) const {
    Dims shape = padded().shape;
    require(op.before.size() == shape.size() && op.after.size() == shape.size(),
            "two amounts for every axis");
    for (size_t i = 0; i < shape.size(); ++i) shape[i] = shape[i] + op.before[i] + op.after[i];
    return like_first(shape);
  }

  Type operator()(const Window& op) const {
    Dims shape = slide(op.sliding, padded().shape);
    shape.insert(shape.end(), op.sliding.size.begin(), op.sliding.size.end());
    return like_first(shape);
  }

  Type operator()(const Concat& op) const {
    require(!operands_.empty(), "an operand");
    require_axes({op.axis});
    Dims shape = operands_[0].shape;
    Dim total = 0;
    for (const Type& operand : operands_) {
      require(operand.shape.size() == shape.size(), "operands of one rank");
      shape[op.axis] = operand.shape[op.axis];
      require(operand == like_first(shape), "operands that differ only along the axis");
      total = total + shape[op.axis];
    }
    shape[op.axis] = total;
    return like_first(shape);
  }

  Type operator()(const Reduce& op) const {
    Dims shape = first(1).shape;
    require_axes(op.axes);
    for (const int64_t axis : op.axes) shape[axis] = 1;
    return like_first(shape);
  }

  Type operator()(const Gather& op) const {
    const int64_t count = std::ssize(operands_) - 1;
    Type type = picked(op.axis, count);
    for (int64_t i = 0; i < count; ++i) {
      require(operands_[0].shape[op.axis + i] != 0 || product(operands_[1].shape).range().low <= 0,
              "data to pick from");
    }
    return type;
  }

  Type operator()(const Scatter& op) const {
    const Type updates = picked(op.axis, std::ssize(operands_) - 2);
    require(operands_.back() == updates, "updates of type " + to_string(updates));
    require(op.kind != Reduction::mean, "a reduction other than a mean");
    return operands_[0];
  }

  Type operator()(const Cumulate& op) const {
    const Type& x = first(1);
    require_axes({op.axis});
    require(op.kind != Reduction::mean, "a reduction other than a mean");
    return x;
  }

  Type operator()(const TopK& op) const {
    Dims shape = first(1).shape;
    require(!shape.empty() && (shape.back() - op.count).range().high >= 0,
            "a last axis of at least " + to_string(op.count));
    shape.back() = op.count;
    return {DType::int64, shape};
  }

  Type operator()(const Suppress& /*op*/) const {
    const Type& boxes = first(4);
    require(boxes.dtype == DType::float32 && boxes.rank() == 3 && boxes.shape[2] == 4 &&
                operands_[1] == Type{DType::boolean, {boxes.shape[0], boxes.shape[1]}} &&
                operands_[2] == Type{DType::float32} && operands_[3] == Type{DType::int64},
            "boxes, candidates, a threshold and a limit");
    return operands_[1];
  }

  Type operator()(const MatMul& op) const {
    Dims shape = first(2).shape;
    const Dims& b = operands_[1].shape;
    const DType dtype = product_type(op.codes);
    require(shape.size() >= 2 && (b.size() == 2 || b.size() == shape.size()) &&
                std::equal(b.begin(), b.end() - 2, shape.begin()) &&
                shape.back() == b[b.size() - 2],
            "[..., m, k] and [..., k, n]");
    shape.back() = b.back();
    return {dtype, shape};
  }

  Type operator()(const PackedMatMul& op) const {
    Dims shape = first(op.group > 0 ? 3 : 2).shape;
    require(alike(operands_[0].dtype, DType::float32) && shape.size() >= 2,
            "a matrix of floats of at most 32 bits");
    shape.back() = op.columns;
    return {DType::float32, shape};
  }

  Type operator()(const Quantize& op) const {
    const Type& x = scaled(op.axis, op.block, op.dtype);
    require(alike(x.dtype, DType::float32), "a float of at most 32 bits");
    return {op.dtype, x.shape};
  }

  Type operator()(const Dequantize& op) const {
    require(!operands_.empty() && alike(op.dtype, DType::float32), "a result of at most 32 bits");
    return {op.dtype, scaled(op.axis, op.block, operands_[0].dtype).shape};
  }

  Type operator()(const Conv& op) const {
    const Type& x = first(2);
    const Type& w = operands_[1];
    const DType dtype = product_type(op.codes);
    require(is_float(dtype) || dtype == DType::int32, "float or int32 operands");
    require(x.shape.size() == op.sliding.rank() + 2 && w.rank() == x.rank() &&
                Dims(w.shape.begin() + 2, w.shape.end()) == to_dims(op.sliding.size),
            "[n, c, spatial] and [m, c / groups, kernel]");
    require(op.groups >= 1 && x.shape[1] == w.shape[1] * op.groups && w.shape[0] % op.groups == 0,
            fmt::format("channel counts that fit {} group(s)", op.groups));
    Dims shape = slide(op.sliding, x.shape);
    shape[1] = w.shape[0];
    return {dtype, shape};
  }

  Type operator()(const Attention& op) const {
    const size_t counts = op.key_counts ? 1 : 0;
    const size_t floats = operands_.size() == 4 + counts ? 4 : 3;
    const Dims& q = first(floats + counts).shape;
    for (const Type& operand : std::span(operands_).first(floats)) {
      require(operand.rank() == 4 && is_float(operand.dtype), "float operands of rank 4");
    }
    const Dims& k = operands_[1].shape;
    const Dim width = operands_[2].shape[3];
    require(operands_[1] == like_first({q[0], k[1], k[2], q[3]}) &&
                operands_[2] == like_first({q[0], k[1], k[2], width}) && q[1] % k[1] == 0,
            "queries, keys and values that fit together");
    const Dims scores{q[0], q[1], q[2], k[2]};
    for (size_t i = 0; floats == 4 && i < 4; ++i) {
      require(operands_[3].shape[i] == 1 || operands_[3].shape[i] == scores[i],
              "a bias that broadcasts to the scores");
    }
    if (op.key_counts) {
      const auto& [dtype, shape] = operands_.back();
      require(dtype == DType::int64 && shape.size() == 2 && (shape[0] == 1 || shape[0] == q[0]) &&
                  (shape[1] == 1 || shape[1] == q[2]),
              "int64 key counts that broadcast to [batch, queries]");
    }
    return like_first({q[0], q[1], q[2], width});
  }

  Type operator()(const Softmax& op) const { return normalized({op.axis}); }
  Type operator()(const Norm& op) const { return normalized(op.axes); }
  Type operator()(const Pool& op) const { return like_first(slide(op.sliding, first(1).shape)); }
  Type operator()(const Stage& /*op*/) const { return first(1); }

  Type operator()(const Nonce& /*op*/) const { return source({DType::int64}); }
  Type operator()(const ReadSize& op) const {
    require(first(1) == Type{DType::int64} && is_symbol(op.symbol), "an int64 scalar and a symbol");
    return operands_[0];
  }
  // These three have no value of their own. check_control compares them with their bodies.
  Type operator()(const If& /*op*/) const { return {DType::boolean}; }
  Type operator()(const Loop& /*op*/) const { return {DType::boolean}; }
  Type operator()(const Custom& /*op*/) const { return {DType::boolean}; }
  Type operator()(const Result& op) const {
    first(1);
    for (const Dim symbol : op.binds) {
      require(is_symbol(symbol) && std::ranges::count(op.type.shape, symbol) > 0,
              "to bind only sizes of its own");
    }
    return op.type;
  }

 private:
  static bool alike(DType a, DType b) { return compute_type(a) == compute_type(b); }

  void require(bool condition, std::string_view need) const {
    if (condition) return;
    std::vector<std::string> given;
    for (const Type& operand : operands_) given.push_back(to_string(operand));
    fail("{} needs {}, but was given ({})", name_, need, fmt::join(given, ", "));
  }

  const Type& first(size_t count) const {
    require(operands_.size() == count, "another number of operands");
    return operands_[0];
  }

  Type source(const Type& type) const {
    require(operands_.empty(), "no operands");
    return type;
  }

  Type like_first(Dims shape) const { return {operands_[0].dtype, std::move(shape)}; }

  static bool is_symbol(Dim dim) {
    return dim.as_atom() != nullptr && dim.as_atom()->kind == Atom::Kind::symbol;
  }

  /// What the `count` operands after the first pick from it.
  Type picked(int64_t axis, int64_t count) const {
    require(count >= 1, "data and indices");
    const Dims& data = operands_[0].shape;
    require(axis >= 0 && axis + count <= std::ssize(data), "an axis for each index");
    const Dims& picks = operands_[1].shape;
    for (int64_t i = 1; i <= count; ++i) {
      require(!is_float(operands_[i].dtype) && operands_[i].shape == picks,
              "integer indices of one shape");
    }
    Dims shape(data.begin(), data.begin() + axis);
    shape.insert(shape.end(), picks.begin(), picks.end());
    shape.insert(shape.end(), data.begin() + axis + count, data.end());
    return like_first(shape);
  }

  DType product_type(bool codes) const {
    const DType a = operands_[0].dtype;
    const DType b = operands_[1].dtype;
    if (codes) require(is_code(a) && b == (a == DType::uint8 ? DType::int8 : a), "matching codes");
    require(codes || a == b, "operands of one type");
    return codes ? DType::float32 : a;
  }

  /// The first operand, which the scale and any zero point must fit.
  const Type& scaled(int64_t axis, int64_t block, DType codes) const {
    const Type& x = first(operands_.size() == 3 ? 3 : 2);
    const Type& scale = operands_[1];
    require(is_code(codes) || codes == DType::int4 || codes == DType::uint4, "4- or 8-bit codes");
    require(scale.dtype == DType::float32 && scale.rank() == x.rank() && block >= 1 &&
                (operands_.size() == 2 || operands_[2] == Type{codes, scale.shape}),
            "a float32 scale of the same rank, and a zero point shaped like it");
    if (block > 1) require_axes({axis});
    for (int64_t i = 0; i < x.rank(); ++i) {
      require(
          scale.shape[i] == 1 || scale.shape[i] == ceil_div(x.shape[i], Dim(i == axis ? block : 1)),
          "one scale for each position or block of an axis, or one for all");
    }
    return x;
  }

  const Type& padded() const {
    const Type& x = first(2);
    require(operands_[1] == like_first({}), "a scalar of the same type to pad with");
    return x;
  }

  Type normalized(const Shape& axes) const {
    require(is_float(first(1).dtype), "a float operand");
    require_axes(axes);
    return operands_[0];
  }

  void require_axes(const Shape& axes) const {
    for (const int64_t axis : axes) {
      require(axis >= 0 && axis < operands_[0].rank() && std::ranges::count(axes, axis) == 1,
              "distinct axes within the rank");
    }
  }

  Dims slide(const Sliding& sliding, Dims shape) const {
    const size_t rank = sliding.rank();
    require(rank <= shape.size() && sliding.step.size() == rank &&
                sliding.dilation.size() == rank && sliding.before.size() == rank &&
                sliding.after.size() == rank,
            "a size, stride, dilation and padding for each spatial axis");
    for (size_t i = 0; i < rank; ++i) {
      require(sliding.size[i] > 0 && sliding.step[i] > 0 && sliding.dilation[i] > 0,
              "a positive window size, stride and dilation");
      Dim& size = shape[shape.size() - rank + i];
      size = sliding.positions(i, size);
      require(size.range().high >= 0, "an input no smaller than its window");
    }
    return shape;
  }

  std::string_view name_;
  const std::vector<Type>& operands_;
};

}  // namespace

std::string to_string(const Type& type) { return short_name(type.dtype) + to_string(type.shape); }

bool is_static(const Dims& shape) { return std::ranges::all_of(shape, &Dim::is_constant); }

std::string_view name_of(const Op& op) {
  return std::visit([](const auto& held) { return held.kName; }, op);
}

bool is_control(const Op& op) {
  return std::holds_alternative<Nonce>(op) || std::holds_alternative<ReadSize>(op) ||
         std::holds_alternative<If>(op) || std::holds_alternative<Loop>(op) ||
         std::holds_alternative<Custom>(op) || std::holds_alternative<Result>(op);
}

std::span<Body> bodies_of(Op& op) {
  if (auto* branch = std::get_if<If>(&op)) return branch->bodies;
  if (auto* loop = std::get_if<Loop>(&op)) return loop->bodies;
  return {};
}

std::span<const Body> bodies_of(const Op& op) { return bodies_of(const_cast<Op&>(op)); }

Type infer_type(const Op& op, const std::vector<Type>& operands) {
  const auto* map = std::get_if<Map>(&op);
  const std::string_view name = map != nullptr ? info(map->fn).name : name_of(op);
  Type type = std::visit(TypeRules(name, operands), op);
  for (const Type& operand : operands) {
    if (is_narrow(operand.dtype) && computes(op)) {
      fail("{} cannot compute in {}, which only stores values; cast to a wider type first", name,
           to_string(operand.dtype));
    }
  }
  for (const Dim size : type.shape) {
    if (size.range().high < 0)
      fail("{} would have the shape {}", name_of(op), to_string(type.shape));
  }
  if (is_static(type.shape)) element_count(evaluate(type.shape, {}));
  return type;
}

Op map_dims(Op op, const std::function<Dim(Dim)>& change) {
  const auto all = [&](Dims& dims) { std::ranges::transform(dims, dims.begin(), change); };
  const Overloaded field{
      [&](const char*, Dim& dim) { dim = change(dim); },
      [&](const char*, Dims& dims) { all(dims); },
      [&](const char*, Type& type) { all(type.shape); },
      [&](const char*, std::vector<Type>& types) {
        for (Type& type : types) all(type.shape);
      },
      [](const char*, auto&) {},
  };
  std::visit([&](auto& held) { held.fields(field); }, op);
  return op;
}

}  // namespace burnish::ir
