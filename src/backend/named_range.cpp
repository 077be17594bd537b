#include "backend/named_range.h"

#ifndef BURNISH_WITHOUT_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace burnish::backend {

#ifdef BURNISH_WITHOUT_CUDA
NamedRange::NamedRange(const char* /*name*/) {}
NamedRange::~NamedRange() = default;
#else
NamedRange::NamedRange(const char* name) { nvtxRangePushA(name); }
NamedRange::~NamedRange() { nvtxRangePop(); }
#endif

}  // namespace burnish::backend
