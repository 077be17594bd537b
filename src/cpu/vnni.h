#pragma once

#if defined(__x86_64__)
#include <cpuid.h>

namespace burnish::cpu {

/// Whether the processor sums products of bytes, in vectors of 512 bits if `wide` and else of 256.
inline bool has_vnni(bool wide) {
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  if (__get_cpuid_count(7, wide ? 0 : 1, &a, &b, &c, &d) == 0) return false;
  return (wide ? c & bit_AVX512VNNI : a & bit_AVXVNNI) != 0;
}

}  // namespace burnish::cpu
#endif
