// Which of a model's nodes feed which, and models made of some of them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "analysis/tensor_check.h"
#include "onnx/model.h"

namespace burnish::analysis {

/// Nodes are known by their positions in an order in which each follows its producers.
class Dataflow {
 public:
  using Nodes = std::set<std::size_t>;

  explicit Dataflow(const onnx::Model& model);

  const onnx::Node& operator[](std::size_t node) const { return *nodes_[node]; }
  std::optional<std::size_t> producer(const std::string& tensor) const;

  /// The nodes that lead to the tensor and depend on the inputs' values, not only on their shapes.
  /// It does not go past a tensor in `walls`.
  Nodes ancestors(const std::string& tensor, const std::set<std::string>& walls = {}) const;
  /// Those of `among` that read what `nodes` make, directly or not.
  Nodes descendants(const Nodes& nodes, const Nodes& among) const;

  /// A model of these nodes alone, at the shapes that `values` has, whose outputs are what none of
  /// them reads. Nothing if `values` lacks a tensor that it needs.
  std::optional<onnx::Model> extract(const Nodes& nodes, const Tensors& values) const;

 private:
  const onnx::Model& model_;
  std::vector<const onnx::Node*> nodes_;
  /// By node, with what its bodies read from outside them.
  std::vector<std::vector<std::string>> reads_;
  std::map<std::string, std::size_t> producers_;
  std::map<std::string, const onnx::TensorData*> weights_;
  std::set<std::string> varying_;
};

}  // namespace burnish::analysis
