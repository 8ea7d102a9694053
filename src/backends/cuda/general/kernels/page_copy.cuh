// Copying a block of rows from a paged cache into a tile, given where each row starts.
//
// Rows move in vectors of 16 stored bytes, straight to shared memory. An fp8 vector lands at the start of the room that
// it needs, and the thread that copied it widens it there.
#pragma once

#include "backends/cuda/common/kernels/sm80/tiles.cuh"
#include "backends/cuda/common/kernels/stored.cuh"

constexpr int SPREAD = PER_VECTOR / PER_CHUNK;

// Stores the chunk that the codes from `codes` on stand for.
FV_INLINE void store_widened(u32 to, const u32* codes) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < PER_CHUNK / 2; ++i) {
    if (ELEMENT == kFloat32) {
      const u32 halves = fp8_to_halves(codes[i / 2], i % 2);
      words[2 * i] = __float_as_uint(widen<kFloat16>(halves));
      words[2 * i + 1] = __float_as_uint(widen<kFloat16>(halves >> 16));
    } else {
      words[i] = fp8_to_elements(codes[i / 2], i % 2);
    }
  }
  store_shared(to, {int(words[0]), int(words[1]), int(words[2]), int(words[3])});
}

// Where the rows of a block start, or null for those that are missing. Lane l of every warp has rows l, l + 32 and so
// on.
struct RowStarts {
  static constexpr int HELD = ceil_div(BLOCK_N, 32);
  const char* held[HELD];

  // The warp's rows all lie from `least` to `most`.
  FV_INLINE const char* of(int row, int least, int most) const {
    u64 start = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (i < least / 32 || i > most / 32) continue;
      const u64 candidate = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(held[i]), row);
      if (i == least / 32 || i == row / 32) start = candidate;
    }
    return reinterpret_cast<const char*>(start);
  }
};

// ORDER is one of those in params.h. If GROUP is not 0, the columns come in groups of so many.
//
// The threads cover a patch of DOWN rows and OVER columns at a time, in which neighbours take neighbours in the cache.
// All else about a vector then differs by constants from the first, and takes no registers.
template <int COLUMNS, int ORDER, int GROUP>
struct PageCopy {
  static constexpr int SIZE = ORDER == kByElement ? PER_CHUNK : PER_VECTOR;
  static constexpr bool ALONG_ROWS = ORDER == kByRow || ORDER == kByElement;
  // The size of a vector, in rows and in columns.
  static constexpr int HEIGHT = ORDER == kByColumn ? SIZE : 1, WIDTH = SIZE / HEIGHT;
  // A run of neighbours is up to 128 bytes of a row, or else has 16 keys, the usual page.
  static constexpr int RUN = !ALONG_ROWS ? 16 / HEIGHT : COLUMNS > 4 * SIZE ? 8 : COLUMNS > 2 * SIZE ? 4 : 2;
  static constexpr int DOWN = ALONG_ROWS ? THREADS / RUN : 16, OVER = (ALONG_ROWS ? RUN : THREADS / RUN) * WIDTH;
  static constexpr int ROW_STEPS = ceil_div(BLOCK_N, DOWN), COLUMN_STEPS = ceil_div(COLUMNS, OVER);
  static constexpr int UNROLL = ORDER == kByElement ? 1 : ROW_STEPS * COLUMN_STEPS;
  // Columns below this exist for every head size that rounds up to COLUMNS, and need no bounds check. A wide head's
  // last chunk lacks the padding of all the chunks.
  static constexpr int SURE = COLUMNS - (COLUMNS > 128 ? 64 : 16);
  static_assert(COLUMNS % WIDTH == 0 && (ORDER != kByColumn || ELEMENT_SIZE == 2), "the plan");

  struct Vector {
    int row, column;
  };

  FV_INLINE static Vector first_vector() {
    const int within = threadIdx.x % RUN, run = threadIdx.x / RUN;
    return ALONG_ROWS ? Vector{run, within * WIDTH} : Vector{within * HEIGHT, run * WIDTH};
  }

