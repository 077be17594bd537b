#include "cpu/simd.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/saturate.h"

// Vectors are kept in arrays, which rules out the instruction sets whose width is not fixed.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define HWY_TARGET_INCLUDE "cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {
namespace {

using ir::Fn;

/// A strip's sums, a row of b and one element of a must all fit in the 32 or 16 registers.
constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

template <int kRows, int kVectors>
void multiply_fixed(const Strip& strip) {
  float* const result = strip.result.data;
  const int64_t stride = strip.result.stride;
  const int64_t depth = strip.depth;
  const int64_t prefetch_step = strip.prefetch_step;
  const float* b = strip.b;
  const char* prefetch = strip.prefetch;

  Vector sums[kRows][kVectors];
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kFloats);
  }
  for (int64_t tap = 0; tap < strip.taps; ++tap) {
    const float* a[kRows];
    for (int r = 0; r < kRows; ++r) a[r] = strip.a[tap * kStripRows + r] + strip.offset;
    for (int64_t k = 0; k < depth; ++k, b += kVectors * kLanes, prefetch += prefetch_step) {
      __builtin_prefetch(prefetch, 0, 2);
      Vector row[kVectors];
      for (int v = 0; v < kVectors; ++v) row[v] = hn::Load(kFloats, b + v * kLanes);
      for (int r = 0; r < kRows; ++r) {
        const Vector factor = splat(a[r][k]);
        for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, row[v], sums[r][v]);
      }
    }
  }
  // Adding earlier sums last keeps the rounding error of a long product small.
  const bool accumulate = strip.accumulate;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      float* target = result + r * stride + v * kLanes;
      hn::StoreU(accumulate ? hn::Add(sums[r][v], hn::LoadU(kFloats, target)) : sums[r][v], kFloats,
                 target);
    }
  }
}

constexpr hn::ScalableTag<std::int32_t> kIntegers;
using Integers = hn::Vec<decltype(kIntegers)>;

/// Adds both products of the int16 in each lane. Unlike x86's products of bytes, none saturates.
HWY_INLINE Integers add_pairs(Integers a, Integers b, Integers sum) {
#if HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  constexpr hn::Repartition<std::int16_t, decltype(kIntegers)> kHalves;
  Integers unused = sum;
  return hn::ReorderWidenMulAccumulate(kIntegers, hn::BitCast(kHalves, a), hn::BitCast(kHalves, b),
                                       sum, unused);
#else
  const Integers low =
      hn::Mul(hn::ShiftRight<16>(hn::ShiftLeft<16>(a)), hn::ShiftRight<16>(hn::ShiftLeft<16>(b)));
  return hn::Add(sum, hn::Add(low, hn::Mul(hn::ShiftRight<16>(a), hn::ShiftRight<16>(b))));
#endif
}

template <int kRows, int kVectors>
void multiply_fixed_pairs(const Strip& strip) {
  const int64_t depth = strip.depth;
  const int64_t prefetch_step = strip.prefetch_step;
  const float* b = strip.b;
  const char* prefetch = strip.prefetch;

  Integers sums[kRows][kVectors];
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kIntegers);
  }
  for (int64_t tap = 0; tap < strip.taps; ++tap) {
    const float* a[kRows];
    for (int r = 0; r < kRows; ++r) a[r] = strip.a[tap * kStripRows + r] + strip.offset;
    for (int64_t k = 0; k < depth; ++k, b += kVectors * kLanes, prefetch += prefetch_step) {
      __builtin_prefetch(prefetch, 0, 2);
      Integers row[kVectors];
      for (int v = 0; v < kVectors; ++v)
        row[v] = hn::BitCast(kIntegers, hn::Load(kFloats, b + v * kLanes));
      for (int r = 0; r < kRows; ++r) {
        std::int32_t pair = 0;
        std::memcpy(&pair, a[r] + k, sizeof(pair));
        const Integers factor = hn::Set(kIntegers, pair);
        for (int v = 0; v < kVectors; ++v) sums[r][v] = add_pairs(factor, row[v], sums[r][v]);
      }
    }
  }
  float* const result = strip.result.data;
  const int64_t stride = strip.result.stride;
  const bool accumulate = strip.accumulate;
  const bool finishes = strip.finishes;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      float* target = result + r * stride + v * kLanes;
      Integers total = sums[r][v];
      if (accumulate) total = hn::Add(total, hn::BitCast(kIntegers, hn::LoadU(kFloats, target)));
      hn::StoreU(finishes ? hn::ConvertTo(kFloats, total) : hn::BitCast(kFloats, total), kFloats,
                 target);
    }
  }
}

