// Copying a block of rows from an int8 or int4 cache into a tile of bfloat16.
//
// A piece is 16 bytes of codes. It lands at the start of the room that it needs, followed by its scale word, and the
// thread that copied it widens it there.
#pragma once

#include "backends/cuda/common/kernels/integer_pairs.cuh"
#include "backends/cuda/general/kernels/page_copy.cuh"

// Starts to copy BYTES, or to fill their room with zeros if they are not `present`.
template <int BYTES>
FV_INLINE void copy_or_clear(bool when, u32 to, const char* from, bool present) {
  if (BYTES == 16) return copy_bytes(when, to, from, present ? 16 : 0);
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], %4, %2;}" ::"r"(to),
      "l"(from), "r"(present ? BYTES : 0), "r"(int(when)), "n"(BYTES)
      : "memory");
}

// Every piece starts on ALIGNMENT bytes.
template <int COLUMNS, int FORMAT, int ALIGNMENT>
struct IntegerCopy {
  static constexpr int WIDTH = FORMAT == kInt4Rows ? 32 : 16, PIECES = COLUMNS / WIDTH;
  // The threads cover a patch of DOWN rows and ACROSS pieces at a time.
  static constexpr int ACROSS = PIECES % 8 == 0 ? 8 : PIECES > 2 ? 4 : PIECES, DOWN = THREADS / ACROSS;
  static_assert(COLUMNS % kGroupColumns == 0, "the plan");

  FV_INLINE static int own_row() { return threadIdx.x / ACROSS; }
  FV_INLINE static int own_piece() { return threadIdx.x % ACROSS; }
  FV_INLINE static u32 place_of(int down, int over) {
    return (own_row() + down) * PITCH<COLUMNS> + (own_piece() + over) * WIDTH * ELEMENT_SIZE;
  }
  FV_INLINE static bool exists(int down, int over) {
    return (down + DOWN <= BLOCK_N || own_row() + down < BLOCK_N) &&
           (over + ACROSS <= PIECES || own_piece() + over < PIECES);
  }

  // The tile begins at column `first` of rows that have `columns`. Zeros fill it past those, and where a row is
  // missing.
  FV_INLINE static void start(u32 to, const RowStarts& starts, u32 first, u32 columns) {
#pragma unroll
    for (int down = 0; down < BLOCK_N; down += DOWN) {
      const char* row = starts.of(own_row() + down, down, down + DOWN - 1);
#pragma unroll
      for (int over = 0; over < PIECES; over += ACROSS) {
        const u32 column = first + (own_piece() + over) * WIDTH, group = column / kGroupColumns;
        const bool present = row != nullptr && column < columns;
        const char* codes = row + codes_at(FORMAT, group) + column % kGroupColumns;
        const u32 place = to + place_of(down, over);
#pragma unroll
        for (int i = 0; i < 16; i += ALIGNMENT)
          copy_or_clear<ALIGNMENT>(exists(down, over), place + i, codes + i, present);
        copy_or_clear<4>(exists(down, over), place + 16, row + scale_at(FORMAT, columns / kGroupColumns, group),
                         present);
      }
    }
  }

  FV_INLINE static void widen_piece(u32 at) {
    const int4 stored = load_shared(at);
    const u32 scale = load_word(at + 16), codes[4] = {u32(stored.x), u32(stored.y), u32(stored.z), u32(stored.w)};
    const auto scales = scales_of_word<FORMAT>(scale, 0, 1);
    // With its middle bytes exchanged, a word gives pairs of neighbouring columns.
    const auto pair = [&](int column) {
      return int(scales.pair(__byte_perm(codes[column / 4 % 4], 0, 0x3120), column / 2 % 2, column));
    };
#pragma unroll
    for (int i = 0; i < WIDTH; i += PER_CHUNK)
      store_shared(at + i * ELEMENT_SIZE, {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
  }

  // Waits for the copies of every thread in the CTA.
  FV_INLINE static void finish(u32 to) {
    await_own_copies();
#pragma unroll
    for (int down = 0; down < BLOCK_N; down += DOWN) {
#pragma unroll
      for (int over = 0; over < PIECES; over += ACROSS) {
        if (exists(down, over)) widen_piece(to + place_of(down, over));
      }
    }
    __syncthreads();
  }
};
