// libFuzzer's way into the reader that --reader=NAME picks. libFuzzer ignores such flags.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "readers.h"

namespace {
const burnish::readers::Reader* chosen = nullptr;
}

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  for (const auto& [name, reader] : burnish::readers::all()) {
    for (int i = 1; i < *count; ++i) {
      if ((*words)[i] == "--reader=" + name) chosen = &reader;
    }
  }
  if (chosen != nullptr) return 0;
  std::fputs("error: pass --reader=onnx, engine, cache, tensor or log\n", stderr);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  (*chosen)({reinterpret_cast<const char*>(data), size});
  return 0;
}