template <bool kPairs, int... kShapes>
constexpr auto strip_table(std::integer_sequence<int, kShapes...> /*shapes*/) {
  constexpr int kWide = kPanelVectors;
  return std::array{kPairs ? &multiply_fixed_pairs<kShapes / kWide + 1, kShapes % kWide + 1>
                           : &multiply_fixed<kShapes / kWide + 1, kShapes % kWide + 1>...};
}

template <bool kPairs>
void multiply(const Strip& strip) {
  static constexpr auto kTable =
      strip_table<kPairs>(std::make_integer_sequence<int, kStripRows * kPanelVectors>{});
  kTable[(strip.result.rows - 1) * kPanelVectors + strip.result.columns / kLanes - 1](strip);
}

/// Reads fewer elements than a vector has, and takes the other lanes from `rest`.
HWY_INLINE Vector load_part(const float* source, int64_t count, Vector rest) {
#if HWY_MEM_OPS_MIGHT_FAULT
  HWY_ALIGN float lanes[kLanes];
  hn::Store(rest, kFloats, lanes);
  std::memcpy(lanes, source, count * sizeof(float));
  return hn::Load(kFloats, lanes);
#else
  const auto mask = hn::FirstN(kFloats, count);
  return hn::IfThenElse(mask, hn::MaskedLoad(mask, kFloats, source), rest);
#endif
}

HWY_INLINE Vector load_up_to(const float* source, int64_t count) {
  return count == kLanes ? hn::LoadU(kFloats, source) : load_part(source, count, splat(0));
}

HWY_INLINE void store_part(Vector value, float* target, int64_t count) {
#if HWY_MEM_OPS_MIGHT_FAULT
  HWY_ALIGN float lanes[kLanes];
  hn::Store(value, kFloats, lanes);
  std::memcpy(target, lanes, count * sizeof(float));
#else
  hn::BlendedStore(value, hn::FirstN(kFloats, count), kFloats, target);
#endif
}

HWY_INLINE const float* row_of(const Plane& plane, int64_t row) {
  return static_cast<const float*>(plane.data) + row * plane.row_stride;
}

/// One row of one operand.
class Reader {
 public:
  HWY_INLINE Reader(const Plane& plane, int64_t row)
      : data_(row_of(plane, row)), repeats_(plane.column_stride == 0), first_(splat(*data_)) {}

  HWY_INLINE Vector whole(int64_t column) const {
    return repeats_ ? first_ : hn::LoadU(kFloats, data_ + column);
  }
  HWY_INLINE Vector part(int64_t column, int64_t count) const {
    return repeats_ ? first_ : load_part(data_ + column, count, first_);
  }

 private:
  const float* data_;
  bool repeats_;
  Vector first_;
};

template <Fn kFn>
void map(const Plane* operands, const Rows& result) {
  // Vector stores may alias anything, so all that the loops read is copied first.
  const Plane first = operands[0];
  const Plane second = operands[kFn >= Fn::add ? 1 : 0];
  const Plane third = operands[kFn == Fn::select ? 2 : 0];
  const auto [data, stride, rows, columns] = result;
  const int64_t rest = columns % kLanes;
  const int64_t end = columns - rest;
  for (int64_t r = 0; r < rows; ++r) {
    const Reader a(first, r);
    const Reader b(second, r);
    const Reader c(third, r);
    float* target = data + r * stride;
    for (int64_t i = 0; i < end; i += kLanes) {
      hn::StoreU(apply<kFn>(a.whole(i), b.whole(i), c.whole(i)), kFloats, target + i);
    }
    if (rest != 0) {
      store_part(apply<kFn>(a.part(end, rest), b.part(end, rest), c.part(end, rest)), target + end,
                 rest);
    }
  }
}

template <Fn... kFns>
Simd::Map find_among(Fn fn) {
  Simd::Map found = nullptr;
  ((found = fn == kFns ? &map<kFns> : found), ...);
  return found;
}

Simd::Map find_map(Fn fn) {
  return find_among<Fn::cast, Fn::neg, Fn::abs, Fn::relu, Fn::floor, Fn::ceil, Fn::sqrt, Fn::rsqrt,
                    Fn::exp, Fn::erf, Fn::tanh, Fn::sigmoid, Fn::is_nan, Fn::logical_not, Fn::add,
                    Fn::sub, Fn::mul, Fn::div, Fn::min, Fn::max, Fn::equal, Fn::less,
                    Fn::less_equal, Fn::logical_and, Fn::logical_or, Fn::select>(fn);
}

