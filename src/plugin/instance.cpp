#include "plugin/instance.h"

#include <array>
#include <exception>
#include <optional>

#include "core/fail.h"
#include "onnx/type_code.h"

namespace burnish::plugin {
namespace {

using Kind = ir::Constraint::Kind;

int32_t code_of(DType dtype) { return static_cast<int32_t>(onnx::code_of(dtype)); }

/// Burnish's side of one call of a shape rule.
class ShapeRule : BurnishShapeCall {
 public:
  ShapeRule(const std::vector<ir::Type>& input_types, size_t outputs, const Require& demand)
      : BurnishShapeCall{}, demand_(demand), outputs_(outputs), shapes_(input_types.size()) {
    for (size_t i = 0; i < input_types.size(); ++i) {
      for (const Dim size : input_types[i].shape) shapes_[i].push_back(handle_of(size));
      inputs_.push_back({code_of(input_types[i].dtype), shapes_[i].size(), shapes_[i].data()});
    }
    input_count = inputs_.size();
    inputs = inputs_.data();
    output_count = outputs;
    constant = entry<&ShapeRule::on_constant>;
    combine = entry<&ShapeRule::on_combine>;
    fixed = entry<&ShapeRule::on_fixed>;
    require = entry<&ShapeRule::on_require>;
    set_output = entry<&ShapeRule::on_set_output>;
    set_workspace = entry<&ShapeRule::on_set_workspace>;
  }

  std::vector<ir::Type> run(const BurnishOperator& op, const void* state) {
    const char* message = op.shape_rule(state, this);
    if (error_) std::rethrow_exception(error_);
    if (message != nullptr) fail("{}", message);
    std::vector<ir::Type> results;
    for (const std::optional<ir::Type>& output : outputs_) {
      if (!output) fail("its shape rule does not set output {}", results.size());
      results.push_back(*output);
    }
    if (workspace_) results.push_back({DType::uint8, {*workspace_}});
    return results;
  }

 private:
  /// No exception may pass through the plugin, so the first is kept until the rule returns.
  template <auto kMember, class Result, class... Args>
  static Result entry(BurnishShapeCall* call, Args... args) {
    ShapeRule& rule = *static_cast<ShapeRule*>(call);
    try {
      return (rule.*kMember)(args...);
    } catch (...) {
      if (!rule.error_) rule.error_ = std::current_exception();
      return Result();
    }
  }

  BurnishSize handle_of(Dim size) {
    sizes_.push_back(size);
    return {sizes_.size()};
  }

  Dim size_of(BurnishSize size) const {
    if (size.handle == 0 || size.handle > sizes_.size()) {
      fail("its shape rule uses a size that is not from this call");
    }
    return sizes_[size.handle - 1];
  }

  Dim at_least(int64_t low, BurnishSize size) const {
    demand_(Kind::at_most, low, size_of(size));
    return size_of(size);
  }

  BurnishSize on_constant(int64_t value) { return handle_of(value); }

  BurnishSize on_combine(int32_t operation, BurnishSize a, BurnishSize b) {
    switch (operation) {
      case BURNISH_SIZE_ADD:
        return handle_of(size_of(a) + size_of(b));
      case BURNISH_SIZE_SUBTRACT:
        return handle_of(size_of(a) - size_of(b));
      case BURNISH_SIZE_MULTIPLY:
        return handle_of(size_of(a) * size_of(b));
      case BURNISH_SIZE_DIVIDE:
        return handle_of(size_of(a) / at_least(1, b));
      case BURNISH_SIZE_MODULO:
        return handle_of(size_of(a) % at_least(1, b));
      case BURNISH_SIZE_MIN:
        return handle_of(min(size_of(a), size_of(b)));
      case BURNISH_SIZE_MAX:
        return handle_of(max(size_of(a), size_of(b)));
      default:
        fail("its shape rule uses the unknown operation {}", operation);
    }
  }

  int32_t on_fixed(BurnishSize size, int64_t* value) const {
    if (!size_of(size).is_constant()) return 0;
    *value = size_of(size).value();
    return 1;
  }

  void on_require(int32_t relation, BurnishSize a, BurnishSize b) const {
    if (relation != BURNISH_REQUIRE_EQUAL && relation != BURNISH_REQUIRE_AT_MOST) {
      fail("its shape rule uses the unknown relation {}", relation);
    }
    demand_(relation == BURNISH_REQUIRE_EQUAL ? Kind::equal : Kind::at_most, size_of(a),
            size_of(b));
  }

