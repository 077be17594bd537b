#include "cuda/tensor_map.h"

#include <iterator>
#include <limits>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/driver.h"

namespace burnish::cuda {

void append_tensor_map(const TensorMap& map, void* slot, const Sizes& sizes,
                       std::vector<std::uint64_t>& words) {
  const CUtensorMapDataType type =
      map.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  std::vector<cuuint64_t> extents;
  std::vector<cuuint64_t> strides;
  std::vector<cuuint32_t> box;
  for (const TensorMap::Axis& axis : map.axes) {
    extents.push_back(evaluate(axis.size, sizes));
    if (extents.back() > std::numeric_limits<int>::max())
      fail("a layer has an axis of {} elements, too long for its kernel; use smaller inputs",
           extents.back());
    // An axis of one position may have any stride, but the driver still wants whole vectors.
    strides.push_back(extents.back() == 1 ? 16 : evaluate(axis.stride, sizes) * map.element_bytes);
    box.push_back(axis.box);
  }
  std::vector<int> low;
  std::vector<int> high;
  std::vector<cuuint32_t> steps(map.axes.size(), 1);
  for (const TensorMap::Sweep& sweep : map.sweeps) {
    low.push_back(static_cast<int>(evaluate(sweep.low, sizes)));
    high.push_back(static_cast<int>(evaluate(sweep.high, sizes)));
    steps[low.size()] = sweep.step;
  }

  void* const start = static_cast<char*>(slot) + evaluate(map.offset, sizes) * map.element_bytes;
  const auto rank = static_cast<cuuint32_t>(extents.size());
  CUtensorMap encoded{};
  check(map.sweeps.empty()
            ? driver().cuTensorMapEncodeTiled(
                  &encoded, type, rank, start, extents.data(), &strides[1], box.data(),
                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
            : driver().cuTensorMapEncodeIm2col(
                  &encoded, type, rank, start, extents.data(), &strides[1], low.data(), high.data(),
                  box[0], map.pixels, steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  words.resize(round_up(std::ssize(words), std::ssize(encoded.opaque)));
  words.insert(words.end(), std::begin(encoded.opaque), std::end(encoded.opaque));
}

}  // namespace burnish::cuda
