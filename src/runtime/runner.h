// Carries out a plan on a stream.
#pragma once

#include <cstddef>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/device_memory.h"
#include "runtime/linker.h"
#include "runtime/module.h"

namespace burnish::runtime {

class Runner {
 public:
  /// What a register holds.
  struct Held {
    void* data = nullptr;
    Shape shape;
    int buffer = BufferPool::kNone;
  };

  Runner(const Module& module, std::size_t expected_arena_bytes, const SessionOptions& options);

  /// `addresses` and `shapes` are by port, the inputs first. An output's address is where it is
  /// wanted, or null. It may end up elsewhere all the same.
  void run(const Variant& variant, const Sizes& sizes, std::span<void* const> addresses,
           std::span<const Shape> shapes, backend::Stream stream);
  /// Valid until the next run.
  const Held& output(std::size_t index) const {
    return held_[variant_->plan.sequence.outputs[index]];
  }
  std::size_t bytes() const { return linker_.bytes() + pool_.bytes() + trip_numbers_.bytes; }
  Linker& linker() { return linker_; }

 private:
  void perform(const Sequence& sequence);
  void perform(const Launch& launch);
  void perform(const Read& read);
  void perform(const Compute& compute);
  void perform(const Check& check) { check_sizes(check, sizes_); }
  void perform(const Draw& draw);
  void perform(const Release& release);
  void perform(const Branch& branch);
  void perform(const Repeat& repeat);
  void perform(const CallPlugin& call);

  void invoke_plugin(const CallPlugin& call, const std::vector<TensorView>& views);
  void* create(Register target, DType dtype, const Shape& shape);
  void assign(Register target, Register source);
  void release(Register target);
  void adopt_shape(const Shape& shape, const Dims& sizes, const Dims& open,
                   const std::string& origin);
  void take_results(const Invocation& invocation, const Registers& results);

  void start_trip(const Repeat& repeat, int64_t trip);
  void stack(const Repeat& repeat, std::size_t index, int64_t trip, int64_t trips);
  void give_empty_stacks(const Repeat& repeat);

  void copy(const void* source, Device from, void* target, Device to, std::size_t bytes);
  /// Copies the first `bytes` of each register to the host, eight bytes apart, and waits.
  const int64_t* fetch(std::span<const Register> registers, std::size_t bytes);

  const Module& module_;
  backend::Backend& backend_;
  Device device_;
  Probe* probe_;
  const Variant* variant_ = nullptr;
  backend::Stream stream_ = nullptr;
  Sizes sizes_;
  std::vector<Held> held_;
  /// By register: the caller's memory that it should be written to, or null.
  std::vector<void*> targets_;
  std::vector<void*> ports_;
  /// Each Compute's last operands and value.
  std::unordered_map<const Compute*, std::pair<Shape, int64_t>> computed_;
  Memory fetched_;
  /// 0, 1, 2, ... as int64, each aligned as a port.
  Memory trip_numbers_;
  /// Outgrown tables, which an enclosing loop may still point into.
  std::vector<Memory> old_trip_numbers_;
  BufferPool pool_;
  Linker linker_;
};

}  // namespace burnish::runtime