  FV_INLINE static bool exists(Vector first, Vector step) {
    return (step.row + DOWN <= BLOCK_N || first.row + step.row < BLOCK_N) &&
           (step.column + OVER <= COLUMNS || first.column + step.column < COLUMNS);
  }

  // By column, each matrix of 8 rows and 8 columns lands transposed, which ldmatrix undoes at no cost.
  FV_INLINE static u32 place_of(Vector vector, int chunk = 0) {
    if (ORDER == kByColumn)
      return (vector.row + 8 * chunk + vector.column % 8) * PITCH<COLUMNS> + vector.column / 8 * 16;
    return vector.row * PITCH<COLUMNS> + vector.column * ELEMENT_SIZE + 16 * chunk;
  }

  FV_INLINE static i64 offset_of(int column, i64 column_stride, i64 group_stride) {
    if constexpr (GROUP == 0) {
      return column * column_stride * STORED_SIZE;
    } else {
      return (column / GROUP * group_stride + column % GROUP * column_stride) * STORED_SIZE;
    }
  }

  FV_INLINE static void copy_elements(u32 to, const char* row, int column, int count, i64 column_stride,
                                      i64 group_stride) {
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < PER_CHUNK; ++i) {
      const char* from = row + offset_of(column + i, column_stride, group_stride);
      if (i < count) words[i * STORED_SIZE / 4] |= load_bits<STORED_BITS>(from) << (i * STORED_SIZE % 4 * 8);
    }
    if (FP8) return store_widened(to, words);
    store_shared(to, {int(words[0]), int(words[1]), int(words[2]), int(words[3])});
  }

  // Zeros fill the tile past `rows` and `columns`, and where a row is missing.
  FV_INLINE static void start(u32 to, const RowStarts& starts, int rows, int columns, i64 column_stride,
                              i64 group_stride) {
    if (ORDER == kByRow || ORDER == kByGroup) column_stride = 1;
    const Vector first = first_vector();
    to += place_of(first);
#pragma unroll UNROLL
    for (int down = 0; down < BLOCK_N; down += DOWN) {
      const char* row = starts.of(first.row + down, down, down + DOWN - 1);
      const int most = !row ? 0 : ORDER == kByColumn ? max(min(rows - first.row - down, SIZE), 0) : SIZE;
      if (GROUP == 0) row += offset_of(first.column, column_stride, 0);
#pragma unroll UNROLL
      for (int over = 0; over < COLUMNS; over += OVER) {
        const Vector step = {down, over};
        const int left = (columns - first.column - over) * HEIGHT, column = GROUP == 0 ? over : first.column + over;
        const int count = over + OVER <= SURE ? most : max(min(left, most), 0);
        if (ORDER != kByElement) {
          copy_bytes(exists(first, step), to + place_of(step), row + offset_of(column, column_stride, group_stride),
                     count * STORED_SIZE);
        } else if (exists(first, step)) {
          copy_elements(to + place_of(step), row, column, count, column_stride, group_stride);
        }
      }
    }
  }

  // Waits for the copies of every thread in the CTA.
  FV_INLINE static void finish(u32 to) {
    await_own_copies();
    const Vector first = first_vector();
    to += place_of(first);
#pragma unroll
    for (int i = 0; FP8 && ORDER != kByElement && i < ROW_STEPS * COLUMN_STEPS; ++i) {
      const Vector step = {i / COLUMN_STEPS * DOWN, i % COLUMN_STEPS * OVER};
      if (!exists(first, step)) continue;
      const int4 stored = load_shared(to + place_of(step));
      const u32 codes[4] = {u32(stored.x), u32(stored.y), u32(stored.z), u32(stored.w)};
#pragma unroll
      for (int chunk = 0; chunk < SPREAD; ++chunk)
        store_widened(to + place_of(step, chunk), codes + chunk * PER_CHUNK / 4);
    }
    __syncthreads();
  }
};
