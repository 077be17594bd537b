#include "kernel/index_map.h"

#include <algorithm>

#include "core/fail.h"

namespace burnish::kernel {
namespace {

void keep_inside(Dims& guards, Dim position, Dim size) {
  add_guard(guards, position);
  add_guard(guards, size - 1 - position);
}

/// A factor counts as smaller, though the product is not when another factor is 0.
bool is_smaller(Dim a, Dim b) { return provably_le(a, b) || (a.range().high > 0 && b % a == 0); }

Dims part(const Dims& dims, size_t begin, size_t end) {
  return {dims.begin() + static_cast<int64_t>(begin), dims.begin() + static_cast<int64_t>(end)};
}

}  // namespace

std::vector<AxisGroup> match_axes(const Dims& from, const Dims& to) {
  std::vector<AxisGroup> groups;
  size_t i = 0;
  size_t j = 0;
  while (true) {
    while (i < from.size() && from[i] == 1) ++i;
    while (j < to.size() && to[j] == 1) ++j;
    if (i == from.size() && j == to.size()) return groups;
    AxisGroup group{i, i, j, j};
    Dim left = i < from.size() ? from[i++] : 1;
    Dim right = j < to.size() ? to[j++] : 1;
    while (left != right && (i < from.size() || j < to.size())) {
      const bool grow_left = j == to.size() || (i < from.size() && is_smaller(left, right));
      (grow_left ? left : right) = grow_left ? left * from[i++] : right * to[j++];
    }
    group.from_end = i;
    group.to_end = j;
    groups.push_back(group);
  }
}

Dims axis_variables(const char* prefix, const Dims& shape) {
  Dims index;
  for (const Dim size : shape)
    index.push_back(size == 1 ? 0 : Dim::index(fmt::format("{}{}", prefix, index.size()), size));
  return index;
}

Dims unflatten(Dim flat, const Dims& shape) {
  Dims index(shape.size(), 0);
  if (product(shape) == 0) return index;
  const auto first = static_cast<size_t>(
      std::ranges::find_if(shape, [](Dim size) { return size != 1; }) - shape.begin());
  for (size_t i = shape.size(); i-- > first;) {
    index[i] = i == first ? flat : flat % shape[i];
    if (i != first) flat = flat / shape[i];
  }
  return index;
}

Dims reshape_index(const Dims& index, const Dims& from, const Dims& to) {
  Dims result(to.size(), 0);
  for (const AxisGroup& group : match_axes(from, to)) {
    Dim flat = 0;
    for (size_t i = group.from_begin; i < group.from_end; ++i) flat = flat * from[i] + index[i];
    std::ranges::copy(unflatten(recombine(flat), part(to, group.to_begin, group.to_end)),
                      result.begin() + static_cast<int64_t>(group.to_begin));
  }
  return result;
}

Dims broadcast_index(const Dims& index, const Dims& shape, const Dims& source) {
  Dims result = index;
  for (size_t i = 0; i < result.size(); ++i) {
    if (source[i] == 1) {
      result[i] = 0;
    } else if (source[i] != shape[i] && source[i].range().low <= 1) {
      // The size is either the full one or 1, and only the run will tell.
      result[i] = min(index[i], source[i] - 1);
    }
  }
  return result;
}

bool is_view(const ir::Node& node) {
  return node.is<ir::Reshape, ir::Transpose, ir::Broadcast, ir::Slice, ir::Pad, ir::Window>();
}

Dims source_index(const ir::Node& view, const Dims& source, const Dims& index, Dims& guards) {
  if (view.is<ir::Reshape>()) return reshape_index(index, view.type.shape, source);
  if (view.is<ir::Broadcast>()) return broadcast_index(index, view.type.shape, source);
  Dims result = part(index, 0, source.size());
  for (size_t i = 0; i < source.size(); ++i) {
    if (const auto* transpose = view.as<ir::Transpose>()) {
      result[transpose->perm[i]] = index[i];
    } else if (const auto* slice = view.as<ir::Slice>()) {
      result[i] = slice->start[i] + index[i] * slice->step[i];
    } else if (const auto* pad = view.as<ir::Pad>()) {
      result[i] = index[i] - pad->before[i];
      if (pad->before[i] != 0 || pad->after[i] != 0) keep_inside(guards, result[i], source[i]);
    } else if (const auto* window = view.as<ir::Window>()) {
      const ir::Sliding& sliding = window->sliding;
      if (i + sliding.rank() < source.size()) continue;
      const size_t axis = i + sliding.rank() - source.size();
      result[i] = index[i] * sliding.step[axis] +
                  index[source.size() + axis] * sliding.dilation[axis] - sliding.before[axis];
      if (sliding.before[axis] != 0 || sliding.after[axis] != 0)
        keep_inside(guards, result[i], source[i]);
    }
  }
  return result;
}

void add_guard(Dims& guards, Dim value) {
  if (!provably_le(0, value) && std::ranges::count(guards, value) == 0) guards.push_back(value);
}

}  // namespace burnish::kernel
