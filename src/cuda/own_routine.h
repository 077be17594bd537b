#pragma once

#include "cuda/launch_list.h"

namespace burnish::cuda {

/// Compiles the source unless `code` has it, and loads it.
Shared<CUmodule> load_module(const Gpu& gpu, const std::string& source, backend::CodeCache& code);
CUfunction find_function(CUmodule module, const std::string& name);

/// One of Burnish's own kernels.
class OwnRoutine final : public Routine {
 public:
  OwnRoutine(const Gpu& gpu, KernelSource source, backend::CodeCache& code);

  std::vector<std::string> code_keys() const override { return {key_}; }
  size_t workspace(const Sizes& sizes) const override;
  void emit(const backend::Call& call, const Sizes& sizes, Launches& launches) const override;

 private:
  KernelSource source_;
  std::string key_;
  Shared<CUmodule> module_;
  CUfunction function_;
  bool overlaps_;
};

}  // namespace burnish::cuda
