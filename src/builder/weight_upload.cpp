#include "builder/weight_upload.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "backend/reversible_packing.h"
#include "builder/memory_budget.h"
#include "core/paged_copy.h"
#include "core/strides.h"
#include "core/tensor.h"
#include "ir/origin.h"
#include "runtime/memory_plan.h"

namespace burnish::builder {
namespace {

using ir::Origin;
using ir::WeightRef;

constexpr size_t kLargeBytes = size_t{2} << 20U;

/// One weight in one packing.
struct Upload {
  WeightRef weight;
  const backend::Routine* packer = nullptr;  ///< Null if it is read as it is.
  int slot = 0;
  std::optional<ir::Location> borrowed;
  std::vector<void**> readers;
  /// Whether all of its readers gather from it.
  bool is_table = true;
};

bool gathers_from(const kernel::Problem& problem, int slot) {
  const auto loads = [&](bool by_position) {
    return std::ranges::any_of(problem.kernel.body, [&](const kernel::Instr& instr) {
      return instr.slot == slot && instr.positions.empty() != by_position;
    });
  };
  return std::holds_alternative<std::monostate>(problem.anchor) && loads(true) && !loads(false);
}

size_t footprint(size_t bytes) { return runtime::aligned_size(std::max<size_t>(bytes, 1)); }

using Files = std::span<const std::shared_ptr<const MappedFile>>;

std::optional<ir::Location> readable_in_place(const WeightRef& weight, Device device, Files files) {
  constexpr std::uintptr_t kAlignment = 16;
  std::optional<ir::Location> found = ir::locate(weight);
  const auto holds_it = [&](const auto& file) {
    const std::string_view bytes = file->bytes();
    return std::less_equal<const void*>()(bytes.data(), found->view.data) &&
           std::less<const void*>()(found->view.data, bytes.data() + bytes.size());
  };
  if (found && !ir::is_lent(*weight) && std::ranges::none_of(files, holds_it)) return std::nullopt;
  const bool usable = found && found->view.device == device && is_dense(found->view) &&
                      reinterpret_cast<std::uintptr_t>(found->view.data) % kAlignment == 0;
  return usable ? found : std::nullopt;
}

class UploadList {
 public:
  /// What it may borrow includes the contents of `files`.
  UploadList(runtime::Module& module, bool borrow, Files files = {})
      : device_(module.backend->device()), borrow_(borrow), files_(files) {
    for (runtime::Variant& variant : module.variants) {
      for (runtime::Segment& segment : variant.segments) {
        for (size_t i = 0; i < segment.layers.size(); ++i) {
          for (runtime::Layer& layer : segment.layers[i]) add(segment.program, i, layer);
        }
      }
    }
  }

  std::vector<Upload> uploads;

 private:
  void add(const kernel::Program& program, size_t step, runtime::Layer& layer) {
    const std::vector<int>& buffers = program.steps[step].buffers;
    layer.weights.resize(buffers.size());
    for (int slot = 0; slot < std::ssize(buffers); ++slot) {
      const kernel::Buffer& buffer = program.buffers[buffers[slot]];
      if (buffer.role != kernel::Role::weight) continue;
      const std::string packing = layer.routine->packing(slot);
      // Each profile is lowered apart, and so has weights of its own for the same elements.
      const auto [entry, added] =
          positions_.try_emplace({ir::identity_of(*buffer.weight), packing}, uploads.size());
      if (added) {
        Upload upload{buffer.weight, packing.empty() ? nullptr : layer.routine.get(), slot};
        if (borrow_ && packing.empty())
          upload.borrowed = readable_in_place(buffer.weight, device_, files_);
        uploads.push_back(std::move(upload));
      }
      uploads[entry->second].readers.push_back(&layer.weights[slot]);
      uploads[entry->second].is_table &= gathers_from(program.steps[step].problem, slot);
    }
  }

