#include "builder/sections.h"

#include <algorithm>
#include <array>
#include <map>

#include "builder/flat.h"
#include "burnish/engine.h"
#include "core/fail.h"
#include "core/strides.h"
#include "core/tensor.h"
#include "ir/origin.h"
#include "ir/scopes.h"
#include "ir/text.h"

namespace burnish::builder {
namespace {

constexpr std::array<std::string_view, 3> kConstraintKinds{"equal", "at_most", "broadcasts_to"};

std::map<std::string, std::string> pairs(const flatbuffers::Vector<Offset<schema::Pair>>& stored) {
  const Facts all = decode_pairs(stored);
  return {all.begin(), all.end()};
}

void decode_quantization(const schema::Options& stored, BuildOptions& options) {
  if (stored.quantize() == nullptr || stored.calibration() == nullptr ||
      stored.lifted_layers() == nullptr)
    return;
  options.quantize = parse_quantization(stored.quantize()->str());
  for (const schema::Range* given : *stored.calibration()) {
    options.calibration[given->tensor()->str()] = {given->scale(), given->low(), given->high(),
                                                   numbers(given->channels()),
                                                   numbers(given->means())};
  }
  for (const schema::LiftedLayer* layer : *stored.lifted_layers()) {
    options.lifted_layers.push_back(
        {layer->name()->str(), parse_precision(layer->precision()->str()), layer->reason()->str()});
  }
}

BuildOptions decode_options(const schema::Options& stored) {
  const backend::SearchOptions search = decode_search(*stored.search());
  BuildOptions options{.precision = parse_precision(stored.precision()->str()),
                       .io_formats = pairs(*stored.io_formats()),
                       .optimization_level = search.level,
                       .workspace_limit = search.workspace_limit,
                       .disabled_libraries = search.disabled_libraries,
                       .tune_streams = search.streams};
  for (const schema::Pair* pair : *stored.layer_precisions()) {
    options.layer_precisions.emplace_back(pair->name()->str(),
                                          parse_precision(pair->value()->str()));
  }
  if (stored.padded_outputs() != nullptr) options.padded_outputs = strings(stored.padded_outputs());
  if (stored.in_place_outputs() != nullptr) {
    options.in_place_outputs = pairs(*stored.in_place_outputs());
  }
  decode_quantization(stored, options);
  if (stored.layer_tactics() != nullptr)
    options.layer_tactics = decode_pairs(*stored.layer_tactics());
  options.timing_only = stored.timing_only();
  options.overlap_layers = stored.overlap_layers();
  if (stored.profiles() == nullptr) return options;
  for (const schema::GivenProfile* given : *stored.profiles()) {
    Profile& profile = options.profiles.emplace_back();
    for (const schema::InputRange* range : *given->ranges()) {
      profile[range->input()->str()] = {numbers(range->min()), numbers(range->opt()),
                                        numbers(range->max())};
    }
  }
  return options;
}

class ModelEncoder {
  template <class Items>
  auto all(const Items& items) {
    return encode_each(out_, items, [&](const auto& item) { return this->table(item); });
  }

 public:
  explicit ModelEncoder(const ir::Graph& graph) : graph_(graph), symbols_(input_symbols(graph)) {}

  std::string encode(const std::vector<ops::SizeProfile>& profiles, const BuildOptions& options,
                     bool keeps_weights_apart) {
    const auto symbols = all(symbols_);
    const auto nodes = all(graph_.nodes);
    const auto weights = all(weights_);
    const auto inputs = all(graph_.inputs);
    const auto outputs = all(graph_.outputs);
    const auto constraints = all(graph_.constraints);
    const auto names = out_.CreateVectorOfStrings(graph_.source_names.all());
    const auto ranges = all(profiles);
    const auto data_symbols = all(ir::data_symbols(graph_));
    const auto tensor_names = out_.CreateVectorOfStrings(graph_.source_names.tensors());
    const auto producer = out_.CreateString(version());
    return finish(
        out_, schema::CreateModel(out_, symbols, weights, nodes, inputs, outputs, constraints,
                                  names, ranges, table(options, keeps_weights_apart), data_symbols,
                                  tensor_names, producer));
  }

