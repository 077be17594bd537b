// Conversions, index arithmetic, and one `fn_` function for each row of ir/scalar_function.cpp.
#pragma once

#include "ptx.cuh"

template <class To, class From>
INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  if constexpr (is_same<To, bool>) {
    return x != 0;
  } else {
    const union {
      From from;
      To to;
    } both{x};
    return both.to;
  }
}

// A float32 that rounds to fewer bits as x does: see core/narrow.h.
template <class T>
INLINE f32 round_to_odd(T x) {
  const f32 nearest = static_cast<f32>(x);
  if constexpr (is_same<T, f32> || sizeof(T) < 4) {
    return nearest;
  } else {
    const f64 exact = static_cast<f64>(x);
    if (nearest == exact || exact != exact) return nearest;
    return __uint_as_float((reinterpret<u32>(nearest) - (fabs(nearest) > fabs(exact))) | 1);
  }
}

template <class To, class From>
INLINE To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_same<From, f16>) {
    return convert<To>(to_float(x));
  } else if constexpr (is_same<From, bf16>) {
    return convert<To>(__uint_as_float(static_cast<u32>(x.bits) << 16));
  } else if constexpr (is_half<To>) {
    return To{static_cast<u16>(round_pair<To>(round_to_odd(x), 0.0F))};
  } else if constexpr (is_real<From> && !is_real<To> && !is_same<To, bool>) {
    constexpr From kLimit = 9223372036854775808.0;
    constexpr i64 kMost = 9223372036854775807LL;
    if (is_same<To, u64> && x >= 0 && x < 2 * kLimit) return static_cast<To>(x);
    return static_cast<To>(x != x        ? 0
                           : x >= kLimit ? kMost
                           : x < -kLimit ? -kMost - 1
                                         : static_cast<i64>(x));
  } else {
    return static_cast<To>(x);
  }
}

// The codecs of the narrow types, which mirror core/narrow.cpp. The parameters are a NarrowFloat's.
template <int kBits, int kMantissa, int kBias, u32 kLargest, u32 kOverflow, u32 kNan>
struct NarrowFloat {
  static constexpr u32 kSign = 1U << (kBits - 1);
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr u32 kRebase = (127U - kBias) << 23;
  static constexpr f32 kSubnormalSteps = 1 << (kBias - 1 + kMantissa);

  static INLINE f32 decode(u32 code) {
    const u32 magnitude = code & (kSign - 1);
    u32 bits = (magnitude << kDropped) + kRebase;
    if (magnitude >> kMantissa == 0) bits = reinterpret<u32>(magnitude * (1 / kSubnormalSteps));
    if (magnitude > kLargest)
      bits = magnitude == kOverflow && magnitude != kNan ? 0x7F800000 : 0x7FC00000;
    if (kNan == kSign && code == kSign) bits = 0x7FC00000;
    return __uint_as_float(code & kSign ? bits | 0x80000000 : bits);
  }

  template <class T>
  static INLINE u8 encode(T given) {
    const f32 x = round_to_odd(given);
    const u32 magnitude = reinterpret<u32>(x) & 0x7FFFFFFF;
    const u32 rebased = magnitude - kRebase;
    u32 code = (rebased + (1U << (kDropped - 1)) - 1 + (rebased >> kDropped & 1)) >> kDropped;
    if (magnitude < kRebase + (1U << 23)) code = rint(fabs(x) * kSubnormalSteps);
    if (code > kLargest) code = kOverflow;
    if (x != x) code = kNan;
    return reinterpret<i32>(x) < 0 && (code != 0 || kNan != kSign) ? code | kSign : code;
  }
};

// It saturates.
using E4m3 = NarrowFloat<8, 3, 7, 0x7E, 0x7E, 0x7F>;

struct NarrowPower {
  static INLINE f32 decode(u32 code) {
    return __uint_as_float(code == 0xFF ? 0x7FC00000 : code == 0 ? 0x400000 : code << 23);
  }

  template <class T>
  static INLINE u8 encode(T x) {
    const u32 magnitude = reinterpret<u32>(round_to_odd(x)) & 0x7FFFFFFF;
    const u32 code = (magnitude + 0x7FFFFF) >> 23;
    return x != x ? 0xFF : magnitude <= 0x400000 ? 0 : code > 0xFE ? 0xFE : code;
  }
};

template <int kLow, int kHigh>
struct NarrowInteger {
  static constexpr int kMask = kHigh - kLow;

  static INLINE i32 decode(i32 code) { return ((code - kLow) & kMask) + kLow; }

  template <class T>
  static INLINE u8 encode(T x) {
    if constexpr (is_real<T>) {
      if (!(x > kLow - 1 && x < kHigh + 1)) return 0;
    }
    return static_cast<i32>(x) & kMask;
  }
};

