#include "cpu/direct.h"

#include <algorithm>

#include "core/tensor.h"
#include "kernel/direct.h"

namespace burnish::cpu {
namespace {

using ir::Reduction;
using kernel::Box;
using Boxes = std::vector<Box>;

/// Fewer elements than this are not worth another task.
constexpr int64_t kLeastWork = 16384;

int64_t parts_for(int64_t count, int64_t work, int64_t most) {
  return std::max<int64_t>(std::min({count, work / kLeastWork, most}), 1);
}

/// Calls `body(item, thread)` for each of `count` items, which make `work` elements together.
void for_each_item(const Launch& launch, int64_t count, int64_t work,
                   const ThreadPool::Task& body) {
  const int64_t parts = parts_for(count, work, tasks_for(launch.pool->size()));
  launch.pool->run(parts, [&](int64_t part, int thread) {
    const int64_t end = part_start(count, parts, part + 1);
    for (int64_t item = part_start(count, parts, part); item < end; ++item) body(item, thread);
  });
}

template <class T>
T* slot(const Launch& launch, size_t index) {
  return static_cast<T*>(launch.slots[index]);
}

template <class Visitor>
Job visit_working_type(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::float32:
      return visitor(float{});
    case DType::float64:
      return visitor(double{});
    case DType::int32:
      return visitor(std::int32_t{});
    case DType::uint64:
      return visitor(std::uint64_t{});
    default:
      return visitor(int64_t{});
  }
}

/// Integers wrap, and a NaN wins every comparison.
template <class T>
T combine(Reduction kind, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  switch (kind) {
    case Reduction::product:
      return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
    case Reduction::min:
      return a < b || std::isnan(a) ? a : b;
    case Reduction::max:
      return a > b || std::isnan(a) ? a : b;
    default:
      return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  }
}

/// Copies the places from `first` up to `last` of one outer position, and applies their updates.
template <class T>
void scatter_part(const ir::Scatter& op, const Boxes& boxes, const Launch& launch, int64_t outer,
                  int64_t first, int64_t last) {
  const Box data = boxes[0];
  const Box indices = boxes[1];
  const Box updates = boxes[2];
  const int64_t places = data.shape[1];
  const int64_t inner = data.shape[2];
  T* const result = slot<T>(launch, 3) + outer * places * inner;
  if (data.strides[1] == inner && (inner == 1 || data.strides[2] == 1)) {
    std::copy_n(slot<T>(launch, 0) + data.at(outer, first, 0), (last - first) * inner,
                result + first * inner);
  } else {
    for (int64_t place = first; place < last; ++place) {
      const T* source = slot<T>(launch, 0) + data.at(outer, place, 0);
      for (int64_t i = 0; i < inner; ++i) result[place * inner + i] = source[i * data.strides[2]];
    }
  }
  for (int64_t update = 0; update < indices.shape[2]; ++update) {
    int64_t place = slot<int64_t>(launch, 1)[indices.at(0, 0, update)];
    if (place < 0) place += places;
    if (place < first || place >= last) continue;
    const T* source = slot<T>(launch, 2) + updates.at(outer, update, 0);
    T* target = result + place * inner;
    for (int64_t i = 0; i < inner; ++i) {
      const T value = source[i * updates.strides[2]];
      target[i] = op.combine ? combine(op.kind, target[i], value) : value;
    }
  }
}

/// Each task owns a range of places, so that updates to one place stay in order.
template <class T>
Job scatter_job(const ir::Scatter& op, const Boxes& boxes, int threads) {
  const int64_t outer = boxes[0].shape[0];
  const int64_t places = boxes[0].shape[1];
  const int64_t work = boxes[0].size() + boxes[2].size();
  const int64_t parts = parts_for(places, work, ceil_div(threads, outer));
  return {0, [=](const Launch& launch) {
            for_each_item(launch, outer * parts, work, [&](int64_t item, int /*thread*/) {
              scatter_part<T>(op, boxes, launch, item / parts,
                              part_start(places, parts, item % parts),
                              part_start(places, parts, item % parts + 1));
            });
          }};
}

Job job_for(const ir::Scatter& op, DType dtype, const Boxes& boxes, int threads) {
  if (size_of(dtype) == 1) return scatter_job<std::uint8_t>(op, boxes, threads);
  if (size_of(dtype) == 2) return scatter_job<std::uint16_t>(op, boxes, threads);
  return visit_working_type(dtype == DType::uint32 ? DType::int32 : dtype, [&](auto zero) {
    return scatter_job<decltype(zero)>(op, boxes, threads);
  });
}

/// How many neighbouring lines a scan carries along at once.
constexpr int64_t kLines = 64;

template <class T>
void cumulate_lines(Reduction kind, Box x, const T* source, T* target, int64_t lines) {
  // A float32 sum stops growing after a few million terms.
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  if (lines == 1) {
    Total total = target[0] = source[0];
    for (int64_t step = 1; step < x.shape[1]; ++step) {
      total = combine<Total>(kind, total, source[step * x.strides[1]]);
      target[step * x.shape[2]] = static_cast<T>(total);
    }
    return;
  }
  std::array<Total, kLines> totals{};
  for (int64_t step = 0; step < x.shape[1]; ++step) {
    for (int64_t i = 0; i < lines; ++i) {
      const Total value = source[step * x.strides[1] + i * x.strides[2]];
      totals[i] = step == 0 ? value : combine(kind, totals[i], value);
      target[step * x.shape[2] + i] = static_cast<T>(totals[i]);
    }
  }
}

Job job_for(const ir::Cumulate& op, DType dtype, const Boxes& boxes) {
  return visit_working_type(dtype, [&]<class T>(T /*zero*/) {
    return Job{0, [kind = op.kind, x = boxes[0], result = boxes[1]](const Launch& launch) {
                 const int64_t strips = ceil_div(x.shape[2], kLines);
                 for_each_item(launch, x.shape[0] * strips, x.size(), [&](int64_t item, int) {
                   const int64_t outer = item / strips;
                   const int64_t first = item % strips * kLines;
                   cumulate_lines(kind, x, slot<T>(launch, 0) + x.at(outer, 0, first),
                                  slot<T>(launch, 1) + result.at(outer, 0, first),
                                  std::min(kLines, x.shape[2] - first));
                 });
               }};
  });
}

/// An unsigned number that sorts as the value does, with NaN last and both zeros alike.
template <class T>
auto sort_key(T value) {
  using Key = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (std::is_floating_point_v<T>) {
    const Key bits = std::bit_cast<Key>(value == 0 ? T{0} : value);
    return std::isnan(value) ? ~Key{0} : (bits & kSign) != 0 ? ~bits : bits | kSign;
  } else {
    return static_cast<Key>(value) ^ (std::is_signed_v<T> ? kSign : 0);
  }
}

constexpr unsigned kPositionBits = 32;

/// Puts the `count` least items first, in order. Each is a key above a rising position.
template <class Item>
void sort_least(Item* items, int64_t length, int64_t count) {
  constexpr int64_t kHeapShare = 64;
  if (count * kHeapShare < length) return std::partial_sort(items, items + count, items + length);
  // Masking often gives most items the greatest key, and those are in order already.
  const Item greatest = *std::max_element(items, items + length) >> kPositionBits;
  Item* ties = items + length;
  for (Item* item = ties; item-- != items;) {
    if (*item >> kPositionBits == greatest) std::swap(*item, *--ties);
  }
  Item* const end = std::min(items + count, ties);
  std::nth_element(items, end, ties);
  std::sort(items, end);
}

Job job_for(const ir::TopK& op, DType dtype, const Boxes& boxes) {
  return visit_working_type(dtype, [&]<class T>(T /*zero*/) {
    using Item = std::conditional_t<sizeof(T) == 4, std::uint64_t, __uint128_t>;
    const Box x = boxes[0];
    const int64_t count = boxes[1].shape[2];
    return Job{x.shape[2] * sizeof(Item), [x, count, largest = op.largest](const Launch& launch) {
                 for_each_item(launch, x.shape[1], x.size(), [&](int64_t row, int thread) {
                   Item* items = Layout::Array<Item>{}.in(launch.scratch(thread));
                   const T* source = slot<T>(launch, 0) + x.at(0, row, 0);
                   for (int64_t i = 0; i < x.shape[2]; ++i) {
                     const auto key = sort_key(source[i * x.strides[2]]);
                     items[i] = Item{largest ? ~key : key} << kPositionBits | static_cast<Item>(i);
                   }
                   sort_least(items, x.shape[2], count);
                   std::transform(items, items + count, slot<int64_t>(launch, 1) + row * count,
                                  [](Item item) { return static_cast<std::uint32_t>(item); });
                 });
               }};
  });
}

using Corners = std::array<float, 4>;

bool overlaps(const Corners& a, const Corners& b, float threshold) {
  const float height = std::min(a[2], b[2]) - std::max(a[0], b[0]);
  const float width = std::min(a[3], b[3]) - std::max(a[1], b[1]);
  if (!(std::min(height, width) > 0)) return false;
  const float shared = height * width;
  const float both = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
  return shared / (both - shared) > threshold;
}

void suppress_group(const Boxes& boxes, const Launch& launch, int64_t group, Corners* kept) {
  const float threshold = slot<float>(launch, 2)[boxes[2].offset];
  const int64_t limit = slot<int64_t>(launch, 3)[boxes[3].offset];
  const int64_t length = boxes[0].shape[1];
  bool* marks = slot<bool>(launch, 4) + group * length;
  std::fill_n(marks, length, false);
  for (int64_t i = 0, count = 0; i < length && count < limit; ++i) {
    if (slot<std::uint8_t>(launch, 1)[boxes[1].at(0, group, i)] == 0) continue;
    Corners box{};
    for (int k = 0; k < 4; ++k) box[k] = slot<float>(launch, 0)[boxes[0].at(group, i, k)];
    marks[i] = std::none_of(kept, kept + count,
                            [&](const Corners& other) { return overlaps(other, box, threshold); });
    if (marks[i]) kept[count++] = box;
  }
}

Job suppress_job(const Boxes& boxes) {
  return {boxes[0].shape[1] * sizeof(Corners), [boxes](const Launch& launch) {
            for_each_item(launch, boxes[0].shape[0], boxes[0].size() * boxes[0].shape[1],
                          [&](int64_t group, int thread) {
                            suppress_group(boxes, launch, group,
                                           Layout::Array<Corners>{}.in(launch.scratch(thread)));
                          });
          }};
}

class DirectRoutine final : public Routine {
 public:
  explicit DirectRoutine(const kernel::Problem& problem)
      : problem_(*problem.direct()), dtype_(problem.slots[0].dtype) {}

  Job bind(const Sizes& sizes, int threads) const override {
    const Boxes boxes = boxes_of(problem_, sizes);
    const ir::Op& op = problem_.op;
    if (boxes.back().size() == 0) return {0, [](const Launch& /*launch*/) {}};
    if (const auto* held = std::get_if<ir::Scatter>(&op))
      return job_for(*held, dtype_, boxes, threads);
    if (const auto* held = std::get_if<ir::Cumulate>(&op)) return job_for(*held, dtype_, boxes);
    if (const auto* held = std::get_if<ir::TopK>(&op)) return job_for(*held, dtype_, boxes);
    return suppress_job(boxes);
  }

 private:
  kernel::DirectProblem problem_;
  DType dtype_;
};

}  // namespace

std::shared_ptr<const Routine> direct_routine(const kernel::Problem& problem) {
  return std::make_shared<DirectRoutine>(problem);
}

}  // namespace burnish::cpu
