#include "cpu/right_operand.h"

#include <fmt/format.h>

#include "core/strides.h"
#include "cpu/left_operand.h"

namespace burnish::cpu {

bool is_packed_ahead(const kernel::Problem& problem) {
  const kernel::Product& product = *problem.product();
  return problem.slots[product.b.slot].role == kernel::Role::weight &&
         ir::is_static(product.b.strides) &&
         ir::is_static({product.b.offset, product.depth, product.columns}) &&
         (product.batch.is_constant() || product.b.strides[0] == 0);
}

RightOperand::RightOperand(const kernel::Product& product, const Sizes& sizes, const Simd& simd,
                           DType stored)
    : panels{&simd, product.taps(), evaluate(LeftOperand(product, false, simd).seen().depth, sizes),
             evaluate(product.columns, sizes), stored},
      matrix{.dtype = product.b_dtype(),
             .offset = evaluate(product.b.offset, sizes),
             .tap_stride = evaluate(product.b.strides[3], sizes),
             .depth_stride = evaluate(product.b.strides[2], sizes),
             .column_stride = evaluate(product.b.strides[1], sizes),
             .depth = evaluate(product.depth, sizes)},
      batch_stride(evaluate(product.b.strides[0], sizes)),
      batches(product.b.strides[0] == 0 ? 1 : evaluate(product.batch, sizes)) {}

std::string RightOperand::name() const {
  return fmt::format("{} panels of {} by {}: {}x{}x{}({})x{} at {} by {} {} {} {}",
                     short_name(panels.dtype), panels.simd->panel_columns, panels.simd->lanes,
                     batches, panels.columns, matrix.depth, panels.depth, panels.taps,
                     matrix.offset, batch_stride, matrix.column_stride, matrix.depth_stride,
                     matrix.tap_stride);
}

void RightOperand::pack(const void* source, int64_t piece, void* packed) const {
  const int64_t batch = piece / panels.count();
  Matrix part = matrix;
  part.data = source;
  part.offset += batch * batch_stride;
  panels.pack(part, piece % panels.count(),
              static_cast<char*>(packed) + batch * panels.elements() * size_of(panels.dtype));
}

Tensor RightOperand::pack(const void* source) const {
  Tensor packed(panels.dtype, {elements()});
  for (int64_t piece = 0; piece < pieces(); ++piece) pack(source, piece, packed.data());
  return packed;
}

bool RightOperand::covers(const Shape& shape) const {
  const Shape own{batches, panels.columns, panels.depth, panels.taps};
  return is_float(matrix.dtype) && element_count(own) == element_count(shape) &&
         is_permuted_dense(
             own, {batch_stride, matrix.column_stride, matrix.depth_stride, matrix.tap_stride});
}

void RightOperand::unpack(const void* packed, const Tensor& target) const {
  for (int64_t piece = 0; piece < pieces(); ++piece) {
    const int64_t batch = piece / panels.count();
    const int64_t panel = piece % panels.count();
    const Shape shape{panels.taps, panels.depth, panels.used_width(panel)};
    const char* first = static_cast<const char*>(packed) +
                        (batch * panels.elements() + panels.start(panel)) * size_of(panels.dtype);
    const Tensor values =
        Tensor(panels.dtype, {panels.taps, panels.depth, panels.width(panel)}, first, {})
            .converted(target.dtype());
    const int64_t start =
        matrix.offset + batch * batch_stride + panels.first_column(panel) * matrix.column_stride;
    copy_elements(
        strided_view(values, shape, dense_strides(values.shape())),
        strided_view(target, shape, {matrix.tap_stride, matrix.depth_stride, matrix.column_stride},
                     start));
  }
}

}  // namespace burnish::cpu
