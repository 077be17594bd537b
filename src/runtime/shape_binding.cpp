#include "runtime/shape_binding.h"

#include <algorithm>
#include <map>
#include <string>

#include "core/fail.h"
#include "core/tensor.h"

namespace burnish::runtime {
namespace {

/// "1x3x224x224", with "any" for a size that has no limit.
std::string limit_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : "x") + (size == kUnbounded ? "any" : std::to_string(size));
  }
  return text;
}

std::string shapes_text(const Module& module, const std::vector<Shape>& shapes) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const Port& port = module.inputs[i];
    if (ir::is_static(port.type.shape)) continue;
    parts.push_back(fmt::format("\"{}\" is {}", port.name, to_string(shapes[i])));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

Sizes sizes_of(const Port& port, const Shape& shape) {
  Sizes sizes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim size = port.type.shape[axis];
    if (!size.is_constant()) sizes[size.name()] = shape[axis];
  }
  return sizes;
}

/// The --shape argument that widens the profile just enough.
std::string widened(const Port& port, const ops::SizeProfile& profile, const Shape& shape) {
  Shape low = evaluate(port.type.shape, profile.min);
  const Shape opt = evaluate(port.type.shape, profile.opt);
  Shape high = evaluate(port.type.shape, profile.max);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    low[axis] = std::min(low[axis], shape[axis]);
    high[axis] = std::max(high[axis] == kUnbounded ? opt[axis] : high[axis], shape[axis]);
  }
  return fmt::format("--shape {}={}:{}:{}", port.name, to_string(low), to_string(opt),
                     to_string(high));
}

[[noreturn]] void fail_outside_profiles(const Module& module, const std::vector<Shape>& shapes) {
  for (size_t i = 0; i < shapes.size(); ++i) {
    const Port& port = module.inputs[i];
    const Sizes sizes = sizes_of(port, shapes[i]);
    std::vector<std::string> ranges;
    for (const Variant& variant : module.variants) {
      if (fits(variant.sizes, sizes)) break;
      ranges.push_back(limit_text(evaluate(port.type.shape, variant.sizes.min)) + ".." +
                       limit_text(evaluate(port.type.shape, variant.sizes.max)));
    }
    if (ranges.size() < module.variants.size()) continue;
    fail("input \"{}\" is {}, outside the engine's range{} {}\n  rebuild with {}", port.name,
         to_string(shapes[i]), ranges.size() == 1 ? "" : "s", fmt::join(ranges, ", "),
         widened(port, module.variants.back().sizes, shapes[i]));
  }
  fail("no one profile of the engine takes all of the inputs: {}\n  rebuild with one that does",
       shapes_text(module, shapes));
}

}  // namespace

void check_view(const Port& port, bool is_input, const TensorView& view, Device device) {
  const char* role = is_input ? "input" : "output";
  const char* verb = is_input ? "takes" : "gives";
  const Dims& expected = port.type.shape;
  if (view.dtype != port.type.dtype) {
    fail("{} \"{}\" is {}, but the engine {} {}; convert it, or rebuild with an I/O format for it",
         role, port.name, to_string(view.dtype), verb, to_string(port.type.dtype));
  }
  if (view.shape.size() != expected.size()) {
    fail("{} \"{}\" is {}, of rank {}, but the engine {} {}, of rank {}; reshape it", role,
         port.name, to_string(view.shape), view.shape.size(), verb, to_string(expected),
         expected.size());
  }
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail("{} \"{}\" has {} strides for {} axes; give one for each axis, or none if it is dense",
         role, port.name, view.strides.size(), view.shape.size());
  }
  bool empty = false;
  for (size_t axis = 0; axis < expected.size(); ++axis) {
    const int64_t size = view.shape[axis];
    if (size < 0)
      fail("{} \"{}\" is {}, with a negative size", role, port.name, to_string(view.shape));
    if (expected[axis].is_constant() && expected[axis] != size) {
      fail("{} \"{}\" is {}, but the engine {} {}: axis {} is fixed at {}\n  {}", role, port.name,
           to_string(view.shape), verb, to_string(expected), axis, expected[axis].value(),
           is_input ? "resize it, or rebuild with a range for that axis if the model allows one"
                    : "bind a tensor of the shape that output_shape gives");
    }
    empty = empty || size == 0;
  }
  if (empty) return;
  if (view.data == nullptr) {
    fail("{} \"{}\" is {}, but its data pointer is null; bind memory of that size", role, port.name,
         to_string(view.shape));
  }
  if (view.device.kind != Device::Kind::cpu && view.device != device) {
    fail("{} \"{}\" is on {}, but the engine is on {}; move it, or load the engine on {}", role,
         port.name, to_string(view.device), to_string(device), to_string(view.device));
  }
  for (size_t axis = 0; !is_input && axis < view.strides.size(); ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1) {
      fail("output \"{}\" has stride 0 on axis {}, so its elements overlap; bind a dense tensor",
           port.name, axis);
    }
  }
}

BoundSizes bind_sizes(const Module& module, const std::vector<Shape>& shapes,
                      std::optional<size_t> wanted_variant) {
  Sizes sizes;
  std::map<std::string, std::pair<size_t, size_t>> setters;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const Port& port = module.inputs[i];
    for (size_t axis = 0; axis < shapes[i].size(); ++axis) {
      if (port.type.shape[axis].is_constant()) continue;
      const std::string& name = port.type.shape[axis].name();
      const auto [other, other_axis] = setters.try_emplace(name, i, axis).first->second;
      if (sizes.try_emplace(name, shapes[i][axis]).first->second == shapes[i][axis]) continue;
      fail(
          "the size \"{}\" is {} on axis {} of input \"{}\", but {} on axis {} of input \"{}\"; "
          "make them equal",
          name, sizes[name], other_axis, module.inputs[other].name, shapes[i][axis], axis,
          port.name);
    }
  }
  auto variant = std::ranges::find_if(module.variants,
                                      [&](const Variant& each) { return fits(each.sizes, sizes); });
  if (variant == module.variants.end()) fail_outside_profiles(module, shapes);
  if (wanted_variant) {
    const auto first = variant - module.variants.begin();
    variant = module.variants.begin() + static_cast<std::ptrdiff_t>(*wanted_variant);
    if (!fits(variant->sizes, sizes)) {
      fail("profile {} does not take these sizes: {}; use profile {}", *wanted_variant,
           shapes_text(module, shapes), first);
    }
  }
  for (const ir::Constraint& constraint : module.constraints) {
    if (constraint.holds(sizes)) continue;
    const auto is_empty = [&](const auto& size) {
      return size.second == 0 && variant->sizes.max.at(size.first) == kUnbounded;
    };
    fail(
        "the model does not accept these sizes: {}\n  node \"{}\" needs {}, and has {} against "
        "{}{}",
        shapes_text(module, shapes), constraint.origin, constraint.text(),
        evaluate(constraint.left, sizes), evaluate(constraint.right, sizes),
        std::ranges::any_of(sizes, is_empty)
            ? "\n  if that input may be empty, rebuild with a --shape whose minimum has the 0"
            : "");
  }
  for (const Compute& compute : variant->plan.computes) {
    set_size(compute.size, compute_size(compute, sizes), sizes);
  }
  check_sizes(variant->plan.check, sizes);
  return {std::move(sizes), static_cast<size_t>(variant - module.variants.begin())};
}

}  // namespace burnish::runtime
