// The two kinds of product in attention, on mma.sync, for a warp that holds ROW_TILES row tiles of 16 rows.
//
// A slice is 32 bytes of the summed dimension: 16 elements of a 16-bit type, or 8 floats. float32 is 3xTF32: a float is
// split into two TF32 parts, and three products of the parts recover its accuracy. Tensor cores truncate their sums, so
// float32 keeps each chain of MMAs short and adds the chains up in ordinary arithmetic.
#pragma once

#include "backends/cuda/common/kernels/mma.cuh"
#include "backends/cuda/common/kernels/presets.cuh"
#include "backends/cuda/common/kernels/sm80/tiles.cuh"

template <int COLUMNS>
constexpr int SLICES = COLUMNS* ELEMENT_SIZE / 32;

using Scores = Accumulator<BLOCK_N>[ROW_TILES];

FV_INLINE void load_transposed(u32 (&r)[4], u32 at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(at)
               : "memory");
}

// The tensor cores ignore a float's last 13 bits, so a float serves as its own high part. Rounding that part instead
// halves the error, for one more instruction.
template <int N, bool ROUNDED = false>
struct Tf32Parts {
  u32 high[N], low[N];

  Tf32Parts() = default;
  FV_INLINE explicit Tf32Parts(const u32 (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      high[i] = x[i] + (ROUNDED ? 0x1000 : 0);
      low[i] = __float_as_uint(__uint_as_float(x[i]) - __uint_as_float(high[i] & 0xffffe000u));
    }
  }
};

// A warp's rows of a tile in shared memory: HELD in registers, or read again for each block.
template <int COUNT, int ROW_BYTES, bool HELD = false>
struct SharedRows {
  u32 at;
  u32 held[ROW_TILES][COUNT][4];

  FV_INLINE void read(u32 (&a)[4], int row_tile, int slice) const {
    load_fragment(a, at + row_tile * 16 * ROW_BYTES + slice * 32);
  }
  // `rows` is where the warp's first row lies.
  FV_INLINE void start(u32 rows) {
    const int lane = threadIdx.x % 32;
    at = rows + lane % 16 * ROW_BYTES + lane / 16 * 16;
    if (HELD) {
#pragma unroll
      for (int i = 0; i < ROW_TILES * COUNT; ++i)
        read(held[i % ROW_TILES][i / ROW_TILES], i % ROW_TILES, i / ROW_TILES);
    }
  }
  FV_INLINE void get(u32 (&a)[4], int row_tile, int slice) const {
    if (HELD) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = held[row_tile][slice][i];
    } else {
      read(a, row_tile, slice);
    }
  }
};

// s += A B^T over the slices from `first` on. In float32 the products of a high and a low part go to `small`.
template <int COUNT, int ROW_BYTES, bool MIRRORED, class Rows>
FV_INLINE void add_slices(Scores& s, Scores& small, const Rows& rows, u32 block, int first) {
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    u32 a[ROW_TILES][4];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) rows.get(a[m], m, first + k);
#pragma unroll
    for (int n = 0; n < BLOCK_N / 16; ++n) {
      u32 b[4];
      load_fragment(b, block + n * 16 * ROW_BYTES + (first + k) * 32);
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i) {
        const int m = i / 2, to = 8 * n + i % 2 * 4, from = i % 2 * 2;
        if (ELEMENT == kFloat32) {
          // A small cap magnifies a score's error.
          const Tf32Parts<4, PRESETS_HAVE_SLOPE> left(a[m]), right(b);
          mma(small[m] + to, MIRRORED ? left.high : left.low, (MIRRORED ? right.low : right.high) + from);
          mma(s[m] + to, left.high, right.high + from);
          mma(small[m] + to, MIRRORED ? left.low : left.high, (MIRRORED ? right.high : right.low) + from);
        } else {
          mma(s[m] + to, a[m], b + from);
        }
      }
    }
  }
}

FV_INLINE void add_to(Scores& s, const Scores& more) {
#pragma unroll
  for (int i = 0; i < ROW_TILES * BLOCK_N / 2; ++i)
    s[i % ROW_TILES][i / ROW_TILES] += more[i % ROW_TILES][i / ROW_TILES];
}

