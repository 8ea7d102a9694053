// Makes the key lists that key_lists.h describes, and checks the caller's indices. It takes no macros.
//
// A threadgroup makes one list. It puts its queries' entries in a hash table, which merges the repeats at a cost that
// does not depend on the number of keys. It then copies the table out by *class*, which is the set of MMA row tiles
// that chose an entry, so that a row tile can skip most blocks of the keys that only the others want.
#include "faults.h"
#include "key_lists.h"

FV_CONSTANT int kMostRowTiles = kLanes / 8, kClasses = 1 << kMostRowTiles;

// Linear probing, in order: of all the values that reach a slot the greatest stays, and the others move on. So the
// table ends up the same in whatever order they come, and attention's results repeat bit for bit.
struct Table {
  device atomic_uint* values;  // an entry plus 1, or 0
  device atomic_uint* choosers;
  uint slots;
};

FV_INLINE uint home_of(Table table, uint value) {
  value *= kFirstFactor;
  return (value ^ value >> 15) * kSecondFactor % table.slots;
}

FV_INLINE uint after(Table table, uint slot) { return slot + 1 < table.slots ? slot + 1 : 0; }

FV_INLINE void insert(Table table, uint value) {
  for (uint slot = home_of(table, value); value != 0; slot = after(table, slot)) {
    const uint held = atomic_fetch_max_explicit(table.values + slot, value, memory_order_relaxed);
    value = held == value ? 0 : min(held, value);
  }
}

// For a value that the table has.
FV_INLINE void add_chooser(Table table, uint value, uint query) {
  uint slot = home_of(table, value);
  while (load_word(table.values + slot) > value) slot = after(table, slot);
  atomic_fetch_or_explicit(table.choosers + slot, 1u << query, memory_order_relaxed);
}

// The entries of one tile's queries.
struct Choices {
  const device int* indices;
  Row first;  // its head is the KV head
  Range keys;
  uint limit;  // of the entries
};

FV_INLINE long entry_at(constant ListParams& m, Choices choices, uint query, uint place) {
  const long list = offset_of(m.indices, choices.first.batch, choices.first.token + int(query), choices.first.head);
  return load_integer(choices.indices, m.indices, list + long(place) * m.indices.column_stride);
}

// An entry as the table has it. That is 0 for filler, for one out of range, and for one whose keys the query cannot
// see.
FV_INLINE uint value_of(constant AttentionParams& p, Choices choices, uint query, long entry) {
  if (entry < 0 || entry >= long(choices.limit)) return 0;
  const int position = choices.first.position + int(query), block = int(p.lists.block), key = int(entry) * block;
  const Range seen = within(p, choices.keys, position, position);
  return max(seen.first, key) < min(seen.end, key + block) ? uint(entry) + 1 : 0;
}

// Rows in no sequence, and those of a sequence that is itself bad, have lists that may hold anything.
FV_INLINE bool has_choices(constant AttentionParams& p, const device Sequence* sequences, WorkTile tile, uint place) {
  if (tile.sequence.poison != 0) return false;
  if (p.lookup != kListedSequences) return true;
  const uint sequence = find_sequence(sequences, p.listed, kTile, place);
  return sequence > 0 && sequence + 1 < p.listed;
}

// Fills the table. Returns those of the queries in which this thread found an entry out of range.
FV_INLINE uint merge_entries(constant ListParams& m, Table table, Choices choices, uint entries, device Fault* faults,
                             uint index) {
  constant AttentionParams& p = m.attention;
  for (uint slot = index; slot < table.slots; slot += m.threads) {
    store_word(table.values + slot, 0u);
    store_word(table.choosers + slot, 0u);
  }
  device_barrier();
  uint bad_queries = 0;
  for (uint n = index; n < entries; n += m.threads) {
    const uint query = n / m.count;
    const long entry = entry_at(m, choices, query, n - query * m.count);
    insert(table, value_of(p, choices, query, entry));
    if (entry < long(choices.limit) || (bad_queries >> query & 1) != 0) continue;
    bad_queries |= 1u << query;
    const uint earlier = p.lookup == kListedSequences ? 0 : uint(choices.first.batch) * uint(p.whole.queries);
    report_fault(faults, p.fault_tag, kIndices, earlier + uint(choices.first.token) + query, entry);
  }
  device_barrier();
  for (uint n = index; n < entries; n += m.threads) {
    const uint query = n / m.count;
    const uint value = value_of(p, choices, query, entry_at(m, choices, query, n - query * m.count));
    if (value != 0) add_chooser(table, value, query);
  }
  device_barrier();
  return bad_queries;
}

