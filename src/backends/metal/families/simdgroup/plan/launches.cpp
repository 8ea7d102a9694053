#include "backends/metal/families/simdgroup/plan/launches.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/numbers.h"

namespace foveal::metal::simdgroup {
namespace {

constexpr int64_t kSpanScratch = int64_t{1} << 26;

/// The cost of one key for one tile. Tiles that share their keys with few others, as in decode, are bound by memory.
double key_cost(const Schedule& schedule, const TileLengths& lengths) {
  double streamed = 1;
  for (const auto& [tiles, keys] : lengths.runs) streamed += 1.0 * lengths.repeats * tiles * keys;
  const double from_memory = std::min(schedule.stored_keys / streamed, 1.0);
  return std::max(schedule.key_products, schedule.key_bytes * host::kByteCost * from_memory);
}

/// Packs work tiles into spans in the grid's order, and starts a new span when the open one has used its budget.
class Cutter {
 public:
  Cutter(const Schedule& schedule, double key_cost, double budget, int64_t most_tiles)
      : schedule_(schedule), key_cost_(key_cost), budget_(budget), most_tiles_(most_tiles) {}

  void add(TileLengths::Run run) {
    const int64_t own_splits = schedule_.splits_for(run.keys);
    while (run.tiles > 0) {
      const int64_t splits = std::max(open_.splits, own_splits), room = room_for(run, splits);
      if (room == 0 && open_.tiles > 0) {
        close();
        continue;
      }
      // A long run is divided evenly, so that its last launch is as full as the others.
      const int64_t taken =
          open_.tiles > 0 ? room : ceil_div(run.tiles, ceil_div(run.tiles, std::max<int64_t>(room, 1)));
      open_.tiles += taken;
      open_.splits = splits;
      open_keys_ += taken * run.keys;
      run.tiles -= taken;
      if (run.tiles > 0) close();
    }
  }

  Launches finish() {
    if (open_.tiles > 0) close();
    return std::move(launches_);
  }

 private:
  /// Each threadgroup is charged one more block, for rounding up and for its own rows.
  double cost_of(int64_t keys, int64_t groups) const {
    return key_cost_ * keys + (key_cost_ * schedule_.block_rows + kStartCost) * groups;
  }

  int64_t room_for(TileLengths::Run run, int64_t splits) const {
    const double spent = cost_of(open_keys_, open_.tiles * splits);
    int64_t room = static_cast<int64_t>((budget_ - spent) / cost_of(run.keys, splits));
    if (splits > 1) room = std::min(room, kSpanScratch / (splits * schedule_.split_bytes) - open_.tiles);
    return std::clamp<int64_t>(room, 0, std::min(run.tiles, most_tiles_ - open_.tiles));
  }

  void close() {
    const double split_cost = cost_of(open_keys_, open_.tiles * open_.splits) / open_.splits;
    const int64_t most = open_.tiles > 1 ? open_.splits : static_cast<int64_t>(budget_ / split_cost);
    const int64_t count = ceil_div(open_.splits, std::max<int64_t>(most, 1));
    open_.splits_per_launch = ceil_div(open_.splits, count);
    open_.launch_cost = split_cost * open_.splits_per_launch;

    launches_.spans.push_back(open_);
    launches_.count += count;
    launches_.most_splits = std::max(launches_.most_splits, open_.splits);
    if (open_.splits > 1) {
      launches_.scratch_bytes =
          std::max<size_t>(launches_.scratch_bytes, open_.tiles * open_.splits * schedule_.split_bytes);
    }
    open_ = {.first_tile = open_.first_tile + open_.tiles};
    open_keys_ = 0;
  }

  const Schedule& schedule_;
  double key_cost_, budget_;
  int64_t most_tiles_;
  TileSpan open_;
  int64_t open_keys_ = 0;  ///< Added up over its tiles
  Launches launches_;
};

}  // namespace

int64_t TileLengths::longest() const {
  int64_t keys = 0;
  for (const Run& run : runs) keys = std::max(keys, run.keys);
  return keys;
}

TileLengths longest_lengths(const Schedule& schedule) { return {{{schedule.tiles, schedule.most_keys}}}; }

// The order is that of work_tile_at in kernels/work_tile.h.
TileLengths listed_lengths(const Schedule& schedule, const abi::AttentionParams& params,
                           std::span<const abi::Sequence> list) {
  const bool packed = params.lookup == abi::kListedSequences;
  TileLengths lengths = {.repeats = packed ? params.head_groups : 1};
  int64_t first = 0;
  for (size_t i = 0; i < list.size(); ++i) {
    // If the listing was itself ended by the watchdog, the list may hold anything.
    const int64_t next = i + 1 < list.size() ? list[i + 1].first_tile : schedule.tiles_per_head;
    const int64_t end = std::clamp(next, first, schedule.tiles_per_head);
    const int64_t tiles = packed ? end - std::exchange(first, end) : params.head_groups * schedule.tiles_per_head;
    const int64_t keys = std::clamp<int64_t>(int64_t{list[i].key_end} - list[i].key_start, 0, schedule.most_keys);
    if (tiles > 0) lengths.runs.push_back({tiles, keys});
  }
  if (packed && params.transposed == 0) std::reverse(lengths.runs.begin(), lengths.runs.end());
  return lengths;
}

double total_cost(const Schedule& schedule, const TileLengths& lengths) {
  double keys = 0;
  for (const TileLengths::Run& run : lengths.runs) keys += 1.0 * run.tiles * run.keys;
  return keys * lengths.repeats * key_cost(schedule, lengths);
}

Launches cut_into_launches(const Schedule& schedule, const TileLengths& lengths, double budget, int64_t most_tiles) {
  Cutter cutter(schedule, key_cost(schedule, lengths), budget, most_tiles);
  for (int64_t repeat = 0; repeat < lengths.repeats; ++repeat) {
    for (const TileLengths::Run& run : lengths.runs) cutter.add(run);
  }
  return cutter.finish();
}

}  // namespace foveal::metal::simdgroup
