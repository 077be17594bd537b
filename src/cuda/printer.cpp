#include "cuda/printer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.h"
#include "core/narrow.h"
#include "kernel/merge_steps.h"

namespace burnish::cuda {
namespace {

using kernel::Instr;
using Kind = Instr::Kind;

/// Whether 32 bits hold every index, with room for the sums on the way and for tiles past the edge.
bool fits_32_bits(const kernel::Problem& problem) {
  const auto fits = [](Dim formula) {
    constexpr int64_t kLimit = int64_t{1} << 30U;
    return formula.range().low > -kLimit && formula.range().high < kLimit;
  };
  Dims all = problem.symbols();
  for (const kernel::Slot& slot : problem.slots) all.push_back(slot.elements);
  all.push_back(product(kernel::extents(problem.kernel.outer)));
  all.push_back(product(kernel::extents(problem.kernel.inner)));
  for (const Instr& instr : problem.kernel.body) {
    all.push_back(instr.expr);
    all.insert(all.end(), instr.guards.begin(), instr.guards.end());
  }
  return std::ranges::all_of(all, fits);
}

std::string codec(DType narrow) {
  if (narrow == DType::float8_e8m0fnu) return "NarrowPower";
  if (is_narrow_float(narrow)) {
    const auto& [bits, mantissa, bias, largest, overflow, nan] = narrow_float(narrow);
    return fmt::format("NarrowFloat<{}, {}, {}, {}, {}, {}>", bits, mantissa, bias, largest,
                       overflow, nan);
  }
  const auto [low, high] = finite_range(narrow);
  return fmt::format("NarrowInteger<{}, {}>", static_cast<int>(low), static_cast<int>(high));
}

std::string cast_text(ir::Fn fn, DType from, DType to, std::string operand) {
  if (fn == ir::Fn::bit_cast) {
    return fmt::format("convert<{}>(reinterpret<{}>(convert<{}>({})))", value_type(to),
                       short_name(to), short_name(from), operand);
  }
  if (is_narrow(from)) operand = fmt::format("{}::decode({})", codec(from), operand);
  if (is_narrow(to)) return fmt::format("{}::encode({})", codec(to), operand);
  return fmt::format("convert<{}>(convert<{}>({}))", value_type(to), short_name(to), operand);
}

/// A float32 value as `factor` times another, by a constant that it is multiplied or divided by.
struct Scaled {
  int value = 0;
  double factor = 1;
};

Scaled as_scaled(const std::vector<Instr>& body, int value) {
  const Instr& instr = body[value];
  if (instr.kind != Kind::map || (instr.fn != ir::Fn::mul && instr.fn != ir::Fn::div))
    return {value};
  const size_t side =
      instr.fn == ir::Fn::mul && body[instr.operands[0]].kind == Kind::constant ? 0 : 1;
  const Instr& constant = body[instr.operands[side]];
  const double factor = instr.fn == ir::Fn::mul ? constant.value.real : 1 / constant.value.real;
  const bool is_modest = constant.kind == Kind::constant && factor >= 0.125 && factor <= 8;
  return is_modest ? Scaled{instr.operands[1 - side], factor} : Scaled{value};
}

/// height * (erf(argument) + 1), as GELU has it.
struct RaisedErf {
  Scaled argument;
  double height = 1;
};

std::optional<RaisedErf> as_raised_erf(const std::vector<Instr>& body, const Instr& sum) {
  if (sum.fn != ir::Fn::add || compute_type(sum.dtype) != DType::float32) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const Instr& constant = body[sum.operands[side]];
    const auto [term, height] = as_scaled(body, sum.operands[1 - side]);
    if (constant.kind == Kind::constant && constant.value.real == height &&
        body[term].kind == Kind::map && body[term].fn == ir::Fn::erf)
      return RaisedErf{as_scaled(body, body[term].operands[0]), height};
  }
  return std::nullopt;
}

/// Takes the lane out of a guard that changes only between groups of lanes.
Dim for_all_lanes(Dim guard, Dim lane) {
  const int64_t width = lane.extent().value();
  const std::optional<Dim> step = slope(guard, lane);
  const bool between = (step == Dim(1) && provably_multiple(guard - lane, width)) ||
                       (step == Dim(-1) && provably_multiple(guard + lane + 1, width));
  return between ? substitute(guard, lane, 0) : guard;
}

}  // namespace

std::string value_type(DType dtype) { return short_name(compute_type(dtype)); }

std::string element_type(DType dtype) {
  return dtype == DType::float8_e4m3fn ? "e4m3" : short_name(dtype);
}

std::string literal(DType dtype, Scalar value) {
  if (dtype == DType::float64)
    return fmt::format("__longlong_as_double({:#x}ULL)", std::bit_cast<std::uint64_t>(value.real));
  if (is_float(dtype))
    return fmt::format("__uint_as_float({:#x})",
                       std::bit_cast<std::uint32_t>(static_cast<float>(value.real)));
  return fmt::format("{}({:#x}ULL)", value_type(dtype), static_cast<std::uint64_t>(value.integer));
}

int widest_run(Dim extent, int most) {
  while (most > 1 && !provably_multiple(extent, most)) most /= 2;
  return most;
}

