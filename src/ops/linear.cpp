// Matrix products.
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

Value gemm(const OnnxNode& node) {
  const auto operand = [&](size_t index, std::string_view transposed) {
    const Value x = node.input(index);
    const bool any_rank = index == 0 && node.opset() >= 29;
    if (x.rank() != 2 && !any_rank)
      fail("input {} is {}, not a matrix", index, to_string(x.shape()));
    return node.flag(transposed) && x.rank() > 1 ? swap_last_axes(x) : x;
  };
  const Value y = matmul(operand(0, "transA"), operand(1, "transB")) * node.real("alpha", 1);
  const double beta = node.real("beta", 1);
  return node.has_input(2) && beta != 0 ? y + broadcast(node.input(2) * beta, y.shape()) : y;
}

}  // namespace

OperatorTable linear_operators() {
  return {
      {"Gemm", gemm},
      {"MatMul", [](const OnnxNode& node) { return matmul(node.input(0), node.input(1)); }},
  };
}

}  // namespace burnish::ops
