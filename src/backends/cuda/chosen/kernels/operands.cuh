// The tiles of the backward pass over chosen keys, and the products whose left operand is P or dS.
//
// Macros, beside those of backward/work_tile.cuh and general/kernels/tiles.cuh:
//   DIM, DIM_V      head sizes, rounded up to multiples of kSumColumns
//   STEP_KEYS       the keys that the CTA has at a time. BLOCK_N are those whose scores one warp computes.
//   VALUES_IN_KEYS  v is a view of the first columns of k, and no padding tells their tiles apart
//   OWN_IN_SHARED   keep q and dO in shared memory. If not, which only float32 needs, they are read where they lie.
#pragma once

#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/general/kernels/products.cuh"

constexpr int WEIGHT_PITCH = PITCH<STEP_KEYS>, VALUE_PITCH = VALUES_IN_KEYS ? PITCH<DIM> : PITCH<DIM_V>;

// Offsets in shared memory. It starts with the addresses of the own rows, of q and then of dO, or null for zeros.
constexpr int Q_AT = 2 * OWN_ROWS * sizeof(char*), DO_AT = Q_AT + OWN_IN_SHARED * OWN_ROWS * PITCH<DIM>;
constexpr int K_AT = DO_AT + OWN_IN_SHARED * OWN_ROWS * PITCH<DIM_V>;
constexpr int V_AT = K_AT + !VALUES_IN_KEYS * STEP_KEYS * PITCH<DIM>;
constexpr int P_AT = V_AT + STEP_KEYS * VALUE_PITCH, DS_AT = P_AT + OWN_ROWS * WEIGHT_PITCH;
static_assert(DS_AT + OWN_ROWS * WEIGHT_PITCH == SHARED_BYTES && (OWN_IN_SHARED || ELEMENT == kFloat32), "the plan");

// Eight neighbouring lanes copy a row, of zeros if `from` is null.
constexpr int ROWS_AT_ONCE = THREADS / 8;

template <int COLUMNS>
FV_INLINE void copy_row(bool when, u32 to, const char* from, const Array& array, int columns) {
  const i64 stride = ALIGNED ? 1 : array.column_stride;
  constexpr int CHUNKS = COLUMNS / PER_CHUNK, UNROLL = ALIGNED ? CHUNKS : 1;
#pragma unroll UNROLL
  for (int step = 0; step < CHUNKS; step += 8) {
    const int chunk = step + threadIdx.x % 8, column = chunk * PER_CHUNK;
    const int count =
        (step + 8) * PER_CHUNK <= COLUMNS - kSumColumns ? PER_CHUNK : max(min(columns - column, PER_CHUNK), 0);
    copy_chunk(when && (step + 8 <= CHUNKS || chunk < CHUNKS), to + 16 * chunk, from + column * stride * ELEMENT_SIZE,
               stride, from ? count : 0);
  }
}

struct SharedTile {
  u32 at;
  int pitch;

  FV_INLINE u32 word(int row, int column) const { return load_word(at + row * pitch + 4 * column); }
};

// Own rows of float32, where they lie.
struct GlobalTile {
  const char* const* starts;
  i64 column_stride;
  int columns;

  FV_INLINE u32 word(int row, int column) const {
    return starts[row] && column < columns ? load_bits<kFloat32>(starts[row] + 4 * column * column_stride) : 0;
  }
  // As the left operand of mma_ABt; see SharedRows.
  FV_INLINE void get(u32 (&a)[4], int /*row_tile*/, int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = word(threadIdx.x % 32 / 4 + i % 2 * 8, 8 * slice + i / 2 * 4 + threadIdx.x % 4);
  }
};

// sums += W B over DEPTH rows of B, for M row tiles of W from `row` on, and 2 N columns of B from `column` on. W is the
// tile of weights at `weights`, or its transpose. If those columns may pass B's, END is their number.
template <int DEPTH, bool TRANSPOSED, int END = 0, int M, int N, class Right>
FV_INLINE void add_product(float (&sums)[M][N], u32 weights, int row, const Right& right, int column) {
  const auto clamped = [](int first, int count) { return END > 0 ? min(first, END - count) : first; };
  const int lane = threadIdx.x % 32;
  if constexpr (ELEMENT == kFloat32) {
    const SharedTile left = {weights, WEIGHT_PITCH};
#pragma unroll 1
    for (int k = lane % 4; k < DEPTH; k += 8) {
      Tf32Parts<4> a[M];
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const auto at = [&](int down, int along) {
          const int own = row + 16 * m + lane / 4 + down;
          return TRANSPOSED ? left.word(k + along, own) : left.word(own, k + along);
        };
        a[m] = Tf32Parts<4>({at(0, 0), at(8, 0), at(0, 4), at(8, 4)});
      }
#pragma unroll
      for (int n = 0; n < N / 4; ++n) {
        const int own = clamped(column + 8 * n, 8) + lane / 4;
        const Tf32Parts<2> b({right.word(k, own), right.word(k + 4, own)});
#pragma unroll
        for (int m = 0; m < M; ++m) {
          float chain[4] = {};
          mma(chain, a[m].low, b.high);
          mma(chain, a[m].high, b.low);
          mma(chain, a[m].high, b.high);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[m][4 * n + i] += chain[i];
        }
      }
    }
  } else {
    weights += TRANSPOSED ? (lane % 8 + lane / 16 * 8) * WEIGHT_PITCH + 2 * row + lane / 8 % 2 * 16
                          : (row + lane % 16) * WEIGHT_PITCH + lane / 16 * 16;
    const u32 block = right.at + lane % 16 * right.pitch + lane / 16 * 16;
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      u32 a[M][4];
#pragma unroll
      for (int m = 0; m < M; ++m) {
        if (TRANSPOSED) load_transposed(a[m], weights + k * WEIGHT_PITCH + 32 * m);
        if (!TRANSPOSED) load_fragment(a[m], weights + 16 * m * WEIGHT_PITCH + 2 * k);
      }
#pragma unroll
      for (int n = 0; n < N / 8; ++n) {
        u32 b[4];
        load_transposed(b, block + k * right.pitch + 2 * clamped(column + 16 * n, 16));
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) mma(sums[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b + i % 2 * 2);
      }
    }
  }
}