  Device device_;
  bool borrow_;
  Files files_;
  std::map<std::pair<std::string, std::string>, size_t> positions_;
};

/// Hands out parts of a few large allocations. Packed sizes are known only once a weight is packed.
class Slabs {
 public:
  Slabs(runtime::Module& module, size_t limit) : module_(module), limit_(limit) {}

  /// `expected` estimates all that will be asked for after this.
  std::shared_ptr<void> take(size_t bytes, size_t expected) {
    if (bytes > room_) {
      room_ = bytes + expected;
      if (taken_ + room_ > limit_) fail_to_pack(taken_ + room_, limit_);
      module_.weight_memory.push_back(module_.backend->allocate(room_));
      next_ = static_cast<char*>(module_.weight_memory.back().get());
    }
    room_ -= bytes;
    taken_ += bytes;
    return {module_.weight_memory.back(), std::exchange(next_, next_ + bytes)};
  }

  /// Makes a tensor's own memory one of the allocations.
  std::shared_ptr<void> adopt(const Tensor& tensor) {
    taken_ += tensor.bytes();
    if (taken_ > limit_) fail_to_pack(taken_, limit_);
    return module_.weight_memory.emplace_back(std::make_shared<Tensor>(tensor), tensor.data());
  }

 private:
  runtime::Module& module_;
  size_t limit_;
  char* next_ = nullptr;
  size_t room_ = 0;
  size_t taken_ = 0;
};

/// The order of axes that makes `weight` its view's base again, if it shows all of that once.
std::optional<Shape> order_of_base(const ir::Weight& weight, const Origin::View& view) {
  const bool whole = view.base->dtype == weight.dtype && view.offset == 0 &&
                     element_count(view.base->shape) == element_count(weight.shape) &&
                     is_permuted_dense(weight.shape, view.strides);
  return whole ? std::optional(memory_order(view.strides)) : std::nullopt;
}

template <class Op>
const Op* folded_op(const ir::Weight& weight) {
  const auto* folded = ir::origin_as<Origin::Folded>(weight);
  return folded == nullptr ? nullptr : std::get_if<Op>(&folded->op);
}

const std::vector<WeightRef>& operands_of(const ir::Weight& folded) {
  return ir::origin_as<Origin::Folded>(folded)->operands;
}

/// Copies the weight to the device, by way of the host only if it is not there already.
void place(const WeightRef& weight, const TensorView& target, backend::Backend& backend) {
  if (element_count(target.shape) == 0) return;
  const Origin::View view = ir::view_of(weight);
  const auto* concat = folded_op<ir::Concat>(*view.base);
  if (const auto order = concat != nullptr ? order_of_base(*weight, view) : std::nullopt) {
    const TensorView ordered = permuted(target, *order);
    if (const auto strides = restride(ordered.shape, ordered.strides, view.base->shape)) {
      const TensorView joined{target.data, target.dtype, view.base->shape, *strides, target.device};
      int64_t start = 0;
      for (const WeightRef& part : operands_of(*view.base)) {
        const int64_t size = part->shape[concat->axis];
        place(part, narrowed(joined, concat->axis, std::exchange(start, start + size), size),
              backend);
      }
      return;
    }
  }
  const Shape order = memory_order(strides_of(target));
  const WeightRef ordered = ir::transposed(weight, order);
  const std::optional<ir::Location> found = ir::locate(ordered);
  if (found && found->view.device == target.device && target.device != Device::cpu()) {
    backend.copy(found->view, permuted(target, order), nullptr);
  } else {
    backend.copy(ordered->load().view(), permuted(target, order), nullptr);
  }
}

WeightRef sliced(const WeightRef& weight, const Shape& start, const Shape& shape) {
  return ir::folded_weight(
      ir::Slice{ir::to_dims(start), Shape(shape.size(), 1), ir::to_dims(shape)}, {weight});
}

/// `copy` has the shape and the elements of `weight`. Each lent section that can be read back
/// from it is pointed there.
void redirect_sections(const WeightRef& weight, const WeightRef& copy) {
  if (!ir::is_lent(*weight)) return;
  const Origin::View view = ir::view_of(weight);
  const std::optional<Shape> order = order_of_base(*weight, view);
  if (!order) return;
  const ir::Weight& base = *view.base;
  const WeightRef ordered = ir::transposed(copy, *order);
  if (const auto* section = ir::origin_as<Origin::Section>(base)) {
    section->source = ordered;
    return;
  }
  const auto reshaped = [&](const Shape& shape) {
    return ir::folded_weight(ir::Reshape{ir::to_dims(shape)}, {ordered});
  };
  if (const auto* concat = folded_op<ir::Concat>(base)) {
    Shape start(base.shape.size(), 0);
    for (const WeightRef& part : operands_of(base)) {
      redirect_sections(part, sliced(reshaped(base.shape), start, part->shape));
      start[concat->axis] += part->shape[concat->axis];
    }
  } else if (folded_op<ir::Reshape>(base) != nullptr) {
    const WeightRef& operand = operands_of(base)[0];
    redirect_sections(operand, reshaped(operand->shape));
  }
}

class Uploader {
 public:
  Uploader(runtime::Module& module, size_t room) : backend_(module.backend), slabs_(module, room) {}

