// Shared prefixes: keeping memory busy while the kernel waits for the groups to be found.
#pragma once

#include "backends/cuda/common/kernels/split_kv/stream_k.cuh"
#include "backends/cuda/common/kernels/stored.cuh"

FV_INLINE void prefetch_row(const char* row, int columns) {
#pragma unroll 1
  for (int byte = 0; byte < columns * STORED_SIZE; byte += 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row + byte));
}

// Brings the last keys and values of a sequence into L2, a key for each of the team's threads. They are seldom shared,
// and a tile starts with them. Of more sequences than teams, each team takes about the one that it will start with.
FV_INLINE void prefetch_last_keys(const SplitKvParams& p) {
  const u32 teams = gridDim.y * TEAMS, team = StreamK::team(), head = blockIdx.x * p.pack / p.heads_per_kv;
  const u32 batch = p.prefixes.batch > teams ? team * p.prefixes.batch / teams : team;
  if (__CUDA_ARCH__ < 900 || KEY_ORDER != kByRow || VALUE_ORDER != kByRow || batch >= p.prefixes.batch) return;
  const i64 length = load_index(p.paging.seq_lens, batch);
  const int back = threadIdx.x % (32 * WARPS);
  if (back >= length || length > p.seq_k || back >= p.prefixes.prefetched_keys || back > p.window_left) return;
  const u32 key = length - 1 - back, entry = key / p.paging.page_size, slot = key - entry * p.paging.page_size;
  const i64 page = load_page(p.paging, batch, entry);
  if (!is_page(p.paging, page)) return;
  prefetch_row(address_of<STORED_BITS>(p.k, page, slot, head), p.dim);
  prefetch_row(address_of<STORED_BITS>(p.v, page, slot, head), p.dim_v);
}
