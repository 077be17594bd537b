// Loading plugins, and writing them in C++. All in `burnish::plugin` is inline, over the C ABI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "burnish/export.h"
#include "burnish/plugin_abi.h"

namespace burnish {

class Engine;

struct PluginInfo {
  std::string name{};
  int version = 0;
  std::vector<std::string> operators{};
};

/// Adds the operators of a shared library to this process, for good. Loading it again does nothing.
BURNISH_API PluginInfo load_plugin(const std::filesystem::path& path);
/// The same for a plugin that is linked in. All that it points to must last as long as the process.
BURNISH_API PluginInfo register_plugin(const BurnishPlugin& plugin);

/// The plugins that must be there to load this engine, with the operators that it uses.
BURNISH_API std::vector<PluginInfo> required_plugins(const Engine& engine);

namespace plugin {

/// A node's attributes, valid during the operator's constructor.
class Attributes {
 public:
  Attributes(const BurnishAttribute* all, std::size_t count) : all_(all), count_(count) {}

  bool has(const std::string& name) const { return find(name) != nullptr; }

  // These throw if the attribute is missing, or is of another kind.
  std::vector<std::int64_t> integers(const std::string& name) const {
    return values<std::int64_t>(name, BURNISH_ATTRIBUTE_INTEGERS, "integer");
  }
  std::vector<double> reals(const std::string& name) const {
    return values<double>(name, BURNISH_ATTRIBUTE_REALS, "floating-point");
  }
  std::string text(const std::string& name) const {
    const std::vector<char> bytes = values<char>(name, BURNISH_ATTRIBUTE_TEXT, "a string");
    return {bytes.begin(), bytes.end()};
  }
  std::int64_t integer(const std::string& name) const { return single(name, integers(name)); }
  double real(const std::string& name) const { return single(name, reals(name)); }

  std::int64_t integer(const std::string& name, std::int64_t fallback) const {
    return has(name) ? integer(name) : fallback;
  }
  double real(const std::string& name, double fallback) const {
    return has(name) ? real(name) : fallback;
  }
  std::string text(const std::string& name, const std::string& fallback) const {
    return has(name) ? text(name) : fallback;
  }

 private:
  const BurnishAttribute* find(const std::string& name) const {
    for (std::size_t i = 0; i < count_; ++i) {
      if (name == all_[i].name) return &all_[i];
    }
    return nullptr;
  }

  [[noreturn]] static void refuse(const std::string& name, const std::string& why) {
    throw std::invalid_argument("the attribute \"" + name + "\" " + why);
  }

  template <class T>
  std::vector<T> values(const std::string& name, int kind, const std::string& what) const {
    const BurnishAttribute* found = find(name);
    if (found == nullptr) refuse(name, "is missing");
    if (found->kind != kind && found->count > 0) refuse(name, "must be " + what);
    const T* first = static_cast<const T*>(found->values);
    return std::vector<T>(first, first + found->count);
  }

  template <class T>
  static T single(const std::string& name, const std::vector<T>& values) {
    if (values.size() != 1) refuse(name, "must be a single number");
    return values.front();
  }

  const BurnishAttribute* all_;
  std::size_t count_;
};

/// A number, or a formula in the network's input sizes that is valid during one shape rule.
class Size {
 public:
  Size(std::int64_t number) : number_(number) {}  // NOLINT(google-explicit-constructor)
  Size(BurnishShapeCall* call, BurnishSize size) : call_(call), size_(size) {}

  /// The value, if it is a plain number.
  std::optional<std::int64_t> fixed() const {
    std::int64_t value = number_;
    if (call_ != nullptr && call_->fixed(call_, size_, &value) == 0) return std::nullopt;
    return value;
  }

  // At least one side of each must come from a ShapeCall. Division rounds down.
  friend Size operator+(Size a, Size b) { return combine(BURNISH_SIZE_ADD, a, b); }
  friend Size operator-(Size a, Size b) { return combine(BURNISH_SIZE_SUBTRACT, a, b); }
  friend Size operator*(Size a, Size b) { return combine(BURNISH_SIZE_MULTIPLY, a, b); }
  friend Size operator/(Size a, Size b) { return combine(BURNISH_SIZE_DIVIDE, a, b); }
  friend Size operator%(Size a, Size b) { return combine(BURNISH_SIZE_MODULO, a, b); }
  friend Size min(Size a, Size b) { return combine(BURNISH_SIZE_MIN, a, b); }
  friend Size max(Size a, Size b) { return combine(BURNISH_SIZE_MAX, a, b); }

 private:
  friend class ShapeCall;

  BurnishSize in(BurnishShapeCall* call) const {
    return call_ != nullptr ? size_ : call->constant(call, number_);
  }

