#include "burnish/plugin.h"

#include <dlfcn.h>

#include <set>

#include "api/access.h"
#include "builder/pipeline.h"
#include "core/fail.h"
#include "plugin/operators.h"
#include "plugin/request.h"

namespace burnish {
namespace {

/// Operators by plugin name and version.
using Uses = std::map<std::pair<std::string, int>, std::set<std::string>>;

void collect_uses(const ir::Graph& graph, Uses& uses) {
  for (const ir::Node& node : graph.nodes) {
    if (const auto* custom = node.as<ir::Custom>()) {
      const plugin::Request request = plugin::decode(custom->attributes);
      uses[{request.plugin, request.version}].insert(custom->name);
    }
    for (const ir::Body& body : ir::bodies_of(node.op)) collect_uses(*body, uses);
  }
}

}  // namespace

PluginInfo register_plugin(const BurnishPlugin& plugin) {
  plugin::add(plugin);
  PluginInfo info{plugin.name, plugin.version};
  for (const BurnishOperator& op : std::span(plugin.operators, plugin.operator_count)) {
    info.operators.emplace_back(op.name);
  }
  return info;
}

PluginInfo load_plugin(const std::filesystem::path& path) {
  return with_location(path.string(), [&] {
    // A name without a slash would be looked for in the system's folders, and not in this one.
    void* library = dlopen((std::filesystem::path(".") / path).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      fail("cannot load the plugin: {}; give the path of a shared library built for this machine",
           dlerror());
    }
    const auto entry =
        reinterpret_cast<decltype(&burnish_plugin)>(dlsym(library, "burnish_plugin"));
    const BurnishPlugin* plugin = entry != nullptr ? entry() : nullptr;
    if (plugin == nullptr) {
      fail("it is not a Burnish plugin; define burnish_plugin() in it, as docs/plugins.md shows");
    }
    return register_plugin(*plugin);
  });
}

std::vector<PluginInfo> required_plugins(const Engine& engine) {
  Uses uses;
  collect_uses(ApiAccess::model(engine)->portable.graph, uses);
  std::vector<PluginInfo> plugins;
  for (const auto& [plugin, operators] : uses) {
    plugins.push_back({plugin.first, plugin.second, {operators.begin(), operators.end()}});
  }
  return plugins;
}

}  // namespace burnish
