// Copies the keys and values of a paged batch's prompts into a scratch cache of 16-bit rows in large pages, and writes
// that cache's table. See gather.h.
//
// Every CTA works out which sequences are gathered and where, and then they divide the copying. The keys of a bad page
// become NaN. Those that no query can see become zeros, and their pages are not looked up.
//
// Macros: those of stored_columns.cuh
#include "backends/cuda/common/kernels/indices.cuh"
#include "backends/cuda/common/kernels/scan.cuh"
#include "backends/cuda/common/kernels/stored_columns.cuh"

// Neighbouring threads take what lies together in the cache: a key's columns, or else the keys of a page.
constexpr u32 NEIGHBOURING_KEYS = KEY_ORDER == kByRow && VALUE_ORDER == kByRow ? 1 : 16;

struct Prompt {
  int first_key, end;  // the keys that its queries may see
  int first_page;      // in the scratch cache

  FV_INLINE int first_entry() const { return first_key / kGatheredPage; }
  FV_INLINE int pages() const { return ceil_div(end, kGatheredPage) - first_entry(); }
};

FV_INLINE bool is_taken_already(const GatherParams& p, int batch) { return p.taken_already && p.taken_already[batch]; }

// It has no keys if the sequence has few queries. A bad index is left for attention to report.
FV_INLINE Prompt prompt_at(const GatherParams& p, int batch) {
  if (batch >= p.batch || is_taken_already(p, batch)) return {};
  const i64 start = load_index(p.cu_seqlens_q, batch), end = load_index(p.cu_seqlens_q, batch + 1);
  const i64 length = load_index(p.paging.seq_lens, batch);
  const bool good = start >= 0 && start <= end && end <= p.seq_q && length >= 0 && length <= p.seq_k;
  if (!good || end - start < p.least_queries) return {};
  return {int(max(length - (end - start) - p.window_left, i64(0))), int(length)};
}

// The grid's threads divide the prompt's vectors. The plan keeps their number within 31 bits.
FV_INLINE void copy_prompt(const GatherParams& p, int batch, Prompt prompt) {
  const u32 in_row = ceil_div(max(p.dim, p.dim_v), COLUMNS), in_key = in_row * p.kv_heads;
  const u32 threads = gridDim.x * kGatherThreads, thread = blockIdx.x * kGatherThreads + threadIdx.x;
  // Each prompt starts with the thread after the one before, so that short ones do not all fall to the same CTAs.
  const u32 first = (thread + threads - prompt.first_page * kGatheredPage * in_key % threads) % threads;
#pragma unroll 1
  for (u32 i = first; i < prompt.pages() * kGatheredPage * in_key; i += threads) {
    const u32 vector = i / NEIGHBOURING_KEYS % in_key, head = vector / in_row;
    const u32 row = i / NEIGHBOURING_KEYS / in_key * NEIGHBOURING_KEYS + i % NEIGHBOURING_KEYS;
    const int key = prompt.first_entry() * kGatheredPage + row, column = vector % in_row * COLUMNS;
    if (key >= prompt.end) continue;

    uint4 k = {}, v = {};
    if (key >= prompt.first_key) {
      const u32 entry = u32(key) / p.paging.page_size, slot = key - entry * p.paging.page_size;
      if (const i64 page = load_page(p.paging, batch, entry); is_page(p.paging, page)) {
        k = KeyColumns{p.k, p.paging.k, p.dim}.load(page, slot, head, column);
        v = ValueColumns{p.v, p.paging.v, p.dim_v}.load(page, slot, head, column);
      } else {
        if (vector == 0) report_index(p.faults, kBlockTable, batch, page);
        k = v = {~0u, ~0u, ~0u, ~0u};
      }
    }
    const u32 to_page = prompt.first_page + row / kGatheredPage, to_slot = row % kGatheredPage;
    const auto store = [&](const Array& to, uint4 words) {
      *reinterpret_cast<uint4*>(address_of<ELEMENT>(to, to_page, to_slot, head) + 2 * column) = words;
    };
    if (column < p.dim) store(p.to_k, k);
    if (column < p.dim_v) store(p.to_v, v);
    if (vector == 0 && to_slot == 0) p.table[i64(batch) * p.table_columns + key / kGatheredPage] = to_page;
  }
}

extern "C" __global__ void __launch_bounds__(kGatherThreads, kGatherResidents)
    gather_prompts(const __grid_constant__ GatherParams p) {
  constexpr int WARPS = kGatherThreads / 32;
  __shared__ Prompt prompts[kGatherThreads];
  __shared__ u32 taken[WARPS];  // a bit for each of those
  for (int first = 0, wanted = 0; first < p.batch; first += kGatherThreads) {
    // Sequences are taken in order until the room is used up. One that alone would not fit uses none.
    Prompt prompt = prompt_at(p, first + threadIdx.x);
    const int pages = prompt.pages() <= p.pages ? prompt.pages() : 0;
    const Scan places = scan<WARPS>(pages, wanted, [&](int a, int b) { return min(a + b, p.pages + 1); });
    wanted = places.total;
    prompt.first_page = places.before;
    prompts[threadIdx.x] = prompt;
    const bool is_taken = pages > 0 && places.through <= p.pages;
    taken[threadIdx.x / 32] = __ballot_sync(ALL_LANES, is_taken);
    if (blockIdx.x == 0 && first + threadIdx.x < p.batch) {
      p.gathered[first + threadIdx.x] = is_taken_already(p, first + threadIdx.x) ? 2 : is_taken;
    }
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < WARPS; ++warp) {
#pragma unroll 1
      for (u32 left = taken[warp]; left != 0; left &= left - 1) {
        const int i = 32 * warp + __ffs(left) - 1;
        copy_prompt(p, first + i, prompts[i]);
      }
    }
  }
}
