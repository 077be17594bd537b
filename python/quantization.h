#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "burnish/options.h"

namespace burnish::python {

/// By tensor name: the fields of a TensorRange.
using RangeRows =
    std::map<std::string, std::tuple<float, std::optional<float>, std::optional<float>,
                                     std::vector<float>, std::vector<float>>>;
/// The fields of each LiftedLayer.
using LiftRows = std::vector<std::tuple<std::string, std::string, std::string>>;

Calibration from_rows(const RangeRows& rows);
RangeRows to_rows(const Calibration& calibration);
std::vector<LiftedLayer> from_rows(const LiftRows& rows);
LiftRows to_rows(const std::vector<LiftedLayer>& layers);

void define_quantization(nanobind::module_& module);

}  // namespace burnish::python
