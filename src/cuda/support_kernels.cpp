#include "cuda/support_kernels.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/own_routine.h"

namespace burnish::cuda {
namespace {

static_assert(static_cast<int>(DType::float8_e4m3fn) == 13, "support.cuh knows this number");

int64_t word(const void* pointer) { return static_cast<int64_t>(device_address(pointer)); }
int64_t word(DType dtype) { return static_cast<int64_t>(dtype); }
int64_t bytes_of(DType dtype) { return static_cast<int64_t>(size_of(dtype)); }

}  // namespace

CUfunction SupportKernels::function(const char* name) {
  std::call_once(loaded_, [&] {
    static backend::CodeCache of_this_process;
    module_ = load_module(gpu_, "#include \"support.cuh\"\n", of_this_process);
  });
  return find_function(module_.get(), name);
}

KernelLaunch SupportKernels::stamp(std::uint64_t* ring, size_t length) {
  return {function("stamp"), 1, 1, 0, gpu_.hardware.overlaps, {device_address(ring), length}};
}

void SupportKernels::run(const char* name, int64_t count, const std::vector<int64_t>& words,
                         CUstream stream) {
  constexpr int kThreads = 256;
  const int64_t blocks =
      std::clamp<int64_t>(ceil_div(count, kThreads), 1, int64_t{8} * gpu_.hardware.multiprocessors);
  KernelLaunch kernel{function(name), static_cast<unsigned>(blocks), kThreads, 0,
                      false,          {words.begin(), words.end()}};
  launch(kernel, stream);
}

void SupportKernels::fill_random(void* data, DType dtype, int64_t count, int64_t seed,
                                 CUstream stream) {
  run("fill_random", count, {word(data), count, word(dtype), bytes_of(dtype), seed}, stream);
}

double SupportKernels::compare(const void* actual, const void* expected, DType dtype, int64_t count,
                               CUstream stream) {
  std::array<double, 3> totals{};
  if (!totals_) totals_ = gpu_.allocate(sizeof(totals));
  check(driver().cuMemsetD8Async(device_address(totals_.get()), 0, sizeof(totals), stream),
        "checking a tactic");
  run("compare", count,
      {word(actual), word(expected), word(totals_.get()), count, word(dtype), bytes_of(dtype)},
      stream);
  check(driver().cuMemcpyAsync(device_address(totals.data()), device_address(totals_.get()),
                               sizeof(totals), stream),
        "checking a tactic");
  check(driver().cuStreamSynchronize(stream), "checking a tactic");
  const auto [error, norm, mismatches] = totals;
  return mismatches > 0 ? INFINITY : error == 0 ? 0 : std::sqrt(error / norm);
}

void SupportKernels::evict(void* zeros, size_t bytes, CUstream stream) {
  const auto packets = static_cast<int64_t>(bytes / 16);
  run("evict", packets, {word(zeros), packets}, stream);
}

void SupportKernels::copy_strided(const TensorView& source, const TensorView& target,
                                  CUstream stream) {
  constexpr size_t kMostCopiedAxes = 32;
  if (source.shape.size() > kMostCopiedAxes)
    fail("a tensor with more than {} axes must be contiguous", kMostCopiedAxes);
  const int64_t count = element_count(source.shape);
  const int64_t size = bytes_of(source.dtype);
  const Shape from = source.strides.empty() ? dense_strides(source.shape) : source.strides;
  const Shape to = target.strides.empty() ? dense_strides(target.shape) : target.strides;
  std::vector<int64_t> words{word(source.data), word(target.data), count, size, std::ssize(from)};
  const size_t whole = words.size() + 3 * kMostCopiedAxes;
  for (size_t i = 0; i < from.size(); ++i)
    words.insert(words.end(), {source.shape[i], from[i] * size, to[i] * size});
  words.resize(whole);
  run("copy_strided", count, words, stream);
}

}  // namespace burnish::cuda
