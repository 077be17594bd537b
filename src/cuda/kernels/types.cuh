// The element types, under the names that graph text gives them.
#pragma once

using f32 = float;
using f64 = double;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// The narrow types are held as their codes. Only the casts in scalar.cuh give those a meaning.
using f8e4m3 = u8;
using f8e4m3uz = u8;
using f8e5m2 = u8;
using f8e5m2uz = u8;
using f8e8m0 = u8;
using f6e2m3 = u8;
using f6e3m2 = u8;
using f4e2m1 = u8;
using i4b = u8;
using u4b = u8;
using i2b = u8;
using u2b = u8;

// f8e4m3 as a type of its own, for the templates that must tell it from u8.
struct e4m3 {
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T>
constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T>
constexpr bool is_real = is_same<T, f32> || is_same<T, f64>;

// N neighbouring elements that move in as few instructions as their size allows.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packet {
  T at[N];
};

#define UNROLL _Pragma("unroll")
#define INLINE __device__ __forceinline__
