// The backward's main loop.
#include "backends/cpu/backward/worker.h"

#include <algorithm>
#include <utility>

namespace foveal::cpu {
namespace {

/// q, grad_out and out of the next query tile, and grad_q of this one.
constexpr int kPrefetchedTensors = 4;

}  // namespace

BackwardWorker::BackwardWorker(const BackwardPlan& plan, const Kernels& kernels, const ScoreParams& params,
                               const Programs* programs, const BackwardEpilogue& epilogue,
                               const RowGradients& row_gradients, TaskQueue& queue)
    : problem_(plan.problem),
      plan_(plan),
      params_(params),
      programs_(programs),
      epilogue_(epilogue),
      queue_(queue),
      panel_floats_(int64_t{plan.panel_rows()} * (plan.tiles.keys + 2 * kOverrun)),
      captured_(problem_.variant),
      queries_(plan, kernels, params, row_gradients),
      blocks_(problem_),
      grad_k_rows_(problem_.grad_k, problem_.dim),
      grad_v_rows_(problem_.grad_v, problem_.dim_v),
      scratch_([this](Arena& arena) { allocate(arena); }) {}

void BackwardWorker::allocate(Arena& arena) {
  const int64_t dim = padded_columns(problem_.dim), dim_v = padded_columns(problem_.dim_v);
  queries_.allocate(arena);
  blocks_.allocate(arena, plan_.tiles.keys, plan_.list_queries);
  slots_.allocate(arena);
  grad_k_rows_.allocate(arena, std::min<int64_t>(plan_.tiles.keys, problem_.seq_k));
  grad_v_rows_.allocate(arena, std::min<int64_t>(plan_.tiles.keys, problem_.seq_k));
  arena.take(prefetch_offsets_, kPrefetchedTensors * plan_.max_rows);
  arena.take(final_ends_, plan_.max_query_tiles);
  arena.take(key_columns_, plan_.tiles.keys * dim);
  arena.take(scores_, kGroupPanels * panel_floats_);
  arena.take(grad_scores_, kGroupPanels * panel_floats_);
  arena.take(groups_, ceil_div<int64_t>(plan_.max_rows, int64_t{kGroupPanels} * plan_.panel_rows()));
  arena.take(listed_.keys, plan_.tiles.keys + kMaxLanes);
  arena.take(listed_.seen_by, plan_.tiles.keys + kMaxLanes);
  arena.take(staging_, panel_floats_);
  arena.take(row_pairs_,
             problem_.dtype == DType::bfloat16 ? (kOverrun + plan_.tiles.keys + kMaxLanes) * kRowPairsStride : 0);
  arena.take(bias_, problem_.mask ? panel_floats_ : 0);
  const int64_t dkv_rows = problem_.chosen ? 0 : plan_.max_dkv_keys + kOverrun;
  arena.take(dkv_.grad_k, dkv_rows * dim);
  arena.take(dkv_.grad_v, dkv_rows * dim_v);
  arena.take(grad_mask_, plan_.max_mask_floats);
  if (programs_ != nullptr) functions_ = programs_->for_thread(arena, plan_.tiles.keys);
  functions_.captured = &captured_;
}

void BackwardWorker::drain() {
  queue_.drain([&](int64_t index) { run(plan_.work_tiles[index]); });
}

BackwardWorker::Extent BackwardWorker::extent_of(const BackwardWorkTile& work, int64_t tile) const {
  const Partition tiles = plan_.query_tiles(work);
  const int64_t first_row = work.first_row + tiles.start(tile);
  const int rows = tiles.size(tile);
  const auto [by_position, blocks] = work.plan->reach_of(problem_, work.kv_head, {first_row, first_row + rows});
  const Range keys = blocks.trim(by_position.within({work.first_key, work.end_key}));
  return {.first_row = first_row,
          .first_key = keys.begin,
          .end_key = keys.end,
          .rows = rows,
          .last = tile + 1 == tiles.parts,
          .blocks = blocks};
}

/// Under a window or a mask, the query tiles leave keys behind as they go. dK and dV of those are stored at once, while
/// they are in cache.
void BackwardWorker::find_final_ends() {
  const BackwardWorkTile& work = *work_;
  int64_t end = work.dkv_ticket.alone() ? work.end_key : work.first_key;
  for (int64_t tile = plan_.query_tiles(work).parts - 1; tile >= 0; --tile) {
    final_ends_[tile] = end;
    if (tile == 0 || end == work.first_key) continue;
    if (const Extent extent = extent_of(work, tile); extent.first_key < extent.end_key)
      end = std::min(end, extent.first_key);
  }
}

void BackwardWorker::run(const BackwardWorkTile& work) {
  work_ = &work;
  dkv_first_key_ = cleared_end_ = stored_end_ = work.first_key;
  problem_.chosen ? slots_.start(work) : find_final_ends();
  std::fill_n(grad_mask_, plan_.mask_rows(work) * BackwardPlan::mask_stride(work), 0.0f);

  for (int64_t tile = 0; tile < plan_.query_tiles(work).parts; ++tile) {
    problem_.chosen ? run_chosen_tile(tile) : run_query_tile(tile);
    epilogue_.store_dq(work, tile, queries_.grad_q());
  }
  if (plan_.streams_dkv(work)) skip_to(work.end_key);
  problem_.chosen ? slots_.store(epilogue_) : store_dkv(work.end_key);
  if (plan_.accumulates_mask()) epilogue_.add_grad_mask(work, grad_mask_);
  if (plan_.accumulates_captured()) epilogue_.add_captured(work, captured_);
  if (work.clears_hidden_keys) epilogue_.clear_hidden_keys(work);
}

void BackwardWorker::run_query_tile(int64_t tile) {
  constexpr int kBlocksAhead = 4;
  const BackwardWorkTile& work = *work_;
  const BackwardSequence& plan = *work.plan;
  const Extent extent = extent_of(work, tile);
  queries_.load(work, extent.first_row, extent.rows);
  prefetch_.clear();

  bool prefetched_after = false;
  const auto block_from = [&](int64_t key) {
    return blocks_.next_visible(plan, work.kv_head, extent.blocks, key, extent.end_key);
  };
  for (KvBlock block = block_from(extent.first_key); block.keys.count > 0;) {
    const int64_t end = block.first_key + block.keys.count;
    const KvBlock next = block_from(plan.block_end(block.first_key));
    const bool near_end = extent.end_key - block.first_key <= kBlocksAhead * plan.block_keys;
    if (near_end && plan.family_plan.compute_bound && !std::exchange(prefetched_after, true)) prefetch_after(tile);
    PrefetchRows* const level = prefetch_.level();
    const bool completes_dkv = block.first_key < final_ends_[tile];
    if (completes_dkv) {
      prefetch_.push(grad_v_rows_.at(plan.sequence, work.kv_head, block.first_key, block.keys.count));
      prefetch_.push(grad_k_rows_.at(plan.sequence, work.kv_head, block.first_key, block.keys.count));
    }
    prefetch_.push(next.values);
    prefetch_.push(next.keys);
    if (plan_.streams_dkv(work)) {
      skip_to(block.first_key);
      dkv_first_key_ = cleared_end_ = block.first_key;
    }
    clear_dkv(end);
    run_block(block);
    prefetch_.drop_to(level);
    if (completes_dkv) store_dkv(std::min(end, final_ends_[tile]));
    block = next;
  }
}

void BackwardWorker::run_chosen_tile(int64_t tile) {
  const BackwardWorkTile& work = *work_;
  const Extent extent = extent_of(work, tile);
  const int64_t end = blocks_.list_chosen(*work.plan, work.kv_head, {extent.first_row, extent.first_row + extent.rows},
                                          {work.first_key, work.end_key});
  queries_.load(work, extent.first_row, extent.rows);
  for (KvBlock block = blocks_.at(*work.plan, work.kv_head, 0, end); block.keys.count > 0;) {
    const KvBlock next = blocks_.at(*work.plan, work.kv_head, block.place + block.keys.count, end);
    prefetch_.clear();
    if (!blocks_.values_in_keys()) prefetch_.push(next.values);
    prefetch_.push(next.keys);
    run_block(block, slots_.find(block));
    block = next;
  }
}

/// Prefetches this query tile's grad_q and the next one's first inputs, which with short sequences would otherwise take
/// much of the time.
void BackwardWorker::prefetch_after(int64_t tile) {
  int64_t* offsets = prefetch_offsets_;
  const auto push = [&](const BackwardWorkTile& work, const Extent& extent, const Strided& tensor, int64_t columns) {
    const QueryRows rows = work.plan->rows_at(problem_, work.kv_head, extent.first_row, extent.rows);
    prefetch_.push(rows.in(tensor, columns, std::exchange(offsets, offsets + extent.rows)));
  };
  const auto push_inputs = [&](const BackwardWorkTile& work, const Extent& extent) {
    const KvBlock block = blocks_.at(*work.plan, work.kv_head, extent.first_key, extent.end_key);
    prefetch_.push(block.values);
    prefetch_.push(block.keys);
    push(work, extent, problem_.out, problem_.dim_v);
    push(work, extent, problem_.grad_out, problem_.dim_v);
    push(work, extent, problem_.q, problem_.dim);
  };
  const Extent extent = extent_of(*work_, tile);
  if (!extent.last) {
    push_inputs(*work_, extent_of(*work_, tile + 1));
  } else if (const auto next = work_->alone() ? queue_.peek() : std::nullopt) {
    // Peeking reserves a work tile, which in a reduction would keep other threads waiting.
    const BackwardWorkTile& work = plan_.work_tiles[*next];
    if (work.end_row > work.first_row) push_inputs(work, extent_of(work, 0));
  }
  if (work_->dq_ticket.alone()) push(*work_, extent, problem_.grad_q, problem_.dim);
}

void BackwardWorker::run_block(const KvBlock& block, const int32_t* slots) {
  int64_t keys = 0;
  BackwardGroup* end = groups_;
  for (const PanelGroup& rows : queries_.groups()) {
    if (!rows.has_keys) continue;
    keys += bind(rows, block, slots, *end);
    const auto has_keys = [](const Step& step) { return step.begin < step.end; };
    if (std::any_of(end->steps, end->steps + end->panels, has_keys)) ++end;
  }
  if (end == groups_) return;

  const AttentionKernel& kernel = *groups_->kernel;
  const bool gathered = work_->plan->gathered();
  kernel.pack_keys(block.keys, block.packed_keys);
  if (!gathered) queries_.gradients().pack_columns(block.keys, key_columns_);
  kernel.pack_keys(block.values, block.packed_values);
  constexpr int kMinInterval = 20;  // Memory cannot keep up with faster prefetching, and the products would stall.
  prefetch_.spread_over(keys * (3 * problem_.dim + 2 * problem_.dim_v) / kernel.work_per_iteration, 0, kMinInterval);
  std::for_each(groups_, end, queries_.gradients().accumulate_gradients);
}

/// Fills in a group for the kernel, and returns its work as QueryPanel::bind does.
int BackwardWorker::bind(const PanelGroup& rows, const KvBlock& block, const int32_t* slots, BackwardGroup& group) {
  const KvAccumulators dkv = slots != nullptr ? slots_.accumulators() : dkv_at(block.first_key - dkv_first_key_);
  const int64_t margin = int64_t{kOverrun} * plan_.panel_rows();
  group = {.kernel = work_->plan->family_plan.kernel,
           .panels = static_cast<int>(rows.panels.size()),
           .rows = rows.rows,
           .queries = rows.query_columns,
           .grad_out = rows.grad_out_columns,
           .keys = key_columns_,
           .grad_k = dkv.grad_k,
           .grad_v = dkv.grad_v,
           .slots = slots,
           .staging = staging_,
           .row_pairs = row_pairs_};
  // The panels share their scratch if the kernel is done with one's S and dP before it starts the next.
  const bool gathered = work_->plan->gathered();
  int keys = 0;
  for (int index = 0; index < group.panels; ++index) {
    BackwardPanel& panel = rows.panels[index];
    const int64_t scratch = (gathered || work_->plan->family_plan.pairs_scores ? 0 : index * panel_floats_) + margin;
    group.steps[index] = {{.params = &params_,
                           .block = &block,
                           .prefetch = prefetch_.stack(),
                           .scores = scores_ + scratch,
                           .bias = bias_,
                           .functions = programs_ != nullptr ? &functions_ : nullptr,
                           .listed = gathered ? listed_ : block.listed},
                          &panel.stats,
                          panel.grad_out,
                          grad_scores_ + scratch,
                          plan_.accumulates_mask() ? grad_mask_ + (block.first_key - work_->first_key) : nullptr,
                          panel.grad_mask_offsets};
    keys += panel.bind(problem_, group.steps[index]);
  }
  return keys;
}

/// For keys that the mask function hides from the whole work tile, and that have no accumulators.
void BackwardWorker::skip_to(int64_t key) { epilogue_.clear_keys(*work_, std::exchange(stored_end_, key), key); }

void BackwardWorker::store_dkv(int64_t end) {
  if (stored_end_ >= end) return;
  clear_dkv(end);
  epilogue_.store_dkv(*work_, stored_end_, end, dkv_at(stored_end_ - dkv_first_key_));
  stored_end_ = end;
}

KvAccumulators BackwardWorker::dkv_at(int64_t index) const {
  return {dkv_.grad_k + index * padded_columns(problem_.dim), dkv_.grad_v + index * padded_columns(problem_.dim_v)};
}

/// The accumulators are cleared just before their first use, which then finds them in cache.
void BackwardWorker::clear_dkv(int64_t end) {
  if (cleared_end_ >= end) return;
  const KvAccumulators first = dkv_at(cleared_end_ - dkv_first_key_), last = dkv_at(end - dkv_first_key_);
  std::fill(first.grad_k, last.grad_k, 0.0f);
  std::fill(first.grad_v, last.grad_v, 0.0f);
  cleared_end_ = end;
}

}  // namespace foveal::cpu
