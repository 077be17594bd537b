// One row times a matrix whose columns are contiguous. It reads the weights as they are, so a
// language model's output layer shares them with its embedding.
#include <algorithm>
#include <array>

#include "core/tensor.h"
#include "cpu/epilogue.h"
#include "cpu/routine.h"

namespace burnish::cpu {
namespace {

constexpr int64_t kBlockColumns = 256;

class DotsRoutine final : public Routine {
 public:
  DotsRoutine(const kernel::Problem& problem, const Simd& simd)
      : simd_(simd), product_(*problem.product()), epilogue_(problem, false, simd) {}

  Job bind(const Sizes& sizes, int threads) const override {
    const int64_t columns = evaluate(product_.columns, sizes);
    const int64_t a_offset = evaluate(product_.a.offset, sizes);
    const int64_t b_offset = evaluate(product_.b.offset, sizes);
    const int64_t stride = evaluate(product_.b.strides[1], sizes);
    const int64_t block =
        std::clamp(round_up(ceil_div(columns, threads), simd_.lanes), simd_.lanes, kBlockColumns);
    const auto run = [=, this, bound = Epilogue::Bound(epilogue_, sizes)](const Launch& launch) {
      const float* a = static_cast<const float*>(launch.slots[product_.a.slot]) + a_offset;
      const float* b = static_cast<const float*>(launch.slots[product_.b.slot]) + b_offset;
      launch.pool->run(ceil_div(columns, block), [&](int64_t task, int thread) {
        const int64_t first = task * block;
        const int64_t count = std::min(block, columns - first);
        std::array<float, kBlockColumns> sums{};
        simd_.dot_each_row({b + first * stride, stride, 1}, a, count, product_.depth.value(),
                           sums.data());
        Finisher(bound, 0, launch.slots, launch.scratch(thread))
            .finish(0, first, {sums.data(), count, 1, count});
      });
    };
    return {epilogue_.scratch_bytes(), run};
  }

 private:
  const Simd& simd_;
  kernel::Product product_;
  Epilogue epilogue_;
};

}  // namespace

bool has_dots_routine(const kernel::Problem& problem, const Simd& simd) {
  const kernel::Product& product = *problem.product();
  return product.dtype == DType::float32 && product.window.empty() && product.batch == 1 &&
         product.images == 1 && product.b.strides[2] == 1 && product.depth.is_constant() &&
         product.depth.value() % simd.lanes == 0;
}

std::shared_ptr<const Routine> dots_routine(const kernel::Problem& problem, const Simd& simd) {
  return std::make_shared<DotsRoutine>(problem, simd);
}

}  // namespace burnish::cpu