  const std::vector<ir::WeightRef>& sections() const { return sections_; }

 private:
  Offset<schema::Symbol> table(Dim symbol) {
    return schema::CreateSymbolDirect(out_, symbol.name().c_str(), symbol.range().low,
                                      symbol.range().high);
  }

  /// A large weight is stored in the order in which it lies, so that a matrix and its transpose are
  /// one section, and neither saving nor loading has to turn it.
  Offset<schema::Weight> table(const ir::WeightRef& weight) {
    const auto dtype = out_.CreateSharedString(to_string(weight->dtype));
    const auto shape = out_.CreateVector(weight->shape);
    if (element_count(weight->shape) <= ir::kLargestSmallWeight) {
      sections_.push_back(weight);
      return schema::CreateWeight(out_, dtype, shape);
    }
    const Shape order = memory_order(ir::view_of(weight).strides);
    const ir::WeightRef stored = ir::transposed(weight, order);
    const auto [entry, added] =
        section_numbers_.try_emplace(ir::identity_of(*stored), static_cast<int>(sections_.size()));
    if (added) sections_.push_back(stored);
    const Shape dense = dense_strides(stored->shape);
    Shape strides(order.size());
    for (size_t i = 0; i < order.size(); ++i) strides[order[i]] = dense[i];
    return schema::CreateWeight(
        out_, dtype, shape, added ? -1 : entry->second,
        is_row_major(weight->shape, strides) ? 0 : out_.CreateVector(strides));
  }

  Offset<schema::Node> table(const ir::Node& node) {
    int weight = -1;
    if (const auto* constant = node.as<ir::Constant>()) {
      const auto [entry, added] =
          positions_.try_emplace(constant->weight.get(), static_cast<int>(weights_.size()));
      if (added) weights_.push_back(constant->weight);
      weight = entry->second;
    }
    const auto primitive = out_.CreateSharedString(std::string(ir::name_of(node.op)));
    const auto attributes = encode_each(out_, ir::attributes_of(node.op), [&](const auto& pair) {
      return encode_pair(out_, pair.first, pair.second);
    });
    const auto operands = out_.CreateVector(node.inputs);
    const auto sources = out_.CreateVector(node.sources);
    const auto bodies = ir::bodies_of(node.op).empty() ? 0 : all(ir::bodies_of(node.op));
    const auto tensors = node.tensors.empty() ? 0 : out_.CreateVector(node.tensors);
    return schema::CreateNode(out_, primitive, attributes, operands, sources, weight, bodies,
                              tensors);
  }

  Offset<schema::Body> table(const ir::Body& body) {
    const auto nodes = all(body->nodes);
    const auto inputs = all(body->inputs);
    const auto outputs = all(body->outputs);
    return schema::CreateBody(out_, nodes, inputs, outputs, all(body->constraints));
  }

  Offset<schema::Port> table(const ir::Port& port) {
    return schema::CreatePort(out_, out_.CreateString(port.name), port.node, port.overwrites);
  }

  Offset<schema::Constraint> table(const ir::Constraint& constraint) {
    const std::string kind(kConstraintKinds.at(static_cast<size_t>(constraint.kind)));
    return schema::CreateConstraintDirect(out_, kind.c_str(), to_string(constraint.left).c_str(),
                                          to_string(constraint.right).c_str(),
                                          constraint.origin.c_str());
  }

  Offset<schema::Profile> table(const ops::SizeProfile& profile) {
    const Shape low = evaluate(symbols_, profile.min);
    const Shape opt = evaluate(symbols_, profile.opt);
    const Shape high = evaluate(symbols_, profile.max);
    return schema::CreateProfileDirect(out_, &low, &opt, &high);
  }

  Offset<schema::GivenProfile> table(const Profile& profile) {
    const auto ranges = encode_each(out_, profile, [&](const auto& entry) {
      const ShapeRange& range = entry.second;
      return schema::CreateInputRangeDirect(out_, entry.first.c_str(), &range.min, &range.opt,
                                            &range.max);
    });
    return schema::CreateGivenProfile(out_, ranges);
  }