  static Size combine(int operation, Size a, Size b) {
    BurnishShapeCall* call = a.call_ != nullptr ? a.call_ : b.call_;
    if (call == nullptr) throw std::invalid_argument("make one of two numbers with call.size(n)");
    return {call, call->combine(call, operation, a.in(call), b.in(call))};
  }

  BurnishShapeCall* call_ = nullptr;
  BurnishSize size_{};
  std::int64_t number_ = 0;
};

struct Type {
  std::int32_t dtype = BURNISH_FLOAT32;
  std::vector<Size> shape{};
};

/// What a shape rule reads and sets.
class ShapeCall {
 public:
  explicit ShapeCall(BurnishShapeCall* call) : call_(call) {}

  std::size_t input_count() const { return call_->input_count; }
  std::size_t output_count() const { return call_->output_count; }

  Type input(std::size_t index) const {
    if (index >= input_count()) {
      throw std::invalid_argument("its input " + std::to_string(index) + " is missing");
    }
    const BurnishType& given = call_->inputs[index];
    Type type{given.dtype};
    for (std::size_t i = 0; i < given.rank; ++i) type.shape.emplace_back(call_, given.shape[i]);
    return type;
  }

  /// A number to start a formula from, such as a product over axes.
  Size size(std::int64_t number) const { return {call_, call_->constant(call_, number)}; }

  // These are checked at once if they can be, and otherwise before each run.
  void require_equal(Size a, Size b) const {
    call_->require(call_, BURNISH_REQUIRE_EQUAL, a.in(call_), b.in(call_));
  }
  void require_at_most(Size a, Size b) const {
    call_->require(call_, BURNISH_REQUIRE_AT_MOST, a.in(call_), b.in(call_));
  }

  void set_output(std::size_t index, const Type& type) const {
    std::vector<BurnishSize> shape;
    for (const Size& size : type.shape) shape.push_back(size.in(call_));
    const BurnishType given{type.dtype, shape.size(), shape.data()};
    call_->set_output(call_, index, &given);
  }
  void set_workspace(Size bytes) const { call_->set_workspace(call_, bytes.in(call_)); }

 private:
  BurnishShapeCall* call_;
};

using RunCall = BurnishRunCall;

namespace detail {

/// Turns an exception into the message that the C ABI returns.
template <class Work>
const char* guarded(const Work& work) noexcept {
  thread_local char message[1024];
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    const std::string_view text(error.what());
    message[text.copy(message, sizeof message - 1)] = '\0';
    return message;
  } catch (...) {
    return "it threw something that is not a std::exception";
  }
}

template <class Op, auto kMember>
const char* run(const void* state, const BurnishRunCall* call) {
  return guarded([&] { (static_cast<const Op*>(state)->*kMember)(*call); });
}

template <class Op, class = void>
struct Cpu {
  static constexpr std::nullptr_t kRun = nullptr;
};
template <class Op>
struct Cpu<Op, std::void_t<decltype(&Op::run_cpu)>> {
  static constexpr auto kRun = &run<Op, &Op::run_cpu>;
};

template <class Op, class = void>
struct Cuda {
  static constexpr std::nullptr_t kRun = nullptr;
};
template <class Op>
struct Cuda<Op, std::void_t<decltype(&Op::run_cuda)>> {
  static constexpr auto kRun = &run<Op, &Op::run_cuda>;
};

template <class Op>
BurnishOperator describe() {
  return {Op::kName,
          [](const BurnishAttribute* attributes, std::size_t count, void** state) {
            return guarded([&] { *state = new Op(Attributes(attributes, count)); });
          },
          [](void* state) { delete static_cast<Op*>(state); },
          [](const void* state, BurnishShapeCall* call) {
            return guarded([&] { static_cast<const Op*>(state)->shape_rule(ShapeCall(call)); });
          },
          Cpu<Op>::kRun,
          Cuda<Op>::kRun};
}

}  // namespace detail

/// A plugin of these operators. Each is a class like this, with one or both of the last two:
///
///     static constexpr const char* kName = "domain.Name";
///     explicit Op(const Attributes&);
///     void shape_rule(const ShapeCall&) const;
///     void run_cpu(const RunCall&) const;
///     void run_cuda(const RunCall&) const;
///
/// Any of them may throw. `name` must last as long as the process.
template <class... Ops>
static BurnishPlugin define(const char* name, int version) {
  // With external linkage, the loader would share this among libraries whose class names agree.
  static const BurnishOperator operators[]{detail::describe<Ops>()...};
  return {BURNISH_PLUGIN_ABI, name, version, sizeof...(Ops), operators};
}

}  // namespace plugin
}  // namespace burnish
