// Warpgroup matrix products of bytes: a 64 x 32 A by a 32 x N B. Neither operand can be transposed.
#pragma once

#include "backends/cuda/common/kernels/sm90/wgmma.cuh"

// An operand in a ByteTile; see eight_bit/blocks.cuh.
template <class Tile>
struct ByteOperand {
  // The bytes between groups of 8 rows, and the swizzle
  static constexpr u32 HIGH = 8 * Tile::WIDTH >> 4 | (Tile::WIDTH == 128 ? 1u : 2u) << 30;
  u32 low;

  // The tile at `address + index * STRIDE`. As one multiply-add, that stays in a uniform register.
  template <u32 STRIDE>
  FV_INLINE static ByteOperand at(u32 address, u32 index) {
    u32 low = (address >> 4) + (1 << 16);
    asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(low) : "r"(index), "n"(STRIDE >> 4));
    return {low};
  }
  // The descriptor of the k-th slice of 32 columns.
  FV_INLINE u64 slice(int k) const {
    const u32 bytes = 32 * k / Tile::WIDTH * Tile::PANEL + 32 * k % Tile::WIDTH;
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + (bytes >> 4)), "n"(HIGH));
    return descriptor;
  }
};

template <int N>
FV_INLINE void pin(int (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(r[i])::"memory");
}

// IntegerMma<N>: `set` is d = a b in uint8, and `add` is d += a b in int8, with A from a descriptor or from registers.
// E4m3Mma<N>: d = a b and d += a b, with A from registers. Those that set d do not keep its old registers alive.
template <int N>
struct IntegerMma;
template <int N>
struct E4m3Mma;

// clang-format off
#define FV_EIGHT(use, a, b, c, e, f, g, h, i) \
  use(d[a]), use(d[b]), use(d[c]), use(d[e]), use(d[f]), use(d[g]), use(d[h]), use(d[i])
#define FV_SET_INT0(...) FV_EIGHT("=r", __VA_ARGS__)
#define FV_SET_INT(...) , FV_SET_INT0(__VA_ARGS__)
#define FV_ADD_INT0(...) FV_EIGHT("+r", __VA_ARGS__)
#define FV_ADD_INT(...) , FV_ADD_INT0(__VA_ARGS__)
#define FV_SET_FLOAT0(...) FV_EIGHT("=f", __VA_ARGS__)
#define FV_SET_FLOAT(...) , FV_SET_FLOAT0(__VA_ARGS__)
#define FV_BYTE_OPCODE(N, types) "wgmma.mma_async.sync.aligned.m64n" #N "k32." types " {"
#define FV_FRAGMENT(n0, n1, n2, n3, n4) "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4
#define FV_FRAGMENT_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)

#define FV_INTEGER_MMA(N, n0, n1, n2, n3, n4)                                                                    \
  template <> struct IntegerMma<N> {                                                                             \
    FV_INLINE static void set(int* d, u64 a, u64 b) {                                                            \
      asm volatile(FV_BYTE_OPCODE(N, "s32.u8.u8") FV_ACC##N(FV_NAMES, FV_NAMES0) "}, %" #n0 ", %" #n1 ", 0;"     \
                   : FV_ACC##N(FV_SET_INT, FV_SET_INT0) : "l"(a), "l"(b));                                       \
    }                                                                                                            \
    FV_INLINE static void add(int* d, u64 a, u64 b) {                                                            \
      asm volatile(FV_BYTE_OPCODE(N, "s32.s8.s8") FV_ACC##N(FV_NAMES, FV_NAMES0) "}, %" #n0 ", %" #n1 ", 1;"     \
                   : FV_ACC##N(FV_ADD_INT, FV_ADD_INT0) : "l"(a), "l"(b));                                       \
    }                                                                                                            \
    FV_INLINE static void add(int* d, const u32 (&a)[4], u64 b) {                                                \
      asm volatile(FV_BYTE_OPCODE(N, "s32.s8.s8") FV_ACC##N(FV_NAMES, FV_NAMES0) "}, "                           \
                   FV_FRAGMENT(n0, n1, n2, n3, n4) ", 1;" : FV_ACC##N(FV_ADD_INT, FV_ADD_INT0) : FV_FRAGMENT_INPUTS); \
    }                                                                                                            \
  };
FV_INTEGER_MMA(64, 32, 33, 34, 35, 36)
FV_INTEGER_MMA(112, 56, 57, 58, 59, 60)
FV_INTEGER_MMA(128, 64, 65, 66, 67, 68)
FV_INTEGER_MMA(144, 72, 73, 74, 75, 76)
FV_INTEGER_MMA(192, 96, 97, 98, 99, 100)

// N is WHOLE, or 8 more. Then `tail` is FV_TAIL, and t0 to t3 number the last four registers.
#define FV_NO_TAIL(...)
#define FV_TAIL(...) __VA_ARGS__
#define FV_E4M3_PRODUCT(name, N, WHOLE, tail, t0, t1, t2, t3, operands, adds, use, bind, bind0)                  \
  FV_INLINE static void name(float* d, const u32 (&a)[4], u64 b) {                                               \
    asm volatile(FV_BYTE_OPCODE(N, "f32.e4m3.e4m3") FV_ACC##WHOLE(FV_NAMES, FV_NAMES0)                           \
                 tail(",%" #t0 ",%" #t1 ",%" #t2 ",%" #t3) "}, " operands ", " adds ", 1, 1;"                    \
                 : FV_ACC##WHOLE(bind, bind0) tail(, use(d[t0]), use(d[t1]), use(d[t2]), use(d[t3]))             \
                 : FV_FRAGMENT_INPUTS);                                                                          \
  }
#define FV_E4M3_MMA(N, ...)                                                                                      \
  template <> struct E4m3Mma<N> {                                                                                \
    FV_E4M3_PRODUCT(set, N, __VA_ARGS__, "0", "=f", FV_SET_FLOAT, FV_SET_FLOAT0)                                 \
    FV_E4M3_PRODUCT(add, N, __VA_ARGS__, "1", "+f", FV_BIND, FV_BIND0)                                           \
  };
FV_E4M3_MMA(72, 64, FV_TAIL, 32, 33, 34, 35, FV_FRAGMENT(36, 37, 38, 39, 40))
FV_E4M3_MMA(128, 128, FV_NO_TAIL, 0, 0, 0, 0, FV_FRAGMENT(64, 65, 66, 67, 68))
FV_E4M3_MMA(136, 128, FV_TAIL, 64, 65, 66, 67, FV_FRAGMENT(68, 69, 70, 71, 72))
// clang-format on
