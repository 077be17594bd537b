// Random graphs against the reference evaluator. RapidCheck shrinks one that fails.
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <numeric>

#include "backend_suite.h"

namespace burnish::testing::backend_random_cases {
namespace {

int64_t pick(int64_t low, int64_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

template <class T>
T pick(const std::vector<T>& choices) {
  return choices[pick(0, std::ssize(choices) - 1)];
}

/// Grows a graph a line at a time. Its functions are continuous and bounded in slope, so that
/// rounding errors stay small.
class RandomGraph {
 public:
  RandomGraph() : sizes_{{"n", pick(1, 5)}} {
    Dims shape(pick(1, 4));
    for (Dim& size : shape) size = pick<Dim>({1, 2, 3, 4, 6, 8, 17, Dim::symbol("n")});
    std::vector<Value> values{input(shape)};
    for (int64_t steps = pick(1, 8); steps > 0; --steps) {
      const Value x = pick(0, 3) == 0 ? pick(values) : values.back();
      const Value y = grow(x, values);
      if (evaluate(product(y.shape), sizes_) <= kMostElements) values.push_back(y);
    }
    text_ += "return " + values.back().name + (pick(0, 2) == 0 ? " " + pick(values).name : "");
  }

  const std::string& text() const { return text_; }
  const Sizes& sizes() const { return sizes_; }

 private:
  static constexpr int64_t kMostElements = 5000;

  struct Value {
    std::string name;
    Dims shape;
  };

  template <class... Args>
  Value add(fmt::format_string<Args...> definition, Args&&... args) {
    std::string name = fmt::format("v{}", count_++);
    text_ += fmt::format("{} = {}\n", name, fmt::format(definition, std::forward<Args>(args)...));
    return {std::move(name), ir::parse_graph(text_).nodes.back().type.shape};
  }

  /// An input's sizes are numbers or single symbols, so other sizes are broadcast.
  Value input(Dims shape) {
    for (Dim& size : shape) {
      if (!size.is_constant() && size != Dim::symbol("n")) size = 1;
    }
    return add("input f32{}", to_string(shape));
  }

  Value grow(const Value& x, const std::vector<Value>& earlier) {
    const int64_t rank = std::ssize(x.shape);
    const int64_t axis = pick(0, rank - 1);
    switch (pick(0, 14)) {
      case 0:
        return add("{} {}", pick<std::string>({"neg", "abs", "relu", "tanh", "sigmoid", "erf"}),
                   x.name);
      case 1:
      case 2:
        return add("{} {} {}", pick<std::string>({"add", "mul", "min", "max"}), x.name,
                   partner(x, earlier).name);
      case 3: {
        Dims order(rank);
        std::iota(order.begin(), order.end(), 0);
        std::swap(order[axis], order[pick(0, rank - 1)]);
        return add("transpose {} perm={}", x.name, to_string(order));
      }
      case 4:
        return reshape(x, axis);
      case 5:
        return slice(x, axis);
      case 6: {
        const Value filler = add("constant f32[] values=[0.5]");
        return add("pad {} {} before={} after={}", x.name, filler.name,
                   only(rank, axis, pick(0, 2), 0), only(rank, axis, pick(0, 2), 0));
      }
      case 7:
        return add("concat {} {} axis={}", x.name, add("sigmoid {}", x.name).name, axis);
      case 8: {
        const int64_t other = pick(0, rank - 1);
        return add("reduce {} kind={} axes={}", add("abs {}", x.name).name,
                   pick<std::string>({"sum", "mean", "min", "max"}),
                   to_string(other > axis ? Dims{axis, other} : Dims{axis}));
      }
      case 9:
        return add("softmax {} axis={}", add("tanh {}", x.name).name, axis);
      case 10:
        return add("norm {} axes=[{}] epsilon=0.5 center=false", x.name, axis);
      case 11:
        return add("gather {} {} axis={}", x.name, add("input i64[{}]", pick(1, 5)).name, axis);
      case 12:
        return add("pool {} kind={} size=[3] step=[{}] dilation=[1] before=[1] after=[1]", x.name,
                   pick<std::string>({"mean", "max"}), pick(1, 2));
      case 13:
        if (rank < 2 || !x.shape.back().is_constant()) return x;
        return add("matmul {} {}", x.name,
                   add("constant f32[{},{}]", x.shape.back().value(), pick(2, 20)).name);
      default:
        return convolve(x);
    }
  }

  static std::string only(int64_t rank, int64_t axis, Dim value, Dim elsewhere) {
    Dims values(rank, elsewhere);
    values[axis] = value;
    return to_string(values);
  }

  /// A value that broadcasts against x.
  Value partner(const Value& x, const std::vector<Value>& earlier) {
    std::vector<Value> fitting;
    std::ranges::copy_if(earlier, std::back_inserter(fitting), [&](const Value& other) {
      return other.name != x.name && std::ranges::equal(x.shape, other.shape, [](Dim a, Dim b) {
               return a == b || a == 1 || b == 1;
             });
    });
    if (!fitting.empty() && pick(0, 2) > 0) return pick(fitting);
    Dims shape = x.shape;
    for (Dim& size : shape) size = pick(0, 2) == 0 ? 1 : size;
    return input(shape);
  }

  /// Splits an axis in two, or joins it to the next.
  Value reshape(const Value& x, int64_t axis) {
    Dims shape = x.shape;
    const int64_t factor = pick(2, 3);
    if (provably_multiple(shape[axis], factor) && shape.size() < 5 && pick(0, 1) == 0) {
      shape[axis] = shape[axis] / factor;
      shape.insert(shape.begin() + axis + pick(0, 1), factor);
    } else if (axis + 1 < std::ssize(shape)) {
      shape[axis] = shape[axis] * shape[axis + 1];
      shape.erase(shape.begin() + axis + 1);
    }
    return add("reshape {} shape={}", x.name, to_string(shape));
  }

  Value slice(const Value& x, int64_t axis) {
    const int64_t rank = std::ssize(x.shape);
    const auto step = pick<int64_t>({1, 2, -1, -3});
    const int64_t skipped = x.shape[axis].range().low > 1 ? pick(0, 1) : 0;
    Dims shape = x.shape;
    shape[axis] = ceil_div(x.shape[axis] - skipped, Dim(std::abs(step)));
    return add("slice {} start={} step={} shape={}", x.name,
               only(rank, axis, step > 0 ? skipped : x.shape[axis] - 1 - skipped, 0),
               only(rank, axis, step, 1), to_string(shape));
  }

  Value convolve(const Value& x) {
    if (x.shape.size() < 3 || !x.shape[1].is_constant()) return x;
    const int64_t channels = x.shape[1].value();
    const auto groups = pick<int64_t>({1, channels % 2 == 0 ? 2 : 1, channels});
    const auto each = [&](int64_t value) { return to_string(Dims(x.shape.size() - 2, value)); };
    const int64_t size = pick(1, 3);
    Dims shape(x.shape.size(), size);
    shape[0] = groups * pick(1, 3);
    shape[1] = channels / groups;
    return add("conv {} {} size={} step={} dilation={} before={} after={} groups={}", x.name,
               add("constant f32{}", to_string(shape)).name, each(size), each(pick(1, 2)), each(1),
               each(size / 2), each(size / 2), groups);
  }

  Sizes sizes_;
  std::string text_;
  int count_ = 0;
};

using Difference = std::function<std::string(const ir::Graph&, const std::vector<Tensor>&)>;

void check_random_graphs(std::uint64_t seed, const std::string& backend,
                         const Difference& difference) {
  rc::detail::TestParams parameters;
  parameters.seed = seed;
  parameters.maxSuccess = backend == "cpu" ? 250 : backend == "cuda" ? 15 : 2;
  parameters.disableShrinking = backend != "cpu";
  const auto property = [&] {
    const RandomGraph random;
    const ir::Graph graph = ir::remove_dead_nodes(ir::parse_graph(random.text()));
    const std::string found = difference(graph, random_inputs(graph, random.sizes()));
    if (!found.empty()) RC_FAIL(fmt::format("at n = {}, {}", random.sizes().at("n"), found));
  };
  rc::detail::TestListenerAdapter listener;
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters, listener);
  if (result.is<rc::detail::SuccessResult>()) return;
  FAIL() << (result.is<rc::detail::FailureResult>()
                 ? result.get<rc::detail::FailureResult>().description
                 : "no graph could be made");
}

// Separate tests can be spread over processes, and on a GPU each spends its time compiling.
#define RANDOM_GRAPHS_TEST(seed)                                                                   \
  TEST_P(Backends, RandomGraphs##seed) {                                                           \
    check_random_graphs(seed, GetParam(), [&](const auto&... run) { return difference(run...); }); \
  }
RANDOM_GRAPHS_TEST(1)
RANDOM_GRAPHS_TEST(2)
RANDOM_GRAPHS_TEST(3)
RANDOM_GRAPHS_TEST(4)

}  // namespace
}  // namespace burnish::testing::backend_random_cases
