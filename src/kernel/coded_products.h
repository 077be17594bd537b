// Products whose weights are kept as codes, in the forms that kernels multiply.
#pragma once

#include <optional>

#include "ir/quantized.h"
#include "kernel/lower.h"

namespace burnish::kernel {

/// An activation's 8-bit codes, with one scale and zero point.
struct CodedActivation {
  ir::Value codes;
  float scale = 1;
  int zero = 0;
};

/// The MatMul or Conv `layer`, as a product of codes that is then scaled, if the target has one. A
/// zero point adds a constant for each channel last.
std::optional<ir::Value> multiply_codes(const ir::Node& layer, const CodedActivation& x,
                                        const ir::CodedWeight& weight, const Target& target);

/// The MatMul `layer` as a PackedMatMul, if the target has one.
std::optional<ir::Value> multiply_packed(const ir::Node& layer, ir::Value x,
                                         const ir::CodedWeight& weight, const Target& target);

/// Kernels load a constant of one element from here. As a literal it would make each layer's kernel
/// differ from the others'.
ir::Value as_parameter(ir::Value constant);

/// Whether it is a constant, perhaps behind `as_parameter`.
bool is_parameter(const ir::Graph& graph, const ir::Node& node);

/// Whether it casts codes to float32, or shifts or scales such a cast by a constant.
bool decodes(const ir::Graph& graph, const ir::Node& node);

}  // namespace burnish::kernel
