#pragma once

#include <string_view>
#include <vector>

#include "burnish/profile.h"

namespace burnish::analysis {

/// The runs of trtexec 7 to 11 that have a compute time or a profile. It throws if there is none.
std::vector<RunProfile> read_trtexec_log(std::string_view text);

}  // namespace burnish::analysis