// Byte `place` of the word as the low bits of 2^23. Subtracting that is faster than a conversion.
INLINE f32 raised_byte(u32 word, int place) {
  return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + place));
}

template <class T, int N, class Value>
INLINE void convert_packet(Value (&values)[N], const Packet<T, N>& packet) {
  if constexpr ((is_same<T, i8> || is_same<T, u8>) && is_same<Value, f32> && N % 4 == 0) {
    constexpr u32 kOffset = is_same<T, i8> ? 128 : 0;
    const Packet<u32, N / 4> words = reinterpret<Packet<u32, N / 4>>(packet);
    UNROLL for (int i = 0; i < N; ++i) values[i] =
        raised_byte(words.at[i / 4] ^ kOffset * 0x01010101, i % 4) - (0x1p23F + kOffset);
  } else {
    UNROLL for (int i = 0; i < N; ++i) values[i] = convert<Value>(packet.at[i]);
  }
}

template <class T, int N, class Value>
INLINE void load_packet(Value (&values)[N], const T* source) {
  if constexpr (sizeof(T) == 1 && N % 4 == 0) {
    using Words = Packet<u32, N / 4>;
    convert_packet(values, reinterpret<Packet<T, N>>(*reinterpret_cast<const Words*>(source)));
  } else {
    const Packet<T, N> packet = *reinterpret_cast<const Packet<T, N>*>(source);
    convert_packet(values, packet);
  }
}

// Zeros where it is not `valid`. Only the load is conditional, so that many can be in flight.
template <class T, int N, class Value>
INLINE void load_packet(Value (&values)[N], const T* source, bool valid) {
  using Words = Packet<u32, (sizeof(T) * N + 3) / 4>;
  if constexpr (sizeof(Words) == sizeof(T) * N) {
    Words words{};
    if (valid) words = *reinterpret_cast<const Words*>(source);
    convert_packet(values, reinterpret<Packet<T, N>>(words));
  } else {
    UNROLL for (int i = 0; i < N; ++i) values[i] = valid ? convert<Value>(source[i]) : Value(0);
  }
}

template <class T, int N, class Value>
INLINE void store_packet(T* target, const Value (&values)[N]) {
  if constexpr (is_half<T> && N % 2 == 0) {
    Packet<u32, N / 2> pairs;
    UNROLL for (int i = 0; i < N / 2; ++i) pairs.at[i] =
        round_pair<T>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Packet<u32, N / 2>*>(target) = pairs;
  } else {
    Packet<T, N> packet;
    UNROLL for (int i = 0; i < N; ++i) packet.at[i] = convert<T>(values[i]);
    *reinterpret_cast<Packet<T, N>*>(target) = packet;
  }
}

// The bits of the nearest i8, u8 or finite e4m3.
template <class T>
INLINE u8 saturate(f32 x) {
  if constexpr (is_same<T, e4m3> && !kConvertsToE4m3) {
    return E4m3::encode(x);
  } else {
    return saturate_four<T>(x, 0, 0, 0);
  }
}

template <class T, int N>
INLINE void store_saturated(void* target, const f32 (&values)[N]) {
  if constexpr (N % 4 == 0 && (!is_same<T, e4m3> || kConvertsToE4m3)) {
    Packet<u32, N / 4> words;
    UNROLL for (int i = 0; i < N; i += 4) words.at[i / 4] =
        saturate_four<T>(values[i], values[i + 1], values[i + 2], values[i + 3]);
    *static_cast<Packet<u32, N / 4>*>(target) = words;
  } else {
    Packet<u8, N> packet;
    UNROLL for (int i = 0; i < N; ++i) packet.at[i] = saturate<T>(values[i]);
    *static_cast<Packet<u8, N>*>(target) = packet;
  }
}

// Unsigned division is the cheaper, so it serves wherever the dividend cannot be negative.
INLINE i32 quotient(i32 a, i32 b) { return static_cast<u32>(a) / static_cast<u32>(b); }
INLINE i64 quotient(i64 a, i64 b) { return static_cast<u64>(a) / static_cast<u64>(b); }

INLINE f64 reciprocal(f64 x) { return 1 / x; }

// height * (erf(scale * x) + 1), as exactly as with erff and in a third of the instructions. All
// but x are positive constants, which fold. The polynomial is a minimax fit of -log2(erfc(t)) / t,
// within 6e-8 of erfc.
INLINE f32 raised_erf(f32 x, f64 scale, f32 height, f32 log2_height) {
  constexpr f64 kFit[] = {1.62790859,    0.918416381,   0.148481622,    -2.82536838e-2,
                          7.74632732e-4, 1.48943963e-3, -4.45507001e-4, 4.53585162e-5};
  f32 terms[8];
  f64 power = 1;
  UNROLL for (int i = 0; i < 8; ++i) terms[i] = -kFit[i] * (power *= scale);
  f32 sum = terms[7];
  UNROLL for (int i = 6; i >= 0; --i) sum = sum * fabs(x) + terms[i];
  return fabs(f32(x > 0) * (2 * height) - power_of_two(sum * fabs(x) + log2_height));
}

