// The numbers in a cache. Every fp8 number is exact in every element type.
//
// Macros:
//   STORED                          the format of k, and but for an integer cache of v; see problem/format.h
//   STORED_VALUES                   only for an integer cache: the format of v
//   KEY_ALIGNMENT, VALUE_ALIGNMENT  likewise: the bytes that each section of a row starts on, 4, 8 or 16
//   WIDENED                         they were fp8 before they were gathered; 0 if absent
#pragma once

#include "faults.h"
// These count on the dialect.
#include "problem/fp8.h"
#include "problem/integer_rows.h"

#ifndef WIDENED
#define WIDENED 0
#endif

constexpr bool FP8 = STORED == kFloat8E4m3 || STORED == kFloat8E5m2, SCALED = FP8 || WIDENED;
constexpr int STORED_BITS = STORED != ELEMENT ? kBoolean : ELEMENT;  // a type of the same size
constexpr int STORED_SIZE = size_of(STORED_BITS), PER_VECTOR = 16 / STORED_SIZE;

// Two codes from the low bits, or from the `high` ones.
FV_INLINE u32 fp8_to_halves(u32 codes, bool high) {
  const u32 apart = __byte_perm(codes, 0, high ? 0x3424 : 0x1404);
  if (STORED == kFloat8E5m2) return apart;
  u32 halves;
#if __CUDA_ARCH__ >= 890
  u16 pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(codes));  // A shift would be an instruction more.
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(high ? pairs[1] : pairs[0]));
#else
  asm("mul.f16x2 %0, %1, %2;"
      : "=r"(halves)
      : "r"(fp8_as_halves<3>(apart)), "r"(pack<kFloat16>(kE4m3Factor, kE4m3Factor)));
#endif
  return halves;
}

// Likewise, as a pair of 16-bit elements.
FV_INLINE u32 fp8_to_elements(u32 codes, bool high) {
  const u32 halves = fp8_to_halves(codes, high);
  return ELEMENT == kFloat16 ? halves : pack<ELEMENT>(widen<kFloat16>(halves), widen<kFloat16>(halves >> 16));
}

// What the stored numbers of a head are multiplied by.
FV_INLINE float scale_of(const CacheForm& cache, u32 head) {
  return !SCALED ? 1 : cache.scales.data ? load_per_head(cache.scales, 0, head) : cache.scale;
}

// Whether both scales of a head are good. Each is reported if not.
FV_INLINE bool check_scales(const AttentionParams& p, u32 head) {
  return !SCALED || (check_scale(p.faults.log, p.faults.tag, kKScale, head, scale_of(p.paging.k, head)) &
                     check_scale(p.faults.log, p.faults.tag, kVScale, head, scale_of(p.paging.v, head)));
}
