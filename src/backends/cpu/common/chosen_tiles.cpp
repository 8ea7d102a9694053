#include "backends/cpu/common/chosen_tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "backends/cpu/common/tiling.h"
#include "backends/cpu/masks/chosen_list.h"

namespace foveal::cpu {
namespace {

constexpr int64_t kMaxRows = 576, kMaxUnionRows = 192, kMaxUnionEntries = 1 << 20;

/// Element n is the mean size of the union of n + 1 neighbours' keys.
using UnionSizes = std::array<double, kMaxListQueries>;

UnionSizes sample_unions(const AttentionProblem& problem, const Sequence& sequence, int64_t queries) {
  constexpr int64_t kMostSamples = 4, kQueriesPerSample = 256;
  ChosenList list(problem);
  const Scratch scratch([&](Arena& arena) { list.allocate(arena, queries); });
  const int64_t samples = std::clamp<int64_t>(sequence.queries / kQueriesPerSample, 1, kMostSamples);
  UnionSizes sizes{};
  for (int64_t sample = 0; sample < samples; ++sample) {
    // Where a tile starts, for most sizes of tile. Queries often choose alike in aligned runs.
    const int64_t first = (sequence.queries - queries) * (2 * sample + 1) / (2 * samples) / queries * queries;
    list.make(sequence, 0, {first, first + queries}, {0, problem.seq_k});
    for (const int32_t seen_by : std::span(list.from(0).seen_by, list.size())) {
      sizes[std::countr_zero(static_cast<uint32_t>(seen_by))] += 1 / static_cast<double>(samples);
    }
  }
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  return sizes;
}

/// For each key of a tile of so many queries, in scores of float32 FMA.
double time_per_key(const AttentionProblem& problem, const Isa& isa, int64_t queries) {
  const int64_t rows = queries * (problem.heads / problem.kv_heads);
  const FamilyPlan family =
      choose_family(problem, isa, {.rows = rows, .several_lists = queries > 1}).plan(problem, isa);
  constexpr double kReading = 4, kPacking = 12;  // Of a key that is far from the last
  if (family.single_panel) return static_cast<double>(rows) / family.speed + kReading;
  return static_cast<double>(round_up(rows, isa.kernels->lanes)) / family.speed + kPacking;
}

}  // namespace

ChosenTiles choose_tiles(const AttentionProblem& problem, const Sequence& sequence, const Isa& isa) {
  const ChosenKeys& chosen = *problem.chosen;
  const int64_t group = problem.heads / problem.kv_heads;
  const int64_t visible = std::max<int64_t>(keys_by_position(problem, sequence, {0, sequence.queries}).size(), 0);
  ChosenTiles best = {std::min(group, kMaxRows), group > kMaxRows ? 2 : 1, most_chosen_keys(chosen, 1, visible)};
  const int64_t most = std::min({kMaxListQueries, sequence.queries, kMaxUnionRows / group,
                                 kMaxUnionEntries / std::max<int64_t>(chosen.count, 1)});
  if (most < 2 || best.keys == 0) return best;

  const UnionSizes sizes = sample_unions(problem, sequence, most);
  double best_time = sizes[0] * time_per_key(problem, isa, 1);
  for (int64_t queries = 2; queries <= most; ++queries) {
    const double time = sizes[queries - 1] * time_per_key(problem, isa, queries) / static_cast<double>(queries);
    if (time >= best_time) continue;
    best = {queries * group, queries, static_cast<int64_t>(sizes[queries - 1])};
    best_time = time;
  }
  return best;
}

std::vector<int64_t> divide_chosen_keys(const AttentionProblem& problem, const Sequence& sequence, int64_t kv_head,
                                        Range keys, int64_t parts) {
  constexpr int64_t kSampledQueries = 32, kSampledKeys = 1024;
  ChosenList list(problem);
  const Scratch scratch([&](Arena& arena) { list.allocate(arena, 1); });
  const int64_t queries = std::min(sequence.queries, kSampledQueries);
  const int64_t step =
      std::max<int64_t>(most_chosen_keys(*problem.chosen, queries, queries * keys.size()) / kSampledKeys, 1);
  std::vector<int32_t> sample;
  for (int64_t index = 0; index < queries; ++index) {
    const int64_t query = sequence.queries * (2 * index + 1) / (2 * queries);
    list.make(sequence, kv_head, {query, query + 1}, keys);
    for (int64_t place = step * index / queries; place < list.size(); place += step)
      sample.push_back(*list.from(place).keys);
  }
  std::ranges::sort(sample);
  std::vector<int64_t> bounds = {keys.begin};
  for (int64_t part = 1; part < parts && !sample.empty(); ++part) {
    if (const int32_t key = sample[std::ssize(sample) * part / parts]; key > bounds.back()) bounds.push_back(key);
  }
  bounds.push_back(keys.end);
  return bounds;
}

}  // namespace foveal::cpu
