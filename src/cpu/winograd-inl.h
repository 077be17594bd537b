// Winograd's transforms of inputs and outputs, for each instruction set. F(2, 3) evaluates at 0, 1,
// -1 and infinity, and F(4, 3) at 2 and -2 as well. winograd.cpp transforms the weights to match.
#if defined(BURNISH_CPU_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_WINOGRAD_INL_H
#undef BURNISH_CPU_WINOGRAD_INL_H
#else
#define BURNISH_CPU_WINOGRAD_INL_H
#endif

#include "cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

template <class T>
HWY_INLINE void transform_input(T (&d)[4]) {
  const T first = d[0] - d[2];
  const T sum = d[1] + d[2];
  d[3] = d[1] - d[3];
  d[2] = d[2] - d[1];
  d[1] = sum;
  d[0] = first;
}

HWY_INLINE void transform_input(Vector (&d)[6]) {
  const Vector four = splat(4);
  const Vector even_one = hn::NegMulAdd(four, d[2], d[4]);
  const Vector odd_one = hn::NegMulAdd(four, d[1], d[3]);
  const Vector even_two = d[4] - d[2];
  const Vector odd_two = d[3] - d[1];
  d[0] = hn::MulAdd(four, d[0] - d[2], even_two);
  d[5] = hn::NegMulAdd(four, odd_two, d[5] - d[3]);
  d[1] = even_one + odd_one;
  d[2] = even_one - odd_one;
  d[3] = hn::MulAdd(splat(2), odd_two, even_two);
  d[4] = hn::NegMulAdd(splat(2), odd_two, even_two);
}

/// The results take the first places.
template <class T>
HWY_INLINE void transform_output(T (&m)[4]) {
  m[0] = m[0] + m[1] + m[2];
  m[1] = m[1] - m[2] - m[3];
}

HWY_INLINE void transform_output(Vector (&m)[6]) {
  const Vector even_one = m[1] + m[2];
  const Vector odd_one = m[1] - m[2];
  const Vector even_two = m[3] + m[4];
  const Vector odd_two = m[3] - m[4];
  m[0] = m[0] + even_one + even_two;
  m[1] = hn::MulAdd(splat(2), odd_two, odd_one);
  m[2] = hn::MulAdd(splat(4), even_two, even_one);
  m[3] = hn::MulAdd(splat(8), odd_two, odd_one + m[5]);
}

template <class T>
HWY_INLINE T from_bits(Vector bits) {
  if constexpr (std::is_same_v<T, Vector>) {
    return bits;
  } else {
    return T{hn::BitCast(kIntegers, bits)};
  }
}

HWY_INLINE Vector to_stored(Vector x) { return x; }
HWY_INLINE Vector to_stored(Pairs x) { return hn::BitCast(kFloats, x.words); }
HWY_INLINE Vector to_stored(Integers x) { return hn::ConvertTo(kFloats, hn::ShiftRight<2>(x)); }

template <class T, int kSide>
void winograd_input(const float* const* pixels, int64_t pixel_stride, const Rows& points) {
  const auto [target, stride, count, depth] = points;
  const float* sources[kSide][kSide];
  BURNISH_EACH(y, kSide, x, kSide) sources[y][x] = pixels[(y * kSide + x) * pixel_stride];
  for (int64_t k = 0; k < depth; k += kLanes) {
    T columns[kSide][kSide];
    for (int y = 0; y < kSide; ++y) {
      T line[kSide];
      for (int x = 0; x < kSide; ++x) line[x] = from_bits<T>(hn::LoadU(kFloats, sources[y][x] + k));
      transform_input(line);
      for (int x = 0; x < kSide; ++x) columns[x][y] = line[x];
    }
    for (int x = 0; x < kSide; ++x) {
      transform_input(columns[x]);
      for (int y = 0; y < kSide; ++y)
        hn::StoreU(to_stored(columns[x][y]), kFloats, target + (y * kSide + x) * stride + k);
    }
  }
}

template <class T, int kSide>
void winograd_output(const Plane& points, const Rows& lines) {
  constexpr int kPixels = kSide - 2;
  const auto [target, stride, count, width] = lines;
  const auto* sums = static_cast<const float*>(points.data);
  const int64_t point_stride = points.row_stride;
  for (int64_t c = 0; c < width; c += kLanes) {
    T rows[kPixels][kSide];
    for (int x = 0; x < kSide; ++x) {
      T column[kSide];
      for (int y = 0; y < kSide; ++y)
        column[y] = from_bits<T>(hn::LoadU(kFloats, sums + (y * kSide + x) * point_stride + c));
      transform_output(column);
      for (int y = 0; y < kPixels; ++y) rows[y][x] = column[y];
    }
    for (int y = 0; y < kPixels; ++y) {
      transform_output(rows[y]);
      for (int x = 0; x < kPixels; ++x)
        hn::StoreU(to_stored(rows[y][x]), kFloats, target + y * stride + x * width + c);
    }
  }
}

/// It has the points of F(4, 3), and 1/2 before infinity.
inline void winograd_band(float* sums, int64_t count) {
  for (float* column = sums; column < sums + count; column += kLanes) {
    Vector m[6];
    BURNISH_FOR(i, 6) m[i] = hn::LoadU(kFloats, column + (i < 5 ? i : 6) * count);
    const Vector half = hn::LoadU(kFloats, column + 5 * count);
    transform_output(m);
    BURNISH_FOR(i, 4) {
      const Vector power = splat(1.0F / static_cast<float>(1 << i));
      hn::StoreU(hn::MulAdd(half, power, m[i]), kFloats, column + i * count);
    }
  }
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
