// Calls into a plugin, across the C ABI.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "burnish/plugin_abi.h"
#include "ir/graph.h"
#include "plugin/request.h"

namespace burnish::plugin {

/// Takes what a shape rule demands of the sizes.
using Require = std::function<void(ir::Constraint::Kind, Dim, Dim)>;

/// An operator with one node's attributes.
class Instance {
 public:
  Instance(const BurnishOperator& op, const Request& request);

  /// The outputs, and then the workspace if there is one.
  std::vector<ir::Type> result_types(const std::vector<ir::Type>& inputs,
                                     const Require& require) const;

  void run(bool on_host, std::span<const TensorView> inputs, std::span<const TensorView> results,
           void* stream) const;

 private:
  void check_results(std::span<const TensorView> inputs, std::span<const TensorView> results) const;

  const BurnishOperator& op_;
  std::string plugin_;
  size_t output_count_;
  std::shared_ptr<void> state_;
};

}  // namespace burnish::plugin
