// Choosing the forward's key blocks, splits and query tiles.
#include "backends/cpu/forward/plan.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "backends/cpu/forward/rounded_blocks.h"

#include "backends/cpu/masks/chosen_list.h"

namespace foveal::cpu {
namespace {

/// A panel's scores should stay in the first-level cache, and a packed key block in the second while the queries and
/// accumulators of a query tile stream past it.
Tiles preferred_tiles(const AttentionProblem& problem) {
  const int64_t columns = problem.dim + problem.dim_v;
  if (columns > 512) return {.queries = 192, .keys = 64};
  if (columns > 256) return {.queries = 384, .keys = 96};
  return {.queries = 576, .keys = 128};
}

int choose_block_keys(const SequencePlan& plan, Tiles tiles, bool forced) {
  const std::optional<int> own = plan.family_plan.block_keys;
  if (forced) return std::min(tiles.keys, own.value_or(tiles.keys));
  if (plan.chosen) return own.value_or(tiles.keys);
  if (own && plan.end_key - plan.first_key > *own) return *own;
  return even_block_keys(plan, own.value_or(tiles.keys * plan.family_plan.tile_factor));
}

/// In rows times keys, for one KV head. Even with no keys there is the output to write.
double cost(const SequencePlan& plan) {
  return static_cast<double>(plan.rows + kKeyLoadCost) * static_cast<double>(plan.end_key - plan.first_key + 4);
}

/// Split-KV, for sequences whose rows alone give too few work tiles. It changes the rounding, so it aims at a fixed
/// number of work tiles whatever the threads, which also bounds the memory for partial results. A deterministic call
/// aims at that number for each sequence, so that the rest of the batch has no say.
void choose_splits(ForwardPlan& plan) {
  constexpr double kWorkTiles = 64;
  constexpr int64_t kSmallQueryTile = 96, kMinKeys = 512;
  for (ForwardSequence& sequence : plan.sequences) {
    const int64_t keys = sequence.end_key - sequence.first_key;
    const double total =
        plan.problem.deterministic ? cost(sequence) * static_cast<double>(plan.problem.kv_heads) : plan.cost;
    // Where heads will go together, shorter splits make up for some of the work tiles that this loses.
    const double tiles = kWorkTiles * (plan.problem.kv_heads > 1 && sequence.family_plan.max_kv_heads > 1 ? 2 : 1);
    const int64_t tile_rows = sequence.chosen ? sequence.chosen.rows : std::min(sequence.rows, kSmallQueryTile);
    const double wanted_keys = total / tiles / static_cast<double>(tile_rows + kKeyLoadCost);
    const int64_t min_keys = std::max({kMinKeys, 2 * sequence.rows, static_cast<int64_t>(std::min(wanted_keys, 1e12))});
    const int64_t even_keys = ceil_div(keys, std::max<int64_t>(1, keys / min_keys));
    sequence.split_keys = round_up(std::max<int64_t>(even_keys, 1), sequence.block_keys);
    sequence.splits = std::max<int64_t>(1, ceil_div(keys, sequence.split_keys));
    const int64_t longest = sequence.chosen
                                ? most_chosen_keys(*plan.problem.chosen, sequence.chosen.queries, plan.problem.seq_k)
                                : std::min(keys, sequence.split_keys);
    plan.has_chunks |= longest > sequence.chunk_keys();
  }
}

void place_partials(ForwardPlan& plan) {
  // By batch row: the parts that shared prefixes give it, and then where the next of those goes
  std::vector<Partials> shared(plan.prefixes.empty() ? 0 : plan.problem.batch);
  for (const ForwardSequence& each : plan.sequences) {
    if (each.shared == nullptr) continue;
    for (const Sequence& member : each.shared->members) shared[member.batch].parts += each.splits;
  }
  for (ForwardSequence& each : plan.sequences) {
    if (each.shared != nullptr) continue;
    // The rows that are in no sequence also count as batch row 0, and have no keys.
    const bool shares = !shared.empty() && each.sequence.key_start > 0;
    each.partials = {plan.partials, each.rows, each.splits + (shares ? shared[each.sequence.batch].parts : 0)};
    if (shares) shared[each.sequence.batch] = {plan.partials + each.splits, each.rows, each.partials.parts};
    if (!each.writes_output()) plan.partials += plan.problem.kv_heads * each.rows * each.partials.parts;
  }
  for (ForwardSequence& each : plan.sequences) {
    if (each.shared == nullptr) continue;
    for (const Sequence& member : each.shared->members) {
      each.partials_of_members.push_back(shared[member.batch]);
      shared[member.batch].first += each.splits;
    }
  }
}

/// Blocks that are dear to pack are shared, as far as the memory for that goes.
void share_blocks(ForwardPlan& plan) {
  int64_t left = RoundedBlocks::kMaxBytes;
  for (ForwardSequence& sequence : plan.sequences) {
    if (sequence.family_plan.packing_cost == 1) continue;
    const int64_t bytes = RoundedBlocks::bytes_for(plan.problem, sequence);
    sequence.shares_blocks = bytes <= left;
    left -= sequence.shares_blocks ? bytes : 0;
    if (!sequence.shares_blocks) plan.packing_cost = std::max(plan.packing_cost, sequence.family_plan.packing_cost);
  }
}

/// A work tile takes as many KV heads as its family allows, as far as that leaves each thread a few work tiles.
void group_heads(ForwardPlan& plan) {
  constexpr int64_t kTilesPerThread = 4;
  const int64_t kv_heads = plan.problem.kv_heads;
  int64_t splits = 0;
  for (const ForwardSequence& sequence : plan.sequences)
    splits += sequence.splits * (sequence.chosen ? ceil_div(sequence.rows, sequence.chosen.rows) : 1);
  const int64_t min_groups = plan.threads > 1 ? ceil_div(kTilesPerThread * plan.threads, splits) : 1;
  for (ForwardSequence& sequence : plan.sequences) {
    // Many heads only with few rows, whose queries and sums stay in the first-level cache.
    const int64_t fitting =
        std::max<int64_t>(kMaxDecodeTileRows / kMaxDecodeRows, kMaxDecodeRows / sequence.workload().rows);
    const bool share_list =
        sequence.chosen && !plan.problem.chosen->differ_by_head() && !sequence.family_plan.single_panel;
    const int64_t most_heads = share_list ? fitting : std::min<int64_t>(sequence.family_plan.max_kv_heads, fitting);
    const int64_t groups = std::max(ceil_div(kv_heads, most_heads), min_groups);
    sequence.heads_per_tile = static_cast<int>(ceil_div(kv_heads, groups));
  }
}

/// A sequence that is much longer than the others gets smaller query tiles, lest one of them outlast all other work.
int64_t count_query_tiles(const ForwardPlan& plan, const ForwardSequence& sequence) {
  if (sequence.chosen) return ceil_div(sequence.rows, sequence.chosen.rows);
  if (sequence.family_plan.single_panel) return 1;
  const double fraction = cost(sequence) / static_cast<double>(sequence.splits) / plan.cost;
  const auto fair = static_cast<int64_t>(fraction * 2 * (plan.threads - 1));
  return std::max(ceil_div(sequence.rows, plan.tiles.queries),
                  std::min(fair, ceil_div(sequence.rows, plan.panel_rows())));
}

void tile_queries(ForwardPlan& plan, int tile_rows) {
  plan.tiles.queries = tile_rows;
  plan.work_tiles = plan.max_panels = 0;
  for (ForwardSequence& sequence : plan.sequences) {
    sequence.query_tiles = count_query_tiles(plan, sequence);
    sequence.first_work_tile = plan.work_tiles;
    plan.work_tiles +=
        ceil_div(plan.problem.kv_heads, sequence.heads_per_tile) * sequence.query_tiles * sequence.splits;
    const int64_t panels = ceil_div(std::min<int64_t>(sequence.workload().rows, tile_rows), plan.panel_rows());
    plan.max_panels = std::max(plan.max_panels, panels * sequence.heads_at_once());
  }
}

/// With few work tiles, tries smaller query tiles: they fill the last wave of threads better, but each packs the keys
/// again.
void balance(ForwardPlan& plan) {
  constexpr int kEnoughWaves = 16;
  constexpr double kStraggler = 0.25;  // Threads drift apart, so the last finishes this much of a work tile late.
  if (plan.threads == 1 || plan.work_tiles >= int64_t{kEnoughWaves} * plan.threads) return;
  double rows = 0;
  for (const ForwardSequence& sequence : plan.sequences) {
    rows += static_cast<double>(plan.problem.kv_heads * sequence.rows * sequence.splits);
  }
  const double overhead = kKeyLoadCost * plan.packing_cost + plan.setup_cost * rows / plan.cost;  // In rows
  const auto time = [&] {
    const double waves = static_cast<double>(ceil_div(plan.work_tiles, plan.threads)) + kStraggler;
    return waves * (rows / static_cast<double>(plan.work_tiles) + overhead);
  };
  const int panel = plan.panel_rows();
  int best = plan.tiles.queries;
  double best_time = time();
  const int useful = panel * static_cast<int>(plan.max_panels);
  for (int tile_rows = std::min(best, useful) - panel; tile_rows >= panel; tile_rows -= panel) {
    tile_queries(plan, tile_rows);
    if (time() >= best_time) continue;
    best = tile_rows;
    best_time = time();
  }
  tile_queries(plan, best);
}

Grain choose_grain(const ForwardPlan& plan) {
  double max_cost = 1;
  for (const ForwardSequence& sequence : plan.sequences) {
    const auto tiles = static_cast<double>(sequence.query_tiles * sequence.splits);
    max_cost = std::max(max_cost, cost(sequence) * sequence.heads_per_tile / tiles);
  }
  return grain_for({plan.work_tiles, plan.cost, max_cost}, plan.threads);
}

/// Under a mask function any rows may be the long ones, so the work tiles are put in order one by one. So are
/// those that are dear to start, since they are few. Where threads take several at a time, there are too many for the
/// order to matter.
void order_by_visible_scores(ForwardPlan& plan) {
  if (plan.threads == 1 || plan.grain.least > 1) return;
  plan.grain = {};
  std::vector<double> costs;
  for (int64_t index = 0; index < plan.work_tiles; ++index) {
    const WorkTile work = plan.work_tile(index);
    const double keys =
        work.blocks.density({work.first_key, work.end_key}) * static_cast<double>(work.end_key - work.first_key);
    costs.push_back(keys * work.kv_heads * (work.rows + kKeyLoadCost));
  }
  plan.order.resize(costs.size());
  std::iota(plan.order.begin(), plan.order.end(), 0);
  std::stable_sort(plan.order.begin(), plan.order.end(), [&](int64_t a, int64_t b) { return costs[a] > costs[b]; });
}

}  // namespace

ForwardPlan plan_forward(const AttentionProblem& problem, const Isa& isa, int threads, std::optional<Tiles> forced,
                         const BlockLists& lists) {
  ForwardPlan plan{.problem = problem, .isa = isa, .lanes = isa.kernels->lanes};
  if (forced) check_tiles(*forced, plan.lanes);
  const Tiles tiles = forced.value_or(preferred_tiles(problem));
  plan.prefixes = find_shared_prefixes(problem, lists);
  plan.sequences.reserve(sequence_count(problem) + plan.prefixes.size());

  int tile_factor = 1;
  const auto add = [&](const SequencePlan& planned) {
    ForwardSequence& added = plan.sequences.emplace_back(ForwardSequence{planned});
    if (added.chosen) {
      added.first_key = 0;
      added.end_key = added.chosen.keys;
      plan.tiles.queries = std::max(plan.tiles.queries, static_cast<int>(added.chosen.rows));
      plan.list_queries = std::max(plan.list_queries, added.chosen.queries);
    }
    added.block_keys = choose_block_keys(added, tiles, forced.has_value());
    plan.tiles.keys = std::max(plan.tiles.keys, added.block_keys);
    tile_factor = std::max(tile_factor, added.family_plan.tile_factor);
    plan.scratch_columns = std::max(plan.scratch_columns, added.family_plan.scratch_columns);
    plan.setup_cost = std::max(plan.setup_cost, added.family_plan.setup_cost);
    plan.cost += cost(added) * static_cast<double>(problem.kv_heads);
  };
  std::vector<int64_t> shared_keys(plan.prefixes.empty() ? 0 : sequence_count(problem));
  for (const SharedPrefix& prefix : plan.prefixes) {
    add(plan_prefix(problem, prefix, isa));
    for (const Sequence& member : prefix.members) {
      shared_keys[member.batch] = std::max(shared_keys[member.batch], member.key_end);
    }
  }
  for (int64_t index = 0; index < sequence_count(problem); ++index) {
    Sequence sequence = sequence_at(problem, index);
    if (!shared_keys.empty()) sequence.key_start = shared_keys[index];
    if (sequence.queries > 0) add(plan_sequence(problem, sequence, isa, lists.of(index)));
  }
  // Long work tiles go first, so that short ones can fill the gaps at the end.
  const auto longer = [](const SequencePlan& a, const SequencePlan& b) { return cost(a) > cost(b); };
  if (!std::is_sorted(plan.sequences.begin(), plan.sequences.end(), longer)) {
    std::stable_sort(plan.sequences.begin(), plan.sequences.end(), longer);
  }

  const bool small = plan.cost * static_cast<double>(problem.dim + problem.dim_v) < kMinParallelWork;
  plan.threads = small ? 1 : threads;
  choose_splits(plan);
  place_partials(plan);
  share_blocks(plan);
  group_heads(plan);
  const int tile_rows = forced ? tiles.queries : tiles.queries * (plan.packing_cost == 1 ? tile_factor : 2);
  tile_queries(plan, problem.chosen ? plan.tiles.queries : tile_rows);
  if (!forced && !problem.chosen) balance(plan);
  plan.grain = choose_grain(plan);
  if (!lists.of(0).blocks.empty() || plan.setup_cost > 0) order_by_visible_scores(plan);
  return plan;
}

WorkTile ForwardPlan::work_tile(int64_t index) const {
  if (!order.empty()) index = order[index];
  const auto before = [](int64_t i, const ForwardSequence& sequence) { return i < sequence.first_work_tile; };
  const ForwardSequence& plan = *std::prev(std::upper_bound(sequences.begin(), sequences.end(), index, before));
  index -= plan.first_work_tile;
  // The last rows go first: under a causal mask they see the most keys, and the short work tiles then fill the gaps.
  const int64_t tile = plan.query_tiles - 1 - index % plan.query_tiles;
  index /= plan.query_tiles;
  // Query tiles are whole vectors, as equal as can be, and the earlier ones take what is left over.
  const int64_t vectors = ceil_div(plan.rows, lanes);
  const int64_t each = vectors / plan.query_tiles, longer = vectors % plan.query_tiles;
  const auto start = [&](int64_t t) {
    return std::min(plan.rows, plan.chosen ? t * plan.chosen.rows : (t * each + std::min(t, longer)) * lanes);
  };
  const int64_t first_row = start(tile), end_row = start(tile + 1);
  const int64_t head_groups = ceil_div(problem.kv_heads, plan.heads_per_tile);
  const int64_t kv_head = index % head_groups * plan.heads_per_tile;
  const int64_t split = index / head_groups, origin = plan.first_key + split * plan.split_keys;
  const auto [by_position, blocks] =
      plan.chosen ? Reach{{0, kMaxLength}} : plan.reach_of(problem, kv_head, {first_row, end_row});
  const int64_t split_end = plan.chosen && split + 1 == plan.splits ? kMaxLength : origin + plan.split_keys;
  const int64_t skipped = std::max<int64_t>(by_position.begin - origin, 0);
  const Range keys = blocks.trim({origin + skipped - skipped % 2, std::min(split_end, by_position.end)});
  return {.plan = &plan,
          .kv_head = kv_head,
          .first_row = first_row,
          .kv_heads = static_cast<int>(std::min<int64_t>(plan.heads_per_tile, problem.kv_heads - kv_head)),
          .rows = static_cast<int>(end_row - first_row),
          .split = split,
          .first_key = keys.begin,
          .end_key = keys.end,
          .blocks = blocks};
}

}  // namespace foveal::cpu