template <Fn kFn>
HWY_INLINE Vector join(Vector a, Vector b) {
  return apply<kFn>(a, b, b);
}

template <Fn kFn>
HWY_INLINE float join_lanes(Vector v) {
  if (kFn == Fn::add) return hn::GetLane(hn::SumOfLanes(kFloats, v));
  if (!hn::AllFalse(kFloats, hn::IsNaN(v))) return NAN;
  if (kFn == Fn::min) return hn::GetLane(hn::MinOfLanes(kFloats, v));
  if (kFn == Fn::max) return hn::GetLane(hn::MaxOfLanes(kFloats, v));
  HWY_ALIGN float lanes[kLanes];
  hn::Store(v, kFloats, lanes);
  float product = 1;
  for (const float lane : lanes) product *= lane;
  return product;
}

template <Fn kFn, bool kEachRow>
void fold_with(float identity, const Plane& x, int64_t rows, int64_t columns, float* result) {
  const Vector start = splat(identity);
  const int64_t rest = columns % kLanes;
  const int64_t end = columns - rest;
  if constexpr (kEachRow) {
    for (int64_t r = 0; r < rows; ++r) {
      const float* row = row_of(x, r);
      // Two chains of sums hide the latency of one.
      Vector even = rest == 0 ? start : load_part(row + end, rest, start);
      Vector odd = start;
      for (int64_t i = 0; i < end; i += kLanes) {
        even = std::exchange(odd, join<kFn>(even, hn::LoadU(kFloats, row + i)));
      }
      result[r] = join_lanes<kFn>(join<kFn>(even, odd));
    }
  } else {
    for (int64_t i = 0; i < end; i += kLanes) {
      Vector total = start;
      for (int64_t r = 0; r < rows; ++r)
        total = join<kFn>(total, hn::LoadU(kFloats, row_of(x, r) + i));
      hn::StoreU(total, kFloats, result + i);
    }
    if (rest == 0) return;
    Vector total = start;
    for (int64_t r = 0; r < rows; ++r)
      total = join<kFn>(total, load_part(row_of(x, r) + end, rest, start));
    store_part(total, result + end, rest);
  }
}

template <bool kEachRow>
void fold(ir::Reduction reduction, const Plane& x, int64_t rows, int64_t columns, float* result) {
  switch (reduction) {
    case ir::Reduction::product:
      return fold_with<Fn::mul, kEachRow>(1, x, rows, columns, result);
    case ir::Reduction::min:
      return fold_with<Fn::min, kEachRow>(INFINITY, x, rows, columns, result);
    case ir::Reduction::max:
      return fold_with<Fn::max, kEachRow>(-INFINITY, x, rows, columns, result);
    default:
      return fold_with<Fn::add, kEachRow>(0, x, rows, columns, result);
  }
}

template <Fn kFn, bool kWeighted>
void fold_taps_with(float identity, const float* x, const float* weights, std::span<const Tap> taps,
                    int64_t columns, float* result) {
  constexpr int kChains = 4;
  const Vector start = splat(identity);
  int64_t i = 0;
  for (; i + kChains * kLanes <= columns; i += kChains * kLanes) {
    Vector totals[kChains] = {start, start, start, start};
    for (const Tap tap : taps) {
      for (int v = 0; v < kChains; ++v) {
        const Vector value = hn::LoadU(kFloats, x + tap.value + i + v * kLanes);
        totals[v] =
            kWeighted ? hn::MulAdd(value, hn::LoadU(kFloats, weights + tap.weight + i + v * kLanes),
                                   totals[v])
                      : join<kFn>(totals[v], value);
      }
    }
    for (int v = 0; v < kChains; ++v) hn::StoreU(totals[v], kFloats, result + i + v * kLanes);
  }
  for (; i < columns; i += kLanes) {
    const int64_t count = std::min(kLanes, columns - i);
    Vector total = start;
    for (const Tap tap : taps) {
      const Vector value = load_up_to(x + tap.value + i, count);
      total = kWeighted ? hn::MulAdd(value, load_up_to(weights + tap.weight + i, count), total)
                        : join<kFn>(total, value);
    }
    if (count == kLanes) {
      hn::StoreU(total, kFloats, result + i);
    } else {
      store_part(total, result + i, count);
    }
  }
}

