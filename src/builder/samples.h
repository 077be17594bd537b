// Checking the samples that calibration and the accuracy guard are given.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "burnish/calibration.h"
#include "ops/signature.h"

namespace burnish::builder {

using Tensors = std::map<std::string, Tensor>;
using Views = std::map<std::string, TensorView>;

Views views_of(const Tensors& tensors);

/// What messages call the sample at this position.
std::string sample_label(const std::string& name, std::size_t number);

/// Host copies of a sample, in the inputs' types. It throws if an input is missing, unknown, of the
/// wrong shape or NaN, or if none holds anything but zeros.
Tensors checked_sample(const Views& sample, const ops::Signature& signature);

bool is_all_zero(const Tensor& tensor);

/// Whether an engine with these profiles takes the sample.
bool fits_profiles(const Tensors& sample, const std::vector<Profile>& profiles);

/// Profiles that let each varying axis of the model have any size.
std::vector<Profile> without_limits(const onnx::Model& model, std::vector<Profile> profiles,
                                    const std::map<std::string, std::string>& io_formats);

}  // namespace burnish::builder
