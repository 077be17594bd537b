// Printing and parsing Dims.
#include <cctype>

#include "core/dim.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish {
namespace {

using Kind = Atom::Kind;

std::string operand_text(Dim dim) {
  const bool plain = dim.is_constant() ? dim.value() >= 0
                                       : dim.as_atom() != nullptr && dim.as_atom()->is_variable();
  return plain ? to_string(dim) : "(" + to_string(dim) + ")";
}

std::string atom_text(const Atom& atom, bool alone) {
  if (atom.kind == Kind::symbol) return atom.name;
  if (atom.kind == Kind::index) return "$" + atom.name;
  if (atom.kind == Kind::min || atom.kind == Kind::max) {
    return fmt::format("{}({},{})", atom.kind == Kind::min ? "min" : "max", to_string(atom.left),
                       to_string(atom.right));
  }
  const std::string text =
      operand_text(atom.left) + (atom.kind == Kind::divide ? "/" : "%") + operand_text(atom.right);
  return alone ? text : "(" + text + ")";
}

class Parser {
 public:
  Parser(std::string_view text, const std::function<Dim(const std::string&)>& variable)
      : text_(text), rest_(text), variable_(variable) {}

  Dim parse() {
    const Dim result = sum();
    require(rest_.empty());
    return result;
  }

 private:
  void require(bool condition) const {
    if (!condition) fail("\"{}\" is not a size formula", text_);
  }

  bool accept(char c) {
    if (!rest_.starts_with(c)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  Dim sum() {
    constexpr int kDeepest = 256;
    require(++depth_ < kDeepest);
    Dim result = accept('-') ? -product() : product();
    while (rest_.starts_with('+') || rest_.starts_with('-')) {
      const int sign = accept('+') || !accept('-') ? 1 : -1;
      result = result + product() * sign;
    }
    --depth_;
    return result;
  }

  Dim product() {
    Dim result = factor();
    while (true) {
      if (accept('*')) {
        result = result * factor();
      } else if (accept('/')) {
        result = result / factor();
      } else if (accept('%')) {
        result = result % factor();
      } else {
        return result;
      }
    }
  }

  Dim factor() {
    if (accept('(')) {
      const Dim inner = sum();
      require(accept(')'));
      return inner;
    }
    const std::string word(rest_.substr(0, rest_.find_first_of("+-*/%(),")));
    require(!word.empty());
    rest_.remove_prefix(word.size());
    if (std::isdigit(static_cast<unsigned char>(word.front())) != 0) return parse_integer(word);
    if (!accept('(')) return variable_(word);
    const Dim left = sum();
    require((word == "min" || word == "max") && accept(','));
    const Dim right = sum();
    require(accept(')'));
    return word == "min" ? min(left, right) : max(left, right);
  }

  std::string_view text_;
  std::string_view rest_;
  const std::function<Dim(const std::string&)>& variable_;
  int depth_ = 0;
};

}  // namespace

std::string to_string(Dim dim) {
  std::string text;
  for (const Term& term : dim.terms()) {
    const int64_t magnitude = std::abs(term.coefficient);
    if (term.coefficient < 0 || !text.empty()) text += term.coefficient < 0 ? '-' : '+';
    std::vector<std::string> factors;
    if (magnitude != 1) factors.push_back(std::to_string(magnitude));
    for (const Atom* atom : term.factors) {
      factors.push_back(atom_text(*atom, magnitude == 1 && term.factors.size() == 1));
    }
    text += fmt::format("{}", fmt::join(factors, "*"));
  }
  if (text.empty()) return std::to_string(dim.constant_term());
  return dim.constant_term() == 0 ? text : fmt::format("{}{:+}", text, dim.constant_term());
}

std::string to_string(const Dims& dims) {
  std::string text;
  for (const Dim dim : dims) text += (text.empty() ? "" : ",") + to_string(dim);
  return "[" + text + "]";
}

Dim parse_dim(std::string_view text, const std::function<Dim(const std::string&)>& variable) {
  // The least int64 has no positive twin, so a plain number is read with its sign.
  if (text.find_first_not_of("0123456789", text.starts_with('-') ? 1 : 0) ==
      std::string_view::npos) {
    return parse_integer(text);
  }
  return Parser(text, variable).parse();
}

}  // namespace burnish
