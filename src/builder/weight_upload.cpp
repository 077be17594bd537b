#include "builder/weight_upload.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "core/hash.h"
#include "core/tensor.h"
#include "runtime/memory_plan.h"

namespace burnish::builder {
namespace {

/// One weight in one packing.
struct Upload {
  ir::WeightRef weight;
  const backend::Routine* packer = nullptr;  ///< Null if it is read as it is.
  int slot = 0;
  /// Its share of the allocation that is made in advance.
  size_t estimate = 0;
  std::vector<void**> readers;
};

size_t footprint(size_t bytes) { return runtime::aligned_size(std::max<size_t>(bytes, 1)); }

class UploadList {
 public:
  explicit UploadList(runtime::Module& module) {
    for (runtime::Variant& variant : module.variants) {
      // Later profiles mostly repeat the first one's weights, so no room is set aside for them.
      const bool reserve = &variant == module.variants.data();
      for (runtime::Segment& segment : variant.segments) {
        for (size_t i = 0; i < segment.layers.size(); ++i) {
          for (runtime::Layer& layer : segment.layers[i]) add(segment.program, i, layer, reserve);
        }
      }
    }
  }

  std::vector<Upload> uploads;

 private:
  void add(const kernel::Program& program, size_t step, runtime::Layer& layer, bool reserve) {
    const std::vector<int>& buffers = program.steps[step].buffers;
    layer.weights.resize(buffers.size());
    for (int slot = 0; slot < std::ssize(buffers); ++slot) {
      const kernel::Buffer& buffer = program.buffers[buffers[slot]];
      if (buffer.role != kernel::Role::weight) continue;
      const std::string packing = layer.routine->packing(slot);
      const auto [entry, added] =
          positions_.try_emplace({buffer.weight.get(), packing}, uploads.size());
      if (added) {
        const size_t bytes = element_count(buffer.weight->shape) * size_of(buffer.weight->dtype);
        uploads.push_back({buffer.weight, packing.empty() ? nullptr : layer.routine.get(), slot,
                           reserve ? footprint(bytes) : 0});
      }
      uploads[entry->second].readers.push_back(&layer.weights[slot]);
    }
  }

  std::map<std::pair<const ir::Weight*, std::string>, size_t> positions_;
};

/// Hands out parts of a few large allocations. Packed sizes are known only once a weight is packed.
class Slabs {
 public:
  explicit Slabs(runtime::Module& module) : module_(module) {}

  /// `expected` estimates all that will be asked for after this.
  void* take(size_t bytes, size_t expected) {
    if (bytes > room_) {
      room_ = bytes + expected;
      module_.weight_memory.push_back(module_.backend->allocate(room_));
      next_ = static_cast<char*>(module_.weight_memory.back().get());
    }
    room_ -= bytes;
    return std::exchange(next_, next_ + bytes);
  }

 private:
  runtime::Module& module_;
  char* next_ = nullptr;
  size_t room_ = 0;
};

}  // namespace

size_t upload_weights(runtime::Module& module, const Reporter& reporter) {
  backend::Backend& backend = *module.backend;
  const std::vector<Upload> uploads = UploadList(module).uploads;
  size_t expected = 0;
  for (const Upload& upload : uploads) expected += upload.estimate;

  Slabs slabs(module);
  // Each profile is lowered apart, and so has recipes of its own for the same values.
  const bool compare = module.variants.size() > 1;
  std::map<std::string, void*> by_content;
  size_t total = 0;
  for (size_t i = 0; i < uploads.size(); ++i) {
    const Upload& upload = uploads[i];
    Tensor tensor = upload.weight->load();
    if (upload.packer != nullptr) tensor = upload.packer->pack(upload.slot, tensor);
    expected -= upload.estimate;
    void*& address =
        by_content[compare ? digest({tensor.data<char>(), tensor.bytes()}) : std::to_string(i)];
    if (address == nullptr) {
      address = slabs.take(footprint(tensor.bytes()), expected);
      const Shape bytes{static_cast<int64_t>(tensor.bytes())};
      if (tensor.bytes() > 0) {
        backend.copy({tensor.data(), DType::uint8, bytes},
                     {address, DType::uint8, bytes, {}, backend.device()}, nullptr);
      }
      total += tensor.bytes();
    }
    for (void** reader : upload.readers) *reader = address;
    reporter.progress("loading weights", i + 1, uploads.size());
  }
  backend.synchronize(nullptr);
  for (runtime::Variant& variant : module.variants) {
    for (runtime::Segment& segment : variant.segments) {
      for (kernel::Buffer& buffer : segment.program.buffers) buffer.weight.reset();
    }
  }
  return total;
}

}  // namespace burnish::builder
