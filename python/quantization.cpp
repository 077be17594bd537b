#include "quantization.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "array.h"
#include "burnish/optimize.h"

namespace burnish::python {
namespace {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Score = std::function<double(const LiftSearch::Names&)>;

void add_sample(Calibrator& calibrator, const HeldArrays& inputs) {
  calibrator.add(views_of(inputs));
}

void add_folder(Calibrator& calibrator, const std::filesystem::path& folder,
                const Network& network) {
  const Samples samples = samples_in(folder, network);
  for (std::size_t i = 0; i < samples.count; ++i) calibrator.add(samples.read(i));
}

std::optional<LiftRows> search_lifts(const LiftSearch::Names& layers, const Score& error,
                                     const Score& drop, double max_drop,
                                     const std::string& precision,
                                     const std::function<double(const LiftRows&)>& tuned_drop) {
  const auto found =
      fewest_lifts({layers, error, drop, max_drop, parse_precision(precision),
                    [&](const auto& lifted) { return tuned_drop(to_rows(lifted)); }});
  return found ? std::optional(to_rows(*found)) : std::nullopt;
}

}  // namespace

Calibration from_rows(const RangeRows& rows) {
  Calibration calibration;
  for (const auto& [name, row] : rows) {
    const auto& [scale, low, high, channels, means] = row;
    calibration[name] = {scale, low, high, channels, means};
  }
  return calibration;
}

RangeRows to_rows(const Calibration& calibration) {
  RangeRows rows;
  for (const auto& [name, range] : calibration)
    rows[name] = {range.scale, range.low, range.high, range.channels, range.means};
  return rows;
}

std::vector<LiftedLayer> from_rows(const LiftRows& rows) {
  std::vector<LiftedLayer> layers;
  for (const auto& [name, precision, reason] : rows)
    layers.push_back({name, parse_precision(precision), reason});
  return layers;
}

LiftRows to_rows(const std::vector<LiftedLayer>& layers) {
  LiftRows rows;
  for (const LiftedLayer& layer : layers)
    rows.emplace_back(layer.name, to_string(layer.precision), layer.reason);
  return rows;
}

void define_quantization(nb::module_& module) {
  nb::class_<Calibrator>(module, "Calibrator")
      .def(nb::init<const Network&, const BuildOptions&, bool>(), nb::keep_alive<1, 3>(),
           WithoutGil())
      .def("add", &add_sample, WithoutGil())
      .def("add_folder", &add_folder, WithoutGil())
      .def("ranges",
           [](const Calibrator& self, const std::string& method, double percentile) {
             return to_rows(self.ranges({parse_calibration_method(method), percentile}));
           })
      .def("layers", [](const Calibrator& self,
                        const std::string& name) { return self.layers(parse_quantization(name)); })
      .def("overflows", [](const Calibrator& self) { return to_rows(self.overflows()); });
  module.def("load_calibration",
             [](const std::filesystem::path& path) { return to_rows(load_calibration(path)); });
  module.def("save_calibration", [](const std::filesystem::path& path, const RangeRows& rows) {
    save_calibration(path, from_rows(rows));
  });
  module.def("fewest_lifts", &search_lifts);
}

}  // namespace burnish::python
