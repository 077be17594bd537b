// Walks a model's graphs and functions, and hands each node to its operator's importer.
#include "ops/graph_import.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "core/text.h"
#include "onnx/node_count.h"
#include "onnx/order.h"
#include "ops/import.h"
#include "ops/old_opsets.h"
#include "plugin/operators.h"

namespace burnish::ops {
namespace {

using Kind = Item::Kind;

const ItemOperators& item_operators() {
  static const ItemOperators table = [] {
    ItemOperators all = control_flow_operators();
    all.merge(flex_attention_operators());
    all.merge(sequence_operators());
    return all;
  }();
  return table;
}

bool is_built_in(const std::string& op) {
  return operator_table().contains(op) || item_operators().contains(op);
}

std::string why_missing(const onnx::Node& node) {
  return refusal_reason(node.domain, node.op_type).value_or("the operator is not implemented");
}

/// The nodes that a graph's outputs need and Burnish cannot import.
class Refusals : public UnsupportedError {
 public:
  Refusals() : UnsupportedError("it has unsupported nodes") {}

  void add(const onnx::Node& node, const std::string& name, std::string_view reason) {
    add({name, full_type(node), std::string(reason)});
  }
  void merge(const Refusals& more) {
    for (const Refusal& refusal : more.all_) add(refusal);
  }

  const std::vector<Refusal>& all() const { return all_; }

  std::string message(int64_t opset) const {
    std::string lines;
    for (const auto& [reason, names] : names_) {
      lines += fmt::format("\n  {}: {}", reason, quoted_list(names));
    }
    return fmt::format(
        "{} unsupported node{} (opset {}):{}\nexport the model without them, or supply them "
        "with --plugin; docs/operators.md lists what is supported",
        seen_.size(), seen_.size() == 1 ? "" : "s", opset, lines);
  }

 private:
  void add(const Refusal& refusal) {
    const std::string heading = fmt::format("{}: {}", refusal.op, refusal.reason);
    if (!seen_.emplace(heading, refusal.node).second) return;
    names_[heading].push_back(refusal.node);
    all_.push_back(refusal);
  }

  std::vector<Refusal> all_;
  std::map<std::string, std::vector<std::string>> names_;
  std::set<std::pair<std::string, std::string>> seen_;
};

/// The model, or one call of a function: what its nodes and its subgraphs' nodes share.
struct Call {
  int64_t opset = 0;
  onnx::Attributes attributes;
  std::string prefix;  ///< Goes before the names of its nodes.
  const onnx::Function* function = nullptr;
  const Call* caller = nullptr;
};

/// The names of one graph.
struct Scope {
  Place place;
  const Call& call;
  const Scope* outer = nullptr;  ///< Null in a function, which sees nothing around it.
  int depth = 0;
  NamedItems items;
  /// Initializers of types that Burnish lacks, with ONNX's number for the type.
  std::unordered_map<std::string_view, int64_t> foreign;

  Item find(const std::string& name) const {
    if (name.empty()) return {};
    if (const auto found = items.find(name); found != items.end()) return found->second;
    if (const auto found = foreign.find(name); found != foreign.end()) require_dtype(found->second);
    if (outer == nullptr) fail("nothing before it produces \"{}\"; export the model again", name);
    Item item = outer->find(name);
    std::ranges::transform(item.values, item.values.begin(), place.capture);
    return item;
  }
};

/// The node with the caller's attributes in place of references to them, if it has any.
std::optional<onnx::Node> with_references_resolved(const onnx::Node& node, const Call& call) {
  std::optional<onnx::Node> resolved;
  for (const auto& [name, value] : node.attributes) {
    const auto* reference = std::get_if<onnx::AttributeReference>(&value);
    if (reference == nullptr) continue;
    if (!resolved) resolved = node;
    const auto given = call.attributes.find(reference->name);
    if (given == call.attributes.end()) {
      resolved->attributes.erase(name);
    } else {
      resolved->attributes[name] = given->second;
    }
  }
  return resolved;
}

class GraphImporter {
 public:
  GraphImporter(const onnx::Model& model, Guesses& guesses) : model_(model), guesses_(guesses) {
    for (const onnx::Function& function : model.functions) {
      functions_[{function.domain, function.name, function.overload}] = &function;
    }
  }

