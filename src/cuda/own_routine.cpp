#include "cuda/own_routine.h"

#include "core/fail.h"
#include "cuda/compiler.h"
#include "cuda/tensor_map.h"

namespace burnish::cuda {

Shared<CUmodule> load_module(const Gpu& gpu, const std::string& source, backend::CodeCache& code) {
  const RelaxedCapture relaxed;
  const std::string key = code_key(source, gpu.architecture);
  CUmodule module = nullptr;
  // Stored code that this driver refuses, because a newer NVRTC made it, is compiled again.
  const backend::CodeCache::Code stored = code.find(key);
  if (!stored || driver().cuModuleLoadData(&module, stored->data()) != CUDA_SUCCESS) {
    code.count_compilation();
    const backend::CodeCache::Code fresh =
        code.insert(key, compile(source, gpu.architecture, driver_version()));
    check(driver().cuModuleLoadData(&module, fresh->data()), "loading a kernel");
  }
  return gpu.own(module, driver().cuModuleUnload);
}

CUfunction find_function(CUmodule module, const std::string& name) {
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, name.c_str()), "loading a kernel");
  return function;
}

OwnRoutine::OwnRoutine(const Gpu& gpu, KernelSource source, backend::CodeCache& code)
    : source_(std::move(source)),
      key_(code_key(source_.text, gpu.architecture)),
      module_(load_module(gpu, source_.text, code)),
      function_(find_function(module_.get(), source_.name)),
      overlaps_(gpu.hardware.overlaps) {
  check(driver().cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    source_.shared_bytes),
        "reserving shared memory");
}

size_t OwnRoutine::workspace(const Sizes& sizes) const {
  return source_.passes ? source_.passes(sizes).workspace : 0;
}

void OwnRoutine::emit(const backend::Call& call, const Sizes& sizes, Launches& launches) const {
  for (const auto& [blocks, words] : passes_of(source_, sizes).launches) {
    if (blocks > std::numeric_limits<int>::max())
      fail("a layer needs {} blocks, more than one launch can have; use smaller inputs", blocks);
    KernelLaunch kernel{function_, static_cast<unsigned>(blocks),
                        static_cast<unsigned>(source_.threads),
                        static_cast<unsigned>(source_.shared_bytes), overlaps_};
    for (size_t slot = 0; slot < call.pointers.size(); ++slot) {
      kernel.words.push_back(device_address(call.pointers[slot]));
      if (call.ports[slot] >= 0) kernel.ports.emplace_back(slot, call.ports[slot]);
    }
    if (source_.passes) kernel.words.push_back(device_address(call.workspace));
    kernel.words.insert(kernel.words.end(), words.begin(), words.end());
    if (!source_.passes) {
      kernel.manner_word = kernel.words.size() - 1;
      kernel.footprint.is_guided = true;
      for (const int slot : source_.written_slots)
        kernel.footprint.written.push_back(call.pointers[slot]);
      for (const int slot : source_.early_slots)
        kernel.footprint.operands.push_back(call.pointers[slot]);
    }
    for (const TensorMap& map : source_.maps)
      append_tensor_map(map, call.pointers[map.slot], sizes, kernel.words);
    launches.emplace_back(std::move(kernel));
  }
}

}  // namespace burnish::cuda