void fold_taps(ir::Reduction reduction, const float* x, const float* weights,
               std::span<const Tap> taps, int64_t columns, float* result) {
  if (weights != nullptr)
    return fold_taps_with<Fn::add, true>(0, x, weights, taps, columns, result);
  switch (reduction) {
    case ir::Reduction::product:
      return fold_taps_with<Fn::mul, false>(1, x, x, taps, columns, result);
    case ir::Reduction::min:
      return fold_taps_with<Fn::min, false>(INFINITY, x, x, taps, columns, result);
    case ir::Reduction::max:
      return fold_taps_with<Fn::max, false>(-INFINITY, x, x, taps, columns, result);
    default:
      return fold_taps_with<Fn::add, false>(0, x, x, taps, columns, result);
  }
}

template <class From, class To>
HWY_INLINE void convert_run(const void* source, void* target, int64_t count) {
  const auto* in = static_cast<const From*>(source);
  auto* out = static_cast<To*>(target);
  int64_t i = 0;
  // Without these instruction sets, Highway's float16 conversions mishandle rounding and infinity.
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kHalves;
  if constexpr (std::is_same_v<From, Float16>) {
    for (const auto* halves = static_cast<const hwy::float16_t*>(source); i + kLanes <= count;
         i += kLanes) {
      hn::StoreU(hn::PromoteTo(kFloats, hn::LoadU(kHalves, halves + i)), kFloats, out + i);
    }
  } else if constexpr (std::is_same_v<To, Float16>) {
    for (auto* halves = static_cast<hwy::float16_t*>(target); i + kLanes <= count; i += kLanes) {
      hn::StoreU(hn::DemoteTo(kHalves, hn::LoadU(kFloats, in + i)), kHalves, halves + i);
    }
  }
#endif
  for (; i < count; ++i) out[i] = convert<To>(in[i]);
}

template <class Code>
void saturate_run(DType to, const float* source, void* target, int64_t count) {
  constexpr hn::Rebind<Code, decltype(kIntegers)> kCodes;
  auto* codes = static_cast<Code*>(target);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector x = hn::LoadU(kFloats, source + i);
    const Vector held =
        hn::Min(hn::Max(hn::IfThenZeroElse(hn::IsNaN(x), x), splat(-256)), splat(256));
    hn::StoreU(hn::DemoteTo(kCodes, hn::ConvertTo(kIntegers, hn::Round(held))), kCodes, codes + i);
  }
  if (i < count) saturate_elements(source + i, to, codes + i, count - i);
}

void widen(DType from, const void* source, float* target, int64_t count) {
  if (from == DType::int8) return convert_run<std::int8_t, float>(source, target, count);
  if (from == DType::uint8) return convert_run<std::uint8_t, float>(source, target, count);
  if (from == DType::float16) return convert_run<Float16, float>(source, target, count);
  if (from == DType::bfloat16) return convert_run<BFloat16, float>(source, target, count);
  std::memcpy(target, source, count * sizeof(float));
}

void narrow(DType to, const float* source, void* target, int64_t count) {
  if (to == DType::int8) return saturate_run<std::int8_t>(to, source, target, count);
  if (to == DType::uint8) return saturate_run<std::uint8_t>(to, source, target, count);
  if (to == DType::float8_e4m3fn) return saturate_elements(source, to, target, count);
  if (to == DType::float16) return convert_run<float, Float16>(source, target, count);
  if (to == DType::bfloat16) return convert_run<float, BFloat16>(source, target, count);
  std::memcpy(target, source, count * sizeof(float));
}

int64_t multiply_idly(int64_t rounds) {
  // Enough independent sums to hide the instruction's latency.
  constexpr int kSums = 12;
  volatile float opaque = 0.5F;
  const Vector half = splat(opaque);
  Vector sums[kSums];
  for (Vector& sum : sums) sum = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    for (Vector& sum : sums) sum = hn::MulAdd(sum, half, half);
  }
  for (const Vector& sum : sums) opaque = hn::GetLane(sum);
  return 2 * rounds * kSums * kLanes;
}

const Simd* functions() {
  static const Simd simd{.name = hwy::TargetName(HWY_TARGET),
                         .lanes = kLanes,
                         .panel_columns = kPanelVectors * kLanes,
                         .multiply = multiply<false>,
                         .multiply_pairs = multiply<true>,
                         .find_map = find_map,
                         .fold_each_row = fold<true>,
                         .fold_each_column = fold<false>,
                         .fold_taps = fold_taps,
                         .widen = widen,
                         .narrow = narrow,
                         .multiply_idly = multiply_idly};
  return &simd;
}

}  // namespace
}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace burnish::cpu {

HWY_EXPORT(functions);

const Simd& best_simd() { return *HWY_DYNAMIC_DISPATCH(functions)(); }

}  // namespace burnish::cpu
#endif