  /// The scope holds the graph's inputs. Throws Refusals if a wanted output cannot be made.
  Items run(const onnx::Graph& graph, Scope& scope, const std::vector<bool>& wanted) {
    if (scope.depth > onnx::kDeepestNesting) {
      fail<UnsupportedError>("functions and subgraphs are nested more than {} deep",
                             onnx::kDeepestNesting);
    }
    for (const onnx::TensorData& tensor : graph.initializers) {
      if (tensor.weight) {
        scope.items.try_emplace(tensor.name, Item::of(scope.place.builder.constant(tensor.weight)));
      } else {
        scope.foreign[tensor.name] = tensor.type_code;
      }
    }
    const onnx::Order& order = orders_.of(graph);
    Refusals refusals;
    for (const onnx::Node* node : order.nodes) add_node(*node, order, scope, refusals);
    Items outputs(graph.outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!wanted.empty() && (i >= wanted.size() || !wanted[i])) continue;
      const std::string& name = graph.outputs[i].name;
      outputs[i] =
          with_location(fmt::format("output \"{}\"", name), [&] { return scope.find(name); });
      if (outputs[i].kind == Kind::lost) throw Refusals(std::move(refusals));
    }
    return outputs;
  }

 private:
  /// A node on its way to an importer.
  struct Job {
    const onnx::Node& written;
    const onnx::Node& node;  ///< With references resolved.
    const std::string& name;
    const Scope& scope;
    Items inputs;
    std::vector<bool> needed;
  };

  static std::string name_of(const onnx::Node& node, const std::string& prefix) {
    return prefix + onnx::name_of(node);
  }

  /// A model's own definition wins, except over a standard operator.
  const onnx::Function* function_for(const onnx::Node& node) const {
    const auto found = functions_.find({node.domain, node.op_type, node.overload});
    if (found == functions_.end()) return nullptr;
    return node.domain.empty() && is_built_in(node.op_type) ? nullptr : found->second;
  }

  bool is_known(const onnx::Node& node) const {
    return is_built_in(full_type(node)) || function_for(node) != nullptr ||
           plugin::supplies(full_type(node));
  }

  void set_source(ir::Builder& builder, const std::string& name) {
    if (!sources_.find(name)) sources_.insert(name, builder.source_names().add(name));
    builder.set_sources({*sources_.find(name)});
  }

  void add_node(const onnx::Node& written, const onnx::Order& order, Scope& scope,
                Refusals& refusals) {
    // Calls that each make several more, and loops in loops, multiply.
    if (++node_count_ > onnx::kMostNodes) {
      fail("its functions and loops expand to more than {} nodes; export a flatter model",
           onnx::kMostNodes);
    }
    const std::string name = name_of(written, scope.call.prefix);
    const std::optional<onnx::Node> resolved = with_references_resolved(written, scope.call);
    Job job{written, resolved ? *resolved : written, name, scope};
    for (const std::string& output : written.outputs) {
      job.needed.push_back(order.needed.contains(output));
    }
    std::optional<Items> results;
    try {
      results = lower(job);
    } catch (const Refusals& inner) {
      refusals.merge(inner);
    } catch (const UnsupportedError& error) {
      refusals.add(written, name, error.what());
    } catch (const InputError& error) {
      fail("node \"{}\" ({}, opset {}): {}", name, full_type(written), scope.call.opset,
           error.what());
    }
    if (!results) {
      std::unordered_set<const onnx::Graph*> seen;
      list_unknown_within(written, scope.call.prefix, seen, refusals);
    }
    for (size_t i = 0; i < written.outputs.size(); ++i) {
      if (!job.needed[i]) continue;
      scope.items[written.outputs[i]] = results ? std::move((*results)[i]) : Item{Kind::lost};
      if (scope.depth == 0 && written.op_type != "Constant") name_tensor(written.outputs[i], scope);
    }
  }

  static void name_tensor(const std::string& name, Scope& scope) {
    const Item& item = scope.items[name];
    if (item.kind != Kind::tensor) return;
    ir::Builder& builder = scope.place.builder;
    builder.add_tensors(item.tensor(), {builder.source_names().add_tensor(name)});
  }

