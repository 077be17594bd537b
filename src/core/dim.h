// Symbolic integers, for tensor sizes and for the index arithmetic inside kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace burnish {

using std::int64_t;

constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

/// Values of variables, by name.
using Sizes = std::map<std::string, int64_t, std::less<>>;

/// Both ends are included, and saturate at ±kUnbounded.
struct Interval {
  int64_t low = 0;
  int64_t high = 0;
};

struct Atom;
struct Polynomial;

struct Term {
  int64_t coefficient = 0;
  std::vector<const Atom*> factors;  // Sorted by key.
};

/// A canonical polynomial over variables, floor division, modulo, min and max. It is interned, so
/// `==` is cheap. Equal Dims always have equal values; unequal ones may too.
class Dim {
 public:
  Dim() = default;
  Dim(int64_t value) : constant_(value) {}  // NOLINT(google-explicit-constructor)

  /// A size that is known only at run time.
  static Dim symbol(const std::string& name, int64_t low = 1, int64_t high = kUnbounded);
  /// A position along an axis: 0 <= index < extent.
  static Dim index(const std::string& name, Dim extent);
  static Dim from_atom(const Atom* atom);
  static Dim from_terms(std::vector<Term> terms, int64_t constant);

  bool is_constant() const { return polynomial_ == nullptr; }
  /// The value of a constant Dim. It throws UnsupportedError for any other.
  int64_t value() const;
  int64_t constant_term() const { return constant_; }
  const std::vector<Term>& terms() const;
  /// The atom that this Dim consists of, or null.
  const Atom* as_atom() const;
  /// For an index variable, the number of values it takes.
  Dim extent() const;
  /// For a variable, its name.
  const std::string& name() const;

  Interval range() const;
  /// Identifies the Dim, the ranges of its variables included, in any process.
  std::string key() const;

  friend bool operator==(const Dim&, const Dim&) = default;

 private:
  const Polynomial* polynomial_ = nullptr;
  int64_t constant_ = 0;
};

struct Atom {
  enum class Kind : std::uint8_t { symbol, index, divide, modulo, min, max };
  Kind kind = Kind::symbol;
  std::string name;
  Dim left;  // For an index, its extent.
  Dim right;
  Interval range;
  std::string key;

  bool is_variable() const { return kind == Kind::symbol || kind == Kind::index; }
};

using Dims = std::vector<Dim>;

Dim operator+(Dim a, Dim b);
Dim operator-(Dim a, Dim b);
Dim operator-(Dim a);
Dim operator*(Dim a, Dim b);
/// Rounds down. The divisor must not be negative; where it is zero the result is unspecified.
Dim operator/(Dim a, Dim b);
Dim operator%(Dim a, Dim b);
Dim min(Dim a, Dim b);
Dim max(Dim a, Dim b);
inline Dim ceil_div(Dim a, Dim b) { return (a + b - 1) / b; }
Dim product(const Dims& dims);

/// The numeric meaning of a compound atom.
int64_t apply(Atom::Kind kind, int64_t left, int64_t right);
/// The symbolic one.
Dim apply(Atom::Kind kind, Dim left, Dim right);

/// True only on proof. False means "not known".
bool provably_le(Dim a, Dim b);
inline bool provably_multiple(Dim a, int64_t factor) { return a % factor == 0; }

/// Replaces each variable by what `replacement` returns for it.
Dim substitute(Dim dim, const std::function<Dim(Dim)>& replacement);
Dim substitute(Dim dim, Dim variable, Dim value);
/// Turns b*(a/b) + a%b back into a, wherever it occurs.
Dim recombine(Dim dim);

/// Adds the variables of `dim` that `found` lacks, in a fixed order.
void collect_variables(Dim dim, Dims& found);
bool depends_on(Dim dim, Dim variable);
/// If `dim` is slope * variable + rest, where neither part holds the variable: the slope.
std::optional<Dim> slope(Dim dim, Dim variable);

int64_t evaluate(Dim dim, const Sizes& sizes);
std::vector<int64_t> evaluate(const Dims& dims, const Sizes& sizes);

/// Text without spaces, such as "2*batch+(h+1)/2".
std::string to_string(Dim dim);
/// "[batch,3,224]".
std::string to_string(const Dims& dims);
Dim parse_dim(std::string_view text, const std::function<Dim(const std::string&)>& variable);

}  // namespace burnish
