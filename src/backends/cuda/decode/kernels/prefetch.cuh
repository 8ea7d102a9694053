// Bringing keys and values into L2, where the kernel would otherwise wait for one thing after another.
#pragma once

#include "backends/cuda/common/kernels/split_kv/stream_k.cuh"
#include "backends/cuda/common/kernels/stored.cuh"

#ifdef STORED_VALUES
FV_INLINE int key_bytes(int dim) { return row_bytes(STORED, count_groups(dim)); }
FV_INLINE int value_bytes(int dim_v) { return row_bytes(STORED_VALUES, count_groups(dim_v)); }
#else
FV_INLINE int key_bytes(int dim) { return dim * STORED_SIZE; }
FV_INLINE int value_bytes(int dim_v) { return dim_v * STORED_SIZE; }
#endif

FV_INLINE void prefetch_row(const char* row, int bytes) {
#pragma unroll 1
  for (int byte = 0; byte < bytes; byte += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + byte));
}

// A bad page is left for the load to report.
FV_INLINE void prefetch_key(const SplitKvParams& p, u32 batch, u32 key, u32 head) {
  if (__CUDA_ARCH__ < 900 || KEY_ORDER != kByRow || VALUE_ORDER != kByRow) return;
  const u32 entry = PAGED ? key / p.paging.page_size : 0, slot = key - entry * p.paging.page_size;
  const i64 page = PAGED ? load_page(p.paging, batch, entry) : batch;
  if (PAGED && !is_page(p.paging, page)) return;
  prefetch_row(address_of<STORED_BITS>(p.k, page, slot, head), key_bytes(p.dim));
  prefetch_row(address_of<STORED_BITS>(p.v, page, slot, head), value_bytes(p.dim_v));
}

// For a short split: the blocks after the one that it starts with, a key for each thread.
FV_INLINE void prefetch_next_keys(const SplitKvParams& p, const Split& split) {
  const Tile& t = split.work.tile;
  const int key = (int(split.end) - 1) * BLOCK_N - 1 - threadIdx.x;
  if (key >= int(split.first) * BLOCK_N) prefetch_key(p, t.batch, t.first_k + t.first_key + key, split.work.kv_head(p));
}

// While shared prefixes are being found: the last keys of a sequence, one for each of the team's threads. They are
// seldom shared, and a tile starts with them. Of more sequences than teams, each team takes about the one that it will
// start with.
FV_INLINE void prefetch_last_keys(const SplitKvParams& p) {
  const u32 teams = gridDim.y * TEAMS, team = StreamK::team(), head = blockIdx.x * p.pack / p.heads_per_kv;
  const u32 batch = p.prefixes.batch > teams ? team * p.prefixes.batch / teams : team;
  if (batch >= p.prefixes.batch) return;
  const i64 length = load_index(p.paging.seq_lens, batch);
  const int back = threadIdx.x % (32 * WARPS);
  if (back >= length || length > p.seq_k || back >= p.prefixes.prefetched_keys || back > p.window_left) return;
  prefetch_key(p, batch, length - 1 - back, head);
}
