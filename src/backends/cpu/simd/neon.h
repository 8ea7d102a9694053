// The vector type for NEON, shared by the builds with and without its dot products.
#pragma once

#include <arm_neon.h>

#include "backends/cpu/kernels/vector.h"

namespace foveal::cpu {

/// `Local` is a type local to the including file, which makes these functions local too.
template <class Local>
struct NeonVector {
  static constexpr int kLanes = 4, kRegisters = 32;
  using Float = float32x4_t;
  using Int = int32x4_t;
  using Bits = uint32x4_t;

  static Float splat(float x) { return vdupq_n_f32(x); }
  static Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
  static Float max(Float a, Float b) { return vmaxq_f32(a, b); }
  static Float min(Float a, Float b) { return vminq_f32(a, b); }
  static Float sqrt(Float x) { return vsqrtq_f32(x); }
  static uint32_t lane_bits(Int x) { return vaddvq_s32(x & Int{1, 2, 4, 8}); }

  static uint16x4_t load_halves(const void* source) {
    uint16x4_t x;
    __builtin_memcpy(&x, source, sizeof x);
    return x;
  }
  static void store_halves(void* target, uint16x4_t x) { __builtin_memcpy(target, &x, sizeof x); }

  static Float widen(const Half* source) { return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(source))); }
  static Float widen(const BFloat* source) { return vreinterpretq_f32_u32(vshll_n_u16(load_halves(source), 16)); }
  static Int widen(const Flag* source) {
    uint32_t bytes = 0;
    __builtin_memcpy(&bytes, source, sizeof bytes);
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes)))));
  }

  static void narrow(Half* target, Float x) { store_halves(target, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
  static void narrow(BFloat* target, Bits x) { store_halves(target, vmovn_u32(x)); }

  FOVEAL_INLINE static void transpose(Float (&x)[kLanes]) {
    const Float a = vzip1q_f32(x[0], x[2]), b = vzip1q_f32(x[1], x[3]);
    const Float c = vzip2q_f32(x[0], x[2]), d = vzip2q_f32(x[1], x[3]);
    x[0] = vzip1q_f32(a, b);
    x[1] = vzip2q_f32(a, b);
    x[2] = vzip1q_f32(c, d);
    x[3] = vzip2q_f32(c, d);
  }

  FOVEAL_INLINE static void sum4(const Float (&x)[4], float* target) {
    vst1q_f32(target, vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])));
  }
};

}  // namespace foveal::cpu
