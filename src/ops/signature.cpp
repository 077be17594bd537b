#include "ops/signature.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "core/tensor.h"
#include "core/text.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

// Where no profile says otherwise, the first axis is taken for a batch and the rest for lengths.
constexpr int64_t kDefaultBatch = 1;
constexpr int64_t kDefaultLength = 128;

IoFormat parse_format(std::string_view text) {
  IoFormat format;
  for (const std::string_view part : split(text, ':')) {
    if (part == "hwc" || part == "dhwc") {
      format.channels_last = true;
    } else if (part != "chw") {
      format.dtype = parse_dtype(part);
    }
  }
  return format;
}

/// Turns the model's axis names into distinct identifiers.
class SymbolNames {
 public:
  std::string for_axis(const onnx::Axis& axis, const std::string& input, size_t index) {
    const bool named =
        std::ranges::any_of(axis.name, [](unsigned char c) { return std::isalpha(c); }) &&
        axis.name != "None";
    if (!named) return fresh(fmt::format("{}_{}", input, index));
    const auto [entry, added] = names_.try_emplace(axis.name);
    if (added) entry->second = fresh(axis.name);
    return entry->second;
  }

 private:
  std::string fresh(std::string name) {
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    if (std::isdigit(static_cast<unsigned char>(name.front())) != 0) name.insert(0, "_");
    while (!taken_.insert(name).second) name += '_';
    return name;
  }

  std::map<std::string, std::string> names_;
  std::set<std::string> taken_;
};

/// The axes as the caller holds them. Those that vary are named by their symbols.
std::vector<onnx::Axis> caller_axes(const onnx::ValueInfo& input,
                                    const std::vector<Profile>& profiles, const IoFormat& format,
                                    SymbolNames& names) {
  std::vector<onnx::Axis> axes;
  if (input.shape) {
    axes = *input.shape;
  } else if (!profiles.empty() && profiles[0].contains(input.name)) {
    axes.resize(profiles[0].at(input.name).opt.size());
  } else {
    fail("the model does not give its rank; give its shape with --shape {}=SHAPE", input.name);
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i].size < 0) axes[i].name = names.for_axis(axes[i], input.name, i);
  }
  if (!format.channels_last) return axes;
  std::vector<onnx::Axis> moved;
  for (const int64_t axis : to_channels_last(axes.size())) moved.push_back(axes[axis]);
  return moved;
}

void apply_range(const std::vector<onnx::Axis>& axes, const ShapeRange& range,
                 SizeProfile& profile) {
  for (const Shape* shape : {&range.min, &range.opt, &range.max}) {
    if (shape->size() != axes.size()) {
      fail("the shape {} has {} axes, but the input has {}", to_string(*shape), shape->size(),
           axes.size());
    }
  }
  element_count(range.opt);
  for (size_t i = 0; i < axes.size(); ++i) {
    const auto& [size, name] = axes[i];
    if (range.min[i] < 0 || range.min[i] > range.opt[i] || range.opt[i] > range.max[i]) {
      fail("the range {}:{}:{} is not in the order min:opt:max", to_string(range.min),
           to_string(range.opt), to_string(range.max));
    }
    if (size >= 0) {
      if (range.min[i] == size && range.max[i] == size) continue;
      fail("axis {} is fixed at {} in the model; export the model with that axis dynamic", i, size);
    }
    for (const auto& [sizes, shape] : {std::pair{&profile.min, &range.min},
                                       {&profile.opt, &range.opt},
                                       {&profile.max, &range.max}}) {
      if (sizes->try_emplace(name, (*shape)[i]).first->second != (*shape)[i]) {
        fail("axis {} is \"{}\", to which another axis gives other sizes; give both the same", i,
             name);
      }
    }
  }
}

/// The symbol over every profile. One that a profile leaves out may have any size.
Dim cover(const std::string& name, size_t axis, Signature& signature) {
  Interval hull{kUnbounded, 0};
  for (SizeProfile& profile : signature.profiles) {
    if (profile.opt.try_emplace(name, axis == 0 ? kDefaultBatch : kDefaultLength).second) {
      profile.min[name] = 0;
      profile.max[name] = kUnbounded;
      if (std::ranges::count(signature.defaulted, name) == 0) signature.defaulted.push_back(name);
    }
    hull = {std::min(hull.low, profile.min[name]), std::max(hull.high, profile.max[name])};
  }
  return Dim::symbol(name, hull.low, hull.high);
}

void require_known(const std::string& name, const std::vector<std::string>& known,
                   const char* what) {
  if (std::ranges::count(known, name) == 0) {
    fail("{} names \"{}\", which the model does not have; it has {}", what, name,
         quoted_list(known));
  }
}

Shape rotated_axes(size_t rank, size_t first_moved) {
  if (rank < 3) fail("a channels-last format needs at least 3 axes, not {}", rank);
  Shape perm = ir::axis_range(0, static_cast<int64_t>(rank));
  std::rotate(perm.begin() + 1, perm.begin() + static_cast<int64_t>(first_moved), perm.end());
  return perm;
}

}  // namespace

Shape to_channels_last(size_t rank) { return rotated_axes(rank, 2); }
Shape to_channels_first(size_t rank) { return rotated_axes(rank, rank - 1); }

Signature resolve_signature(const onnx::Model& model, const std::vector<Profile>& profiles,
                            const std::map<std::string, std::string>& io_formats) {
  // Old exporters list every weight as an input too.
  std::set<std::string> weights;
  for (const onnx::TensorData& tensor : model.initializers) weights.insert(tensor.name);
  std::vector<onnx::ValueInfo> inputs = model.inputs;
  std::erase_if(inputs, [&](const onnx::ValueInfo& input) { return weights.contains(input.name); });

  std::vector<std::string> known;
  for (const onnx::ValueInfo& input : inputs) known.push_back(input.name);
  for (const Profile& profile : profiles) {
    for (const auto& entry : profile) require_known(entry.first, known, "a shape");
  }
  for (const onnx::ValueInfo& output : model.outputs) known.push_back(output.name);
  Signature signature;
  for (const auto& [name, text] : io_formats) {
    require_known(name, known, "a format");
    signature.formats[name] = parse_format(text);
  }

  signature.profiles.resize(std::max<size_t>(profiles.size(), 1));
  SymbolNames names;
  std::vector<std::vector<onnx::Axis>> axes;
  for (const onnx::ValueInfo& input : inputs) {
    with_location(fmt::format("input \"{}\"", input.name), [&] {
      if (input.is_sequence) {
        fail<UnsupportedError>("it is a sequence; export the model with an input for each element");
      }
      const IoFormat format = signature.formats[input.name];
      const DType dtype = require_dtype(input.type_code);
      signature.inputs.push_back({input.name, {format.dtype.value_or(dtype), {}}, dtype});
      axes.push_back(caller_axes(input, profiles, format, names));
      for (size_t i = 0; i < profiles.size(); ++i) {
        const auto range = profiles[i].find(input.name);
        if (range != profiles[i].end())
          apply_range(axes.back(), range->second, signature.profiles[i]);
      }
    });
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    Dims& shape = signature.inputs[i].type.shape;
    for (const onnx::Axis& axis : axes[i]) {
      shape.push_back(axis.size >= 0 ? Dim(axis.size) : cover(axis.name, shape.size(), signature));
    }
  }
  return signature;
}

}  // namespace burnish::ops
