// ONNX Runtime as a reference. It runs in a Python process, since that is how people have it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "burnish/compare.h"
#include "burnish/doctor.h"
#include "onnx/model.h"

namespace burnish::analysis {

/// Gives the outputs and the `further` tensors, but none of a type that NumPy lacks.
std::map<std::string, Tensor> run_onnx_runtime(const OnnxRuntime& runtime, const onnx::Model& model,
                                               const std::map<std::string, Tensor>& inputs,
                                               const std::vector<std::string>& further);

Finding examine_onnx_runtime();

/// The file that holds this code.
std::string library_path();

}  // namespace burnish::analysis
