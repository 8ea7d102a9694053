// Each sequence's family and key blocks, for both passes.
#include "backends/cpu/common/tiling.h"

#include <stdexcept>

#include "base/text.h"

namespace foveal::cpu {
namespace {

SequencePlan with_keys_and_family(const AttentionProblem& problem, const Isa& isa, SequencePlan plan) {
  const Sequence& sequence = plan.sequence;
  plan.first_key = sequence.first_key(problem, 0);
  plan.end_key = std::max(plan.first_key, sequence.end_key(problem, sequence.queries - 1));
  plan.family = &choose_family(problem, isa, plan.workload());
  plan.family_plan = plan.family->plan(problem, isa);
  return plan;
}

}  // namespace

Partition SequencePlan::panels(const AttentionProblem& problem, Range some_rows, int panel_rows, int lanes) const {
  // They are as equal as can be, since one of a single vector runs slowest.
  Partition result = Partition::at_most(some_rows.size(), panel_rows, lanes);
  // One vector may have idle lanes. Under the causal rule those cost least among the first rows, which see few keys.
  // Lists count their vectors from the first row.
  if (listed() || !lists.blocks.empty() || result.parts == 1) return result;
  const auto keys_of = [&](int64_t row) { return reach_of(problem, 0, {row, row + 1}).keys.size(); };
  result.ragged_first = 2 * keys_of(some_rows.begin) < keys_of(some_rows.end - 1);
  return result;
}

Reach SequencePlan::reach_of(const AttentionProblem& problem, int64_t kv_head, Range some_rows) const {
  if (shared != nullptr) {
    const ListedRow& first = shared->rows[some_rows.begin];
    return {{shared->members[first.sequence].first_key(problem, first.query), end_key}};
  }
  const int64_t group = problem.heads / problem.kv_heads;
  Range queries{some_rows.begin / group, ceil_div(some_rows.end, group)};
  if (gathered() && !some_rows.empty()) {
    const auto listed = std::span(key_list(kv_head).rows).subspan(some_rows.begin, some_rows.size());
    const auto [first, last] = std::ranges::minmax(listed, {}, &ListedRow::query);
    queries = {first.query, last.query + 1};
  }
  const std::span<const BlockList> blocks = lists.blocks;
  return {keys_by_position(problem, sequence, queries),
          blocks.empty() ? QueryBlocks() : QueryBlocks(blocks[blocks.size() > 1 ? kv_head : 0], queries)};
}

SequencePlan plan_sequence(const AttentionProblem& problem, const Sequence& sequence, const Isa& isa,
                           SequenceLists lists) {
  const int64_t rows = sequence.queries * (problem.heads / problem.kv_heads);
  const ChosenTiles chosen = problem.chosen ? choose_tiles(problem, sequence, isa) : ChosenTiles{};
  return with_keys_and_family(problem, isa, {.sequence = sequence, .rows = rows, .lists = lists, .chosen = chosen});
}

SequencePlan plan_prefix(const AttentionProblem& problem, const SharedPrefix& prefix, const Isa& isa) {
  return with_keys_and_family(problem, isa,
                              {.sequence = prefix.members.front(), .rows = std::ssize(prefix.rows), .shared = &prefix});
}

int even_block_keys(const SequencePlan& plan, int max_keys) {
  if (plan.gathered()) max_keys *= 2;  // Each vector of rows takes only some of a block's keys.
  const int64_t keys = std::max<int64_t>(plan.end_key - plan.first_key, 1);
  return static_cast<int>(round_up(ceil_div(keys, ceil_div(keys, max_keys)), kMaxLanes));
}

void check_tiles(Tiles tiles, int lanes) {
  if (tiles.queries % lanes != 0 || tiles.keys % kMaxLanes != 0) {
    throw std::invalid_argument(concat("FOVEAL_TILES must have a multiple of ", lanes, " queries and of ", kMaxLanes,
                                       " keys for this CPU kernel, but is ", tiles.queries, "x", tiles.keys));
  }
}

/// Tiny work tiles always go several at a time, so that threads do not contend for the queue. Short ones do while many
/// are left. Neighbours in the queue are heads that lie side by side in memory, so what the hardware prefetches for one
/// serves the next, and is not taken from another core.
Grain grain_for(const TileCosts& costs, int threads) {
  constexpr double kGrainsPerThread = 128, kMostScores = 1 << 20, kRoundsLeft = 3;
  const double largest = std::max(costs.largest, 1.0);
  const auto least = std::max<int64_t>(1, static_cast<int64_t>(costs.total / largest / threads / kGrainsPerThread));
  // The long work tiles come first. The more they stand out, the less their count says of the time that is left.
  const double evenness = std::min(costs.total / largest / static_cast<double>(std::max<int64_t>(costs.count, 1)), 1.0);
  return {.least = least,
          .most = std::max(least, static_cast<int64_t>(kMostScores / largest)),
          .fraction = evenness * evenness / (kRoundsLeft * threads)};
}

}  // namespace foveal::cpu