// `row_tiles` has the queries of each. The class of an empty slot is 0.
FV_INLINE uint class_of(uint choosers, uint4 row_tiles) {
  uint set = 0;
  FV_UNROLL
  for (int i = 0; i < kMostRowTiles; ++i) set |= (choosers & row_tiles[i]) != 0 ? 1u << i : 0u;
  return set;
}

[[kernel, max_total_threads_per_threadgroup(kMostListThreads)]] void list_keys(
    constant ListParams& m [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
    device uint2* lists [[buffer(2)]], device atomic_uint* tables [[buffer(3)]], device Fault* faults [[buffer(4)]],
    const device int* indices [[buffer(5)]], uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  // What each SIMD group has of each class, and in place of class 0 its bad queries.
  threadgroup uint totals[kMostListThreads / kLanes * kClasses];

  // This undoes list_of, for the first of the tiles that share the list.
  constant AttentionParams& p = m.attention;
  const uint number = m.first_list + group.x, head = number / p.lists.per_head;
  const uint place = number % p.lists.per_head * p.lists.tiles_each;
  const uint first_tile = head * (p.head_groups / p.lists.heads) * p.tiles_per_head + reorder(p, place);
  const WorkTile tile = work_tile_at(p, sequences, first_tile, m.tile_rows);
  if (tile.rows <= 0) return;

  const uint keys = uint(m.own_lengths != 0 ? tile.sequence.key_end : p.whole.key_end);
  Choices choices = {indices, row_at(p, tile, 0), Range{tile.sequence.key_start, tile.sequence.key_end},
                     divide_up(keys, p.lists.block)};
  choices.first.head = head % p.lists.heads;
  const uint queries = has_choices(p, sequences, tile, place) ? uint(chooser_of(p, tile, int(m.tile_rows) - 1)) + 1 : 0;
  const uint index = simd * kLanes + lane, entries = queries * m.count, most_slots = kSlotsPerEntry * p.lists.pitch;
  tables += ulong(group.x) * 2 * most_slots;
  const Table table = {tables, tables + most_slots, kSlotsPerEntry * entries};
  uint bad_queries = simd_or(merge_entries(m, table, choices, entries, faults, index));

  // A counting sort. `places` first counts this thread's entries of each class, and then says where they go.
  uint4 row_tiles;
  FV_UNROLL
  for (int i = 0; i < kMostRowTiles; ++i) row_tiles[i] = 8 * i < int(m.tile_rows) ? choosers_in(p, tile, i) : 0u;
  const uint classes = 1u << m.tile_rows / 8;
  uint places[kClasses] = {};
  for (uint slot = index; slot < table.slots; slot += m.threads)
    ++places[class_of(load_word(table.choosers + slot), row_tiles)];
  if (lane == 0) totals[simd * kClasses] = bad_queries;
  for (uint set = 1; set < classes; ++set) {
    const uint before = simd_prefix_exclusive_sum(places[set]);
    if (lane == kLanes - 1) totals[simd * kClasses + set] = before + places[set];
    places[set] = before;
  }
  group_barrier();
  uint length = 0;
  for (uint set = 1; set < classes; ++set) {
    for (uint other = 0; other < m.threads / kLanes; ++other) {
      if (other == simd) places[set] += length;
      length += totals[other * kClasses + set];
    }
  }

  lists += ulong(number) * p.lists.pitch;
  for (uint slot = index; slot < table.slots; slot += m.threads) {
    const uint choosers = load_word(table.choosers + slot);
    if (choosers != 0)
      lists[1 + places[class_of(choosers, row_tiles)]++] = uint2(load_word(table.values + slot) - 1, choosers);
  }
  if (index != 0) return;
  for (uint other = 1; other < m.threads / kLanes; ++other) bad_queries |= totals[other * kClasses];
  lists[0] = uint2(length, bad_queries);
}
