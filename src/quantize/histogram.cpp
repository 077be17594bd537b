#include "quantize/histogram.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <span>

#include "core/bands.h"
#include "core/tensor.h"

namespace burnish::quantize {
namespace {

/// Six bits of mantissa are left, so a bin is at most 1.6% wide.
constexpr unsigned kDroppedBits = 17;
constexpr size_t kBins = size_t{1} << (31 - kDroppedBits);
/// A matrix is smoothed if its largest channel is this many times its median one.
constexpr float kOutlierRatio = 4;

size_t bin_of(float value) { return std::bit_cast<std::uint32_t>(std::abs(value)) >> kDroppedBits; }
float edge_of(size_t bin) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bin << kDroppedBits));
}

/// Between the first `kept` bins, with the rest heaped on the last of them, and the same bins
/// merged into 128 levels.
double divergence(const std::vector<double>& bins, size_t kept) {
  constexpr size_t kLevels = 128;
  const double total = std::accumulate(bins.begin(), bins.end(), 0.0);
  const std::span within(bins.data(), kept);
  const double inside = std::accumulate(within.begin(), within.end(), 0.0);
  double sum = 0;
  for (size_t level = 0; level < kLevels; ++level) {
    const size_t first = level * kept / kLevels;
    const std::span part = within.subspan(first, (level + 1) * kept / kLevels - first);
    const auto used =
        static_cast<double>(std::ranges::count_if(part, [](double n) { return n > 0; }));
    // A level with nothing in it gets one value, so that clipping there is costly but finite.
    const double merged = used > 0 ? std::accumulate(part.begin(), part.end(), 0.0) / used : 1;
    for (size_t i = first; i < first + part.size(); ++i) {
      const double share = (bins[i] + (i + 1 == kept ? total - inside : 0)) / total;
      if (share > 0) sum += share * std::log(share * std::max(inside, 1.0) / merged);
    }
  }
  return sum;
}

}  // namespace

Histogram::Histogram(const Tensor& values, Last last) : counts_(kBins), last_(last) {
  if (values.size() == 0) return;
  const bool by_channel = last != Last::anything;
  const int64_t length =
      by_channel ? values.shape().back() : std::min<int64_t>(values.size(), 4096);
  if (by_channel) {
    channels_.resize(length);
    sums_.resize(length);
    rows_ = static_cast<double>(values.size()) / static_cast<double>(length);
  }
  // By band, so that they are added in one order, whichever thread comes first.
  std::map<int64_t, std::vector<double>> band_sums;
  // A band has to outweigh the merging of its own counts.
  constexpr int64_t kBandsTogether = 32;
  std::mutex mutex;
  const auto count_band = [&](int64_t first, int64_t count) {
    std::vector<std::uint32_t> counts(kBins);
    std::vector<float> line(length);
    std::vector<float> lows(length);
    std::vector<float> highs(length);
    std::vector<double> sums(length);
    for (int64_t at = first * length; at < (first + count) * length; at += length) {
      const int64_t size = std::min(length, values.size() - at);
      convert_elements(values.dtype(), values.data<char>() + at * size_of(values.dtype()),
                       DType::float32, line.data(), size);
      for (int64_t i = 0; i < size; ++i) {
        lows[i] = std::min(lows[i], line[i]);
        highs[i] = std::max(highs[i], line[i]);
        sums[i] += line[i];
      }
      for (int64_t i = 0; i < size; ++i) ++counts[bin_of(line[i])];
    }
    const std::scoped_lock lock(mutex);
    if (by_channel) band_sums[first] = std::move(sums);
    std::ranges::transform(counts_, counts, counts_.begin(), std::plus{});
    low_ = std::min(low_, std::ranges::min(lows));
    high_ = std::max(high_, std::ranges::max(highs));
    for (size_t i = 0; i < channels_.size(); ++i)
      channels_[i] = std::max({channels_[i], -lows[i], highs[i]});
  };
  for_each_band(ceil_div(values.size(), length), length / kBandsTogether, count_band);
  for (const auto& band : band_sums)
    std::ranges::transform(sums_, band.second, sums_.begin(), std::plus{});
}

