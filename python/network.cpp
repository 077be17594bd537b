#include "network.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "array.h"
#include "burnish/burnish.h"

namespace burnish::python {
namespace {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// A reference that any thread may drop.
std::shared_ptr<const void> hold(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

/// The package has chosen the `kind`, and given `value` the Python type for it.
Network::Attribute attribute_from(const std::string& kind, nb::handle value) {
  if (kind == "integer") return nb::cast<std::int64_t>(value);
  if (kind == "real") return nb::cast<double>(value);
  if (kind == "integers") return nb::cast<std::vector<std::int64_t>>(value);
  if (kind == "reals") return nb::cast<std::vector<double>>(value);
  if (kind == "texts") return nb::cast<std::vector<std::string>>(value);
  if (kind == "dtype") return parse_dtype(nb::cast<std::string>(value));
  if (kind == "tensor") return nb::cast<const Array&>(value).view;
  if (kind == "graph") return nb::cast<Network>(value);
  const auto bytes = nb::cast<nb::bytes>(value);
  return std::string(bytes.c_str(), bytes.size());
}

std::vector<Network::Value> add_node(Network& network, const std::string& op,
                                     const std::vector<Network::Value>& inputs, std::size_t outputs,
                                     const std::map<std::string, nb::tuple>& given,
                                     const std::string& name) {
  Network::Attributes attributes;
  for (const auto& [key, pair] : given) {
    attributes.emplace(key, attribute_from(nb::cast<std::string>(pair[0]), pair[1]));
  }
  return network.add_multi_output_node(op, inputs, outputs, attributes, name);
}

nb::tuple describe(const PluginInfo& plugin) {
  return nb::make_tuple(plugin.name, plugin.version, plugin.operators);
}

}  // namespace

void define_network(nb::module_& module) {
  nb::class_<Network::Value>(module, "Value", "An input, a constant or a node's output.")
      .def_static("_omitted", [] { return Network::Value(); });
  nb::class_<Network>(module, "Network")
      .def(nb::init<int>())
      .def_static("from_onnx", &Network::from_onnx, WithoutGil())
      .def_static("from_onnx_bytes",
                  [](const nb::bytes& model) {
                    std::string bytes(model.c_str(), model.size());
                    const nb::gil_scoped_release released;
                    return Network::from_onnx_bytes(std::move(bytes));
                  })
      .def("copy", [](const Network& self) { return self; })
      .def("add_input",
           [](Network& self, const std::string& name, const std::string& dtype,
              const std::vector<Network::Axis>& shape) {
             return self.add_input(name, parse_dtype(dtype), shape);
           })
      .def("add_constant",
           [](Network& self, const Array& array, nb::handle owner) {
             return self.add_constant(array.view, hold(owner));
           })
      .def("add_node", &add_node)
      .def("add_output", &Network::add_output)
      .def("subgraph", &Network::subgraph);

  module.def("supported_operators", &supported_operators,
             "The built-in operators, spelled as `Network.add_node` takes them.");
  module.def("load_plugin",
             [](const std::filesystem::path& path) { return describe(load_plugin(path)); });
  module.def("required_plugins", [](const Engine& engine) {
    nb::list rows;
    for (const PluginInfo& plugin : required_plugins(engine)) rows.append(describe(plugin));
    return rows;
  });
}

}  // namespace burnish::python
