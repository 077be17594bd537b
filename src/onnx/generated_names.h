#pragma once

namespace burnish::onnx {

/// Starts the names that a Network makes up for values, and so no name that the caller chooses.
constexpr char kGeneratedPrefix = '%';

}  // namespace burnish::onnx