void Histogram::merge(const Histogram& other) {
  std::ranges::transform(counts_, other.counts_, counts_.begin(), std::plus{});
  low_ = std::min(low_, other.low_);
  high_ = std::max(high_, other.high_);
  channels_.resize(std::max(channels_.size(), other.channels_.size()));
  sums_.resize(channels_.size());
  rows_ += other.rows_;
  for (size_t i = 0; i < other.channels_.size(); ++i) {
    channels_[i] = std::max(channels_[i], other.channels_[i]);
    sums_[i] += other.sums_[i];
  }
}

bool Histogram::is_finite() const {
  return std::ranges::all_of(std::span(counts_).subspan(bin_of(INFINITY)), std::logical_not{});
}

float Histogram::peak() const { return std::max(-low_, high_); }

float Histogram::least_error_clip() const {
  constexpr size_t kCandidates = size_t{6} << (23 - kDroppedBits);
  const size_t last = bin_of(peak());
  const size_t first = last - std::min(last, 4 * kCandidates);
  float best = peak();
  double least = INFINITY;
  for (size_t edge = last + 1; edge + kCandidates > last && edge > first; --edge) {
    const float clip = std::min(edge_of(edge), peak());
    const double step = (std::min(high_, clip) - std::max(low_, -clip)) / 255.0;
    double error = 0;
    for (size_t bin = first; bin <= last; ++bin) {
      const double value = std::min((edge_of(bin) + edge_of(bin + 1)) / 2, peak());
      const double miss = value > clip ? (value - clip) * (value - clip) : 0;
      error +=
          static_cast<double>(counts_[bin]) * (miss + std::min(value * value, step * step / 12));
    }
    if (error < least) {
      least = error;
      best = clip;
    }
  }
  return best;
}

float Histogram::percentile_clip(double percentile) const {
  double above = (1 - percentile / 100) * std::accumulate(counts_.begin(), counts_.end(), 0.0);
  size_t bin = bin_of(peak());
  for (; bin > 1 && static_cast<double>(counts_[bin]) <= above; --bin)
    above -= static_cast<double>(counts_[bin]);
  // Zeros alone would leave no range.
  return bin <= 1 ? peak() : std::min(edge_of(bin + 1), peak());
}

float Histogram::entropy_clip() const {
  constexpr size_t kEvenBins = 2048;
  const double width = static_cast<double>(peak()) / kEvenBins;
  std::vector<double> bins(kEvenBins);
  // Zeros are left out: every scale keeps them, and after a ReLU they would outweigh all else.
  for (size_t bin = 1; bin <= bin_of(peak()); ++bin) {
    const double from = std::min(edge_of(bin) / width, kEvenBins - 0.5);
    const double to = std::min<double>(edge_of(bin + 1) / width, kEvenBins);
    for (auto even = static_cast<size_t>(from); static_cast<double>(even) < to; ++even) {
      const auto start = static_cast<double>(even);
      bins[even] += static_cast<double>(counts_[bin]) *
                    (std::min(to, start + 1) - std::max(from, start)) / (to - from);
    }
  }
  size_t best = kEvenBins;
  double least = INFINITY;
  for (size_t kept = kEvenBins; kept >= 128; kept -= 8) {
    if (const double found = divergence(bins, kept); found < least) {
      least = found;
      best = kept;
    }
  }
  return static_cast<float>(static_cast<double>(best) * width);
}

TensorRange Histogram::range(const CalibrationOptions& options) const {
  TensorRange result{0, low_, high_};
  if (!std::isnormal(peak())) return result;
  float clip = peak();
  if (options.method == CalibrationMethod::mse) clip = least_error_clip();
  if (options.method == CalibrationMethod::entropy) clip = entropy_clip();
  if (options.method == CalibrationMethod::percentile) clip = percentile_clip(options.percentile);
  result.scale = clip / 127;
  const auto usual =
      std::ranges::count_if(channels_, [&](float each) { return kOutlierRatio * each <= peak(); });
  // The other methods deal with outliers by clipping them.
  const bool smooths =
      options.method == CalibrationMethod::mse || options.method == CalibrationMethod::minmax;
  if (smooths && (last_ == Last::image_channels || 2 * usual > std::ssize(channels_)))
    result.channels = channels_;
  for (const double sum : sums_) result.means.push_back(static_cast<float>(sum / rows_));
  return result;
}

}  // namespace burnish::quantize
