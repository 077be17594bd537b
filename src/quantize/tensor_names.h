#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"
#include "onnx/model.h"

namespace burnish::quantize {

/// What a calibration calls each float node. One that gives a tensor of an ONNX file has that
/// tensor's name, as in TensorRT, and the last one for a node of a Network has that node's. One
/// that lies inside an operator has the same with "~" and its distance from the end.
std::vector<std::string> tensor_names(const ir::Graph& graph, const onnx::Model& model);

}  // namespace burnish::quantize
