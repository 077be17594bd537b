#pragma once

#include "burnish/options.h"
#include "core/reporter.h"
#include "ir/graph.h"
#include "onnx/model.h"

namespace burnish::quantize {

/// Applies `options.quantize`, by giving layers coded weights and reading their inputs through a
/// Quantize and a Dequantize. Inside branches and loops, only the weight-only kinds apply.
ir::Graph quantize_layers(ir::Graph graph, const onnx::Model& model, const BuildOptions& options,
                          const Reporter& reporter);

}  // namespace burnish::quantize
