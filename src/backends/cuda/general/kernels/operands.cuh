// The own and the streamed tiles of a backward pass in the general family, and the two products between them.
//
// Macros, beside those of backward/work_tile.cuh:
//   DIM, DIM_V     head sizes, rounded up to whole slices of 32 bytes
//   WIDTH, WIDTH_V the columns of the streamed tiles, no fewer
//   WARPS
//   ROW_TILES      MMA row tiles of own rows in each warp
//   STAGES         buffers for the streamed tiles, 1 or 2
//   OWN_IN_SHARED  keep the own rows in shared memory. Otherwise every block reads them from global memory.
//   ALIGNED        every row of q, k, v and dO is contiguous and starts on 16 bytes
#pragma once

#include "backends/cuda/common/kernels/backward/work_tile.cuh"
#include "backends/cuda/common/kernels/sm80/products.cuh"

static_assert(OWN_ROWS == 16 * ROW_TILES * WARPS && BLOCK_N % 16 == 0, "the plan");

// A warp's rows, for heads so wide that shared memory has no room for them.
struct GlobalRows {
  const char* first;  // this thread's
  i64 row_step, column_step;
  int rows, columns;

  FV_INLINE void start(const Array& array, const WorkTile& work, int row, int width) {
    row += threadIdx.x % 32 / 4;
    const int column = threadIdx.x % 4 * (4 / ELEMENT_SIZE);
    row_step = array.row_stride * ELEMENT_SIZE;
    column_step = ALIGNED ? ELEMENT_SIZE : array.column_stride * ELEMENT_SIZE;
    first = address_of<ELEMENT>(array, work.batch, work.first_row + row, work.head) + column * column_step;
    rows = work.live - row;
    columns = width - column;
  }

  FV_INLINE void get(u32 (&a)[4], int row_tile, int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 16 * row_tile + i % 2 * 8;
      a[i] = 0;
#pragma unroll
      for (int j = 0; j < 4 / ELEMENT_SIZE; ++j) {
        const int column = (2 * slice + i / 2) * PER_CHUNK + j;
        if (row < rows && column < columns)
          a[i] |= load_bits<ELEMENT>(first + row * row_step + column * column_step) << 16 * j;
      }
    }
  }
};

// SIDE 0 is q and k, and SIDE 1 is dO and v.
template <int SIDE>
struct Operands {
  static constexpr int COLUMNS = SIDE ? DIM_V : DIM, STREAMED_COLUMNS = SIDE ? WIDTH_V : WIDTH;
  static constexpr int OWN_PITCH = PITCH<COLUMNS>, STREAMED_PITCH = PITCH<STREAMED_COLUMNS>;
  static constexpr int OWN_BYTES = OWN_IN_SHARED ? OWN_ROWS * OWN_PITCH : 0, STAGE_BYTES = BLOCK_N * STREAMED_PITCH;
  static constexpr int BYTES = OWN_BYTES + STAGES * STAGE_BYTES;

  const PassParams& p;
  const u32 own;
  SharedRows<SLICES<COLUMNS>, OWN_PITCH> shared_rows;
  GlobalRows global_rows;

  FV_INLINE int columns() const { return SIDE ? p.view.dim_v : p.view.dim; }
  FV_INLINE u32 streamed(int stage) const { return own + OWN_BYTES + stage * STAGE_BYTES; }

  // The warp's rows start at `row`.
  FV_INLINE void copy_own(const WorkTile& work, int row) {
    const Array& array = p.own[SIDE];
    if (!OWN_IN_SHARED) return global_rows.start(array, work, row, columns());
    const char* start = address_of<ELEMENT>(array, work.batch, work.first_row, work.head);
    TileCopy<OWN_ROWS, COLUMNS>::template run<false>(own, array, start, 0, work.live, columns());
    shared_rows.start(own + row * OWN_PITCH);
  }

  FV_INLINE void copy_streamed(const WorkTile& work, int head, int block, int stage, bool when = true) const {
    const Array& array = p.streamed[SIDE];
    const char* start = address_of<ELEMENT>(array, work.batch, work.streamed_row, head);
    TileCopy<BLOCK_N, STREAMED_COLUMNS>::template run<false>(streamed(stage), array, start, block, work.streamed,
                                                             columns(), when);
  }

  FV_INLINE void multiply(Scores& s, int stage) const {
    if constexpr (OWN_IN_SHARED) {
      mma_ABt<SLICES<COLUMNS>, STREAMED_PITCH, BY_KEYS>(s, shared_rows, streamed(stage));
    } else {
      mma_ABt<SLICES<COLUMNS>, STREAMED_PITCH, BY_KEYS>(s, global_rows, streamed(stage));
    }
  }
};

constexpr int OPERAND_BYTES = Operands<0>::BYTES + Operands<1>::BYTES;
