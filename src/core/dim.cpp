// The representation of Dim, and its arithmetic.
#include "core/dim.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "core/fail.h"

namespace burnish {

struct Polynomial {
  std::vector<Term> terms;
  Interval range;
  std::string key;
};

namespace {

using Kind = Atom::Kind;
using Wide = __int128;

int64_t saturate(Wide value) {
  return static_cast<int64_t>(std::clamp<Wide>(value, -kUnbounded, kUnbounded));
}

int64_t checked(Wide value) {
  if (value > kUnbounded || value < -kUnbounded - 1) fail("a tensor size overflows 64 bits");
  return static_cast<int64_t>(value);
}

Interval operator+(Interval a, Interval b) {
  const bool no_floor = a.low == -kUnbounded || b.low == -kUnbounded;
  const bool no_ceiling = a.high == kUnbounded || b.high == kUnbounded;
  return {no_floor ? -kUnbounded : saturate(Wide{a.low} + b.low),
          no_ceiling ? kUnbounded : saturate(Wide{a.high} + b.high)};
}

Interval operator*(Interval a, Interval b) {
  const auto [low, high] = std::minmax(
      {Wide{a.low} * b.low, Wide{a.low} * b.high, Wide{a.high} * b.low, Wide{a.high} * b.high});
  return {saturate(low), saturate(high)};
}

/// Entries live for ever. Only building adds to them; running at a new shape does not.
template <class T>
const T* intern(T value) {
  static auto* const table = new std::unordered_map<std::string, T>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto [entry, fresh] = table->try_emplace(value.key);
  if (fresh) entry->second = std::move(value);
  return &entry->second;
}

bool atom_before(const Atom* a, const Atom* b) { return a != b && a->key < b->key; }

/// Graded order, so that the first term leads in polynomial division.
bool term_before(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return a.factors.size() > b.factors.size();
  return std::ranges::lexicographical_compare(a.factors, b.factors, atom_before);
}

Interval compound_range(Kind kind, Interval a, Interval b) {
  if (kind == Kind::min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (kind == Kind::max) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (kind == Kind::modulo) {
    const int64_t high = b.high == kUnbounded ? kUnbounded : std::max<int64_t>(b.high - 1, 0);
    return {0, a.low >= 0 ? std::min(a.high, high) : high};
  }
  const int64_t least = std::max<int64_t>(b.low, 1);
  const int64_t most = std::max<int64_t>(b.high, 1);
  return {a.low == -kUnbounded ? a.low : apply(Kind::divide, a.low, a.low < 0 ? least : most),
          a.high == kUnbounded ? a.high : apply(Kind::divide, a.high, a.high < 0 ? most : least)};
}

Dim compound(Kind kind, Dim left, Dim right) {
  const Interval range = compound_range(kind, left.range(), right.range());
  if (range.low == range.high) return range.low;
  std::string key = fmt::format("~{}({},{})", static_cast<int>(kind), left.key(), right.key());
  return Dim::from_atom(intern(Atom{kind, "", left, right, range, std::move(key)}));
}

size_t term_count(Dim dim) { return dim.terms().size() + (dim.constant_term() != 0 ? 1 : 0); }

std::optional<Dim> divide_term(const Term& term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0 ||
      !std::ranges::includes(term.factors, divisor.factors, atom_before)) {
    return std::nullopt;
  }
  Term quotient{term.coefficient / divisor.coefficient, {}};
  std::ranges::set_difference(term.factors, divisor.factors, std::back_inserter(quotient.factors),
                              atom_before);
  return Dim::from_terms({quotient}, 0);
}

struct Division {
  Dim quotient;
  Dim remainder;
};

/// a = b * quotient + remainder, with as much taken out of the remainder as plainly divides.
Division long_division(Dim a, Dim b) {
  const Term lead = b.is_constant() ? Term{b.value(), {}} : b.terms().front();
  Division result{0, a};
  for (bool progress = true; progress;) {
    progress = false;
    for (const Term& term : result.remainder.terms()) {
      const std::optional<Dim> part = divide_term(term, lead);
      if (!part) continue;
      const Dim rest = result.remainder - *part * b;
      if (term_count(rest) >= term_count(result.remainder)) continue;
      result = {result.quotient + *part, rest};
      progress = true;
      break;
    }
  }
  if (!b.is_constant()) return result;
  const int64_t whole = apply(Kind::divide, result.remainder.constant_term(), b.value());
  return {result.quotient + whole, result.remainder - b * whole};
}

bool provably_below(Dim value, Dim limit) {
  return provably_le(0, value) && provably_le(value + 1, limit);
}

/// The greatest factor g > 1 of `b` for which a = g * high + low with 0 <= low < g, or 1.
int64_t common_scale(Dim a, Dim b) {
  int64_t content = b.constant_term();
  for (const Term& term : b.terms()) content = std::gcd(content, term.coefficient);
  int64_t best = 1;
  for (const Term& term : a.terms()) {
    const int64_t scale = std::gcd(content, term.coefficient);
    if (scale > best && provably_below(long_division(a, scale).remainder, scale)) best = scale;
  }
  return best;
}

/// An atom that is never negative and is a factor of both, if there is one.
std::optional<Dim> common_factor(Dim a, Dim b) {
  if (b.is_constant()) return std::nullopt;
  for (const Atom* atom : b.terms().front().factors) {
    const auto has_factor = [&](Dim dim) {
      return dim.constant_term() == 0 && std::ranges::all_of(dim.terms(), [&](const Term& term) {
               return std::ranges::count(term.factors, atom) > 0;
             });
    };
    if (atom->range.low >= 0 && has_factor(a) && has_factor(b)) {
      return Dim::from_atom(atom);
    }
  }
  return std::nullopt;
}

void require_divisor(Dim b) {
  if (b.range().high <= 0) fail("a tensor size is divided by {}", to_string(b));
}

Dim extreme(Kind kind, Dim a, Dim b) {
  if (provably_le(a, b)) return kind == Kind::min ? a : b;
  if (provably_le(b, a)) return kind == Kind::min ? b : a;
  return a.key() < b.key() ? compound(kind, a, b) : compound(kind, b, a);
}

}  // namespace

Dim Dim::symbol(const std::string& name, int64_t low, int64_t high) {
  if (low == high) return low;
  std::string key = fmt::format("{}{{{}:{}}}", name, low, high);
  return from_atom(intern(Atom{Kind::symbol, name, 0, 0, {low, high}, std::move(key)}));
}

Dim Dim::index(const std::string& name, Dim extent) {
  const Interval range{0, std::max<int64_t>((extent - 1).range().high, 0)};
  std::string key = fmt::format("${}<{}>", name, extent.key());
  return from_atom(intern(Atom{Kind::index, name, extent, 0, range, std::move(key)}));
}

Dim Dim::from_atom(const Atom* atom) { return from_terms({{1, {atom}}}, 0); }

Dim Dim::from_terms(std::vector<Term> terms, int64_t constant) {
  std::ranges::sort(terms, term_before);
  Polynomial polynomial;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant = checked(Wide{constant} + term.coefficient);
    } else if (!polynomial.terms.empty() && polynomial.terms.back().factors == term.factors) {
      int64_t& sum = polynomial.terms.back().coefficient;
      sum = checked(Wide{sum} + term.coefficient);
    } else {
      polynomial.terms.push_back(std::move(term));
    }
  }
  std::erase_if(polynomial.terms, [](const Term& term) { return term.coefficient == 0; });
  Dim result(constant);
  if (polynomial.terms.empty()) return result;
  for (const Term& term : polynomial.terms) {
    Interval range{term.coefficient, term.coefficient};
    polynomial.key += fmt::format("{:+}", term.coefficient);
    for (const Atom* factor : term.factors) {
      range = range * factor->range;
      polynomial.key += '*';
      polynomial.key += factor->key;
    }
    polynomial.range = polynomial.range + range;
  }
  constexpr size_t kLongestKey = size_t{1} << 20U;
  if (polynomial.key.size() > kLongestKey) {
    fail<UnsupportedError>("a size formula is too complex; fix the input shapes with --shape");
  }
  result.polynomial_ = intern(std::move(polynomial));
  return result;
}

