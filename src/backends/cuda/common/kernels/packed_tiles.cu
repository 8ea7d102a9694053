// Lists the tiles of a packed batch and checks its boundaries, so that the host never reads them. A CTA makes
// each list.
//
// The rows before the first sequence and after the last count as two more sequences, with no keys. Where a boundary
// is bad, a sequence gets only rows that no earlier one has, so that every row still belongs to exactly one tile.
#include "backends/cuda/common/kernels/indices.cuh"
#include "backends/cuda/common/kernels/scan.cuh"

constexpr int THREADS = kListingThreads, WARPS = THREADS / 32;

struct Span {
  i64 start, end;
  bool good;
};

FV_INLINE Span span_at(const PackedTileParams& p, const Indices& boundaries, Argument argument, int batch, int tokens) {
  const i64 start = batch < 0 ? 0 : load_index(boundaries, batch);
  const i64 end = batch == p.batch ? tokens : load_index(boundaries, batch + 1);
  const bool start_fits = start >= 0 && start <= tokens, good = start_fits && start <= end && end <= tokens;
  // A start out of range is the end of the span before, which reports it.
  if (start_fits && !good) report_index(p.faults, argument, batch + 1, end);
  return {start, end, good};
}

FV_INLINE Span paged_span(const PackedTileParams& p, int batch) {
  const i64 length = batch >= 0 && batch < p.batch ? load_index(p.paging.seq_lens, batch) : 0;
  const bool good = length >= 0 && length <= p.seq_k;
  if (!good) report_index(p.faults, kSeqLens, batch, length);
  return {0, length, good};
}

// Whether this thread's sequence has a bad page among its keys from `first` up to `end`. All threads help to look: the
// warps take the sequences' entries in turn, a run of them at a time.
FV_INLINE bool has_bad_page(const PackedTileParams& p, int batch, int first, int end) {
  constexpr u32 LOADS = 8, RUN = 32 * LOADS;
  __shared__ uint2 ranges[THREADS];
  __shared__ u32 waiting[WARPS];
  __shared__ bool found[THREADS];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  ranges[threadIdx.x] = {first / p.paging.page_size, (end - 1) / p.paging.page_size};
  waiting[warp] = __ballot_sync(ALL_LANES, first < end);
  found[threadIdx.x] = false;
  __syncthreads();
  for (u32 word = 0, turn = warp; word < WARPS; ++word) {
    for (u32 left = waiting[word]; left != 0; left &= left - 1, turn = (turn + 1) % WARPS) {
      const int owner = 32 * word + __ffs(left) - 1, row = batch - threadIdx.x + owner;
      const u32 last = ranges[owner].y;
      for (u32 entry = ranges[owner].x + turn * RUN + lane; entry <= last; entry += WARPS * RUN) {
        i64 worst = 0;
        bool bad = false;
#pragma unroll
        for (u32 i = 0; i < LOADS; ++i) {
          const i64 page = load_page(p.paging, row, min(entry + 32 * i, last));
          worst = is_page(p.paging, page) ? worst : page;
          bad |= !is_page(p.paging, page);
        }
        if (!bad) continue;
        report_index(p.faults, kBlockTable, row, worst);
        found[owner] = true;
      }
    }
  }
  __syncthreads();
  return found[threadIdx.x];
}

// Hands out a tensor's rows to the sequences in order.
struct Rows {
  int tokens, taken;

  FV_INLINE Scan claim(const Span& span) {
    const Scan rows =
        scan<WARPS>(int(max(min(span.end, i64(tokens)), i64(0))), taken, [](int a, int b) { return max(a, b); });
    taken = rows.total;
    return rows;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) list_packed_tiles(const __grid_constant__ PackedTileParams p) {
  const TileList& list = p.lists[blockIdx.x];
  Rows all_queries = {p.seq_q}, all_keys = {p.seq_k};
  int tiles_listed = 0;
  float unlisted_scores = 0;
  admit_next_kernel();
  for (int first = -1; first <= p.batch; first += THREADS) {
    const int batch = first + threadIdx.x;
    Span q = {}, k = {};
    if (batch <= p.batch) {
      q = span_at(p, p.cu_seqlens_q, kCuSeqlensQ, batch, p.seq_q);
      k = p.cu_seqlens_k.data ? span_at(p, p.cu_seqlens_k, kCuSeqlensK, batch, p.seq_k) : paged_span(p, batch);
    }
    const Scan queries = all_queries.claim(q), keys = p.owns_keys ? all_keys.claim(k) : Scan{};
    const Scan own = list.of_keys ? keys : queries;
    const int rows = own.through - own.before;
    const bool real = batch >= 0 && batch < p.batch;
    const bool selected = !p.marks || (real ? p.marks[batch] : 0) == p.selected_mark;
    const bool listed = selected && rows >= p.least_queries && rows <= p.most_queries;
    const int count = listed ? ceil_div(rows * list.pack, list.tile_rows) : 0;
    if (p.checks_table) {
      const int end = count > 0 && q.good && k.good ? int(k.end) : 0;
      k.good &= !has_bad_page(p, batch, max(end - rows - p.window_left, 0), end);
    }
    const Scan places = scan<WARPS>(count, tiles_listed, [](int a, int b) { return a + b; });
    tiles_listed = places.total;

    const bool bad_queries = !q.good || q.start != queries.before;
    const bool bad_keys = !k.good || (p.owns_keys && k.start != keys.before);
    const bool bad = real ? bad_queries || bad_keys : list.of_keys ? bad_keys : bad_queries;
    PackedTile tile = {real ? batch : 0, 0, own.before, rows, 0, 0, bad, queries.before / kMmaRows + batch + 1};
    if (real && !bad) {
      const Span other = list.of_keys ? q : k;
      tile.first_k = int(other.start);
      tile.keys = int(other.end - other.start);
    }
    if (rows > p.most_queries) unlisted_scores += rows * fmaxf(tile.keys - 0.5f * rows, 0);
    for (int i = 0; i < count; ++i, tile.row += list.tile_rows) list.tiles[places.before + i] = tile;
  }
  if (p.most_queries < p.seq_q) unlisted_scores = sum_of_threads<WARPS>(unlisted_scores);
  if (threadIdx.x != 0) return;
  list.count[0] = tiles_listed;
  list.count[kUnlistedScores] = __float_as_uint(unlisted_scores);
}