  Offset<schema::Pair> table(const std::pair<const std::string, std::string>& pair) {
    return encode_pair(out_, pair.first, pair.second);
  }

  Offset<schema::Range> table(const Calibration::value_type& entry) {
    const auto& [name, range] = entry;
    return schema::CreateRangeDirect(out_, name.c_str(), range.scale, range.low, range.high,
                                     &range.channels, &range.means);
  }

  Offset<schema::LiftedLayer> table(const LiftedLayer& layer) {
    return schema::CreateLiftedLayerDirect(
        out_, layer.name.c_str(), to_string(layer.precision).c_str(), layer.reason.c_str());
  }

  Offset<schema::Options> table(const BuildOptions& options, bool keeps_weights_apart) {
    const auto precision = out_.CreateString(to_string(options.precision));
    const auto layers = encode_each(out_, options.layer_precisions, [&](const auto& pair) {
      return encode_pair(out_, pair.first, to_string(pair.second));
    });
    const auto formats = all(options.io_formats);
    const auto profiles = all(options.profiles);
    const auto padded = out_.CreateVectorOfStrings(options.padded_outputs);
    const auto in_place = all(options.in_place_outputs);
    const auto quantize = out_.CreateString(to_string(options.quantize));
    const auto calibration = all(options.calibration);
    const auto lifted = all(options.lifted_layers);
    const auto tactics = encode_pairs(out_, options.layer_tactics);
    backend::SearchOptions search{options.optimization_level, options.workspace_limit,
                                  options.disabled_libraries, options.tune_streams};
    std::ranges::sort(search.disabled_libraries);
    return schema::CreateOptions(out_, precision, layers, formats, encode_search(out_, search),
                                 profiles, padded, in_place, keeps_weights_apart, quantize,
                                 calibration, lifted, tactics, options.timing_only,
                                 options.overlap_layers);
  }

  FlatBufferBuilder out_;
  const ir::Graph& graph_;
  Dims symbols_;
  std::vector<ir::WeightRef> weights_;
  std::map<const ir::Weight*, int> positions_;
  std::vector<ir::WeightRef> sections_;
  std::map<std::string, int> section_numbers_;
};

/// Rewrites look into resident weights but not into recipes. Making that depend on size alone
/// keeps the lowering the same whether a weight came from a pass or from the file.
ir::WeightRef settled(const ir::WeightRef& weight) {
  return element_count(weight->shape) <= ir::kLargestSmallWeight
             ? ir::resident_weight(dense_copy(weight->load().view()))
             : ir::section_weight(weight);
}

class ModelDecoder {
 public:
  explicit ModelDecoder(const schema::Model& stored) : stored_(stored) {}

  PortableModel decode(const WeightSource& source) {
    for (const schema::Symbol* symbol : *stored_.symbols()) symbols_.push_back(declare(*symbol));
    if (stored_.data_symbols() != nullptr) {
      for (const schema::Symbol* symbol : *stored_.data_symbols()) declare(*symbol);
    }
    for (const schema::Weight* weight : *stored_.weights())
      weights_.push_back(read(*weight, source));
    for (const std::string& name : strings(stored_.source_names())) names_.add(name);
    if (stored_.tensor_names() != nullptr) {
      for (const std::string& name : strings(stored_.tensor_names())) names_.add_tensor(name);
    }
    model_.producer = flatbuffers::GetString(stored_.producer());
    model_.graph = read_graph(stored_);
    read_overwrites();
    check_input_sizes();
    for (const schema::Profile* profile : *stored_.profiles()) add(*profile);
    require(!model_.profiles.empty(), "it has no profile");
    model_.search = decode_search(*stored_.options()->search());
    require(model_.search.level >= 0 &&
                model_.search.level <= backend::SearchOptions::kHighestLevel &&
                model_.search.streams >= 1 &&
                model_.search.streams <= backend::SearchOptions::kMostStreams,
            "its search options are out of range");
    model_.options = decode_options(*stored_.options());
    model_.keeps_weights_apart = stored_.options()->keeps_weights_apart();
    return std::move(model_);
  }

