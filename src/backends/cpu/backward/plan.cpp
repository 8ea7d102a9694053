// Choosing the backward's work tiles, and the order in which they add up.
#include "backends/cpu/backward/plan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>
#include <utility>

#include "backends/cpu/common/addressing.h"
#include "backends/cpu/masks/chosen_list.h"

namespace foveal::cpu {
namespace {

/// A key block with its accumulators should stay in the second-level cache while a query tile's rows stream past it.
Tiles preferred_tiles(const AttentionProblem& problem) {
  const int64_t columns = problem.dim + problem.dim_v;
  if (columns > 512) return {.queries = 192, .keys = 48};
  if (columns > 256) return {.queries = 288, .keys = 96};
  return {.queries = 576, .keys = 128};
}

/// In a packed batch, the two sequences without keys take the keys before the first sequence and after the last, whose
/// gradients must be zeroed.
BackwardSequence plan_with_keys(const AttentionProblem& problem, int64_t index, const Isa& isa, SequenceLists lists) {
  BackwardSequence plan{plan_sequence(problem, sequence_at(problem, index), isa, lists), problem.seq_k};
  if (plan.rows == 0) plan.end_key = plan.first_key;
  if (!problem.packed()) return plan;
  const Indices& bounds = problem.cu_seqlens_k;
  if (index > problem.batch) plan.sequence.first_k = bounds[problem.batch];
  const int64_t end = index < problem.batch ? bounds[index + 1] : index == problem.batch ? bounds[0] : problem.seq_k;
  plan.keys = end - plan.sequence.first_k;
  return plan;
}

/// Packing a row or a key, and writing its gradient, costs about as much as kKeyLoadCost scores.
double cost_of(double rows, double keys, double keys_per_row) {
  return rows * keys_per_row + (rows + keys) * kKeyLoadCost;
}

Reach reach_of(const AttentionProblem& problem, const BackwardWorkTile& work) {
  return work.plan->reach_of(problem, work.kv_head, {work.first_row, work.end_row});
}

/// Estimates the visible keys from a few evenly spaced rows, and from the block list.
float estimate_cost(const AttentionProblem& problem, const BackwardWorkTile& work) {
  constexpr int kSamples = 4;
  const Sequence& sequence = work.plan->sequence;
  const int64_t rows = work.end_row - work.first_row, group = problem.heads / problem.kv_heads;
  const auto keys = static_cast<double>(work.end_key - work.first_key);
  if (const ChosenTiles& chosen = work.plan->chosen) {
    const double share = keys / static_cast<double>(std::max<int64_t>(work.plan->end_key - work.plan->first_key, 1));
    return static_cast<float>(cost_of(rows, keys, share * static_cast<double>(chosen.keys)));
  }
  int64_t visible = 0;
  for (int i = 0; i < kSamples; ++i) {
    const int64_t query = (work.first_row + rows * (2 * i + 1) / (2 * kSamples)) / group;
    visible += std::max<int64_t>(0, std::min(work.end_key, sequence.end_key(problem, query)) -
                                        std::max(work.first_key, sequence.first_key(problem, query)));
  }
  const double listed = reach_of(problem, work).blocks.density({work.first_key, work.end_key}) * keys;
  return static_cast<float>(cost_of(rows, keys, std::min(static_cast<double>(visible) / kSamples, listed)));
}

double cost_of_all_heads(const AttentionProblem& problem, BackwardWorkTile head) {
  if (head.plan->lists.blocks.size() <= 1) return head.cost * static_cast<double>(problem.kv_heads);
  double cost = 0;
  for (; head.kv_head < problem.kv_heads; ++head.kv_head) cost += estimate_cost(problem, head);
  return cost;
}

/// How many parts a head's rows and its key blocks are divided into. Each cell is a work tile.
struct Grid {
  int64_t rows = 1, keys = 1;
};

/// The coarsest grid whose cells cost no more than `allowed`. Square cells have the least to pack and to reduce.
Grid choose_grid(const BackwardPlan& plan, const BackwardWorkTile& head, double allowed) {
  const int64_t rows = head.end_row, keys = head.end_key - head.first_key;
  if (keys == 0) return {};
  const Grid finest{ceil_div(rows, plan.panel_rows()), ceil_div(keys, head.plan->block_keys)};
  Grid grid;
  if (plan.accumulates_mask() && plan.problem.grad_mask.row_stride != 0) {
    // A work tile holds the mask's gradient for each of its scores, so its area is bounded.
    constexpr int64_t kMaxRows = 576, kMaxKeys = 576;
    grid = {ceil_div(rows, kMaxRows), std::min(finest.keys, ceil_div(keys, kMaxKeys))};
  }
  if (head.plan->chosen) return grid;
  const auto band = static_cast<double>(plan.problem.window_left + plan.problem.window_right + 1);
  while (head.cost > allowed) {
    const double height = static_cast<double>(rows) / grid.rows, width = static_cast<double>(keys) / grid.keys;
    const bool more_rows = grid.rows < finest.rows, more_keys = grid.keys < finest.keys;
    if (height * std::min(width, band) + width * kKeyLoadCost <= allowed || (!more_rows && !more_keys)) break;
    ++(more_rows && (height >= width || !more_keys) ? grid.rows : grid.keys);
  }
  return grid;
}

Ticket add_reduction(BackwardPlan& plan, int64_t counters, int64_t floats) {
  plan.reductions.push_back({counters, floats});
  return {.reduction = static_cast<int32_t>(plan.reductions.size() - 1)};
}

/// Adds the cells in which any row sees a key, and one without keys for rows that see none. Keys that the mask
/// function hides from all rows get one without rows.
void add_work_tiles(BackwardPlan& plan, const BackwardWorkTile& head, Grid grid) {
  if (grid.rows == 1 && grid.keys == 1) return plan.work_tiles.push_back(head);
  const AttentionProblem& problem = plan.problem;
  const int64_t dim = padded_columns(problem.dim), dim_v = padded_columns(problem.dim_v);
  const Partition rows{head.end_row, grid.rows, plan.row_unit(*head.plan)};
  const Partition keys{head.end_key - head.first_key, grid.keys, head.plan->block_keys};
  const auto first_dkv_reduction = static_cast<int32_t>(plan.reductions.size());
  for (int64_t j = 0; j < grid.keys; ++j) add_reduction(plan, 1, (keys.start(j + 1) - keys.start(j)) * (dim + dim_v));

  BackwardWorkTile cell = head;
  const auto add_cell = [&] {
    cell.cost = estimate_cost(problem, cell);
    plan.work_tiles.push_back(cell);
    cell.clears_hidden_keys = false;
  };
  const auto set_keys = [&](int64_t j) {
    cell.first_key = head.first_key + keys.start(j);
    cell.end_key = head.first_key + keys.start(j + 1);
  };
  std::vector<bool> seen(grid.keys);
  for (int64_t i = 0, leftmost = 0; i < grid.rows; ++i) {
    cell.first_row = rows.start(i);
    cell.end_row = rows.start(i + 1);
    const int64_t height = cell.end_row - cell.first_row;
    cell.dq_ticket = add_reduction(plan, plan.query_tiles(cell).parts, height * dim);
    const Reach reach = reach_of(problem, cell);
    const int64_t begin = reach.keys.begin - head.first_key, end = reach.keys.end - head.first_key;
    const size_t earlier_tiles = plan.work_tiles.size();
    while (leftmost > 0 && keys.start(leftmost) > begin) --leftmost;
    while (begin < end && keys.start(leftmost + 1) <= begin) ++leftmost;
    for (int64_t j = leftmost; begin < end && keys.start(j) < end; ++j) {
      set_keys(j);
      if (reach.blocks.trim({cell.first_key, cell.end_key}).empty()) continue;
      seen[j] = true;
      cell.dkv_ticket.reduction = first_dkv_reduction + static_cast<int32_t>(j);
      const int64_t side = std::max(grid.rows, grid.keys);
      cell.diagonal = static_cast<int32_t>((i - j + side) % side);
      add_cell();
    }
    if (plan.work_tiles.size() > earlier_tiles) continue;
    cell.end_key = cell.first_key;
    cell.dkv_ticket = {};
    add_cell();
  }
  cell.first_row = cell.end_row = 0;
  cell.dq_ticket = cell.dkv_ticket = cell.mask_ticket = {};
  for (int64_t j = 0; j < grid.keys; ++j) {
    set_keys(j);
    if (!seen[j]) add_cell();
  }
}

/// With chosen keys a head is divided by its keys alone, so that each work tile has its keys' gradients to itself.
int64_t count_key_ranges(const AttentionProblem& problem, const BackwardWorkTile& head, double allowed) {
  constexpr int64_t kMinKeys = 32, kEfficientKeys = 96, kCachedFloats = 1 << 19, kFewQueries = 32;
  const ChosenTiles& chosen = head.plan->chosen;
  const int64_t keys = head.end_key - head.first_key;
  const int64_t for_threads = std::min(static_cast<int64_t>(std::ceil(head.cost / allowed)), chosen.keys / kMinKeys);
  // A single query adds little to each of its keys' accumulators, so those must stay in cache for the next queries.
  if (chosen.queries > 1 || head.plan->sequence.queries < kFewQueries) return for_threads;
  return std::max(for_threads,
                  std::min(keys * (problem.dim + problem.dim_v) / kCachedFloats, chosen.keys / kEfficientKeys));
}

void add_key_ranges(BackwardPlan& plan, const BackwardWorkTile& head, int64_t parts) {
  if (parts < 2) return plan.work_tiles.push_back(head);
  const std::vector<int64_t> bounds =
      divide_chosen_keys(plan.problem, head.plan->sequence, head.kv_head, {head.first_key, head.end_key}, parts);
  BackwardWorkTile part = head;
  part.cost /= static_cast<float>(bounds.size() - 1);
  part.dq_ticket = add_reduction(plan, plan.query_tiles(head).parts, head.end_row * padded_columns(plan.problem.dim));
  // The last keys go first. Under the causal rule they are quickest through the early queries, so none waits for them.
  for (size_t end = bounds.size() - 1; end > 0; --end, ++part.diagonal) {
    part.first_key = bounds[end - 1];
    part.end_key = bounds[end];
    part.clears_hidden_keys = end == 1;
    plan.work_tiles.push_back(part);
  }
}

/// Whether a window or a mask hides most of a head's scores. Dividing such a head is dear, since each cell packs and
/// reduces all its rows and keys for the few scores that they have there.
bool is_sparse(const BackwardWorkTile& head) {
  return head.plan->chosen ||
         4 * head.cost < static_cast<float>(head.end_row) * static_cast<float>(head.end_key - head.first_key);
}

/// Whether the threads would finish at about the same time if no head were divided.
bool whole_heads_balance(const BackwardPlan& plan, const std::vector<BackwardWorkTile>& sequences, double cost) {
  constexpr double kTolerance = 1.05;
  std::priority_queue<double, std::vector<double>, std::greater<>> ends({}, std::vector<double>(plan.threads));
  for (BackwardWorkTile head : sequences) {
    for (; head.kv_head < plan.problem.kv_heads; ++head.kv_head) {
      const double end =
          ends.top() + (head.plan->lists.blocks.size() > 1 ? estimate_cost(plan.problem, head) : head.cost);
      if (end > kTolerance * cost / plan.threads) return false;
      ends.pop();
      ends.push(end);
    }
  }
  return true;
}

/// A head stays whole if the heads after it can keep the other threads busy meanwhile. So only about as many are
/// divided as there are threads, which bounds the reductions' workspace.
void tile_heads(BackwardPlan& plan, const std::vector<BackwardWorkTile>& sequences, double cost) {
  constexpr double kEfficientCell = 384 * 384, kMinCell = 96 * 96, kFewCells = 4, kManyCells = 16;
  const double per_thread = cost / plan.threads;
  // Each range of chosen keys packs all the rows again.
  const double efficient = plan.problem.chosen
                               ? per_thread / 1.99
                               : std::clamp(kEfficientCell, per_thread / kManyCells, per_thread / kFewCells);
  const double smallest = std::max(efficient, kMinCell);

  const BackwardProblem& problem = plan.problem;
  const bool by_batch = problem.grad_mask.batch_stride != 0, by_head = problem.grad_mask.head_stride != 0;
  const int64_t mask_heads = by_head ? problem.kv_heads : 1;
  if (plan.accumulates_mask())
    plan.reductions.resize((by_batch ? problem.batch : 1) * mask_heads, {.counters = 1, .floats = 0});

  const Ticket captured = plan.accumulates_captured() ? add_reduction(plan, 1, 0) : Ticket{};

  const bool balanced =
      plan.threads > 1 && std::ranges::any_of(sequences, is_sparse) && whole_heads_balance(plan, sequences, cost);
  plan.work_tiles.reserve(sequences.size() * problem.kv_heads);
  for (BackwardWorkTile head : sequences) {
    head.captured_ticket = captured;
    for (; head.kv_head < problem.kv_heads; ++head.kv_head) {
      if (plan.accumulates_mask()) {
        const int64_t batch = by_batch ? head.plan->sequence.batch : 0;
        head.mask_ticket.reduction = static_cast<int32_t>(batch * mask_heads + head.kv_head % mask_heads);
      }
      if (head.plan->lists.blocks.size() > 1) head.cost = estimate_cost(problem, head);
      cost -= head.cost;
      constexpr double kRounding = 1.001;
      const bool whole = plan.threads == 1 || (balanced && is_sparse(head));
      const double allowed = whole ? head.cost : std::max(kRounding * cost / (plan.threads - 1), smallest);
      const Grid grid = choose_grid(plan, head, allowed);
      problem.chosen&& grid.rows* grid.keys == 1 ? add_key_ranges(plan, head, count_key_ranges(problem, head, allowed))
                                                 : add_work_tiles(plan, head, grid);
    }
  }
}

/// Long work tiles go first, so that short ones can fill the gaps at the end. Going by diagonals keeps those of one
/// reduction apart, so that they seldom wait for each other.
void sort_work_tiles(std::vector<BackwardWorkTile>& tiles) {
  const auto earlier = [](const BackwardWorkTile& a, const BackwardWorkTile& b) {
    return a.cost != b.cost ? a.cost > b.cost : a.diagonal < b.diagonal;
  };
  if (!std::is_sorted(tiles.begin(), tiles.end(), earlier)) std::stable_sort(tiles.begin(), tiles.end(), earlier);
}

/// Numbers the tickets in the order of the queue, so a work tile waits only for ones that some thread has already
/// taken, and lays out the semaphores and the workspace.
void number_tickets(BackwardPlan& plan) {
  const auto for_each_ticket = [&](const auto& function) {
    for (BackwardWorkTile& work : plan.work_tiles) {
      for (Ticket* ticket : {&work.dq_ticket, &work.dkv_ticket, &work.mask_ticket, &work.captured_ticket}) {
        if (!ticket->alone()) function(*ticket, plan.reductions[ticket->reduction]);
      }
    }
  };
  for_each_ticket(
      [](Ticket& ticket, Reduction& reduction) { ticket.place = static_cast<int32_t>(reduction.work_tiles++); });
  for_each_ticket(
      [](Ticket& ticket, const Reduction& reduction) { ticket = reduction.work_tiles == 1 ? Ticket{} : ticket; });
  for (Reduction& reduction : plan.reductions) {
    if (reduction.work_tiles <= 1) continue;
    reduction.first_counter = std::exchange(plan.counters, plan.counters + reduction.counters);
    reduction.first_float = std::exchange(plan.floats, plan.floats + reduction.floats);
  }
}

void measure_scratch(BackwardPlan& plan) {
  for (const BackwardWorkTile& work : plan.work_tiles) {
    plan.max_rows = std::max(plan.max_rows, std::min<int64_t>(work.end_row - work.first_row, plan.tiles.queries));
    plan.max_query_tiles = std::max(plan.max_query_tiles, plan.query_tiles(work).parts);
    plan.max_keys = std::max(plan.max_keys, work.end_key - work.first_key);
    int64_t keys = plan.streams_dkv(work) ? work.plan->block_keys : work.end_key - work.first_key;
    if (plan.problem.chosen && work.dkv_ticket.alone())
      keys = most_chosen_keys(*plan.problem.chosen, work.plan->sequence.queries, keys);
    plan.max_dkv_keys = std::max(plan.max_dkv_keys, keys);
    plan.max_mask_floats = std::max(plan.max_mask_floats, plan.mask_rows(work) * BackwardPlan::mask_stride(work));
  }
}

}  // namespace

int64_t BackwardPlan::mask_rows(const BackwardWorkTile& work) const {
  if (!accumulates_mask() || work.first_key == work.end_key) return 0;
  const int64_t rows = work.end_row - work.first_row;
  if (problem.grad_mask.row_stride != 0) return rows;
  return problem.grad_mask.head_stride != 0 ? std::min(rows, problem.heads / problem.kv_heads) : 1;
}

BackwardPlan plan_backward(const BackwardProblem& problem, const Isa& isa, int threads, std::optional<Tiles> forced,
                           const BlockLists& lists) {
  const int lanes = isa.kernels->lanes;
  if (forced) check_tiles(*forced, lanes);
  const Tiles tiles = forced.value_or(preferred_tiles(problem));
  BackwardPlan plan{.problem = problem, .lanes = lanes, .tiles = {problem.chosen ? 0 : tiles.queries, kMaxLanes}};
  // Work tiles point into it.
  plan.sequences.reserve(sequence_count(problem));

  std::vector<BackwardWorkTile> first_heads;
  double cost = 0;
  for (int64_t index = 0; index < sequence_count(problem); ++index) {
    const BackwardSequence planned = plan_with_keys(problem, index, isa, lists.of(index));
    if (planned.rows == 0 && planned.keys == 0) continue;
    BackwardSequence& sequence = plan.sequences.emplace_back(planned);
    sequence.block_keys = forced || sequence.chosen ? tiles.keys : even_block_keys(sequence, tiles.keys);
    if (sequence.chosen) {
      plan.tiles.queries = std::max(plan.tiles.queries, static_cast<int>(sequence.chosen.rows));
      plan.list_queries = std::max(plan.list_queries, sequence.chosen.queries);
    }
    plan.tiles.keys = std::max(plan.tiles.keys, sequence.block_keys);
    BackwardWorkTile& head = first_heads.emplace_back(BackwardWorkTile{.plan = &sequence,
                                                                       .end_row = sequence.rows,
                                                                       .first_key = sequence.first_key,
                                                                       .end_key = sequence.end_key,
                                                                       .clears_hidden_keys = true});
    head.cost = estimate_cost(problem, head);
    cost += cost_of_all_heads(problem, head);
  }
  sort_work_tiles(first_heads);

  const auto per_score = static_cast<double>(3 * problem.dim + 2 * problem.dim_v);
  plan.threads = cost * per_score < kMinParallelWork ? 1 : threads;
  tile_heads(plan, first_heads, cost);
  sort_work_tiles(plan.work_tiles);
  number_tickets(plan);
  measure_scratch(plan);
  // A thread that held several work tiles of a reduction would keep the others waiting.
  if (plan.counters == 0)
    plan.grain = grain_for({std::ssize(plan.work_tiles), cost, plan.work_tiles.front().cost}, plan.threads);
  return plan;
}

}  // namespace foveal::cpu
