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
//   LONE         no tile has more than one query
//   WHOLE_UNITS  each entry is one unit
#include "backends/cuda/common/kernels/chosen/key_list.cuh"
#include "backends/cuda/common/kernels/scan.cuh"

constexpr u32 WARPS = kListThreads / 32, NO_WINDOW = ~0u;

FV_INLINE const INDEX* entries_of(const ListParams& p, const Tile& t, int query, u32 head) {
  return static_cast<const INDEX*>(p.indices.data) + t.batch * p.indices.batch_stride +
         (t.first_q + query) * p.indices.row_stride + head * p.indices.head_stride;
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
    atomicOr(&header.bad_queries, u64(1) << member % 64);
  }

  // Calls visit(member, unit) for the units that these members chose and may see some of, with the unit counted from
  // the window's first. The FIRST_PASS also checks the entries, and finds where the next window starts.
  template <bool FIRST_PASS, class Visit>
  FV_INLINE void for_each_unit(u32 first_member, u32 count, Visit visit) const {
    constexpr u32 BATCH = 8;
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
#pragma unroll
        for (u32 j = 0; j < BATCH; ++j) batch[j] = i + j * step < p.count ? __ldg(row + (i + j * step) * stride) : -1;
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
            if (max(first, far) < min(first + each, high)) beyond = min(beyond, max(first, far));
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
    const u32 run = ceil_div(words / 2, kListThreads) | 1;
    const u32 first = threadIdx.x * run, end = min(first + run, words / 2);
    const u64* pairs = reinterpret_cast<const u64*>(bitmap);
    int count = 0;
#pragma unroll 1
    for (u32 i = first; i < end; ++i) count += __popcll(pairs[i]);
    const Scan sums = scan<WARPS>(count, listed, [](int a, int b) { return a + b; });
#pragma unroll 1
    for (u32 i = first, rank = sums.before; i < end; rank += __popcll(pairs[i++])) ranks[i] = rank;
    __syncthreads();
    return sums.total;
  }

  FV_INLINE void store_units() const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < words; i += kListThreads) {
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
      for (u32 i = threadIdx.x; i < count * row_words; i += kListThreads) members[i] = 0;
      __syncthreads();
      for_each_unit<false>(done, count, [&](u32 member, u32 unit) {
        const u32 rank = rank_of(unit);
        atomicOr(members + (member - done) * row_words + rank / 32 - first_word, 1u << rank % 32);
      });
      __syncthreads();
#pragma unroll 1
      for (u32 i = threadIdx.x; i < count * row_words; i += kListThreads) {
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
      for (u32 i = threadIdx.x; i < words / 2; i += kListThreads) reinterpret_cast<u64*>(bitmap)[i] = 0;
      if (threadIdx.x == 0) next_window = NO_WINDOW;
      __syncthreads();
      for_each_unit<true>(0, LONE ? 1 : list.queries,
                          [&](u32, u32 unit) { atomicOr(bitmap + unit / 32, 1u << unit % 32); });
      __syncthreads();
      const u32 next = next_window, total = rank_units(listed);
      store_units();
      if (UNIT > 1 && threadIdx.x == 0) count_inner(listed, total);
      if (!LONE && list.queries > 1 && total > listed) store_members(listed, total);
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

// For a sequence with one query, so that they come from memory while its length does.
FV_INLINE void prefetch_entries(const ListParams& p, int batch, u32 head) {
  const u32 entry = threadIdx.x * (32 / sizeof(INDEX));
  if (CONTIGUOUS && entry < p.count)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(entries_of(p, {batch}, 0, head) + entry));
}

// The grid has a CTA for each header.
extern "C" __global__ void __launch_bounds__(kListThreads, 4) list_keys(const __grid_constant__ ListParams p) {
  extern __shared__ __align__(16) u32 memory[];
  __shared__ ListHeader header;
  __shared__ u32 next_window;
  await_earlier_kernel();
  admit_next_kernel();
  const u32 place = blockIdx.x % p.view.tiles_per_head, batch_head = blockIdx.x / p.view.tiles_per_head;
  if (place >= tiles_per_head(p.view)) return;
  const u32 head = batch_head % p.lists.heads;
  if (PAGED && !p.view.packed_tiles) prefetch_entries(p, batch_head / p.lists.heads, head);
  const Tile t = tile_of<BLOCK_M>(p.view, batch_head / p.lists.heads, 0, place, p.view.pack);
  const KeyList list = KeyList::of(p.view, p.lists, t, head, BLOCK_M);
  if (threadIdx.x == 0) header = {};
  if (!t.bad && is_in_sequence(p, t)) {
    const u32 entries = (keys_of_sequence(p.view, t) + p.index_block - 1) / p.index_block;
    Lister{p, t, list, head, entries, header, next_window, memory}.run();
  }
  if (threadIdx.x == 0) *list.header = header;
}