  /// Returns the weight's address. `expected` estimates the bytes of those still to come.
  void* upload(const Upload& upload, size_t expected) {
    const WeightRef& weight = upload.weight;
    if (upload.packer == nullptr) {
      const std::shared_ptr<void> memory = take(ir::bytes_of(*weight), expected);
      const TensorView target{memory.get(), weight->dtype, weight->shape, {}, backend_->device()};
      place(weight, target, *backend_);
      copies_.emplace_back(weight, ir::memory_weight(target, memory, download(), false));
      return memory.get();
    }
    const Tensor packed = upload.packer->pack(upload.slot, weight->load());
    // On the host, a copy would hold a large weight twice for a moment.
    const bool stays = backend_->device() == Device::cpu() && packed.bytes() >= kLargeBytes;
    bytes_ += stays ? packed.bytes() : 0;
    const std::shared_ptr<void> memory =
        stays ? slabs_.adopt(packed) : take(packed.bytes(), expected);
    const TensorView target{memory.get(), packed.dtype(), packed.shape(), {}, backend_->device()};
    if (!stays) backend_->copy(packed.view(), target, nullptr);
    const auto* reversible = dynamic_cast<const backend::ReversiblePacking*>(upload.packer);
    if (const auto unpack = reversible ? reversible->unpacker(upload.slot, *weight) : nullptr) {
      const WeightRef held = ir::memory_weight(target, memory, download(), false);
      const auto recipe = [unpack, held] { return unpack(held->load().data()); };
      copies_.emplace_back(weight, ir::lazy_weight(weight->dtype, weight->shape, recipe));
    }
    return memory.get();
  }

  /// The address of a paged copy, or null if none can be made.
  void* page(const WeightRef& weight, const std::function<void()>& after_piece) {
    const Tensor values = weight->load();
    const std::shared_ptr<void> memory =
        paged_copy({values.data<char>(), values.bytes()}, after_piece);
    if (!memory) return nullptr;
    bytes_ += values.bytes();
    slabs_.adopt(Tensor(weight->dtype, weight->shape, memory.get(), memory));
    const TensorView target{memory.get(), weight->dtype, weight->shape};
    copies_.emplace_back(weight, ir::memory_weight(target, memory, download(), false));
    return memory.get();
  }

  /// Waits for the copies. From then on, saving reads them and not the caller's memory.
  void finish() {
    backend_->synchronize(nullptr);
    for (const auto& [weight, copy] : copies_) redirect_sections(weight, copy);
  }

  size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> take(size_t bytes, size_t expected) {
    bytes_ += bytes;
    return slabs_.take(footprint(bytes), expected);
  }

