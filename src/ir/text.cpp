#include "ir/text.h"

#include <algorithm>
#include <map>
#include <random>

#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"

namespace burnish::ir {
namespace {

constexpr std::array<std::string_view, 5> kReductions{"sum", "mean", "product", "min", "max"};

std::string print(bool value) { return value ? "true" : "false"; }
std::string print(int64_t value) { return std::to_string(value); }
std::string print(double value) { return fmt::format("{}", value); }
std::string print(Dim value) { return to_string(value); }
std::string print(const Dims& value) { return to_string(value); }
std::string print(const Shape& value) { return to_string(to_dims(value)); }
std::string print(const Type& value) { return to_string(value); }
std::string print(const std::string& value) { return value; }
std::string print(const std::vector<Type>& types) {
  std::vector<std::string> texts;
  for (const Type& type : types) texts.push_back(to_string(type));
  return fmt::format("{}", fmt::join(texts, ";"));
}
std::string print(DType value) { return short_name(value); }
std::string print(Fn value) { return std::string(info(value).name); }
std::string print(Reduction value) {
  return std::string(kReductions.at(static_cast<size_t>(value)));
}

std::vector<std::string_view> list_items(std::string_view text) {
  if (!text.starts_with('[') || !text.ends_with(']')) fail("\"{}\" is not a list", text);
  return split(text.substr(1, text.size() - 2), ',');
}

struct Reader {
  const SymbolLookup& symbols;

  static void read(std::string_view text, bool& value) { value = text == "true"; }
  static void read(std::string_view text, int64_t& value) { value = parse_integer(text); }
  static void read(std::string_view text, double& value) { value = parse_real(text); }
  static void read(std::string_view text, DType& value) { value = parse_dtype(text); }
  void read(std::string_view text, Dim& value) const { value = parse_dim(text, symbols); }

  template <class T>
  void read(std::string_view text, std::vector<T>& values) const {
    values.clear();
    for (const std::string_view item : list_items(text)) read(item, values.emplace_back());
  }

  void read(std::string_view text, Type& value) const {
    const size_t bracket = std::min(text.find('['), text.size());
    read(text.substr(0, bracket), value.dtype);
    read(text.substr(bracket), value.shape);
  }

  void read(std::string_view text, std::vector<Type>& types) const {
    types.clear();
    for (const std::string_view item : split(text, ';')) read(item, types.emplace_back());
  }

  static void read(std::string_view text, std::string& value) { value = text; }

  static void read(std::string_view text, Fn& value) {
    const std::optional<Fn> fn = find_fn(text);
    if (!fn) fail<UnsupportedError>("the function \"{}\" is unknown; upgrade Burnish", text);
    value = *fn;
  }

  static void read(std::string_view text, Reduction& value) {
    const auto* found = std::ranges::find(kReductions, text);
    if (found == kReductions.end()) {
      fail<UnsupportedError>("the reduction \"{}\" is unknown; upgrade Burnish", text);
    }
    value = static_cast<Reduction>(found - kReductions.begin());
  }
};

template <size_t kIndex = 0>
Op default_op(std::string_view name) {
  if constexpr (kIndex == std::variant_size_v<Op>) {
    fail<UnsupportedError>("the primitive \"{}\" is unknown; upgrade Burnish", name);
  } else {
    using Candidate = std::variant_alternative_t<kIndex, Op>;
    return Candidate::kName == name ? Op(Candidate{}) : default_op<kIndex + 1>(name);
  }
}

std::string constant_text(const Node& node) {
  constexpr int64_t kMostShown = 8;
  const Weight& weight = *node.as<Constant>()->weight;
  std::string text = "constant " + to_string(node.type);
  if (element_count(weight.shape) > kMostShown) return text;
  const Tensor values = weight.load().converted(DType::float32);
  return fmt::format("{} values=[{}]", text,
                     fmt::join(values.data<float>(), values.data<float>() + values.size(), ","));
}

std::string node_text(const Node& node) {
  if (node.is<Input>()) return "input " + to_string(node.type);
  if (node.is<Constant>()) return constant_text(node);
  const Map* map = node.as<Map>();
  std::string text = map != nullptr ? print(map->fn) : std::string(name_of(node.op));
  for (const NodeId operand : node.inputs) text += fmt::format(" v{}", operand);
  if (map != nullptr) return text + " dtype=" + print(map->dtype);
  for (const auto& [name, value] : attributes_of(node.op))
    text += fmt::format(" {}={}", name, value);
  for (const Body& body : bodies_of(node.op)) text += " {\n" + to_string(*body) + "}";
  return text;
}

Constant parse_constant(const Type& type, const Attributes& attributes, size_t seed) {
  const Tensor values(DType::float64, evaluate(type.shape, {}));
  const auto given =
      attributes.empty() ? std::vector<std::string_view>{} : list_items(attributes.front().second);
  std::mt19937 random(seed);
  for (int64_t i = 0; i < values.size(); ++i) {
    values.data<double>()[i] = given.empty() ? static_cast<double>(random()) * 0x1p-31 - 1
                                             : parse_real(given[i % given.size()]);
  }
  return {resident_weight(values.converted(type.dtype))};
}

class GraphParser {
 public:
  Graph parse(std::string_view text) {
    for (const std::string_view line : split(text, '\n')) {
      with_location(std::string(line), [&] { parse_line(line); });
    }
    return std::move(graph_);
  }

