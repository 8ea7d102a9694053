// With ALL_KEYS, a CTA is the only one to meet its queries, and so works out their statistics itself.
#pragma once

#include "backends/cuda/general/kernels/pass.cuh"

// In shared memory it has a block of O, and then the statistics of that block's row tiles.
struct FreshStatistics {
  static constexpr int O_BYTES = BLOCK_N * PITCH<DIM_V>, BYTES = O_BYTES + BLOCK_N / kMmaRows * ROW_TILE_BYTES;
  static constexpr int LANES = THREADS >= 4 * BLOCK_N ? 4 : 2;  // that share a query
  static_assert(!ALL_KEYS || (THREADS >= 2 * BLOCK_N && ELEMENT_SIZE == 2), "the plan");

  const PassParams& p;
  const u32 memory;
  SavedRow saved;

  FV_INLINE static int row() { return threadIdx.x / LANES; }

  // Along with the block's copies.
  FV_INLINE void fetch(const WorkTile& work, int head, int block) {
    const int first = work.streamed_row + block, rows = min(work.streamed - block, BLOCK_N);
    const char* start = address_of<ELEMENT>(p.view.out, work.batch, first, head);
    TileCopy<BLOCK_N, DIM_V>::run<false>(memory, p.view.out, start, 0, rows, p.view.dim_v);
    saved = row() < rows ? SavedRow::at(p.view.saved, p.grad_lse, work.batch, first + row(), head) : SavedRow{};
  }

  // Once they have arrived. `upstream` is the block of dO.
  FV_INLINE void compute(u32 upstream) const {
    if (THREADS == LANES * BLOCK_N || row() < BLOCK_N) {
      const int lane = threadIdx.x % LANES;
      const u32 offset = row() * PITCH<DIM_V> + 16 * lane;
      float dot = 0;
#pragma unroll
      for (int chunk = 0; chunk < DIM_V / PER_CHUNK; chunk += LANES) {
        if (chunk + LANES > DIM_V / PER_CHUNK && chunk + lane >= DIM_V / PER_CHUNK) continue;
        const int4 a = load_shared(memory + offset + 16 * chunk), b = load_shared(upstream + offset + 16 * chunk);
        const int left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
        for (int i = 0; i < 8; ++i)
          dot = fmaf(widen<ELEMENT>(u32(left[i / 2]) >> i % 2 * 16), widen<ELEMENT>(u32(right[i / 2]) >> i % 2 * 16),
                     dot);
      }
#pragma unroll
      for (int bit = 1; bit < LANES; bit *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, bit);
      const u32 to = memory + O_BYTES + row() / kMmaRows * ROW_TILE_BYTES + 4 * place_in_row_tile(row());
#pragma unroll
      for (int first = 0; first <= ROW_MAX; first += LANES) {
        const int field = first + lane;
        if (field <= ROW_MAX) store_word(to + 4 * field * kMmaRows, __float_as_uint(saved.field(field, dot)));
      }
    }
    __syncthreads();
  }

  FV_INLINE auto get() const {
    return block_statistics<SCORES>(
        [at = memory + O_BYTES](int k, int byte) { return load_shared(at + k * ROW_TILE_BYTES + byte); });
  }
};
