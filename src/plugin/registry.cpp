#include "plugin/registry.h"

#include <algorithm>
#include <mutex>
#include <optional>

#include "core/fail.h"
#include "core/overloaded.h"
#include "plugin/instance.h"
#include "plugin/operators.h"

namespace burnish::plugin {
namespace {

struct Entry {
  std::string plugin;
  int version = 0;
  const BurnishOperator* op = nullptr;

  friend bool operator==(const Entry&, const Entry&) = default;
};

using Entries = std::map<std::string, Entry, std::less<>>;

struct Registry {
  std::mutex mutex;
  Entries entries;
};

Registry& registry() {
  static Registry all;
  return all;
}

std::optional<Entry> find(std::string_view op) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().entries.find(op);
  return found == registry().entries.end() ? std::nullopt : std::optional(found->second);
}

bool is_blank(const char* text) { return text == nullptr || *text == '\0'; }

Entries entries_of(const BurnishPlugin& plugin) {
  if (plugin.abi != BURNISH_PLUGIN_ABI) {
    fail<UnsupportedError>(
        "the plugin has ABI version {}, and this Burnish reads {}; compile it with this Burnish's "
        "headers",
        plugin.abi, BURNISH_PLUGIN_ABI);
  }
  if (is_blank(plugin.name)) fail("the plugin has no name; give it one");
  if (plugin.operators == nullptr) fail("plugin \"{}\" has no operators", plugin.name);
  Entries entries;
  for (const BurnishOperator& op : std::span(plugin.operators, plugin.operator_count)) {
    if (is_blank(op.name) || op.shape_rule == nullptr ||
        (op.run_cpu == nullptr && op.run_cuda == nullptr)) {
      fail("plugin \"{}\": operator {} needs a name, a shape rule, and run_cpu or run_cuda",
           plugin.name, entries.size());
    }
    if (!entries.try_emplace(op.name, plugin.name, plugin.version, &op).second) {
      fail("plugin \"{}\" lists {} twice; remove one", plugin.name, op.name);
    }
  }
  return entries;
}

Attribute convert(const std::string& name, const onnx::Attribute& attribute) {
  const Overloaded visitor{
      [](int64_t value) -> Attribute { return std::vector{value}; },
      [](double value) -> Attribute { return std::vector{value}; },
      [](const std::string& value) -> Attribute { return value; },
      [](const std::vector<int64_t>& values) -> Attribute { return values; },
      [](const std::vector<double>& values) -> Attribute { return values; },
      [&](const auto& /*other*/) -> Attribute {
        fail<UnsupportedError>(
            "the attribute \"{}\" is not numbers or a string; give a plugin its tensors as inputs",
            name);
      }};
  return std::visit(visitor, attribute);
}

}  // namespace

void add(const BurnishPlugin& plugin) {
  Entries added = entries_of(plugin);
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [name, known] : registry().entries) {
    const auto rival = added.find(name);
    if (rival != added.end() && rival->second != known) {
      fail(
          "plugin \"{}\" (version {}) has {}, which \"{}\" (version {}) supplies already; load "
          "only one of them",
          plugin.name, plugin.version, name, known.plugin, known.version);
    }
  }
  registry().entries.merge(added);
}

bool supplies(std::string_view op) { return find(op).has_value(); }

ir::Values lower(std::string_view op, const onnx::Node& node, const ir::Values& inputs,
                 ir::Builder& builder) {
  const Entry entry = find(op).value();
  Request request{entry.plugin, entry.version, node.outputs.size()};
  for (const auto& [name, value] : node.attributes) request.attributes[name] = convert(name, value);
  std::vector<ir::Type> types;
  for (const ir::Value input : inputs) types.push_back(input.node().type);
  const auto require = [&](ir::Constraint::Kind kind, Dim left, Dim right) {
    builder.require(kind, left, right);
  };
  const ir::Custom custom{std::string(op), encode(request),
                          Instance(*entry.op, request).result_types(types, require)};
  const ir::Value all = builder.emit(custom, inputs);
  ir::Values outputs;
  for (int64_t i = 0; i < std::ssize(node.outputs); ++i) {
    outputs.push_back(builder.emit(ir::Result{i, custom.results[i]}, {all}));
  }
  return outputs;
}

Implementation instantiate(const ir::Custom& op, Device device) {
  const Request request = decode(op.attributes);
  const std::optional<Entry> entry = find(op.name);
  const std::string need = fmt::format("it needs version {} of the plugin \"{}\" for {}",
                                       request.version, request.plugin, op.name);
  if (!entry) {
    fail<UnsupportedError>("{}; load that first, with --plugin LIBRARY or load_plugin", need);
  }
  if (entry->plugin != request.plugin || entry->version != request.version) {
    fail<UnsupportedError>(
        "{}, but version {} of \"{}\" is loaded; load the other, or build the engine again", need,
        entry->version, entry->plugin);
  }
  if (request.output_count > op.results.size()) {
    fail("the record of {} is damaged; build the engine again", op.name);
  }
  const bool on_host = device.kind == Device::Kind::cpu || entry->op->run_cuda == nullptr;
  if (on_host && entry->op->run_cpu == nullptr) {
    fail<UnsupportedError>("plugin \"{}\" has {} only for CUDA; use --device cuda", entry->plugin,
                           op.name);
  }
  const Instance instance(*entry->op, request);
  return {
      [instance, on_host](std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                          void* stream) { instance.run(on_host, inputs, outputs, stream); },
      on_host};
}

}  // namespace burnish::plugin