FormulaPrinter::FormulaPrinter(const kernel::Problem& problem)
    : problem_(problem), symbols_(problem.symbols()) {}

std::string FormulaPrinter::atom_text(const Atom& atom) const {
  if (atom.kind == Atom::Kind::symbol) {
    return fmt::format("Index(p.size[{}])",
                       std::ranges::find(symbols_, &atom, &Dim::as_atom) - symbols_.begin());
  }
  if (atom.kind == Atom::Kind::index) {
    const auto found = renamed_.find(atom.name);
    return found == renamed_.end() ? atom.name : found->second;
  }
  const bool plain = provably_le(0, atom.left);
  const char* function = atom.kind == Atom::Kind::min   ? "fn_min"
                         : atom.kind == Atom::Kind::max ? "fn_max"
                         : atom.kind == Atom::Kind::divide
                             ? (plain ? "quotient" : "fn_floor_quotient")
                             : (plain ? "fn_remainder_of" : "fn_mod");
  return fmt::format("{}({}, {})", function, (*this)(atom.left), (*this)(atom.right));
}

std::string FormulaPrinter::operator()(Dim formula) const {
  std::vector<std::string> terms;
  for (const Term& term : formula.terms()) {
    std::string text = term.coefficient == 1 ? "" : fmt::format("Index({})*", term.coefficient);
    for (const Atom* factor : term.factors) text += atom_text(*factor) + "*";
    text.pop_back();
    terms.push_back(std::move(text));
  }
  if (formula.constant_term() != 0 || terms.empty())
    terms.push_back(std::to_string(formula.constant_term()));
  return fmt::format("Index({})", fmt::join(terms, " + "));
}

std::string FormulaPrinter::pointer(int slot) const {
  // A caller's boolean may be any byte, where the compiler takes a bool to be 0 or 1.
  const DType dtype = problem_.slots[slot].dtype;
  return fmt::format("static_cast<{}*>(p.slot[{}])",
                     short_name(dtype == DType::boolean ? DType::uint8 : dtype), slot);
}

KernelSource FormulaPrinter::kernel(const std::string& header, const std::string& declarations,
                                    const std::string& attributes, const std::string& body,
                                    std::vector<TensorMap> maps) const {
  std::string members = fmt::format("void* slot[{}];", problem_.slots.size());
  if (!symbols_.empty()) members += fmt::format(" i64 size[{}];", symbols_.size());
  members += " Manner manner;";
  if (!maps.empty()) members += fmt::format(" TensorMap map[{}];", maps.size());
  KernelSource source{.name = "burnish_" + problem_.kind(), .symbols = symbols_};
  source.text = fmt::format(
      "#include \"manner.cuh\"\n#include \"{}\"\nusing Index = {};\nstruct Params {{ {} }};\n{}"
      "extern \"C\" __global__ void {} {}(const {}Params p) {{\np.manner.start();\n{}}}\n",
      header, fits_32_bits(problem_) ? "i32" : "i64", members, declarations, attributes,
      source.name, maps.empty() ? "" : "__grid_constant__ ", body);
  source.maps = std::move(maps);
  source.written_slots = kernel::written_slots(problem_);
  return source;
}

BodyPrinter::BodyPrinter(const kernel::Problem& problem, FormulaPrinter& formulas, Dim variable,
                         int width, int trips)
    : problem_(problem),
      formulas_(formulas),
      kernel_(kernel::with_converting_moves(problem.kernel)),
      width_(width),
      trips_(trips),
      lane_(Dim::index("lane", width)),
      lanes_(kernel_.body.size()),
      inner_(varies_with(kernel_, kernel_.inner)) {
  if (width > 1) {
    const Dim group = Dim::index(variable.name(), variable.extent() / width);
    map_formulas(kernel_, [&](Dim formula) {
      return recombine(substitute(formula, variable, group * width + lane_));
    });
    for (Instr& instr : kernel_.body) {
      for (Dim& guard : instr.guards) guard = for_all_lanes(guard, lane_);
    }
    Dims& list = std::ranges::count(kernel_.inner, variable) > 0 ? kernel_.inner : kernel_.outer;
    std::ranges::replace(list, variable, group);
    list.push_back(lane_);
    lanes_ = varies_with(kernel_, {lane_});
    list.pop_back();
  }
  for (int i = 0; i < std::ssize(kernel_.body); ++i) {
    if (kernel_.body[i].kind == Kind::position)
      formulas_.rename(kernel_.body[i].expr, "Index(" + value(i) + ")");
  }
}

bool BodyPrinter::is_weight_load(int i) const {
  const Instr& instr = kernel_.body[i];
  return instr.kind == Kind::load && instr.positions.empty() &&
         problem_.slots[instr.slot].role == kernel::Role::weight;
}

std::string BodyPrinter::value(int i) const {
  return fmt::format("t{}{}{}", i, trips_ > 0 && inner_[i] ? "[trip]" : "",
                     lanes_[i] ? "[lane]" : "");
}

