// The families of kernels behind source.h.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/source.h"

namespace burnish::cuda {

/// One way to solve a problem, which is right at every size.
struct Schedule {
  std::string name;
  /// In arbitrary units, comparable within the problem. Infinite where it is not worth trying.
  std::function<double(const Sizes&)> cost;
  std::function<KernelSource()> generate;
  /// Whether it may come first, as the one that the others' results are checked against.
  bool can_lead = true;
};

/// The schedules refer to the problem, and must not outlive it.
std::vector<Schedule> fused_schedules(const kernel::Problem& problem, const Hardware& hardware);
std::vector<Schedule> product_schedules(const kernel::Problem& problem, const Hardware& hardware);
std::vector<Schedule> tma_schedules(const kernel::Problem& problem, const Hardware& hardware);
std::vector<Schedule> packed_schedules(const kernel::Problem& problem, const Hardware& hardware);
std::vector<Schedule> stem_schedules(const kernel::Problem& problem, const Hardware& hardware);
std::vector<Schedule> attention_schedules(const kernel::Problem& problem, const Hardware& hardware);
std::vector<Schedule> direct_schedules(const kernel::Problem& problem);

/// Whether the offset and each stride other than 1 are whole 16-byte vectors.
bool is_aligned(const kernel::Operand& operand, DType dtype);

}  // namespace burnish::cuda
