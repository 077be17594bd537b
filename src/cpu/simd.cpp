#include "cpu/simd.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core/saturate.h"

// Vectors are kept in arrays, which rules out the instruction sets whose width is not fixed.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define HWY_TARGET_INCLUDE "cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "cpu/coded_weights-inl.h"
#include "cpu/roll-inl.h"
#include "cpu/slide-inl.h"
#include "cpu/small_codes-inl.h"
#include "cpu/sweep-inl.h"
#include "cpu/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {
namespace {

using ir::Fn;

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

HWY_INLINE Vector cube(Vector x, Vector /*unused*/, Vector /*unused*/) { return x * x * x; }

/// `kFn` gives the number of operands.
template <Fn kFn, Vector (*kApply)(Vector, Vector, Vector) = apply<kFn>>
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
      hn::StoreU(kApply(a.whole(i), b.whole(i), c.whole(i)), kFloats, target + i);
    }
    if (rest != 0) {
      store_part(kApply(a.part(end, rest), b.part(end, rest), c.part(end, rest)), target + end,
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
  if (kFn == Fn::min) return -greatest_lane(hn::Neg(v));
  if (kFn == Fn::max) return greatest_lane(v);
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
  auto* codes = static_cast<Code*>(target);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store_codes(hn::LoadU(kFloats, source + i), codes + i);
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

std::vector<Simd> make_functions() {
  std::vector<Simd> all{
      {.name = hwy::TargetName(HWY_TARGET),
       .lanes = kLanes,
       .panel_columns = kPanelVectors * kLanes,
       .multiply = float_multiplier<float>(),
       .sweep = sweep,
       .multiply_float16 = float_multiplier<hwy::float16_t>(),
       .multiply_bfloat16 = float_multiplier<hwy::bfloat16_t>(),
       .codes = codes_in_pairs(),
       .multiply_coded = multiply_coded,
       .decode = decode,
       .winograd2 = {winograd_input<Vector, 4>, winograd_output<Vector, 4>},
       .winograd4 = {winograd_input<Vector, 6>, winograd_output<Vector, 6>},
       .winograd2_codes = {winograd_input<Pairs, 4>, winograd_output<Integers, 4>},
       .winograd_band = winograd_band,
       .slide = slide,
       .roll = roll,
       .finish = finish,
       .cube = map<Fn::neg, cube>,
       .soften = soften,
       .dot_each_row = dot_each_row,
       .dot_each_column = dot_each_column,
       .find_map = find_map,
       .fold_each_row = fold<true>,
       .fold_each_column = fold<false>,
       .fold_taps = fold_taps,
       .widen = widen,
       .narrow = narrow,
       .multiply_idly = multiply_idly}};
  if (const std::optional<Codes> fours = codes_in_fours()) {
    all.push_back(all.front());
    all.front().name = HWY_TARGET == HWY_AVX3 ? "AVX3+VNNI" : "AVX2+VNNI";
    all.front().codes = *fours;
    all.front().winograd2_codes = {};
  }
  if (const std::optional<Codes> bytes = codes_set_aside()) {
    static Simd for_unsigned;
    for_unsigned = all.back();
    for_unsigned.codes = *bytes;
    all.back().for_unsigned = &for_unsigned;
  }
  return all;
}

const std::vector<Simd>* functions() {
  static const std::vector<Simd> all = make_functions();
  return &all;
}

}  // namespace
}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace burnish::cpu {

HWY_EXPORT(functions);

std::span<const Simd> best_simds() { return *HWY_DYNAMIC_DISPATCH(functions)(); }

}  // namespace burnish::cpu
#endif
