#include "builder/samples.h"

#include <algorithm>

#include "burnish/tensor_file.h"
#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"
#include "cuda/backend.h"
#include "ir/origin.h"

namespace burnish::builder {
namespace {

Tensor checked_input(const TensorView& view, const ops::Signature::Input& input) {
  const auto& [dtype, shape] = input.type;
  bool fits = view.shape.size() == shape.size();
  for (size_t i = 0; fits && i < shape.size(); ++i)
    fits = !shape[i].is_constant() || shape[i] == view.shape[i];
  if (!fits) {
    fail("input \"{}\" has the shape {}, but the model takes {}; reshape it", input.name,
         to_string(view.shape), to_string(shape));
  }
  if (is_float(view.dtype) != is_float(dtype)) {
    fail("input \"{}\" is {}, but the model takes {}; convert it", input.name,
         to_string(view.dtype), to_string(dtype));
  }
  if (view.device != Device::cpu()) cuda::wait_for_device(view.device.index);
  const Tensor given =
      dense_copy(ir::memory_weight(view, nullptr, cuda::download, false)->load().view());
  if (is_float(dtype)) {
    const Tensor values = given.converted(DType::float32);
    const float* first = values.data<float>();
    const float* found =
        std::find_if(first, first + values.size(), [](float x) { return std::isnan(x); });
    if (found != first + values.size())
      fail("input \"{}\" holds NaN, first at element {}; mend or remove this sample", input.name,
           found - first);
  }
  if (is_float(dtype)) return given.converted(dtype);
  return with_location(fmt::format("input \"{}\"", input.name),
                       [&] { return convert_harmlessly(given, dtype); });
}

}  // namespace

Views views_of(const Tensors& tensors) {
  Views views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

std::string sample_label(const std::string& name, size_t number) {
  return name.empty() ? fmt::format("sample {}", number) : fmt::format("sample \"{}\"", name);
}

bool is_all_zero(const Tensor& tensor) {
  const Tensor truths = tensor.converted(DType::boolean);
  const auto* bytes = truths.data<std::uint8_t>();
  return std::none_of(bytes, bytes + truths.size(), std::identity{});
}

Tensors checked_sample(const Views& sample, const ops::Signature& signature) {
  std::vector<std::string> names;
  for (const ops::Signature::Input& input : signature.inputs) names.push_back(input.name);
  for (const auto& entry : sample) {
    if (std::ranges::count(names, entry.first) == 0)
      fail("the model has no input \"{}\"; its inputs are {}", entry.first, quoted_list(names));
  }
  Tensors tensors;
  for (const ops::Signature::Input& input : signature.inputs) {
    const auto found = sample.find(input.name);
    if (found == sample.end())
      fail("input \"{}\" is missing; give all of {}", input.name, quoted_list(names));
    tensors[input.name] = checked_input(found->second, input);
  }
  // One input may well be empty or zero, as a first call's state is.
  const auto all = [&](const auto& holds) {
    return !tensors.empty() && std::ranges::all_of(tensors, holds, &Tensors::value_type::second);
  };
  if (all(is_all_zero)) {
    fail(
        "{} {} {} {}, which says nothing of real data; give inputs like those that the engine will "
        "see",
        names.size() == 1 ? "input" : "the inputs", quoted_list(names),
        names.size() == 1 ? "is" : "are",
        all([](const Tensor& each) { return each.size() == 0; }) ? "empty" : "all zero");
  }
  return tensors;
}

bool fits_profiles(const Tensors& sample, const std::vector<Profile>& profiles) {
  const auto fits = [&](const Profile::value_type& entry) {
    const Shape& shape = sample.at(entry.first).shape();
    return std::ranges::equal(entry.second.min, shape, std::less_equal{}) &&
           std::ranges::equal(shape, entry.second.max, std::less_equal{});
  };
  return profiles.empty() || std::ranges::any_of(profiles, [&](const Profile& each) {
           return std::ranges::all_of(each, fits);
         });
}

std::vector<Profile> without_limits(const onnx::Model& model, std::vector<Profile> profiles,
                                    const std::map<std::string, std::string>& io_formats) {
  profiles.resize(std::min<size_t>(profiles.size(), 1));
  for (Profile& profile : profiles) {
    for (auto& [name, range] : profile) {
      const auto input = std::ranges::find(model.inputs, name, &onnx::ValueInfo::name);
      const auto format = io_formats.find(name);
      const bool moved =
          format != io_formats.end() && format->second.find("hwc") != std::string::npos;
      for (size_t i = 0; i < range.opt.size(); ++i) {
        const size_t axis = moved ? ops::to_channels_last(range.opt.size())[i] : i;
        if (input->shape && (*input->shape)[axis].size >= 0) continue;
        range.min[i] = std::min<int64_t>(range.min[i], 1);
        range.max[i] = kUnbounded;
      }
    }
  }
  return profiles;
}

}  // namespace burnish::builder