int64_t Dim::value() const {
  if (!is_constant()) {
    fail<UnsupportedError>("the size {} must be known at build time; fix it with --shape",
                           to_string(*this));
  }
  return constant_;
}

const std::vector<Term>& Dim::terms() const {
  static const std::vector<Term> none;
  return is_constant() ? none : polynomial_->terms;
}

const Atom* Dim::as_atom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors.front() : nullptr;
}

Dim Dim::extent() const { return as_atom()->left; }
const std::string& Dim::name() const { return as_atom()->name; }

Interval Dim::range() const {
  const Interval constant{constant_, constant_};
  return is_constant() ? constant : polynomial_->range + constant;
}

std::string Dim::key() const {
  if (is_constant()) return std::to_string(constant_);
  return constant_ == 0 ? polynomial_->key : fmt::format("{}{:+}", polynomial_->key, constant_);
}

Dim operator+(Dim a, Dim b) {
  if (a == 0) return b;
  if (b == 0) return a;
  std::vector<Term> terms = a.terms();
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Dim::from_terms(std::move(terms), checked(Wide{a.constant_term()} + b.constant_term()));
}

Dim operator-(Dim a) { return a * -1; }
Dim operator-(Dim a, Dim b) { return a + -b; }

Dim operator*(Dim a, Dim b) {
  if (a == 1) return b;
  if (b == 1) return a;
  const int64_t constant = checked(Wide{a.constant_term()} * b.constant_term());
  std::vector<Term> terms;
  for (const Term& left : a.terms()) {
    terms.push_back({checked(Wide{left.coefficient} * b.constant_term()), left.factors});
    for (const Term& right : b.terms()) {
      Term term{checked(Wide{left.coefficient} * right.coefficient), {}};
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors),
                         atom_before);
      terms.push_back(std::move(term));
    }
  }
  for (const Term& right : b.terms()) {
    terms.push_back({checked(Wide{right.coefficient} * a.constant_term()), right.factors});
  }
  return Dim::from_terms(std::move(terms), constant);
}

