// Warpgroup matrix products over tiles laid out as sm90/tma.cuh describes.
//
// ptxas keeps their operands out of a thread's first 24 registers. If they need more than the thread's limit less 28,
// it may serialise the products, which it reports as C7510 to C7519, and up to a third of the speed is lost.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

#if ELEMENT == 1
#define FV_TYPE "f16"
#else
#define FV_TYPE "bf16"
#endif
static_assert(ELEMENT == kBfloat16 || (ELEMENT == kFloat16 && kFloat16 == 1), "wgmma takes 16-bit elements");

// An operand in a tile of ROWS rows. Not TRANSPOSED, the product sums over the tile's columns (Q and K in Q K^T);
// TRANSPOSED, over its rows (V in P V).
template <int ROWS, bool TRANSPOSED = false>
struct Operand {
  static constexpr u32 PANEL = ROWS * 128;
  static constexpr u32 HIGH = 1024 >> 4 | 1u << 30;  // 1024 bytes between groups of 8 rows; 128-byte swizzle
  u32 low;                                           // the address, and the bytes between panels, both over 16

  FV_INLINE explicit Operand(u32 address_over_16) : low(address_over_16 + (PANEL >> 4 << 16)) {}
  // The descriptor of the k-th slice of 16 along the summed dimension.
  FV_INLINE u64 slice(int k) const {
    const u32 bytes = TRANSPOSED ? k * 16 * 128 : k / 4 * PANEL + k % 4 * 32;
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + (bytes >> 4)), "n"(HIGH));
    return descriptor;
  }
};

FV_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FV_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N>
FV_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
}

// Stops the compiler from moving uses of these registers across a wgmma fence or wait.
template <int N>
FV_INLINE void pin(float (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(r[i])::"memory");
}
template <int N>
FV_INLINE void pin(u32 (&r)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(r[i / 4][i % 4])::"memory");
}

// wgmma<..>(d, a, b, add) is d = a b + (add ? d : 0) for a 64 x 16 A, from a descriptor or from
// registers, and a 16 x N B. N is any multiple of 16 up to 256, chosen by the size of d.
// FV_ACCn lists the asm operand numbers of d; FV_WGMMA is given the numbers that follow them.
// clang-format off
#define FV_ACC16(f, first) first(0, 1, 2, 3, 4, 5, 6, 7)
#define FV_ACC32(f, first) FV_ACC16(f, first) f(8, 9, 10, 11, 12, 13, 14, 15)
#define FV_ACC48(f, first) FV_ACC32(f, first) f(16, 17, 18, 19, 20, 21, 22, 23)
#define FV_ACC64(f, first) FV_ACC48(f, first) f(24, 25, 26, 27, 28, 29, 30, 31)
#define FV_ACC80(f, first) FV_ACC64(f, first) f(32, 33, 34, 35, 36, 37, 38, 39)
#define FV_ACC96(f, first) FV_ACC80(f, first) f(40, 41, 42, 43, 44, 45, 46, 47)
#define FV_ACC112(f, first) FV_ACC96(f, first) f(48, 49, 50, 51, 52, 53, 54, 55)
#define FV_ACC128(f, first) FV_ACC112(f, first) f(56, 57, 58, 59, 60, 61, 62, 63)
#define FV_ACC144(f, first) FV_ACC128(f, first) f(64, 65, 66, 67, 68, 69, 70, 71)
#define FV_ACC160(f, first) FV_ACC144(f, first) f(72, 73, 74, 75, 76, 77, 78, 79)
#define FV_ACC176(f, first) FV_ACC160(f, first) f(80, 81, 82, 83, 84, 85, 86, 87)
#define FV_ACC192(f, first) FV_ACC176(f, first) f(88, 89, 90, 91, 92, 93, 94, 95)
#define FV_ACC208(f, first) FV_ACC192(f, first) f(96, 97, 98, 99, 100, 101, 102, 103)
#define FV_ACC224(f, first) FV_ACC208(f, first) f(104, 105, 106, 107, 108, 109, 110, 111)
#define FV_ACC240(f, first) FV_ACC224(f, first) f(112, 113, 114, 115, 116, 117, 118, 119)
#define FV_ACC256(f, first) FV_ACC240(f, first) f(120, 121, 122, 123, 124, 125, 126, 127)
#define FV_NAMES0(a, b, c, e, f, g, h, i) "%" #a ",%" #b ",%" #c ",%" #e ",%" #f ",%" #g ",%" #h ",%" #i
#define FV_NAMES(...) "," FV_NAMES0(__VA_ARGS__)
#define FV_BIND0(a, b, c, e, f, g, h, i) \
  "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e]), "+f"(d[f]), "+f"(d[g]), "+f"(d[h]), "+f"(d[i])
