// The vector type for Intel's AMX, with its tile instructions. An AmxConfig must have set up the tile registers.
#pragma once

#include "backends/cpu/kernels/prefill_amx/microkernel.h"
#include "backends/cpu/simd/avx512_bf16.h"

namespace foveal::cpu {

// GCC's intrinsics take no template argument for a register, and its load does not say that it reads memory.
template <class Local>
struct AmxVector : Avx512Bf16Vector<Local> {
  template <int kTile>
  FOVEAL_INLINE static void tile_zero() {
    asm volatile("tilezero %%tmm%c0" : : "n"(kTile));
  }

  template <int kTile>
  FOVEAL_INLINE static void tile_load(const float* source, int64_t stride) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" : : "n"(kTile), "r"(source), "r"(stride) : "memory");
  }

  template <int kTile>
  FOVEAL_INLINE static void tile_store(void* target, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "n"(kTile), "r"(target), "r"(stride) : "memory");
  }

  template <AmxTypes kTypes, int kC, int kA, int kB>
  FOVEAL_INLINE static void tile_multiply() {
    if constexpr (kTypes == AmxTypes::bfloat16) {  // NOLINT(bugprone-branch-clone): it does not read the assembly
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kC), "n"(kA), "n"(kB));
    } else if constexpr (kTypes == AmxTypes::signed_bytes) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kC), "n"(kA), "n"(kB));
    } else {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kC), "n"(kA), "n"(kB));
    }
  }
};

}  // namespace foveal::cpu