template <int COUNT, int ROW_BYTES, bool MIRRORED, class Rows>
FV_INLINE void add_in_chains(Scores& s, const Rows& rows, u32 block) {
  constexpr int CHAIN = COUNT <= 12 ? COUNT : 8, REST = COUNT % CHAIN;
  Scores small = {};
#pragma unroll 1
  for (int first = 0; first < COUNT - REST; first += CHAIN) {
    Scores chain = {};
    add_slices<CHAIN, ROW_BYTES, MIRRORED>(chain, small, rows, block, first);
    add_to(s, chain);
  }
  if constexpr (REST > 0) add_slices<REST, ROW_BYTES, MIRRORED>(small, small, rows, block, COUNT - REST);
  add_to(s, small);
}

// s = A B^T over COUNT slices, as in Q K^T, for the warp's rows and the tile at `block`. MIRRORED gives K Q^T the same
// bits.
template <int COUNT, int ROW_BYTES, bool MIRRORED = false, class Rows>
FV_INLINE void mma_ABt(Scores& s, const Rows& rows, u32 block) {
  const int lane = threadIdx.x % 32;
  block += (lane % 8 + lane / 16 * 8) * ROW_BYTES + lane / 8 % 2 * 16;
  // The compiler drops an addition to -0, but not one to 0.
#pragma unroll
  for (int i = 0; i < ROW_TILES * BLOCK_N / 2; ++i)
    s[i % ROW_TILES][i / ROW_TILES] = ELEMENT == kFloat32 ? -0.0f : 0.0f;
  if (ELEMENT == kFloat32) {
    add_in_chains<COUNT, ROW_BYTES, MIRRORED>(s, rows, block);
  } else {
    add_slices<COUNT, ROW_BYTES, false>(s, s, rows, block, 0);
  }
}

// o += A B in 16-bit, as in P V, for the tile at `block`. BY_COLUMN, each of its 8x8 matrices lies transposed.
template <int ROW_BYTES, bool BY_COLUMN = false, int M>
FV_INLINE void mma_AB(float (&o)[ROW_TILES][M], const OperandA<BLOCK_N> (&probs)[ROW_TILES], u32 block) {
  const int lane = threadIdx.x % 32;
  block += lane % 16 * ROW_BYTES + lane / 16 * 16;
#pragma unroll
  for (int k = 0; k < BLOCK_N / 16; ++k) {
#pragma unroll
    for (int n = 0; n < M / 8; ++n) {
      u32 b[4];
      (BY_COLUMN ? load_fragment : load_transposed)(b, block + k * 16 * ROW_BYTES + n * 32);
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i) mma(o[i / 2] + 8 * n + i % 2 * 4, probs[i / 2][k], b + i % 2 * 2);
    }
  }
}

// o += A B in float32. A thread holds columns 2t and 2t + 1 of each 8, where an A operand would have t and t + 4. The
// sum does not mind the order, so the tile's rows are read in the same one.
template <int ROW_BYTES, int M>
FV_INLINE void mma_AB(float (&o)[ROW_TILES][M], const Scores& weights, u32 block) {
  block += first_column() * ROW_BYTES + threadIdx.x % 32 / 4 * 4;
  Tf32Parts<4> left[ROW_TILES][BLOCK_N / 8];
#pragma unroll
  for (int i = 0; i < ROW_TILES * BLOCK_N / 8; ++i) {
    const float* probs = weights[i % ROW_TILES] + i / ROW_TILES * 4;
    left[i % ROW_TILES][i / ROW_TILES] = Tf32Parts<4>(
        {__float_as_uint(probs[0]), __float_as_uint(probs[2]), __float_as_uint(probs[1]), __float_as_uint(probs[3])});
  }
#pragma unroll
  for (int n = 0; n < M / 4; ++n) {
    // The small products come first, while the sum is too small to cut them off.
    float chain[ROW_TILES][4] = {};
    Tf32Parts<2> right[BLOCK_N / 8];
#pragma unroll
    for (int k = 0; k < BLOCK_N / 8; ++k) {
      const u32 at = block + k * 8 * ROW_BYTES + n * 32;
      right[k] = Tf32Parts<2>({load_word(at), load_word(at + ROW_BYTES)});
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        mma(chain[m], left[m][k].low, right[k].high);
        mma(chain[m], left[m][k].high, right[k].low);
      }
    }
#pragma unroll
    for (int i = 0; i < ROW_TILES * BLOCK_N / 8; ++i)
      mma(chain[i % ROW_TILES], left[i % ROW_TILES][i / ROW_TILES].high, right[i / ROW_TILES].high);
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; ++i) o[i / 4][4 * n + i % 4] += chain[i / 4][i % 4];
  }
}
