#include "cuda/capture.h"

#include <cstdlib>
#include <exception>
#include <map>
#include <mutex>
#include <string_view>

#include "core/fail.h"

namespace burnish::cuda {
namespace {

std::mutex& turns_in(CUcontext context) {
  static std::mutex lookup;
  static std::map<CUcontext, std::mutex> turns;
  const std::scoped_lock lock(lookup);
  return turns[context];
}

}  // namespace

Shared<CUgraph> capture_graph(const Gpu& gpu, const std::function<void(CUstream)>& work) {
  // The caller's stream may be the default one, which cannot be captured.
  const Driver& cu = driver();
  const Shared<CUstream> stream = gpu.create_stream();
  std::exception_ptr failure;
  CUgraph captured = nullptr;
  std::unique_lock turn(turns_in(gpu.context));
  check(cu.cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_RELAXED), "capturing a graph");
  try {
    work(stream.get());
  } catch (...) {
    failure = std::current_exception();
  }
  const CUresult result = cu.cuStreamEndCapture(stream.get(), &captured);
  turn.unlock();
  if (result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) return nullptr;
  Shared<CUgraph> graph = result == CUDA_SUCCESS ? gpu.own(captured, cu.cuGraphDestroy) : nullptr;
  if (failure) std::rethrow_exception(failure);
  check(result, "capturing a graph");
  return graph;
}

void wait_for_context(const Gpu& gpu) {
  const ContextScope scope(gpu.context);
  const std::scoped_lock turn(turns_in(gpu.context));
  check(driver().cuCtxSynchronize(), "waiting for the GPU");
}

bool may_capture_runs() {
  const char* given = std::getenv("BURNISH_CUDA_GRAPHS");
  const std::string_view value = given == nullptr ? "" : given;
  if (!value.empty() && value != "on" && value != "off")
    fail("BURNISH_CUDA_GRAPHS is \"{}\"; use on or off", value);
  return value != "off";
}

}  // namespace burnish::cuda
