#include "cpu/tactics.h"

#include <charconv>
#include <optional>
#include <sstream>

#include "core/fail.h"
#include "core/tensor.h"
#include "cpu/direct.h"

namespace burnish::cpu {
namespace {

constexpr int kHighestLevel = backend::SearchOptions::kHighestLevel;

/// The tactic that serves the problem whatever its sizes, and sums in the plain way.
std::string plain_tactic(const kernel::Problem& problem, const Simd& simd) {
  if (problem.product() != nullptr) {
    if (problem.product()->packed) return "cpu.coded";
    if (has_dots_routine(problem, simd)) return "cpu.dots";
    return has_depthwise_routine(problem, simd) ? "cpu.depthwise" : "cpu.panels";
  }
  if (problem.direct() != nullptr) return "cpu." + problem.kind();
  return problem.attention() != nullptr ? "cpu.attention" : "cpu.blocks";
}

int64_t count_tiles(const kernel::Product& product, int64_t side, const Sizes& sizes) {
  int64_t tiles = evaluate(product.images, sizes);
  for (const kernel::WindowAxis& axis : product.window)
    tiles *= ceil_div(evaluate(axis.output, sizes), side);
  return tiles;
}

/// Winograd's weights are 1.8 or 4 times as many. They must be few, or be used many times in a run.
bool repays_its_weights(const kernel::Product& product, int64_t side, const Sizes& sizes) {
  constexpr int64_t kFewWeights = 2 << 20;
  constexpr int64_t kManyTiles = 32;
  constexpr int64_t kLeastDepth = 16;
  const int64_t added = evaluate(product.batch * product.depth * product.columns, sizes) *
                        ((side + 2) * (side + 2) - product.taps());
  const int64_t tiles = count_tiles(product, side, sizes);
  return product.depth.value() >= kLeastDepth && tiles >= kStripRows &&
         (added <= kFewWeights || tiles >= kManyTiles);
}

/// The sides of tile worth trying, the larger first.
std::vector<int64_t> winograd_sides(const kernel::Problem& problem, const Sizes& sizes, int level,
                                    const Simd& simd) {
  std::vector<int64_t> sides;
  for (const int64_t side : {4, 2}) {
    if (has_winograd_routine(problem, side, simd) &&
        (level == kHighestLevel || repays_its_weights(*problem.product(), side, sizes))) {
      sides.push_back(side);
    }
  }
  return sides;
}

std::optional<Blocking> parse_blocking(const std::string& text) {
  constexpr int kMost = 1 << 16;
  Blocking blocking;
  std::istringstream settings(text);
  for (std::string key, digits;
       std::getline(settings, key, '=') && std::getline(settings, digits, ',');) {
    int value = 0;
    const char* end = digits.data() + digits.size();
    if (std::from_chars(digits.data(), end, value).ptr != end || value < 1 || value > kMost)
      return std::nullopt;
    if (key == "depth" && value % 2 == 0) {
      blocking.depth = value;
    } else if (key == "rows") {
      blocking.rows = value;
    } else if (key == "threads") {
      blocking.threads = value;
    } else {
      return std::nullopt;
    }
  }
  return blocking;
}

}  // namespace

std::vector<std::string> list_tactics(const kernel::Problem& problem, const Sizes& sizes, int level,
                                      int threads, const Simd& simd) {
  // Multiplications. Below these, a layer is over before a clock can tell its tactics apart.
  constexpr int64_t kLeastWork = 1 << 20;
  // And beyond these for each, more threads are always better.
  constexpr int64_t kThreadWork = 1 << 19;
  std::vector<std::string> tactics{plain_tactic(problem, simd)};
  const kernel::Product* product = problem.product();
  if (product == nullptr || product->packed || tactics.front() == "cpu.dots") return tactics;
  const int64_t rows = evaluate(product->rows(), sizes);
  const int64_t depth = evaluate(product->depth, sizes) * product->taps();
  const int64_t work = rows * depth * evaluate(product->batch * product->columns, sizes);
  const bool everything = level == kHighestLevel;
  // A depthwise layer takes several times as long for each multiplication.
  const bool rolls = has_roll_routine(problem, simd);
  if (work < (rolls ? kLeastWork / 8 : kLeastWork) && !everything) return tactics;

  for (const int64_t side : winograd_sides(problem, sizes, level, simd)) {
    if (level == 0) return {fmt::format("cpu.winograd{}:rows=24", side)};
    for (const int tiles : {24, 54}) {
      tactics.push_back(fmt::format("cpu.winograd{}:rows={}", side, tiles));
      if (level < 2 || count_tiles(*product, side, sizes) <= tiles) break;
    }
  }
  if (has_winograd_stem_routine(problem, simd)) {
    if (level == 0) return {"cpu.winograd_stem"};
    tactics.emplace_back("cpu.winograd_stem");
  }
  if (level == 0) return tactics;
  if (rolls) tactics.emplace_back("cpu.roll");
  if (tactics.front() == "cpu.panels" && (rows > kStripRows || everything) &&
      has_sweep_routine(problem, simd))
    tactics.emplace_back("cpu.sweep:depth=384");
  if (level < 2) return tactics;
  for (int fewer = threads / 2; fewer >= 1 && (work < threads * kThreadWork || everything);
       fewer /= 4)
    tactics.push_back(fmt::format("{}:threads={}", tactics.front(), fewer));
  if (tactics.front() != "cpu.panels") return tactics;
  const Blocking usual;
  if (rows > usual.rows / 2 || everything) tactics.emplace_back("cpu.panels:rows=72");
  if ((rows > kStripRows && depth > usual.depth / 2) || everything)
    tactics.emplace_back("cpu.panels:depth=192");
  if (everything) tactics.emplace_back("cpu.panels:depth=64,rows=24");
  return tactics;
}

std::shared_ptr<const Routine> make_routine(const kernel::Problem& problem, const Sizes& sizes,
                                            const std::string& tactic, const Simd& simd) {
  if (problem.product() != nullptr && !problem.product()->packed) {
    if (tactic == "cpu.dots" && has_dots_routine(problem, simd)) return dots_routine(problem, simd);
    const size_t colon = std::min(tactic.find(':'), tactic.size());
    const std::string family = tactic.substr(0, colon);
    if (const auto blocking = parse_blocking(tactic.substr(std::min(colon + 1, tactic.size())))) {
      if (family == "cpu.panels") return product_routine(problem, *blocking, simd);
      if (family == "cpu.depthwise" && has_depthwise_routine(problem, simd))
        return depthwise_routine(problem, *blocking, simd);
      if (family == "cpu.sweep" && has_sweep_routine(problem, simd))
        return sweep_routine(problem, *blocking, simd);
      if (family == "cpu.roll" && has_roll_routine(problem, simd))
        return roll_routine(problem, *blocking, simd);
      if (family == "cpu.winograd_stem" && has_winograd_stem_routine(problem, simd))
        return winograd_stem_routine(problem, *blocking, simd);
      for (const int64_t side : {2, 4}) {
        if (family == fmt::format("cpu.winograd{}", side) &&
            has_winograd_routine(problem, side, simd))
          return winograd_routine(problem, side, *blocking, simd);
      }
    }
  } else if (tactic == plain_tactic(problem, simd)) {
    if (problem.product() != nullptr) return coded_weights_routine(problem, simd);
    if (problem.attention() != nullptr) return attention_routine(problem, simd);
    if (problem.direct() != nullptr) return direct_routine(problem);
    return fused_routine(problem, sizes, simd);
  }
  fail<Error>("the CPU has no tactic \"{}\" for a {} layer; rebuild the engine", tactic,
              problem.kind());
}

}  // namespace burnish::cpu
