// A graph after layout and fusion: steps that read and write buffers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "kernel/kernel.h"

namespace burnish::kernel {

enum class Role : std::uint8_t { activation, weight, input, output };

struct Buffer {
  DType dtype = DType::float32;
  Dim elements;
  Role role = Role::activation;
  int port = -1;         ///< Of an input or output: its position among the graph's.
  ir::WeightRef weight;  ///< Of a weight: its elements, in order.
  Dims shape{};          ///< Of the value that it was made for.
};

/// A strided view of one of a step's slots, counted in elements.
struct Operand {
  int slot = -1;
  Dim offset;
  Dims strides;
};

/// One spatial axis of a convolution: output o and tap t read input o * step + t * dilation -
/// before.
struct WindowAxis {
  Dim input;
  Dim output;
  int64_t size = 1;
  int64_t step = 1;
  int64_t dilation = 1;
  Dim before;
};

/// As in ir::PackedMatMul.
struct PackedWeights {
  int64_t bits = 8;
  int64_t group = 0;
  int table_slot = -1;
};

/// A matrix product, or a convolution as an implicit one:
///
///   accumulator[batch, row, column] = Σ over taps and depth of a · b
///
/// A convolution's groups are the batches. Its row is the row-major index of (image, output
/// position) and its tap that of the window position; reads outside the input give 0. A matrix
/// product has no window, so each row is an image and there is one tap.
struct Product {
  /// Of `a`: float32, float16, bfloat16, int8, uint8 or float8_e4m3fn. Integers are summed exactly.
  DType dtype = DType::float32;
  bool tf32 = false;
  Dim batch;
  Dim images;
  Dim columns;
  Dim depth;
  std::vector<WindowAxis> window;
  /// Strides: batch, image, depth, then one per window axis. The depth stride is 1.
  Operand a;
  /// Strides: batch, column, depth, tap.
  Operand b;
  /// If set, a second accumulator takes this in place of `b`, as a gated activation needs. It has a
  /// slot of its own, and the strides of `b`.
  std::optional<Operand> second_b{};
  /// If set, `b` holds integers as kernel/packed_weights.h lays them out. Its strides are 0.
  std::optional<PackedWeights> packed{};
  /// As in ir::MatMul.
  bool shifted = false;

  /// Of a `b` that is not packed.
  DType b_dtype() const { return dtype == DType::uint8 ? DType::int8 : dtype; }
  Dim rows() const;
  int64_t taps() const;
};

/// A convolution over few channels. Its `a` may be an input, of any type and with any strides.
struct StemProblem {
  Product product;
  /// If not empty, an accumulator is the greatest of the product's sums in this window.
  std::vector<WindowAxis> pool;
};

/// ir::Attention on views. The strides of q, k, v and the result are batch, head and position, with
/// the width contiguous. Those of the bias are batch, head, query and key, and may be 0.
struct AttentionProblem {
  DType dtype = DType::float32;  ///< Of q, k, v and the result: float32, float16 or bfloat16.
  Dim batch;
  Dim heads;
  Dim key_heads;
  Dim queries;
  Dim keys;
  int64_t width = 0;
  int64_t value_width = 0;
  double scale = 1;
  bool zero_masked_rows = false;
  Operand q;
  Operand k;
  Operand v;
  Operand result;
  std::optional<Operand> bias;        ///< Its slot gives its type, which is one of the same three.
  std::optional<Operand> key_counts;  ///< Of int64. Strides: batch and query, or 0.
};

/// A primitive that no fused kernel expresses: a Scatter, Cumulate, TopK or Suppress.
struct DirectProblem {
  ir::Op op;
  /// Of each operand, and then of the result.
  std::vector<Dims> shapes;
  std::vector<Operand> views;
};

/// What a step's code may assume about a buffer. Every buffer starts on a 16-byte boundary.
struct Slot {
  DType dtype = DType::float32;
  Dim elements;
  Role role = Role::activation;
};

/// The work of a step, free of any particular buffer, so equal layers share code and tuning.
struct Problem {
  std::vector<Slot> slots;
  /// With a Product, the kernel is its epilogue, and has exactly the outer variables batch, row and
  /// column, and no inner ones. With the other anchors it is empty. A Product's operands are never
  /// inputs or outputs, and its `b` has a slot of its own.
  std::variant<std::monostate, Product, AttentionProblem, DirectProblem, StemProblem> anchor;
  Kernel kernel;

  const Product* product() const { return std::get_if<Product>(&anchor); }
  const AttentionProblem* attention() const { return std::get_if<AttentionProblem>(&anchor); }
  const DirectProblem* direct() const { return std::get_if<DirectProblem>(&anchor); }
  const StemProblem* stem() const { return std::get_if<StemProblem>(&anchor); }
  /// The anchor if it is a Product, the convolution in a stem, or null.
  const Product* any_product() const { return stem() != nullptr ? &stem()->product : product(); }
  /// Whether it only moves elements, and perhaps converts them.
  bool is_reformat() const;
  /// "conv", "matmul", "attention", "reduce", "pointwise", or a direct primitive's name.
  std::string kind() const;
  /// The type of the anchor's packed weights or of its operands, or else the stored type.
  DType dtype() const;
  /// The slot that it writes.
  int written_slot() const;
  /// The symbols that it mentions, in a fixed order.
  Dims symbols() const;
  /// Equal for problems that the same code solves, in any process.
  std::string key() const;
};

struct Step {
  Problem problem;
  std::vector<int> buffers;  ///< For each slot, a position in Program::buffers.
  ir::Sources sources;
};

/// How some of the model's tensors can be read from a buffer, once its steps have written it.
struct Tap {
  ir::Sources tensors;
  ir::Sources sources;  ///< Of the stored value. They tell which step writes this part.
  int buffer = -1;
  Dim offset;
  Dims strides;
  Dims shape;
  /// Reshapes, transposes and slices that lead from the stored value to the tensors.
  std::vector<ir::Op> moves{};
};

/// Steps run in order. Several may each write a part of one buffer. Inputs and outputs are dense
/// and row-major, and each has exactly one buffer; an output is never read. The exception is an
/// input that is updated in place, which has one more buffer for each later state.
struct Program {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Tap> taps{};
};

std::string to_string(const Program& program);

}  // namespace burnish::kernel