  /// Looks by name alone through the graphs of a node that could not be imported.
  void list_unknown_within(const onnx::Node& node, const std::string& prefix,
                           std::unordered_set<const onnx::Graph*>& seen, Refusals& refusals,
                           int depth = 0) {
    const auto look = [&](const onnx::Graph& graph, const std::string& inside) {
      if (depth > onnx::kDeepestNesting || !seen.insert(&graph).second) return;
      for (const onnx::Node* inner : orders_.of(graph).nodes) {
        if (!is_known(*inner)) refusals.add(*inner, name_of(*inner, inside), why_missing(*inner));
        list_unknown_within(*inner, inside, seen, refusals, depth + 1);
      }
    };
    for (const onnx::Graph* graph : onnx::subgraphs_of(node)) look(*graph, prefix);
    if (const onnx::Function* function = function_for(node)) {
      look(function->body, name_of(node, prefix) + "/");
    }
  }

  /// Nothing if an input comes from an unsupported node.
  std::optional<Items> lower(Job& job) {
    const onnx::Node& node = job.node;
    const int64_t opset = job.scope.call.opset;
    if (!is_known(node)) fail<UnsupportedError>("{}", why_missing(node));
    const onnx::Function* function = function_for(node);
    if (node.domain.empty() && (opset < kOldestOpset || opset > kNewestOpset)) {
      fail<UnsupportedError>(
          "its opset is {}, and Burnish reads {} to {}; convert it with onnx.version_converter",
          opset, kOldestOpset, kNewestOpset);
    }
    set_source(job.scope.place.builder, job.name);
    for (const std::string& name : node.inputs) {
      if (job.inputs.emplace_back(job.scope.find(name)).kind == Kind::lost) return std::nullopt;
    }
    Items results;
    if (plugin::supplies(full_type(node))) {
      results = call_plugin(job);
    } else if (function != nullptr) {
      results = inline_call(job, *function);
    } else if (const auto found = item_operators().find(full_type(node));
               found != item_operators().end()) {
      results = found->second(item_node(job));
    } else if (full_type(node) == "Identity" && job.inputs.size() == 1) {
      results = job.inputs;
    } else {
      for (const Value value : lower_tensors(job)) results.push_back(Item::of(value));
    }
    for (size_t i = results.size(); i < job.needed.size(); ++i) {
      if (job.needed[i]) fail<UnsupportedError>("its output {} is not implemented", i);
    }
    return results;
  }

  static Items call_plugin(const Job& job) {
    Items given = job.inputs;
    while (!given.empty() && given.back().kind == Kind::omitted) given.pop_back();
    Values inputs;
    for (const Item& item : given) {
      if (item.kind == Kind::omitted) {
        fail<UnsupportedError>("its input {} is left out, and a plugin may lack only its last ones",
                               inputs.size());
      }
      inputs.push_back(item.tensor());
    }
    ir::Builder& builder = job.scope.place.builder;
    Items results;
    for (const Value value : plugin::lower(full_type(job.node), job.node, inputs, builder)) {
      results.push_back(Item::of(value));
    }
    return results;
  }

  static Values lower_tensors(const Job& job) {
    std::vector<std::optional<Value>> inputs;
    for (const Item& item : job.inputs) {
      inputs.push_back(item.kind == Kind::omitted ? std::nullopt : std::optional(item.tensor()));
    }
    const Importer& importer = operator_table().at(full_type(job.node));
    ir::Builder& builder = job.scope.place.builder;
    const int64_t opset = job.scope.call.opset;
    if (opset >= kOldestTableOpset || !job.node.domain.empty()) {
      return importer(OnnxNode(job.node, std::move(inputs), opset, builder)).values;
    }
    onnx::Node upgraded = job.node;
    upgrade(upgraded, inputs, opset);
    return importer(OnnxNode(upgraded, std::move(inputs), kOldestTableOpset, builder)).values;
  }