#define FV_BIND(...) , FV_BIND0(__VA_ARGS__)
#define FV_OPCODE(N, add)                                                                      \
  "{.reg .pred p; setp.ne.b32 p, %" #add ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." \
  FV_TYPE "." FV_TYPE " {" FV_ACC##N(FV_NAMES, FV_NAMES0) "}, "
#define FV_WGMMA(N, n0, n1, n2, n3, n4, n5, n6)                                                              \
  template <bool TA, bool TB> FV_INLINE void wgmma(float (&d)[N / 2], u64 a, u64 b, bool add) {              \
    asm volatile(FV_OPCODE(N, n0) "%" #n1 ", %" #n2 ", p, 1, 1, %" #n3 ", %" #n4 ";}"                        \
                 : FV_ACC##N(FV_BIND, FV_BIND0) : "r"((int)add), "l"(a), "l"(b), "n"((int)TA), "n"((int)TB)); \
  }                                                                                                          \
  template <bool TB> FV_INLINE void wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool add) {           \
    asm volatile(FV_OPCODE(N, n0) "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", p, 1, 1, %" #n6 ";}"  \
                 : FV_ACC##N(FV_BIND, FV_BIND0)                                                              \
                 : "r"((int)add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TB));         \
  }
FV_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FV_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FV_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FV_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FV_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FV_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FV_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FV_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FV_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FV_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FV_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FV_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FV_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
FV_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FV_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
FV_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Adds to each of 64 columns the sum of its row of eight bfloat16 numbers, whatever the ELEMENT. Runs of eight such
// rows lie STRIDE bytes apart. A slice has 16 numbers, so B reads each row twice, and A is all halves.
struct ColumnAdder {
  u32 halves[4];

  // For a grid of one layer, where these terms are 0. If ptxas knew that, it would set the halves anew in every step.
  FV_INLINE void start() {
#pragma unroll
    for (int i = 0; i < 4; ++i) halves[i] = 0x3f003f00 + (threadIdx.x >> (10 + i)) + gridDim.z - 1;
    pin(reinterpret_cast<u32(&)[1][4]>(halves));
  }

  template <int STRIDE, int N>
  FV_INLINE void issue(float (&d)[N], u32 address_over_16) const {
    static_assert(N == 32, "64 columns");
    asm volatile("{.reg .b64 b; mov.b64 b, {%36, %37}; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FV_ACC64(
                     FV_NAMES, FV_NAMES0) "}, {%32, %33, %34, %35}, b, 1, 1, 1, 0;}"
                 : FV_ACC64(FV_BIND, FV_BIND0)
                 : "r"(halves[0]), "r"(halves[1]), "r"(halves[2]), "r"(halves[3]), "r"(address_over_16),
                   "n"(STRIDE >> 4));
  }
};

// Issues d (+)= A B over SLICES slices of 16. They make one commit group, or the start of one unless COMMITS.
template <int SLICES, bool COMMITS = true, int R, int AR, bool TA, int BR, bool TB>
FV_INLINE void gemm(float (&d)[R], Operand<AR, TA> a, Operand<BR, TB> b, bool add) {
#pragma unroll
  for (int k = 0; k < SLICES; ++k) wgmma<TA, TB>(d, a.slice(k), b.slice(k), add || k > 0);
  if (COMMITS) wgmma_commit();
}
template <int SLICES, int R, int BR, bool TB>
FV_INLINE void gemm(float (&d)[R], const u32 (&a)[SLICES][4], Operand<BR, TB> b, bool add) {
#pragma unroll
  for (int k = 0; k < SLICES; ++k) wgmma<TB>(d, a[k], b.slice(k), add || k > 0);
  wgmma_commit();
}
