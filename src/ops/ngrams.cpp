// TfIdfVectorizer on integer tokens.
#include <algorithm>

#include "core/tensor.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

/// How often each of `grams` [count, n] occurs in each row of `tokens`, with its elements `step`
/// apart. The result is float32 [rows, count].
Value occurrences(Value tokens, Value grams, int64_t step) {
  const int64_t n = grams.shape()[1].value();
  const Dim rows = tokens.shape()[0];
  const Dim count = grams.shape()[0];
  const Dim length = tokens.shape()[1];
  const Dim starts = max(length - (n - 1) * step, 0);
  std::optional<Value> found;
  for (int64_t i = 0; i < n; ++i) {
    const Value token = slice(tokens, 1, min(length, i * step), starts);
    const Value same = map(Fn::equal, {reshape(token, {rows, 1, starts}), slice(grams, 1, i, 1)});
    found = found ? map(Fn::logical_and, {*found, same}) : same;
  }
  return reshape(reduce(Reduction::sum, cast(*found, DType::float32), {2}), {rows, count});
}

/// The same for every n-gram of the pool, in its order.
Value count_pool(const OnnxNode& node, Value tokens) {
  constexpr int64_t kMostPasses = 4096;
  const auto& pool = node.attribute<Shape>("pool_int64s");
  const auto& offsets = node.attribute<Shape>("ngram_counts");
  const int64_t shortest = node.attribute<int64_t>("min_gram_length");
  const int64_t longest = node.attribute<int64_t>("max_gram_length");
  const int64_t skips = node.attribute<int64_t>("max_skip_count");
  if (shortest < 1 || shortest > longest || skips < 0) {
    fail("it needs 1 <= min_gram_length <= max_gram_length, and 0 <= max_skip_count");
  }
  if (skips >= kMostPasses / std::max<int64_t>(std::ssize(offsets), 1)) {
    fail<UnsupportedError>("max_skip_count is {}, which is too many; lower it", skips);
  }
  ir::Builder& builder = node.builder();
  Values counts;
  for (int64_t n = 1; n <= std::ssize(offsets); ++n) {
    const int64_t first = offsets[n - 1];
    const int64_t last = n < std::ssize(offsets) ? offsets[n] : std::ssize(pool);
    if (first < 0 || first > last || last > std::ssize(pool) || (last - first) % n != 0) {
      fail("\"ngram_counts\" does not mark whole {}-grams in the pool", n);
    }
    const int64_t count = (last - first) / n;
    if (count == 0) continue;
    const Value grams = builder.constant(
        integer_tensor({count, n}, Shape(pool.begin() + first, pool.begin() + last)));
    Value total = broadcast(builder.scalar(0, DType::float32), {tokens.shape()[0], count});
    const int64_t steps = n < shortest || n > longest ? 0 : (n == 1 ? 1 : skips + 1);
    for (int64_t step = 1; step <= steps; ++step) total = total + occurrences(tokens, grams, step);
    counts.push_back(total);
  }
  if (counts.empty()) fail("its pool is empty");
  return concat(counts, 1);
}

Value tf_idf(const OnnxNode& node) {
  const Value x = node.input(0);
  if (x.rank() != 1 && x.rank() != 2) fail("its input has rank {}, and not 1 or 2", x.rank());
  if (x.dtype() != DType::int32 && x.dtype() != DType::int64) {
    fail("its input is {}, and not int32 or int64", to_string(x.dtype()));
  }
  const auto& mode = node.attribute<std::string>("mode");
  if (mode != "TF" && mode != "IDF" && mode != "TFIDF") {
    fail("its mode is \"{}\", and not TF, IDF or TFIDF", mode);
  }
  ir::Builder& builder = node.builder();
  Value counts = count_pool(node, with_rank(cast(x, DType::int64), 2));
  const auto& places = node.attribute<Shape>("ngram_indexes");
  if (counts.shape()[1] != std::ssize(places) || std::ranges::min(places) < 0) {
    fail("\"ngram_indexes\" must give a position for each of the pool's {} n-grams",
         to_string(counts.shape()[1]));
  }
  if (mode == "IDF") counts = clamp(counts, 0, 1);
  if (mode != "TF" && node.has("weights")) {
    const auto& given = node.attribute<std::vector<double>>("weights");
    if (given.size() != places.size()) {
      fail("it has {} weights for {} n-grams", given.size(), places.size());
    }
    const Tensor weights(DType::float32, {std::ssize(given)});
    std::ranges::copy(given, weights.data<float>());
    counts = counts * builder.constant(weights);
  }
  const Dim width = Dim(std::ranges::max(places)) + 1;
  const Value zeros = broadcast(builder.scalar(0, DType::float32), {counts.shape()[0], width});
  const Value indices = builder.constant(integer_tensor({std::ssize(places)}, places));
  const Value y = builder.emit(ir::Scatter{.axis = 1, .combine = true}, {zeros, indices, counts});
  return x.rank() == 1 ? reshape(y, {width}) : y;
}

}  // namespace

OperatorTable ngrams_operators() { return {{"TfIdfVectorizer", tf_idf}}; }

}  // namespace burnish::ops
