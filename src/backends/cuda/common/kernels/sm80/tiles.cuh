// Tiles in shared memory for mma.sync, and the copies that fill them.
//
// Macros:
//   PADDED  whether a tile may have more columns than its tensor; 1 if absent
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

#ifndef PADDED
#define PADDED 1
#endif

constexpr int THREADS = 32 * WARPS;
constexpr int ELEMENT_SIZE = size_of(ELEMENT);
constexpr int PER_CHUNK = 16 / ELEMENT_SIZE;  // elements in the 16 bytes that move as one

// Rows lie an odd number of chunks apart, so that any 8 of them in a run start in different banks.
template <int COLUMNS>
constexpr int PITCH = COLUMNS* ELEMENT_SIZE + 16;

// Starts to copy the first `bytes` of 16, and zeroes the rest. The condition stays inside the asm: after a branch on
// the thread, the compiler no longer trusts a warp to keep together.
FV_INLINE void copy_bytes(bool when, u32 to, const char* from, int bytes) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;}" ::"r"(to),
      "l"(from), "r"(bytes), "r"(int(when))
      : "memory");
}

FV_INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies the first `count` elements of a chunk, which may be none or all, and zeroes the rest.
FV_INLINE void copy_chunk(bool when, u32 to, const char* from, i64 column_stride, int count) {
  if (ALIGNED) {
    copy_bytes(when, to, from, count * ELEMENT_SIZE);
  } else if (when) {
    int words[4] = {};
#pragma unroll
    for (int i = 0; i < PER_CHUNK; ++i, from += column_stride * ELEMENT_SIZE) {
      if (i < count) words[i * ELEMENT_SIZE / 4] |= load_bits<ELEMENT>(from) << (i * ELEMENT_SIZE % 4 * 8);
    }
    store_shared(to, {words[0], words[1], words[2], words[3]});
  }
}

// Waits for the copies of every thread in the CTA.
FV_INLINE void await_copies() {
  if (ALIGNED) await_own_copies();
  __syncthreads();
}

// Each thread keeps to the same chunks of every row that it copies, so that it only has to step from row to row. Where
// eight threads can share a row evenly, each has few rows, and its other addresses are constant offsets.
template <int ROWS, int COLUMNS>
struct TileCopy {
  static constexpr int PER_ROW = COLUMNS / PER_CHUNK;
  static constexpr int ACROSS = PER_ROW % 8 == 0 && THREADS / 8 <= ROWS ? 8 : PER_ROW < THREADS ? PER_ROW : THREADS;
  static constexpr int DOWN = THREADS / ACROSS;
  static constexpr int PASSES = ceil_div(ROWS, DOWN);
  static constexpr int UNROLL = ALIGNED || PASSES < 4 ? PASSES : 4;

  FV_INLINE static int first_row() { return threadIdx.x / ACROSS; }

  // `row_at(pass)` is the address of row first_row() + pass * DOWN, asked for in order. Zeros fill the tile past `rows`
  // and `columns`. FULL promises that no row is missing. Nothing is done unless `when`, which costs no branch.
  template <bool FULL, class RowAt>
  FV_INLINE static void run(u32 to, int rows, int columns, i64 column_stride, RowAt row_at, bool when = true) {
    const i64 chunk_stride = ALIGNED ? 16 : 16 * column_stride;
    if (!PADDED) columns = COLUMNS;
    const int first_chunk = threadIdx.x % ACROSS;
    to += first_row() * PITCH<COLUMNS> + first_chunk * 16;
#pragma unroll UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      const int height = min(DOWN, ROWS - pass * DOWN);
      const bool has_row = height * ACROSS == THREADS || first_row() < height;
      const bool present = FULL || first_row() < rows - pass * DOWN;
      const char* from = row_at(pass) + first_chunk * chunk_stride;
      asm("" : "+l"(from));  // keeps the compiler from working out each address anew
#pragma unroll
      for (int step = 0; step < PER_ROW; step += ACROSS) {
        const bool has_chunk = step + ACROSS <= PER_ROW || first_chunk + step < PER_ROW;
        const int column = (first_chunk + step) * PER_CHUNK, count = max(min(columns - column, PER_CHUNK), 0);
        copy_chunk(when && has_row && has_chunk, to + pass * DOWN * PITCH<COLUMNS> + step * 16,
                   from + step * chunk_stride, column_stride, present ? count : 0);
      }
    }
  }

  // Copies the rows of `array` from `first` up to `end`, where row 0 lies at `origin`.
  template <bool FULL>
  FV_INLINE static void run(u32 to, const Array& array, const char* origin, int first, int end, int columns,
                            bool when = true) {
    const i64 step = array.row_stride * ELEMENT_SIZE;
    const char* from = origin + u32(first + first_row()) * step;
    const auto row_at = [&](int pass) { return pass == 0 ? from : from += DOWN * step; };
    run<FULL>(to, end - first, columns, array.column_stride, row_at, when);
  }
};