#define UNARY(name, result)    \
  template <class T>           \
  INLINE auto fn_##name(T a) { \
    return result;             \
  }
#define BINARY(name, result)        \
  template <class T>                \
  INLINE auto fn_##name(T a, T b) { \
    return result;                  \
  }

BINARY(remainder_of, a - quotient(a, b) * b)
BINARY(floor_quotient, a / b - (a % b < 0 ? 1 : 0))

// Signed overflow is undefined, so integers go through an unsigned type to wrap.
#define WRAPPING(name, op)                                             \
  template <class T>                                                   \
  INLINE T fn_##name(T a, T b) {                                       \
    if constexpr (is_real<T>) return a op b;                           \
    return static_cast<T>(static_cast<u64>(a) op static_cast<u64>(b)); \
  }
WRAPPING(add, +)
WRAPPING(sub, -)
WRAPPING(mul, *)

UNARY(neg, is_real<T> ? T(-a) : fn_sub(T(0), a))
UNARY(abs, a <= T(0) ? fn_sub(T(0), a) : a)
UNARY(sign, a > T(0) ? T(1) : a < T(0) ? T(-1) : a)
UNARY(relu, a < T(0) ? T(0) : a)
UNARY(floor, floor(a))
UNARY(ceil, ceil(a))
UNARY(round, rint(a))
UNARY(sqrt, sqrt(a))
UNARY(rsqrt, rsqrt(a))
UNARY(exp, exp(a))
UNARY(log, log(a))
UNARY(expm1, expm1(a))
UNARY(log1p, log1p(a))
UNARY(erf, erf(a))
UNARY(tanh, tanh(a))
UNARY(sigmoid, reciprocal(T(1) + exp(-a)))
UNARY(softplus, (a > T(0) ? a : T(0)) + log1p(exp(-fabs(a))))
UNARY(sin, sin(a))
UNARY(cos, cos(a))
UNARY(tan, tan(a))
UNARY(asin, asin(a))
UNARY(acos, acos(a))
UNARY(atan, atan(a))
UNARY(sinh, sinh(a))
UNARY(cosh, cosh(a))
UNARY(asinh, asinh(a))
UNARY(acosh, acosh(a))
UNARY(atanh, atanh(a))
UNARY(is_nan, a != a)
UNARY(not, a == T(0))
BINARY(min, a < b || a != a ? a : b)
BINARY(max, a > b || a != a ? a : b)
BINARY(equal, a == b)
BINARY(less, a < b)
BINARY(less_equal, a <= b)
BINARY(and, a != T(0) && b != T(0))
BINARY(or, a != T(0) || b != T(0))
BINARY(bit_and, T(a& b))
BINARY(bit_or, T(a | b))
BINARY(bit_xor, T(a ^ b))
// A negative count shifts everything out, as a count of the type's width does.
BINARY(shift_left, static_cast<u64>(b) < 8 * sizeof(T) ? T(static_cast<u64>(a) << b) : T(0))
BINARY(shift_right, static_cast<u64>(b) < 8 * sizeof(T) ? T(a >> b) : a < T(0) ? T(-1) : T(0))

template <class T>
INLINE bool is_minus_one(T a) {
  return a < T(0) && a == T(-1);
}

template <class T>
INLINE T fn_div(T a, T b) {
  if constexpr (is_real<T>) return a / b;
  return b == T(0) ? T(0) : is_minus_one(b) ? fn_neg(a) : T(a / b);
}

template <class T>
INLINE T fn_rem(T a, T b) {
  if constexpr (is_real<T>) {
    return fmod(a, b);
  } else {
    return b == T(0) || is_minus_one(b) ? T(0) : T(a % b);
  }
}

template <class T>
INLINE T fn_mod(T a, T b) {
  const T rest = fn_rem(a, b);
  return rest != T(0) && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T>
INLINE T fn_pow(T a, T b) {
  if constexpr (is_real<T>) {
    return pow(a, b);
  } else {
    if (b < T(0) && a != T(1) && !is_minus_one(a)) return T(0);
    T result = 1;
    for (u64 rest = b; rest != 0; rest >>= 1, a = fn_mul(a, a)) {
      if (rest & 1) result = fn_mul(result, a);
    }
    return result;
  }
}

template <class T>
INLINE T fn_select(bool condition, T a, T b) {
  return condition ? a : b;
}

// A gather's index, counted from the end if negative, and kept inside the tensor.
INLINE i64 resolve_position(i64 index, i64 size) {
  return fn_max(fn_min(index < 0 ? index + size : index, size - 1), 0LL);
}

#undef UNARY
#undef BINARY
#undef WRAPPING
