// Makes each tile's list of chosen keys from the caller's indices, and checks those. A CTA makes each list.
//
// The entries set bits in a bitmap of units, which drops the repeats and sorts the rest. A prefix sum gives each unit
// its *rank* in the list, and a second pass over the entries sets the membership bits. The bitmap covers a *window* of
// the sequence at a time, and each window starts at a chosen unit, so that keys that nobody chose cost next to nothing.
//
// When decoding, attention waits for this code to run once from a cold instruction cache, so few loops are unrolled.
//
// Macros, beside those of tile.cuh and key_list.cuh:
//   BLOCK_M      rows in a tile
//   INDEX        the type of an entry
//   CONTIGUOUS   a query's entries are neighbours
//   EACH_HEAD    the KV heads have lists of their own
//   ONE_QUERY    each batch row has one query, in one tile
//   WHOLE_UNITS  each entry is one unit
#include "backends/cuda/common/kernels/chosen/key_list.cuh"

constexpr int THREADS = ONE_QUERY ? kMostListThreads : kListThreads;
constexpr u32 WARPS = THREADS / 32, NO_WINDOW = ~0u;

FV_INLINE const INDEX* entries_of(const ListParams& p, const Tile& t, int query, u32 head) {
  return static_cast<const INDEX*>(p.indices.data) + t.batch * p.indices.batch_stride +
         (t.first_q + query) * p.indices.row_stride + head * p.indices.head_stride;
}

// The sum of the earlier threads' values. It takes far fewer instructions than scan.cuh's, which cannot use redux.
FV_INLINE u32 sum_before(u32 value, u32& total) {
  __shared__ u32 by_warp[WARPS];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 through = value;
#pragma unroll
  for (u32 step = 1; step < 32; step *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) by_warp[warp] = through;
  __syncthreads();
  const u32 of_warp = lane < WARPS ? by_warp[lane] : 0;
  total = __reduce_add_sync(ALL_LANES, of_warp);
  return __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0) + through - value;
}

struct Lister {
  const ListParams& p;
  const Tile t;
  const KeyList list;
  const u32 head, entries;  // An entry must lie below `entries`.
  ListHeader& header;       // This and the rest are in shared memory.
  u32& next_window;
  u32* const bitmap;
  u32* const ranks = bitmap + p.window_words;  // of the first unit of each pair of words
  u32* const members = ranks + p.window_words / 2;

  u32 window, words;  // its first unit, and the words of the bitmap that it uses

  FV_INLINE void report(int member, i64 entry) const {
    const u32 row = (p.view.packed_tiles ? t.first_q : t.batch * p.view.seq_q) + list.first_query + member;
    report_index(p.view.faults, kIndices, row, entry);
    header.has_bad_queries = true;
    atomicOr(reinterpret_cast<u32*>(&header.bad_queries) + member / 32 % 2, 1u << member % 32);
  }

  // Calls visit(member, unit) for the units that these members chose and may see some of, with the unit counted from
  // the window's first. The FIRST_PASS also checks the entries, and finds where the next window starts.
  template <bool FIRST_PASS, class Visit>
  FV_INLINE void for_each_unit(u32 first_member, u32 count, Visit visit) const {
    constexpr u32 BATCH = 2048 / THREADS;
    const u32 ways = 1 << (31 - __clz(max(WARPS / count, 1u))), warp = threadIdx.x / 32, step = 32 * ways;
    const u32 each = WHOLE_UNITS ? 1 : p.index_block / UNIT, window_end = window + 32 * words;
    const i64 stride = CONTIGUOUS ? 1 : p.indices.column_stride;
    u32 beyond = NO_WINDOW;
#pragma unroll 1
    for (u32 member = first_member + (warp >> (__ffs(ways) - 1)); member < first_member + count; member += WARPS) {
      const int query = list.first_query + member, position = query + t.offset;
      const int first_key = max(t.first_key, position - p.view.window_left);
      const int end_key = min(t.first_key + t.keys, position + p.view.window_right + 1);
      const u32 low = max(u32(first_key) / UNIT, window), high = first_key < end_key ? ceil_div(end_key, UNIT) : 0;
      const u32 near_end = max(min(high, window_end), low), far = max(low, window_end);
      const INDEX* row = entries_of(p, t, query, head);
      INDEX worst = -1;
#pragma unroll 1
      for (u32 i = threadIdx.x & (step - 1); i < p.count; i += BATCH * step) {
        INDEX batch[BATCH];
        const INDEX* from = row + i * stride;
        const int left = p.count - i;
#pragma unroll
        for (u32 j = 0; j < BATCH; ++j) batch[j] = int(j * step) < left ? __ldg(from + j * step * stride) : -1;
#pragma unroll
        for (INDEX& entry : batch) {
          if (FIRST_PASS) worst = max(worst, entry);
          if (!WHOLE_UNITS || sizeof(INDEX) > 4) entry = u64(entry) < entries ? entry * each : 0x80000000u;
          if (WHOLE_UNITS && u32(entry) - low < near_end - low) visit(member, u32(entry) - window);
#pragma unroll 1
          for (u32 unit = max(u32(entry), low); !WHOLE_UNITS && unit < min(u32(entry) + each, near_end); ++unit)
            visit(member, unit - window);
        }
        if (FIRST_PASS && __builtin_expect(far < high, 0)) {
#pragma unroll
          for (const u32 first : batch) {
            const bool reaches = WHOLE_UNITS ? first - far < high - far : max(first, far) < min(first + each, high);
            if (reaches) beyond = min(beyond, WHOLE_UNITS ? first : max(first, far));
          }
        }
      }
      if (FIRST_PASS && __builtin_expect(worst >= INDEX(entries), 0)) report(member, worst);
    }
    if (FIRST_PASS && beyond != NO_WINDOW) atomicMin(&next_window, beyond);
  }