std::string BodyPrinter::declare(int i) const {
  return fmt::format("{} t{}{}{};\n", value_type(kernel_.body[i].dtype), i,
                     trips_ > 0 && inner_[i] ? fmt::format("[{}]", trips_) : "",
                     lanes_[i] ? fmt::format("[{}]", width_) : "");
}

std::string BodyPrinter::for_lanes(const std::string& statement) const {
  return fmt::format("UNROLL for (int lane = 0; lane < {}; ++lane) {}", width_, statement);
}

std::string BodyPrinter::condition(const Dims& guards) const {
  std::vector<std::string> tests;
  for (const Dim guard : guards) tests.push_back(formulas_(guard) + " >= 0");
  return tests.empty() ? "true" : fmt::format("{}", fmt::join(tests, " && "));
}

std::optional<std::string> BodyPrinter::packet_address(const Instr& instr) const {
  const auto by_lane = [&](Dim guard) { return depends_on(guard, lane_); };
  const auto from_lanes = [&](int position) -> bool { return lanes_[position]; };
  if (width_ == 1 || slope(instr.expr, lane_) != Dim(1) ||
      std::ranges::any_of(instr.guards, by_lane) ||
      std::ranges::any_of(instr.positions, from_lanes) ||
      !provably_multiple(instr.expr - lane_, width_)) {
    return std::nullopt;
  }
  return formulas_.pointer(instr.slot) + " + " + formulas_(instr.expr - lane_);
}

std::string BodyPrinter::expression(const Instr& instr) const {
  const std::string type = value_type(instr.dtype);
  std::vector<std::string> operands;
  for (const int operand : instr.operands) operands.push_back(value(operand));
  switch (instr.kind) {
    case Kind::constant:
      return literal(instr.dtype, instr.value);
    case Kind::index:
      return formulas_(instr.expr);
    case Kind::position:
      return fmt::format("resolve_position({}, {})", operands[0], formulas_(instr.expr.extent()));
    case Kind::accumulator:
      return fmt::format("f32(sums[{}{}])", width_ > 1 ? "lane" : "0",
                         instr.value.integer != 0 ? fmt::format(" + {}", width_) : "");
    case Kind::reduce:
      return literal(instr.dtype, identity(instr.reduction, instr.dtype));
    case Kind::choose:
      return fmt::format("{} ? {} : {}", condition(instr.guards), operands[0], operands[1]);
    case Kind::load:
      return fmt::format("{0} ? convert<{1}>({2}[{3}]) : {1}(0)", condition(instr.guards), type,
                         formulas_.pointer(instr.slot), formulas_(instr.expr));
    default:
      break;
  }
  if (instr.fn == ir::Fn::cast || instr.fn == ir::Fn::bit_cast)
    return cast_text(instr.fn, kernel_.body[instr.operands[0]].dtype, instr.dtype, operands[0]);
  if (instr.fn == ir::Fn::saturate)
    return fmt::format("{}(saturate<{}>({}))", type, element_type(instr.dtype), operands[0]);
  if (const std::optional<RaisedErf> erf = as_raised_erf(kernel_.body, instr)) {
    return fmt::format("raised_erf({}, {}, {}, {})", value(erf->argument.value),
                       erf->argument.factor, erf->height, std::log2(erf->height));
  }
  return fmt::format("fn_{}({})", info(instr.fn).name, fmt::join(operands, ", "));
}

std::string BodyPrinter::compute(int i) const {
  const Instr& instr = kernel_.body[i];
  std::string assignment = fmt::format("{} = {};\n", value(i), expression(instr));
  if (!lanes_[i]) return assignment;
  const std::optional<std::string> address =
      instr.kind == Kind::load ? packet_address(instr) : std::nullopt;
  if (!address) return for_lanes(assignment);
  return fmt::format("load_packet(t{}{}, {}{});\n", i, trips_ > 0 && inner_[i] ? "[trip]" : "",
                     *address, instr.guards.empty() ? "" : ", " + condition(instr.guards));
}

std::string BodyPrinter::store(int i, const std::string& lanes) const {
  const Instr& instr = kernel_.body[i];
  const std::string guard = instr.guards.empty() ? "" : "if (" + condition(instr.guards) + ") ";
  const bool saturates = is_code(instr.dtype) && is_float(kernel_.body[instr.operands[0]].dtype);
  const std::string type = saturates ? element_type(instr.dtype) : short_name(instr.dtype);
  if (const std::optional<std::string> address = packet_address(instr)) {
    return fmt::format("{}{}({}, {});\n", guard,
                       saturates ? "store_saturated<" + type + ">" : "store_packet", *address,
                       lanes);
  }
  return for_lanes(fmt::format("{}{}[{}] = {}<{}>({}[lane]);\n", guard,
                               formulas_.pointer(instr.slot), formulas_(instr.expr),
                               saturates ? "saturate" : "convert", type, lanes));
}

std::string BodyPrinter::prefetch(int i) const {
  const Instr& instr = kernel_.body[i];
  if (!instr.guards.empty()) return "";
  return fmt::format("prefetch({} + {});\n", formulas_.pointer(instr.slot),
                     formulas_(substitute(instr.expr, lane_, 0)));
}

}  // namespace burnish::cuda