  void on_set_output(size_t index, const BurnishType* type) {
    if (index >= outputs_.size()) return;
    const std::optional<DType> dtype = onnx::dtype_from_code(type->dtype);
    if (!dtype) fail("its shape rule gives output {} the unknown type {}", index, type->dtype);
    Dims shape;
    for (const BurnishSize size : std::span(type->shape, type->rank)) {
      shape.push_back(at_least(0, size));
    }
    outputs_[index] = ir::Type{*dtype, std::move(shape)};
  }

  void on_set_workspace(BurnishSize bytes) { workspace_ = at_least(0, bytes); }

  const Require& demand_;
  std::vector<std::optional<ir::Type>> outputs_;
  std::vector<std::vector<BurnishSize>> shapes_;
  std::vector<BurnishType> inputs_;
  Dims sizes_;
  std::optional<Dim> workspace_;
  std::exception_ptr error_;
};

BurnishAttribute to_abi(const std::string& name, const Attribute& attribute) {
  constexpr std::array<int32_t, 3> kKinds{BURNISH_ATTRIBUTE_INTEGERS, BURNISH_ATTRIBUTE_REALS,
                                          BURNISH_ATTRIBUTE_TEXT};
  return std::visit(
      [&](const auto& values) {
        return BurnishAttribute{name.c_str(), kKinds[attribute.index()], values.size(),
                                values.data()};
      },
      attribute);
}

std::vector<BurnishTensor> to_abi(std::span<const TensorView> views) {
  std::vector<BurnishTensor> tensors;
  for (const TensorView& view : views) {
    tensors.push_back({view.data, code_of(view.dtype), view.shape.size(), view.shape.data()});
  }
  return tensors;
}

std::vector<ir::Type> types_of(std::span<const TensorView> views) {
  std::vector<ir::Type> types;
  for (const TensorView& view : views) types.push_back({view.dtype, ir::to_dims(view.shape)});
  return types;
}

}  // namespace

Instance::Instance(const BurnishOperator& op, const Request& request)
    : op_(op), plugin_(request.plugin), output_count_(request.output_count) {
  if (op.create == nullptr) return;
  std::vector<BurnishAttribute> attributes;
  for (const auto& [name, value] : request.attributes) attributes.push_back(to_abi(name, value));
  void* state = nullptr;
  if (const char* message = op.create(attributes.data(), attributes.size(), &state)) {
    fail("plugin \"{}\": {}", plugin_, message);
  }
  state_.reset(state, op.destroy != nullptr ? op.destroy : [](void* /*state*/) {});
}

std::vector<ir::Type> Instance::result_types(const std::vector<ir::Type>& inputs,
                                             const Require& require) const {
  return with_location("plugin \"" + plugin_ + "\"", [&] {
    return ShapeRule(inputs, output_count_, require).run(op_, state_.get());
  });
}

/// The engine holds what the rule said at the build. A plugin that has changed since then would
/// write outside its tensors.
void Instance::check_results(std::span<const TensorView> inputs,
                             std::span<const TensorView> results) const {
  const auto check = [](Kind kind, Dim left, Dim right) {
    const ir::Constraint constraint{kind, left, right};
    if (!constraint.holds({})) fail("the sizes do not fit: it needs {}", constraint.text());
  };
  if (result_types(types_of(inputs), check) != types_of(results)) {
    fail(
        "plugin \"{}\": the shape rule of {} disagrees with the engine; if the plugin has changed, "
        "raise its version and build the engine again",
        plugin_, op_.name);
  }
}

void Instance::run(bool on_host, std::span<const TensorView> inputs,
                   std::span<const TensorView> results, void* stream) const {
  check_results(inputs, results);
  const std::vector<BurnishTensor> sources = to_abi(inputs);
  const std::vector<BurnishTensor> targets = to_abi(results.first(output_count_));
  void* workspace = results.size() > output_count_ ? results.back().data : nullptr;
  const BurnishRunCall call{sources.size(), sources.data(), targets.size(),
                            targets.data(), workspace,      stream};
  if (const char* message = (on_host ? op_.run_cpu : op_.run_cuda)(state_.get(), &call)) {
    fail<Error>("plugin \"{}\": {} failed: {}", plugin_, op_.name, message);
  }
}

}  // namespace burnish::plugin