 private:
  static void require(bool condition, const char* detail) {
    if (!condition) fail_damaged(detail);
  }

  Dim declare(const schema::Symbol& stored) {
    require(0 <= stored.low() && stored.low() < stored.high(), "a symbol has no range");
    const Dim symbol = Dim::symbol(stored.name()->str(), stored.low(), stored.high());
    require(declared_.emplace(symbol.name(), symbol).second, "two symbols have one name");
    return symbol;
  }

  ir::WeightRef read(const schema::Weight& stored, const WeightSource& source) {
    const DType dtype = parse_dtype(stored.dtype()->str());
    const Shape shape = numbers(stored.shape());
    std::vector<ir::WeightRef>& sections = model_.sections;
    const int shared = stored.shared_section();
    require(shared < std::ssize(sections), "a weight has no section");
    if (shared < 0) sections.push_back(settled(source(sections.size(), dtype, shape)));
    const ir::WeightRef& section = shared < 0 ? sections.back() : sections[shared];
    if (section->resident) {
      require(shared < 0 && stored.strides() == nullptr, "a small weight has a layout");
      return section;
    }
    const int64_t count = element_count(shape);
    const Shape strides =
        stored.strides() == nullptr ? dense_strides(shape) : numbers(stored.strides());
    const auto is_inside = [&](int64_t stride) { return 0 < stride && stride <= count; };
    require(section->dtype == dtype && section->shape == Shape{count} &&
                strides.size() == shape.size() && std::ranges::all_of(strides, is_inside) &&
                is_permuted_dense(shape, strides),
            "a weight does not match its section");
    return ir::view_weight(dtype, shape, {section, 0, strides});
  }

  /// Takes a Model or a Body.
  template <class Stored>
  ir::Graph read_graph(const Stored& stored) {
    ir::Graph graph{.source_names = names_};
    graph.nodes.reserve(stored.nodes()->size());
    for (const schema::Node* node : *stored.nodes()) add(*node, graph);
    for (const schema::Port* port : *stored.inputs()) graph.inputs.push_back(read(*port, graph));
    for (const schema::Port* port : *stored.outputs()) graph.outputs.push_back(read(*port, graph));
    for (const schema::Constraint* each : *stored.constraints()) {
      graph.constraints.push_back(read(*each));
    }
    std::vector<bool> is_port(graph.nodes.size());
    for (const ir::Port& input : graph.inputs) {
      require(!is_port[input.node], "two inputs share a node");
      is_port[input.node] = true;
    }
    for (ir::NodeId id = 0; id < graph.nodes.size(); ++id) {
      require(graph[id].is<ir::Input>() == is_port[id], "its inputs do not match its graph");
    }
    return graph;
  }

  void add(const schema::Node& node, ir::Graph& graph) {
    ir::Attributes attributes;
    for (const schema::Pair* pair : *node.attributes()) {
      attributes.emplace_back(pair->name()->str(), pair->value()->str());
    }
    ir::Op op = ir::make_op(node.primitive()->str(), attributes, lookup_);
    require(!std::holds_alternative<ir::Stage>(op) && !std::holds_alternative<ir::PackedMatMul>(op),
            "its graph is not portable");
    if (auto* constant = std::get_if<ir::Constant>(&op)) {
      require(node.weight() >= 0 && node.weight() < std::ssize(weights_),
              "a constant has no weight");
      constant->weight = weights_[node.weight()];
    }
    const std::span<ir::Body> bodies = ir::bodies_of(op);
    require(bodies.size() == (node.bodies() == nullptr ? 0 : node.bodies()->size()),
            "a node has the wrong number of bodies");
    for (flatbuffers::uoffset_t i = 0; i < bodies.size(); ++i) {
      bodies[i] = std::make_shared<ir::Graph>(read_graph(*node.bodies()->Get(i)));
    }
    for (const std::uint32_t source : *node.sources()) {
      require(source < names_.all().size(), "a node has an unknown source");
    }
    graph.add(std::move(op), numbers(node.operands()), numbers(node.sources()));
    if (node.tensors() == nullptr) return;
    for (const std::uint32_t tensor : *node.tensors()) {
      require(tensor < names_.tensors().size(), "a node has an unknown tensor");
      graph.nodes.back().tensors.push_back(tensor);
    }
  }