 private:
  NodeId find(std::string_view name) const {
    const auto found = names_.find(name);
    if (found == names_.end()) fail("\"{}\" is not defined", name);
    return found->second;
  }

  void parse_line(std::string_view line) {
    const size_t hash = line.find(" # ");
    std::vector<std::string_view> words = split(line.substr(0, hash), ' ');
    std::erase(words, "");
    if (words.empty()) return;
    if (words[0] == "return") {
      for (size_t i = 1; i < words.size(); ++i) {
        graph_.outputs.push_back({std::string(words[i]), find(words[i])});
      }
      return;
    }
    if (words.size() < 4 || words[1] != "=") fail("expected \"name = primitive operands\"");
    const std::uint32_t source = graph_.source_names.add(
        std::string(hash == std::string_view::npos ? words[0] : line.substr(hash + 3)));
    const bool typed = words[2] == "input" || words[2] == "constant";
    std::vector<NodeId> operands;
    Attributes attributes;
    for (size_t i = typed ? 4 : 3; i < words.size(); ++i) {
      const size_t equals = words[i].find('=');
      if (equals == std::string_view::npos) {
        operands.push_back(find(words[i]));
      } else {
        attributes.emplace_back(words[i].substr(0, equals), words[i].substr(equals + 1));
      }
    }
    Op op = typed ? source_op(words[2], words[3], attributes)
                  : computing_op(words[2], operands, attributes);
    const NodeId id = graph_.add(std::move(op), operands, typed ? Sources{} : Sources{source});
    names_[std::string(words[0])] = id;
    if (words[2] == "input") graph_.inputs.push_back({std::string(words[0]), id});
  }

  Op source_op(std::string_view name, std::string_view text, const Attributes& attributes) const {
    Type type;
    Reader{symbols_}.read(text, type);
    return name == "input" ? Op(Input{type}) : parse_constant(type, attributes, names_.size());
  }

  Op computing_op(std::string_view name, const std::vector<NodeId>& operands,
                  Attributes attributes) const {
    const std::optional<Fn> fn = find_fn(name);
    if (!fn || operands.empty()) return make_op(name, attributes, symbols_);
    if (attributes.empty()) {
      attributes.emplace_back(
          "dtype", print(info(*fn).gives_boolean ? DType::boolean
                                                 : graph_[operands[*fn == Fn::select]].type.dtype));
    }
    attributes.emplace_back("fn", name);
    return make_op(Map::kName, attributes, symbols_);
  }

  Graph graph_;
  std::map<std::string, NodeId, std::less<>> names_;
  SymbolLookup symbols_ = [](const std::string& name) {
    return Dim::symbol(name, name.starts_with(kDataSymbolPrefix) ? 0 : 1);
  };
};

}  // namespace

Attributes attributes_of(Op op) {
  Attributes attributes;
  const auto field = [&](const char* name, const auto& value) {
    attributes.emplace_back(name, print(value));
  };
  std::visit([&](auto& held) { held.fields(field); }, op);
  return attributes;
}

Op make_op(std::string_view name, const Attributes& attributes, const SymbolLookup& symbols) {
  Op op = default_op(name);
  for (const auto& attribute : attributes) {
    bool known = false;
    const auto field = [&](const char* field_name, auto& value) {
      if (attribute.first != field_name) return;
      Reader{symbols}.read(attribute.second, value);
      known = true;
    };
    std::visit([&](auto& held) { held.fields(field); }, op);
    if (!known) {
      fail<UnsupportedError>("{} has no attribute \"{}\"; upgrade Burnish", name, attribute.first);
    }
  }
  return op;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    text += fmt::format("v{} = {}\n", id, node_text(graph[id]));
  }
  text += "return";
  for (const Port& output : graph.outputs) text += fmt::format(" v{}", output.node);
  return text + "\n";
}

Graph parse_graph(std::string_view text) { return GraphParser().parse(text); }

}  // namespace burnish::ir