  FV_INLINE u32 rank_of(u32 unit) const {
    return ranks[unit / 64] + __popcll(reinterpret_cast<const u64*>(bitmap)[unit / 64] & ~(~u64(0) << unit % 64));
  }

  // Gives the length of the list with this window's units. The threads' runs are odd, and so start in different banks.
  FV_INLINE u32 rank_units(u32 listed) const {
    const u32 run = ceil_div(words / 2, THREADS) | 1;
    const u32 first = threadIdx.x * run, end = min(first + run, words / 2);
    const u64* pairs = reinterpret_cast<const u64*>(bitmap);
    u32 count = 0;
#pragma unroll 1
    for (u32 i = first; i < end; ++i) count += __popcll(pairs[i]);
    u32 total;
    const u32 before = listed + sum_before(count, total);
#pragma unroll 1
    for (u32 i = first, rank = before; i < end; rank += __popcll(pairs[i++])) ranks[i] = rank;
    __syncthreads();
    return listed + total;
  }

  FV_INLINE void store_units() const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < words; i += THREADS) {
      u32* to = list.units + ranks[i / 2] + (i % 2 ? __popc(bitmap[i - 1]) : 0);
#pragma unroll 1
      for (u32 left = bitmap[i]; left != 0; left &= left - 1) *to++ = window + 32 * i + __ffs(left) - 1;
    }
  }

  // For the ranks from `first` up to `end`, and as many members at a time as shared memory has room for.
  FV_INLINE void store_members(u32 first, u32 end) const {
    const u32 first_word = first / 32, row_words = ceil_div(end, 32) - first_word;
    const u32 at_once = min(p.member_words / row_words, u32(list.queries));
#pragma unroll 1
    for (u32 done = 0; done < list.queries; done += at_once) {
      const u32 count = min(at_once, list.queries - done);
#pragma unroll 1
      for (u32 i = threadIdx.x; i < count * row_words; i += THREADS) members[i] = 0;
      __syncthreads();
      for_each_unit<false>(done, count, [&](u32 member, u32 unit) {
        const u32 rank = rank_of(unit);
        atomicOr(members + (member - done) * row_words + rank / 32 - first_word, 1u << rank % 32);
      });
      __syncthreads();
#pragma unroll 1
      for (u32 i = threadIdx.x; i < count * row_words; i += THREADS) {
        const u32 word = i / count, member = i % count;
        u32* to = list.word_at(p.lists, done + member, first_word + word);
        *to = members[member * row_words + word] | (word == 0 && first % 32 != 0 ? *to : 0);
      }
      __syncthreads();
    }
  }

  // Counts the window's units that lie before, and within, the keys that every query of the tile may see.
  FV_INLINE void count_inner(u32 first, u32 end) const {
    const int position = list.first_query + t.offset;
    const int first_key = max(t.first_key, position + list.queries - 1 - p.view.window_left);
    const int end_key = max(min(t.first_key + t.keys, position + p.view.window_right + 1), 0);
    const auto below = [&](u32 unit) {
      return unit <= window ? 0 : (unit - window < 32 * words ? rank_of(unit - window) : end) - first;
    };
    header.inner_first += below(ceil_div(first_key, UNIT));
    header.inner_end += below(end_key / UNIT);
  }

  // A tile without keys has one empty window, in which its entries are checked.
  FV_INLINE void run() {
    u32 listed = 0;
#pragma unroll 1
    for (window = t.first_key / UNIT; window != NO_WINDOW;) {
      words = min(2 * ceil_div(ceil_div(t.first_key + t.keys, UNIT) - window, 64), p.window_words);
#pragma unroll 1
      for (u32 i = threadIdx.x; i < words / 2; i += THREADS) reinterpret_cast<u64*>(bitmap)[i] = 0;
      if (threadIdx.x == 0) next_window = NO_WINDOW;
      __syncthreads();
      for_each_unit<true>(0, ONE_QUERY ? 1 : list.queries,
                          [&](u32, u32 unit) { atomicOr(bitmap + unit / 32, 1u << unit % 32); });
      __syncthreads();
      const u32 next = next_window, total = rank_units(listed);
      store_units();
      if (UNIT > 1 && threadIdx.x == 0) count_inner(listed, total);
      if (!ONE_QUERY && list.queries > 1 && total > listed) store_members(listed, total);
      listed = total;
      window = next;
      __syncthreads();
    }
    if (threadIdx.x == 0) header.units = listed;
  }
};

