// Random formulas, built once as Dims and once as plain integers.
#include "core/dim.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <cmath>

#include "burnish/error.h"

namespace burnish::dim_cases {
namespace {

int64_t pick(int64_t low, int64_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

/// A formula, and its value at the sizes of a World.
struct Formula {
  Dim dim;
  int64_t value = 0;
};

int64_t floor_div(int64_t a, int64_t b) {
  return static_cast<int64_t>(std::floor(static_cast<long double>(a) / b));
}

/// Symbols of each kind of range, and index variables over constant and symbolic extents.
class World {
 public:
  explicit World(bool with_indices = true) {
    const Formula n = add(Dim::symbol("n"), pick(1, 9));
    const Formula m = add(Dim::symbol("m", 2, 7), pick(2, 7));
    add(Dim::symbol("z", 0, 5), pick(0, 5));
    if (!with_indices) return;
    add(Dim::index("i", 4), pick(0, 3));
    add(Dim::index("j", n.dim), pick(0, n.value - 1));
    add(Dim::index("k", n.dim * m.dim * 6), pick(0, n.value * m.value * 6 - 1));
  }

  const Sizes& sizes() const { return sizes_; }
  Formula variable() const { return variables_[pick(0, std::ssize(variables_) - 1)]; }

  Dim find(const std::string& name) const {
    const auto name_of = [](const Formula& formula) { return formula.dim.name(); };
    return std::ranges::find(variables_, name, name_of)->dim;
  }

  Formula divisor() const {
    const int64_t number = pick(1, 8);
    const Formula symbol = variables_[pick(0, 1)];
    switch (pick(0, 4)) {
      case 0:
        return symbol;
      case 1:
        return {symbol.dim * number, symbol.value * number};
      case 2:
        return {symbol.dim + number, symbol.value + number};
      default:
        return {number, number};
    }
  }

  Formula formula(int depth = 3) const {
    if (depth == 0) {
      const int64_t number = pick(-6, 12);
      return pick(0, 2) == 0 ? Formula{number, number} : variable();
    }
    const int64_t operation = pick(0, 8);
    const Formula a = formula(depth - 1);
    const Formula b = operation < 4 ? divisor() : formula(static_cast<int>(pick(0, depth - 1)));
    switch (operation) {
      case 0:
        return {a.dim / b.dim, floor_div(a.value, b.value)};
      case 1:
        return {a.dim % b.dim, a.value - floor_div(a.value, b.value) * b.value};
      case 2:
      case 4:
        return {a.dim * b.dim, a.value * b.value};
      case 3: {
        // A flat position, as reshapes make them.
        const Formula inner = variable();
        return {a.dim * b.dim + inner.dim, a.value * b.value + inner.value};
      }
      case 5:
        return {a.dim + b.dim, a.value + b.value};
      case 6:
        return {a.dim - b.dim, a.value - b.value};
      case 7:
        return {min(a.dim, b.dim), std::min(a.value, b.value)};
      default:
        return {max(a.dim, b.dim), std::max(a.value, b.value)};
    }
  }

 private:
  Formula add(Dim variable, int64_t value) {
    sizes_[variable.name()] = value;
    return variables_.emplace_back(Formula{variable, value});
  }

  Sizes sizes_;
  std::vector<Formula> variables_;
};

void check(void (*property)()) {
  rc::detail::TestParams parameters;
  parameters.seed = 1;
  parameters.maxSuccess = 3000;
  rc::detail::TestListenerAdapter listener;
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters, listener);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

Formula logged(const Formula& formula) {
  RC_LOG() << to_string(formula.dim) << " should be " << formula.value << "\n";
  return formula;
}

TEST(DimProperty, EvaluatesAsIntegersDoAndStaysInItsRange) {
  check([] {
    const World world;
    const Formula f = logged(world.formula(4));
    RC_ASSERT(evaluate(f.dim, world.sizes()) == f.value);
    RC_ASSERT(f.dim.range().low <= f.value);
    RC_ASSERT(f.dim.range().high >= f.value);
  });
}

TEST(DimProperty, EqualPolynomialsAreEqualDims) {
  check([] {
    const World world;
    const Dim a = world.formula(2).dim;
    const Dim b = world.formula(2).dim;
    const Dim c = world.formula(2).dim;
    RC_ASSERT((a * (b + c)).key() == (c * a + b * a).key());
    RC_ASSERT(static_cast<bool>(a + b - a == b));
  });
}

TEST(DimProperty, NeverProvesAFalseBound) {
  check([] {
    const World world;
    const Formula a = logged(world.formula());
    const Formula b = logged(world.formula(2));
    // The tightest claims that these sizes refute.
    RC_ASSERT(!provably_le(a.dim, b.dim + (a.value - b.value - 1)));
    RC_ASSERT(!provably_le(b.dim, a.dim + (b.value - a.value - 1)));
    const int64_t factor = pick(2, 6);
    RC_ASSERT(!provably_multiple(a.dim, factor) || a.value % factor == 0);
  });
}

TEST(DimProperty, RecombiningKeepsTheValue) {
  check([] {
    const World world;
    const Formula a = logged(world.formula());
    const Formula b = logged(world.divisor());
    const Formula c = logged(world.formula(1));
    const Dim joined = (a.dim / b.dim * b.dim + a.dim % b.dim) * c.dim;
    RC_ASSERT(evaluate(recombine(joined), world.sizes()) == a.value * c.value);
    RC_ASSERT(evaluate(recombine(a.dim), world.sizes()) == a.value);
  });
}

TEST(DimProperty, SubstitutingAVariablesValueKeepsTheValue) {
  check([] {
    const World world;
    const Formula f = logged(world.formula());
    const Formula variable = logged(world.variable());
    const Dim result = substitute(f.dim, variable.dim, variable.value);
    RC_ASSERT(!depends_on(result, variable.dim));
    RC_ASSERT(evaluate(result, world.sizes()) == f.value);
    const auto number = [&](Dim found) { return Dim(world.sizes().at(found.name())); };
    RC_ASSERT(substitute(f.dim, number).value() == f.value);
  });
}

TEST(DimProperty, TextReadsBackAsTheSameDim) {
  check([] {
    const World world(false);
    const Formula f = logged(world.formula());
    const Dim parsed =
        parse_dim(to_string(f.dim), [&](const auto& name) { return world.find(name); });
    RC_ASSERT(parsed.key() == f.dim.key());
  });
}

TEST(Dim, SplitsAndRejoinsFlatPositions) {
  const Dim n = Dim::symbol("n");
  const Dim row = Dim::index("row", Dim::symbol("b"));
  const Dim column = Dim::index("column", n);
  EXPECT_EQ((row * n + column) / n, row);
  EXPECT_EQ((row * n + column) % n, column);
  const Dim flat = Dim::index("flat", n * 768);
  EXPECT_EQ(recombine(flat / 768 * 768 + flat / 64 % 12 * 64 + flat % 64), flat);
  EXPECT_EQ(slope(row * n + column, row), n);
  EXPECT_EQ(slope(flat / 64, flat), std::nullopt);
}

TEST(Dim, ProvesWhatShapesNeed) {
  const Dim n = Dim::symbol("n");
  EXPECT_TRUE(provably_le(n, n * Dim::symbol("b")));
  EXPECT_TRUE(provably_le(min(n, 512), n));
  EXPECT_TRUE(provably_le((n + 1) / 2, n));
  EXPECT_FALSE(provably_le(n, 512));
  EXPECT_EQ(n * Dim::symbol("b") / (Dim::symbol("b") * 3), n / 3);
  EXPECT_EQ(min(Dim::symbol("n", 1, 512), 512), Dim::symbol("n", 1, 512));
}

TEST(Dim, RefusesOverflowAndNonsense) {
  const Dim n = Dim::symbol("n");
  EXPECT_THROW(n * kUnbounded * 2, InputError);
  EXPECT_THROW(evaluate(n * n, {{"n", kUnbounded}}), InputError);
  EXPECT_THROW(n / 0, InputError);
  EXPECT_THROW(n.value(), UnsupportedError);
  for (const char* text : {"", "n+", "(n", "mid(n,2)", "2n"}) {
    EXPECT_THROW(parse_dim(text, [&](const auto&) { return n; }), InputError) << text;
  }
}

}  // namespace
}  // namespace burnish::dim_cases
