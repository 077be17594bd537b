// The passes of the direct primitives' kernels. kernels/direct*.cuh say what each one does.
#include <algorithm>
#include <array>
#include <bit>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/printer.h"
#include "cuda/schedules.h"
#include "kernel/direct.h"

namespace burnish::cuda {
namespace {

using kernel::Box;

constexpr int kThreads = 256;
constexpr int kSortTile = 1024;
/// A tile of the widest sort items, which is more than any other kernel needs.
constexpr int kSharedBytes = 16 * kSortTile;

class Planner {
 public:
  explicit Planner(std::vector<Box> boxes) : boxes_(std::move(boxes)) {}

  Passes plan(const ir::Op& op, DType dtype) && {
    if (boxes_.back().size() == 0) return {};
    if (const auto* held = std::get_if<ir::Scatter>(&op)) {
      scatter(held->combine);
    } else if (const auto* scan = std::get_if<ir::Cumulate>(&op)) {
      // Regrouping a product can turn 0 * huge * huge into a NaN.
      cumulate(is_float(dtype) && scan->kind == ir::Reduction::product);
    } else if (std::holds_alternative<ir::TopK>(op)) {
      sort(boxes_[0].shape[1], boxes_[0].shape[2], boxes_[1].shape[2],
           2 * static_cast<int64_t>(size_of(dtype)));
    } else {
      suppress();
    }
    return std::move(passes_);
  }

 private:
  void add(int64_t pass, int64_t blocks, const std::array<int64_t, 3>& numbers = {}) {
    if (blocks == 0) return;
    std::vector<int64_t> words;
    for (const Box& box : boxes_) {
      words.push_back(box.offset);
      words.insert(words.end(), box.shape.begin(), box.shape.end());
      words.insert(words.end(), box.strides.begin(), box.strides.end());
    }
    words.push_back(pass);
    words.insert(words.end(), numbers.begin(), numbers.end());
    passes_.launches.push_back({blocks, std::move(words)});
  }

  static int64_t blocks_for(int64_t threads) { return ceil_div(threads, kThreads); }

  /// Returns the offset of that many more bytes of workspace.
  int64_t reserve(int64_t bytes) {
    const auto offset = static_cast<int64_t>(passes_.workspace);
    passes_.workspace += round_up(bytes, 16);
    return offset;
  }

  /// Returns where in the workspace the last pass is told to write.
  int64_t sort(int64_t rows, int64_t length, int64_t kept, int64_t item_bytes) {
    const auto items = [&](int64_t span) {
      return rows * ceil_div(length, span) * std::min(span, kept);
    };
    const auto first = std::min<int64_t>(
        static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(length))), kSortTile);
    int64_t most = items(first);
    for (int64_t span = first; span < length; span *= 2) most = std::max(most, items(2 * span));
    int64_t target = reserve(most * item_bytes);
    int64_t source = first < length ? reserve(most * item_bytes) : 0;
    add(0, ceil_div(rows * ceil_div(length, first) * first, kSortTile), {first, 0, target});
    for (int64_t span = first; span < length; span *= 2) {
      std::swap(source, target);
      add(1, blocks_for(items(span)), {2 * span, source, target});
    }
    return target;
  }

  void scatter(bool combine) {
    const int64_t places = boxes_[0].shape[1];
    const int64_t updates = boxes_[1].shape[2];
    int64_t sorted = 0;
    if (combine) {
      sorted = sort(1, updates, updates, 16);
    } else {
      reserve(4 * places);
      add(0, blocks_for(places));
      add(1, blocks_for(updates));
    }
    add(2, blocks_for(boxes_[0].size()), {sorted});
  }

