// Finds the sequences of a paged batch whose tables begin with the same pages, and lists the tiles that read those
// pages once. prefix_params.h describes the lists. Launch match_prefixes with a group of threads for each sequence, and
// then list_shared_tiles with one group.
//
// Macros: those of prefix_links.h
#include "prefix_groups.h"

FV_INLINE int divided_up(int value, int step) { return int(uint32_t(value + step - 1) / uint32_t(step)); }

FV_INLINE int tiles_across(FV_PARAMS(PrefixParams) p, PrefixGroup group) {
  return divided_up(group.members * p.pack, p.tile_rows);
}

// Times are in the keys that a tile takes meanwhile. These are for starting and ending a shared tile, a sequence's own
// keys, and a whole kernel.
FV_CONSTANT float kTileKeys = 256, kSequenceKeys = 64, kKernelKeys = 768;

// The time that one place would take for the own keys of a run's sequences.
FV_INLINE float time_of_own_keys(FV_TEAM Forest& forest, PrefixLists lists, Run run) {
  constexpr int kUnit = 256;  // keeps the sum within 32 bits
  float own = 0;
  for (int i = run.index; i < run.count; i += kGroupThreads) {
    const int keys = lists.links[run.first + i].visible_keys;
    own += keys > 0 ? float(keys - forest.shared_keys[i]) + kSequenceKeys : 0.0f;
  }
  int total = 0;
  team_prefix_sum(forest.exchange, run.index, int(own / kUnit + 0.5f), total);
  return float(total) * kUnit;
}

// The most keys in a split, for the groups from `first` up to `end`. Each thread tries a length, and the one wins that
// would end first. The GPU takes `places` tiles in a round, after the `own` keys. But where the two kernels can run
// side by side, tiles that leave some places to the own keys need not wait for them.
FV_INLINE int choose_split(FV_PARAMS(PrefixParams) p, FV_TEAM Exchange& exchange, PrefixLists lists, int first, int end,
                           float own, int index) {
  float total = 0;
  FV_ROLLED
  for (int i = first; i < end; ++i) total += float(tiles_across(p, lists.groups[i])) * float(lists.groups[i].keys);
  const float shortest = max(quotient(total, float(kPrefixRounds * p.places)), kTileKeys), step = float(index) / 16;
  const int length = int(min(shortest * (1.02f + step * (0.5f + step / 4)), float(kMaxOffset)));
  int tiles = 0, longest = 0;
  FV_ROLLED
  for (int i = first; i < end; ++i) {
    const PrefixGroup group = lists.groups[i];
    const int splits = divided_up(group.keys, length);
    tiles += splits * tiles_across(p, group);
    longest = max(longest, divided_up(group.keys, splits));
  }
  const float shared = float(divided_up(tiles, p.places)) * (float(longest) + kTileKeys);
  const bool beside = p.side_by_side != 0 && tiles < p.places;
  const float alone = quotient(own, float(beside ? p.places - tiles : p.places));
  // Positive floats have the order of their bits.
  const int time = int(bits_of(beside ? max(shared, alone) : shared + alone + kKernelKeys));
  return team_min(exchange, index, time == team_min(exchange, index, time) ? length : kNoIndex);
}

FV_INLINE void list_tiles(FV_PARAMS(PrefixParams) p, FV_TEAM Exchange& exchange, PrefixLists lists, int first_group,
                          int length, int index, FV_THREAD PrefixCounts& counts) {
  FV_ROLLED
  for (int first = first_group; first < counts.groups; first += kGroupThreads) {
    PrefixGroup group = {};
    if (first + index < counts.groups) group = lists.groups[first + index];
    group.splits = divided_up(group.keys, length);
    group.first_slot = team_prefix_sum(exchange, index, group.members * group.splits, counts.slots);
    int place = team_prefix_sum(exchange, index, tiles_across(p, group) * group.splits, counts.tiles);
    if (group.splits == 0) continue;
    lists.groups[first + index].first_slot = group.first_slot;
    lists.groups[first + index].splits = group.splits;
    const int each = divided_up(group.keys / p.key_step, group.splits) * p.key_step;
    PrefixTile tile = {group, 0, 0};
    FV_ROLLED
    for (; tile.split < group.splits; ++tile.split) {
      const int start = min(tile.split * each, group.keys);
      tile.group.first_key = group.first_key + start;
      tile.group.keys = min(each, group.keys - start);
      FV_ROLLED
      for (tile.row = 0; tile.row < group.members * p.pack; tile.row += p.tile_rows) lists.tiles[place++] = tile;
    }
  }
}

FV_KERNEL void match_prefixes(FV_KERNEL_PARAMS(PrefixParams) p FV_AT(0), FV_DEVICE int* scratch FV_AT(1),
                              const FV_DEVICE uchar* table FV_AT(2), const FV_DEVICE uchar* seq_lens FV_AT(3),
                              const FV_DEVICE uchar* cu_seqlens_q FV_AT(4) FV_PLACE) {
  FV_TEAM_VARIABLE Exchange exchange;
  admit_next_kernel();
  const PagedBatch batch = {table, seq_lens, cu_seqlens_q};
  const PrefixLink link = find_link(p, batch, exchange, int(FV_GROUP), int(FV_INDEX));
  if (FV_INDEX == 0) reinterpret_cast<FV_DEVICE PrefixLink*>(scratch + p.links)[FV_GROUP] = link;
}

FV_KERNEL void list_shared_tiles(FV_KERNEL_PARAMS(PrefixParams) p FV_AT(0), FV_DEVICE int* scratch FV_AT(1) FV_PLACE) {
  FV_TEAM_VARIABLE Forest forest;
  admit_next_kernel();
  const PrefixLists lists = {reinterpret_cast<FV_DEVICE PrefixLink*>(scratch + p.links),
                             reinterpret_cast<FV_DEVICE PrefixSequence*>(scratch + p.sequences),
                             reinterpret_cast<FV_DEVICE PrefixMember*>(scratch + p.members),
                             reinterpret_cast<FV_DEVICE PrefixGroup*>(scratch + p.groups),
                             reinterpret_cast<FV_DEVICE PrefixTile*>(scratch + p.tiles)};
  PrefixCounts counts = {};
  await_earlier_kernel();
  FV_ROLLED
  for (int first = 0; first < p.batch; first += kPrefixRun) {
    const Run run = {first, min(p.batch - first, int(kPrefixRun)), int(FV_INDEX)};
    const int first_group = counts.groups;
    find_groups(p, forest, lists, run, counts);
    if (counts.groups > first_group) {
      device_barrier();
      const float own = p.side_by_side != 0 ? time_of_own_keys(forest, lists, run) : 0.0f;
      const int length = choose_split(p, forest.exchange, lists, first_group, counts.groups, own, run.index);
      list_tiles(p, forest.exchange, lists, first_group, length, run.index, counts);
    }
    team_barrier();
  }
  if (FV_INDEX != 0) return;
  scratch[kPrefixTileCount] = counts.tiles;
  scratch[kPrefixOwnPlaces] = p.side_by_side == 0 ? kNoIndex : p.places - (counts.tiles < p.places ? counts.tiles : 0);
}