// The keys of a tile's sequence, whatever its queries may see.
FV_INLINE u32 keys_of_sequence(const AttentionParams& p, const Tile& t) {
  return p.packed_tiles ? p.packed_tiles[t.place].keys : PAGED ? load_index(p.paging.seq_lens, t.batch) : p.seq_k;
}

FV_INLINE bool is_in_sequence(const ListParams& p, const Tile& t) {
  return !p.view.packed_tiles ||
         (t.first_q >= load_index(p.cu_seqlens_q, 0) && t.first_q < load_index(p.cu_seqlens_q, p.batch));
}

FV_INLINE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// So that a query's entries come from memory while its sequence's length does, and with them its row of the table.
FV_INLINE void prefetch_rows(const ListParams& p, int batch, u32 head) {
  const u32 entry = threadIdx.x * (32 / sizeof(INDEX));
  if (CONTIGUOUS && entry < p.count) prefetch(entries_of(p, {batch}, 0, head) + entry);
  if (PAGED && u64(entry) * p.view.paging.page_size < p.view.seq_k)
    prefetch(table_address(p.view.paging, batch, entry));
}

// The same, with what is known at compile time filled in.
FV_INLINE ListParams with_constants(ListParams p) {
  if (WHOLE_UNITS) p.index_block = UNIT;
  if (!EACH_HEAD) p.lists.heads = 1;
  if (ONE_QUERY) {
    p.view.packed_tiles = nullptr;
    p.view.seq_q = p.view.pack = p.view.tiles_per_head = 1;
  }
  return p;
}

// The grid has a CTA for each header.
extern "C" __global__ void __launch_bounds__(THREADS, kMostListThreads / THREADS)
    list_keys(const __grid_constant__ ListParams given) {
  extern __shared__ __align__(16) u32 memory[];
  __shared__ ListHeader header;
  __shared__ u32 next_window;
  await_earlier_kernel();
  admit_next_kernel();
  const ListParams p = with_constants(given);
  const u32 place = blockIdx.x % p.view.tiles_per_head, batch_head = blockIdx.x / p.view.tiles_per_head;
  if (place >= tiles_per_head(p.view)) return;
  const u32 batch = batch_head / p.lists.heads, head = batch_head % p.lists.heads;
  if (ONE_QUERY) prefetch_rows(p, batch, head);
  const Tile t = tile_of<BLOCK_M>(p.view, batch, 0, place, p.view.pack);
  const KeyList list = KeyList::of(p.view, p.lists, t, head, BLOCK_M);
  if (threadIdx.x == 0) header = {};
  if (!t.bad && is_in_sequence(p, t)) {
    const u32 entries = (keys_of_sequence(p.view, t) + p.index_block - 1) / p.index_block;
    Lister{p, t, list, head, entries, header, next_window, memory}.run();
  }
  if (threadIdx.x == 0) *list.header = header;
}