  ir::Download download() const {
    return [backend = backend_](const TensorView& source, const TensorView& target) {
      backend->copy(source, target, nullptr);
      backend->synchronize(nullptr);
    };
  }

  std::shared_ptr<backend::Backend> backend_;
  Slabs slabs_;
  std::vector<std::pair<WeightRef, WeightRef>> copies_;
  size_t bytes_ = 0;
};

WeightBytes estimate(const std::vector<Upload>& uploads) {
  WeightBytes total;
  for (const Upload& upload : uploads) {
    const size_t bytes = ir::bytes_of(*upload.weight);
    total.own += upload.borrowed ? 0 : footprint(bytes);
    total.borrowed += upload.borrowed ? bytes : 0;
  }
  return total;
}

/// What has been read of the model's files would count as the process's memory beside its copy. A
/// page that is needed again is read again.
void drop_file_pages(const PortableModel& model) {
  for (const auto& file : model.files)
    madvise(const_cast<char*>(file->bytes().data()), file->bytes().size(), MADV_DONTNEED);
}

/// Copies to the host the sections that the device holds only in part, or changed.
void detach_from_lender(const PortableModel& model) {
  for (const WeightRef& weight : model.sections) {
    const auto* section = ir::origin_as<Origin::Section>(*weight);
    if (section == nullptr || !ir::is_lent(*section->source)) continue;
    section->source = ir::resident_weight(dense_copy(section->source->load().view()));
  }
}

}  // namespace

WeightBytes weigh(runtime::Module& module, bool borrow) {
  return estimate(UploadList(module, borrow).uploads);
}

WeightBytes upload_weights(runtime::Module& module, const PortableModel& model, bool borrow,
                           WeightPolicy policy, size_t room, const Reporter& reporter) {
  constexpr size_t kLeastPagedBytes = size_t{16} << 20U;
  const bool on_cpu = module.backend->device() == Device::cpu();
  const Files files = policy == WeightPolicy::borrow ? Files(model.files) : Files();
  std::vector<Upload> uploads = UploadList(module, borrow, files).uploads;
  // What a large weight needs on its way then does not come on top of all the others.
  if (on_cpu) {
    std::ranges::stable_partition(
        uploads, [](const Upload& each) { return ir::bytes_of(*each.weight) >= kLargeBytes; });
  }
  WeightBytes expected = estimate(uploads);
  Uploader uploader(module, room);
  std::vector<std::shared_ptr<void>> lenders;
  size_t next_drop = 0;
  for (size_t i = 0; i < uploads.size(); ++i) {
    const Upload& upload = uploads[i];
    void* address = nullptr;
    if (upload.borrowed) {
      address = upload.borrowed->view.data;
      lenders.emplace_back(upload.borrowed->owner, address);
    } else {
      expected.own -= footprint(ir::bytes_of(*upload.weight));
      if (on_cpu && policy == WeightPolicy::automatic && upload.is_table &&
          ir::bytes_of(*upload.weight) >= kLeastPagedBytes)
        address = uploader.page(upload.weight, [&] { drop_file_pages(model); });
      if (address == nullptr) address = uploader.upload(upload, expected.own);
      if (uploader.bytes() >= next_drop) {
        drop_file_pages(model);
        next_drop = uploader.bytes() + kLargeBytes;
      }
    }
    for (void** reader : upload.readers) *reader = address;
    reporter.progress("loading weights", i + 1, uploads.size());
  }
  uploader.finish();
  drop_file_pages(model);
  module.weight_memory.insert(module.weight_memory.end(), lenders.begin(), lenders.end());
  if (!borrow) detach_from_lender(model);
  for (runtime::Variant& variant : module.variants) {
    for (runtime::Segment& segment : variant.segments) {
      for (kernel::Buffer& buffer : segment.program.buffers) buffer.weight.reset();
    }
  }
  return {uploader.bytes(), expected.borrowed};
}

}  // namespace burnish::builder
