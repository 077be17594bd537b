#include "runtime/reservation.h"

#include <algorithm>

#include "burnish/error.h"
#include "core/tensor.h"
#include "runtime/schedule.h"

namespace burnish::runtime {
namespace {

constexpr size_t kMostReserved = size_t{1} << 30U;

bool are_bounded(const Dims& dims, const Sizes& largest) {
  Dims symbols;
  for (const Dim dim : dims) collect_variables(dim, symbols);
  return std::ranges::all_of(symbols, [&](Dim symbol) {
    return largest.contains(symbol.name()) && largest.at(symbol.name()) != kUnbounded;
  });
}

template <class Measure>
void raise(size_t& reserved, const Measure& measure) {
  try {
    if (const size_t bytes = measure(); bytes <= kMostReserved)
      reserved = std::max(reserved, bytes);
  } catch (const InputError&) {
    return;  // The model refuses the largest shapes, so they need nothing.
  }
}

}  // namespace

Reservation reserve_for_profiles(const Module& module) {
  std::vector<Port> ports = module.inputs;
  ports.insert(ports.end(), module.outputs.begin(), module.outputs.end());
  Reservation reservation{.staging = std::vector<size_t>(ports.size())};
  if (!module.backend->target().tunes_across_ranges) return reservation;
  for (const Variant& variant : module.variants) {
    const Sizes& largest = variant.sizes.max;
    for (const Segment& segment : variant.segments) {
      if (segment.symbols.empty() || !are_bounded(segment.symbols, largest)) continue;
      raise(reservation.arena, [&] {
        // A smaller shape may pack a little worse.
        const size_t bytes = Schedule(segment, largest).arena_bytes();
        return bytes + bytes / 16;
      });
    }
    for (size_t i = 0; i < ports.size(); ++i) {
      const ir::Type& type = ports[i].type;
      if (!are_bounded(type.shape, largest)) continue;
      raise(reservation.staging[i],
            [&] { return element_count(evaluate(type.shape, largest)) * size_of(type.dtype); });
    }
  }
  size_t room = module.context_budget;
  const auto charge = [&](size_t& bytes) {
    if (bytes > room) bytes = 0;
    room -= bytes;
  };
  charge(reservation.arena);
  for (size_t& bytes : reservation.staging) charge(bytes);
  return reservation;
}

}  // namespace burnish::runtime