  void cumulate(bool in_order) {
    // Enough blocks to fill a GPU, and few enough chunks that each can total those before it.
    constexpr int64_t kBlocks = 1024;
    constexpr int64_t kShortestChunk = 2048;
    const auto [outer, length, inner] = boxes_[0].shape;
    const int64_t lines = outer * inner;
    if (in_order || length <= 32 || (inner >= 8 && lines >= 4 * length))
      return add(0, blocks_for(lines), {length});
    const int64_t chunk =
        std::max(round_up(ceil_div(length, ceil_div(kBlocks, lines)), kThreads), kShortestChunk);
    const int64_t blocks = lines * ceil_div(length, chunk);
    if (chunk < length) {
      reserve(8 * blocks);
      add(1, blocks, {chunk});
    }
    add(2, blocks, {chunk});
  }

  void suppress() {
    constexpr int64_t kMostPanels = 16;
    const int64_t groups = boxes_[0].shape[0];
    const int64_t length = boxes_[0].shape[1];
    reserve(16 * groups * length);
    const int64_t winners = reserve(16 * groups);
    const int64_t panel = round_up(ceil_div(length, kMostPanels), kThreads);
    for (int64_t begin = 0; begin < length; begin += panel) {
      const int64_t end = std::min(begin + panel, length);
      add(0, groups, {begin, end, winners});
      add(1, blocks_for(groups * (length - end)), {begin, end, winners});
    }
  }

  std::vector<Box> boxes_;
  Passes passes_;
};

std::string reduction_text(ir::Reduction kind, DType dtype) {
  return fmt::format(
      "struct Reduction {{\nstatic INLINE {0} identity() {{ return {1}; }}\n"
      "static INLINE {0} combine({0} a, {0} b) {{ return fn_{2}(a, b); }}\n}};\n",
      short_name(dtype), literal(dtype, identity(kind, dtype)), ir::info(combiner(kind)).name);
}

struct Text {
  std::string header;
  std::string function;
  std::string declarations;
};

Text text_for(const ir::Op& op, DType dtype) {
  const std::string type = short_name(dtype);
  const size_t bits = 8 * size_of(dtype);
  if (const auto* held = std::get_if<ir::Scatter>(&op)) {
    if (!held->combine) return {"scatter", fmt::format("scatter_last<u{}>", bits)};
    return {"scatter", fmt::format("scatter_combined<{}, Reduction>", type),
            reduction_text(held->kind, dtype)};
  }
  if (const auto* held = std::get_if<ir::Cumulate>(&op)) {
    const DType total = is_float(dtype) ? DType::float64 : dtype;
    return {"cumulate", fmt::format("cumulate<{}, {}, Reduction>", type, short_name(total)),
            reduction_text(held->kind, total)};
  }
  if (const auto* held = std::get_if<ir::TopK>(&op))
    return {"sort", fmt::format("top_k<{}, u{}, {}>", type, bits, held->largest)};
  return {"suppress", "suppress"};
}

KernelSource write(const kernel::Problem& problem) {
  const DType dtype = problem.slots[0].dtype;
  const Text text = text_for(problem.direct()->op, dtype);
  KernelSource source{
      .name = "burnish_" + problem.kind(), .threads = kThreads, .shared_bytes = kSharedBytes};
  source.text = fmt::format(
      "#include \"direct_{}.cuh\"\nusing Params = DirectParams<{}>;\n{}"
      "extern \"C\" __global__ void __launch_bounds__({}) {}(const Params p) {{\n"
      "wait_for_previous_kernel();\n{}(p);\n}}\n",
      text.header, problem.slots.size(), text.declarations, kThreads, source.name, text.function);
  source.passes = [direct = *problem.direct(), dtype](const Sizes& sizes) {
    return Planner(boxes_of(direct, sizes)).plan(direct.op, dtype);
  };
  return source;
}

}  // namespace

std::vector<Schedule> direct_schedules(const kernel::Problem& problem) {
  return {{problem.kind(), [](const Sizes& /*sizes*/) { return 1.0; },
           [&problem] { return write(problem); }}};
}

}  // namespace burnish::cuda
