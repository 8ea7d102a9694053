// What every kernel starts with.
#pragma once

#include <metal_simdgroup_matrix>
#include <metal_stdlib>

using namespace metal;

// torch chooses the compiler's options itself, so the source asks for safe math.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
// A fused scale * product - row_max would keep the rounding error of row_max, which for huge scores overflows the
// exponential. Every multiply-add that is wanted is spelled out.
#pragma METAL fp contract(off)

#include "array.h"

#define FV_INLINE inline __attribute__((always_inline))
#define FV_CONSTANT static constant constexpr const
// An array stays in registers only if every index into it is a constant.
#define FV_UNROLL _Pragma("clang loop unroll(full)")
#define FV_ROLLED _Pragma("clang loop unroll(disable)")

template <int DTYPE>
struct TypeOf {
  typedef float Type;
};
template <>
struct TypeOf<kFloat16> {
  typedef half Type;
};
template <>
struct TypeOf<kBfloat16> {
  typedef bfloat Type;
};
template <>
struct TypeOf<kBoolean> {
  typedef uchar Type;
};

// Tests of special values go by their bits, which fast math cannot assume away.
FV_CONSTANT uint kMinusInfinityBits = 0xff800000u;
FV_CONSTANT uint kNanBits = 0x7fc00000u;

FV_INLINE bool is_minus_infinity(float x) { return as_type<uint>(x) == kMinusInfinityBits; }
FV_INLINE bool is_zero(float x) { return as_type<uint>(x) << 1 == 0; }
FV_INLINE bool is_nan(float x) { return as_type<uint>(x) << 1 > kMinusInfinityBits << 1; }

FV_INLINE uint lanes_where(bool condition) { return uint(simd_vote::vote_t(simd_ballot(condition))); }

FV_INLINE uint divide_up(uint count, uint each) { return (count + each - 1) / each; }

FV_INLINE bool present(constant Array& a) { return a.dtype != kAbsent; }

FV_INLINE long offset_of(constant Array& a, long batch, long row, long head) {
  return a.origin + batch * a.batch_stride + row * a.row_stride + head * a.head_stride;
}

FV_INLINE long load_integer(const device int* values, constant Array& a, long at) {
  return a.dtype == kInt64 ? reinterpret_cast<const device long*>(values)[at] : long(values[at]);
}

FV_INLINE long load_index(const device int* indices, constant Array& a, int index, uint column = 0) {
  return load_integer(indices, a, offset_of(a, index, 0, 0) + long(column) * a.column_stride);
}

FV_INLINE float load_floating(const device uchar* values, constant Array& a, long at) {
  if (a.dtype == kFloat16) return float(reinterpret_cast<const device half*>(values)[at]);
  if (a.dtype == kBfloat16) return float(reinterpret_cast<const device bfloat*>(values)[at]);
  return reinterpret_cast<const device float*>(values)[at];
}

FV_INLINE float load_per_head(const device uchar* values, constant Array& a, int batch, uint head) {
  return load_floating(values, a, offset_of(a, batch, 0, head));
}

FV_INLINE void group_barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }
