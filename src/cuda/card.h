// What a card is, and what it can do at most.
#pragma once

#include "burnish/options.h"
#include "cuda/driver.h"

namespace burnish::cuda {

Facts describe_card(const Gpu& gpu);

/// From its highest clocks, which a card under sustained load does not keep.
Ceilings ceilings_of(const Gpu& gpu);

}  // namespace burnish::cuda
