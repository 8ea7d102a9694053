// What the backward pass knows of each query. A key's probability is 2^(log2(e) * (score - ROW_MAX) + SHIFT), and
// MINUS_DELTA is FlashAttention's -D: the log-sum-exp's gradient less dO . O.
//
// Where one multiply-add is accurate enough (see online_softmax.cuh), SHIFT covers the whole log-sum-exp and ROW_MAX is
// 0. A query that sees nothing has a SHIFT of -inf.
#pragma once

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/prelude.cuh"

enum Field { SHIFT, MINUS_DELTA, ROW_MAX };

constexpr int ROW_TILE_BYTES = 4 * kRowTileFloats;

// Puts side by side the four queries that a thread has of 16 columns of an accumulator.
FV_INLINE int place_in_row_tile(int row) { return (row & 6) * 2 + (row & 8) / 4 + (row & 1); }

FV_INLINE float* statistics_at(const RowTiles& row_tiles, u32 row_tile) {
  return row_tiles.statistics + u64(row_tile) * kRowTileFloats;
}

// What the forward pass left of a query, and the gradient of its log-sum-exp. By default it sees nothing.
struct SavedRow {
  float row_max = -infinity(), log_sum = 0, grad_lse = 0;

  FV_INLINE static SavedRow at(const Array& saved, const Array& grad_lse, u32 batch, u32 row, u32 head) {
    const float* from = float_at(saved, batch, row, head);
    return {from[0], from[saved.column_stride], grad_lse.data ? *float_at(grad_lse, batch, row, head) : 0};
  }
  FV_INLINE bool sees_nothing() const { return row_max == -infinity() && log_sum == log_sum; }

  // `dot` is dO . O.
  FV_INLINE float field(int which, float dot) const {
    if (sees_nothing()) return which == SHIFT ? -infinity() : 0;
    const bool small = ELEMENT != kFloat32 && fabsf(row_max * LOG2_E) < 0x1p12f;
    return which == SHIFT         ? (small ? row_max + log_sum : log_sum) * -LOG2_E
           : which == MINUS_DELTA ? grad_lse - dot
           : small                ? 0
                                  : row_max;
  }
};

// One field, for the N accumulator elements of a thread whose columns are queries.
template <int N>
struct ByColumn {
  float values[N / 2];

  // `read(k)` gives this thread's four values in row tile k.
  template <class Read>
  FV_INLINE static ByColumn from(Read read) {
    ByColumn field;
#pragma unroll
    for (int k = 0; k < N / 8; ++k) unpack_floats(field.values + 4 * k, read(k));
    return field;
  }
  FV_INLINE float operator[](int i) const { return values[i / 4 * 2 + i % 2]; }
};

// Likewise, if its rows are.
struct ByRow {
  float values[2];

  FV_INLINE float operator[](int i) const { return values[row_of(i)]; }
};

// There are two sources of statistics. Each gives a whole field, says whether any query in the warp's block has a
// ROW_MAX, and gives a field for the k-th 16 columns alone, where there are no registers for all of it.

// A row tile of the warp's own queries.
struct OwnStatistics {
  ByRow fields[3];

  FV_INLINE void load(const RowTiles& row_tiles, u32 row_tile, bool present) {
    const float* from = statistics_at(row_tiles, present ? row_tile : row_tiles.idle);
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      fields[i / 2].values[i % 2] = from[i / 2 * kMmaRows + place_in_row_tile(threadIdx.x % 32 / 4 + i % 2 * 8)];
    }
  }
  FV_INLINE ByRow get(Field field) const { return fields[field]; }
  FV_INLINE ByRow part(Field field, int) const { return fields[field]; }
  FV_INLINE bool has_row_max() const {
    return any_lane(fields[ROW_MAX].values[0] != 0 || fields[ROW_MAX].values[1] != 0);
  }
};

// A block of streamed queries. `read(row_tile, byte)` gives 16 bytes of one of its row tiles.
template <int N, class Read>
struct BlockStatistics {
  Read read;

  FV_INLINE static int offset(Field field) { return field * kMmaRows * 4 + threadIdx.x % 4 * 16; }
  FV_INLINE ByColumn<N> get(Field field) const {
    return ByColumn<N>::from([&](int k) { return read(k, offset(field)); });
  }
  FV_INLINE ByColumn<8> part(Field field, int k) const {
    return ByColumn<8>::from([&](int) { return read(k, offset(field)); });
  }
  FV_INLINE bool has_row_max() const {
    static_assert(N / 8 <= kIdleRowTiles, "a warp reads the tops of 8 strips at once");
    const int4 words = read(threadIdx.x % 32 / 4 % (N / 8), offset(ROW_MAX));
    return any_lane(words.x | words.y | words.z | words.w);
  }
};

template <int N, class Read>
FV_INLINE BlockStatistics<N, Read> block_statistics(Read read) {
  return {read};
}