  ItemNode item_node(const Job& job) {
    std::vector<std::optional<Value>> tensors;
    for (const Item& item : job.inputs) {
      tensors.push_back(item.kind == Kind::tensor ? std::optional(item.tensor()) : std::nullopt);
    }
    const auto import = [this, &job](const onnx::Graph& graph, const Place& place,
                                     const Items& arguments, const std::vector<bool>& wanted) {
      Scope inner{place, job.scope.call, &job.scope, job.scope.depth + 1};
      bind(graph, arguments, inner);
      Items results = run(graph, inner, wanted);
      set_source(place.builder, job.name);
      return results;
    };
    const auto guess = [this, &job](Dim condition) {
      return guesses_.holds(job.written, condition);
    };
    return {OnnxNode(job.node, std::move(tensors), job.scope.call.opset, job.scope.place.builder),
            job.inputs, job.needed, import, guess};
  }

  /// Inputs beyond the arguments must be initializers, as old exporters list them.
  static void bind(const onnx::Graph& graph, const Items& arguments, Scope& scope) {
    if (arguments.size() > graph.inputs.size() ||
        arguments.size() + graph.initializers.size() < graph.inputs.size()) {
      fail("its subgraph takes {} inputs, but is given {}", graph.inputs.size(), arguments.size());
    }
    for (size_t i = 0; i < arguments.size(); ++i) scope.items[graph.inputs[i].name] = arguments[i];
  }

  Items inline_call(const Job& job, const onnx::Function& function) {
    for (const Call* call = &job.scope.call; call != nullptr; call = call->caller) {
      if (call->function == &function) fail("the function is recursive, which ONNX does not allow");
    }
    const onnx::Graph& body = function.body;
    if (job.inputs.size() > body.inputs.size() || job.needed.size() > body.outputs.size()) {
      fail("it has {} inputs and {} outputs, but the function has {} and {}", job.inputs.size(),
           job.needed.size(), body.inputs.size(), body.outputs.size());
    }
    Call call{function.opset == 0 ? model_.opset : function.opset, job.node.attributes,
              job.name + "/", &function, &job.scope.call};
    call.attributes.insert(function.defaults.begin(), function.defaults.end());
    Scope inner{job.scope.place, call, nullptr, job.scope.depth + 1};
    Items arguments = job.inputs;
    arguments.resize(body.inputs.size());
    bind(body, arguments, inner);
    return run(body, inner, job.needed);
  }

  const onnx::Model& model_;
  Guesses& guesses_;
  std::map<std::array<std::string_view, 3>, const onnx::Function*> functions_;
  onnx::Orders orders_;
  StringIndex sources_;
  int64_t node_count_ = 0;
};

}  // namespace

bool Guesses::holds(const onnx::Node& node, Dim condition) {
  const auto [entry, fresh] = flipped_.try_emplace(&node, false);
  if (fresh) made_.push_back(&node);
  const Dim likely = substitute(condition, [&](Dim symbol) {
    const auto found = typical_.find(symbol.name());
    return found == typical_.end() ? std::min<int64_t>(2, symbol.range().high) : found->second;
  });
  return (likely != 0) != entry->second;
}

bool Guesses::advance() {
  for (; !made_.empty(); made_.pop_back()) {
    if (!std::exchange(flipped_[made_.back()], true)) return true;
    flipped_.erase(made_.back());
  }
  return false;
}

Items import_graph(const onnx::Model& model, NamedItems inputs, ir::Builder& builder,
                   Guesses& guesses) {
  const Call call{model.opset};
  Scope scope{{builder, std::identity()}, call};
  scope.items = std::move(inputs);
  try {
    return GraphImporter(model, guesses).run(model, scope, {});
  } catch (const Refusals& refusals) {
    throw UnsupportedNodes(refusals.message(model.opset), refusals.all());
  }
}

std::vector<std::string> structural_operators() {
  std::vector<std::string> names;
  for (const auto& entry : item_operators()) names.push_back(entry.first);
  return names;
}

std::optional<std::string> refusal_reason(std::string_view domain, std::string_view op_type) {
  if (domain == "ai.onnx.ml") return "Burnish leaves out the classical models of ai.onnx.ml";
  if (domain == "ai.onnx.training" || domain == "ai.onnx.preview.training") {
    return "Burnish runs inference, and leaves out training";
  }
  if (!domain.empty()) return std::nullopt;
  if (op_type.starts_with("String") || op_type == "RegexFullMatch") {
    return "Burnish leaves out strings, so process text before the model";
  }
  if (op_type == "ImageDecoder") {
    return "Burnish leaves out image decoding, so decode images before the model";
  }
  return std::nullopt;
}

}  // namespace burnish::ops