  static ir::Port read(const schema::Port& port, const ir::Graph& graph) {
    require(port.node() < graph.nodes.size(), "a port has no node");
    return {port.name()->str(), port.node()};
  }

  void read_overwrites() {
    ir::Graph& graph = model_.graph;
    for (flatbuffers::uoffset_t i = 0; i < graph.outputs.size(); ++i) {
      const int input = stored_.outputs()->Get(i)->overwrites();
      if (input == -1) continue;
      require(input >= 0 && input < std::ssize(graph.inputs) &&
                  graph[graph.inputs[input].node].type == graph[graph.outputs[i].node].type &&
                  std::ranges::count(graph.outputs, input, &ir::Port::overwrites) == 0,
              "an output does not fit the input that it overwrites");
      graph.outputs[i].overwrites = input;
    }
  }

  void check_input_sizes() const {
    const ir::Graph& graph = model_.graph;
    for (const ir::Port& input : graph.inputs) {
      for (const Dim size : graph[input.node].type.shape) {
        require(size.is_constant() || std::ranges::count(symbols_, size) == 1,
                "an input's size is a formula");
      }
    }
    require(input_symbols(graph).size() == symbols_.size(), "no input sets one of its symbols");
  }

  ir::Constraint read(const schema::Constraint& constraint) const {
    const std::string name = constraint.kind()->str();
    const auto* kind = std::ranges::find(kConstraintKinds, name);
    if (kind == kConstraintKinds.end()) {
      fail<UnsupportedError>("the constraint \"{}\" is unknown; upgrade Burnish", name);
    }
    return {static_cast<ir::Constraint::Kind>(kind - kConstraintKinds.begin()),
            parse_dim(constraint.left()->str(), lookup_),
            parse_dim(constraint.right()->str(), lookup_), constraint.origin()->str()};
  }

  void add(const schema::Profile& stored) {
    const Shape low = numbers(stored.min());
    const Shape opt = numbers(stored.opt());
    const Shape high = numbers(stored.max());
    require(low.size() == symbols_.size() && opt.size() == low.size() && high.size() == low.size(),
            "a profile does not match its symbols");
    ops::SizeProfile& profile = model_.profiles.emplace_back();
    for (size_t i = 0; i < symbols_.size(); ++i) {
      const Interval range = symbols_[i].range();
      require(std::ranges::is_sorted(std::array{range.low, low[i], opt[i], high[i], range.high}),
              "a profile is out of order");
      profile.min[symbols_[i].name()] = low[i];
      profile.opt[symbols_[i].name()] = opt[i];
      profile.max[symbols_[i].name()] = high[i];
    }
  }

  const schema::Model& stored_;
  PortableModel model_;
  std::vector<ir::WeightRef> weights_;
  ir::SourceNames names_;
  Dims symbols_;  // Those of the inputs.
  std::map<std::string, Dim> declared_;
  ir::SymbolLookup lookup_ = [this](const std::string& name) {
    require(declared_.contains(name), "a size names an unknown symbol");
    return declared_.at(name);
  };
};

}  // namespace

PortableModel make_portable(const ir::Graph& graph, const std::vector<ops::SizeProfile>& profiles,
                            const BuildOptions& options, bool keeps_weights_apart) {
  ModelEncoder encoder(graph);
  const std::string bytes = encoder.encode(profiles, options, keeps_weights_apart);
  return decode_model(bytes, [&](size_t index, DType /*dtype*/, const Shape& /*shape*/) {
    return encoder.sections()[index];
  });
}

PortableModel decode_model(std::string_view bytes, const WeightSource& weights) {
  PortableModel model = ModelDecoder(verified<schema::Model>(bytes)).decode(weights);
  model.encoded = bytes;
  return model;
}

}  // namespace burnish::builder
