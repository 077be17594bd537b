// Whether a change in time is more than noise.
#pragma once

#include <vector>

#include "burnish/diff.h"

namespace burnish::analysis {

/// Sets `exceeds_noise` and `is_slowdown` from the change, the noise and the threshold.
void judge(ProfileDiff& diff);

/// Four standard errors of the median of each round's ratio of two times.
double paired_noise_percent(const std::vector<double>& ratios);

}  // namespace burnish::analysis