Dim operator/(Dim a, Dim b) {
  require_divisor(b);
  if (b == 1) return a;
  const auto [quotient, rest] = long_division(a, b);
  if (rest == 0 || provably_below(rest, b)) return quotient;
  if (const std::optional<Dim> factor = common_factor(rest, b)) {
    return quotient + (rest / *factor) / (b / *factor);
  }
  if (const int64_t scale = common_scale(rest, b); scale > 1) {
    return quotient + long_division(rest, scale).quotient / (b / scale);
  }
  const Atom* inner = (rest - rest.constant_term()).as_atom();
  if (inner != nullptr && inner->kind == Kind::divide) {
    return quotient + (inner->left + inner->right * rest.constant_term()) / (inner->right * b);
  }
  return quotient + compound(Kind::divide, rest, b);
}

Dim operator%(Dim a, Dim b) {
  require_divisor(b);
  if (b == 1) return 0;
  const Dim rest = long_division(a, b).remainder;
  if (rest == 0 || provably_below(rest, b)) return rest;
  if (const int64_t scale = common_scale(rest, b); scale > 1) {
    const auto [high, low] = long_division(rest, scale);
    return high % (b / scale) * scale + low;
  }
  const Atom* inner = rest.as_atom();
  if (inner != nullptr && inner->kind == Kind::modulo &&
      long_division(inner->right, b).remainder == 0) {
    return inner->left % b;
  }
  return compound(Kind::modulo, rest, b);
}

Dim min(Dim a, Dim b) { return extreme(Kind::min, a, b); }
Dim max(Dim a, Dim b) { return extreme(Kind::max, a, b); }

Dim product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), Dim(1), std::multiplies{});
}

int64_t apply(Kind kind, int64_t left, int64_t right) {
  if (kind == Kind::min) return std::min(left, right);
  if (kind == Kind::max) return std::max(left, right);
  if (right <= 0) return 0;
  const int64_t rest = left % right;
  if (kind == Kind::modulo) return rest < 0 ? rest + right : rest;
  return left / right - (rest < 0 ? 1 : 0);
}

Dim apply(Kind kind, Dim left, Dim right) {
  if (kind == Kind::min || kind == Kind::max) return extreme(kind, left, right);
  if (right == 0) return 0;  // Only a tensor with no elements is indexed this way.
  return kind == Kind::divide ? left / right : left % right;
}

int64_t evaluate(Dim dim, const Sizes& sizes) {
  int64_t sum = dim.constant_term();
  for (const Term& term : dim.terms()) {
    int64_t value = term.coefficient;
    for (const Atom* atom : term.factors) {
      int64_t factor = 0;
      if (atom->is_variable()) {
        const auto found = sizes.find(atom->name);
        if (found == sizes.end()) fail("the size \"{}\" is not set by any input", atom->name);
        factor = found->second;
      } else {
        factor = apply(atom->kind, evaluate(atom->left, sizes), evaluate(atom->right, sizes));
      }
      value = checked(Wide{value} * factor);
    }
    sum = checked(Wide{sum} + value);
  }
  return sum;
}

std::vector<int64_t> evaluate(const Dims& dims, const Sizes& sizes) {
  std::vector<int64_t> values;
  values.reserve(dims.size());
  for (const Dim dim : dims) values.push_back(evaluate(dim, sizes));
  return values;
}

}  // namespace burnish
