// How much memory a context takes at once, so that no later shape has to move it.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/module.h"

namespace burnish::runtime {

/// Growing GPU memory stalls a call for 10 ms or more. So where profiles have a `max`, this holds
/// what that needs. An entry is 0 where it is unknown, or so large that it should wait for a need.
struct Reservation {
  std::size_t arena = 0;
  std::vector<std::size_t> staging;  ///< By port, the inputs first.
};

Reservation reserve_for_profiles(const Module& module);

}  // namespace burnish::runtime
