#include "backend/named_range.h"

#include <nvtx3/nvToolsExt.h>

namespace burnish::backend {

NamedRange::NamedRange(const char* name) { nvtxRangePushA(name); }
NamedRange::~NamedRange() { nvtxRangePop(); }

}  // namespace burnish::backend
