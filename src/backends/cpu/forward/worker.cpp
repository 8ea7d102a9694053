// The steps of a work tile in the forward pass.
#include "backends/cpu/forward/worker.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace foveal::cpu {

ForwardWorker::ForwardWorker(const ForwardPlan& plan, const Kernels& kernels, const ScoreParams& params,
                             const Programs* programs, const Epilogue& epilogue, RoundedBlocks& rounded,
                             TaskQueue& queue)
    : problem_(plan.problem),
      kernels_(kernels),
      programs_(programs),
      epilogue_(epilogue),
      loop_{.problem = plan.problem,
            .plan = plan,
            .kernels = kernels,
            .params = params,
            .queue = queue,
            .rounded = rounded},
      chunks_(problem_.dim_v, params.exp_scale, problem_.out.dtype),
      scratch_([this](Arena& arena) { allocate(arena); }) {}

void ForwardWorker::allocate(Arena& arena) {
  const ForwardPlan& plan = loop_.plan;
  const int64_t panel_rows = plan.panel_rows(), keys = plan.tiles.keys;
  const int64_t dim = loop_.blocks.key_stride(), dim_v = loop_.blocks.value_stride();
  const int64_t rows_of_heads = std::min<int64_t>(plan.max_panels * kMaxDecodeRows, kMaxDecodeTileRows);
  // With narrow vectors, a panel of decode may be taller than one of prefill.
  const int64_t rows = std::max(plan.max_panels * panel_rows, rows_of_heads);
  const int64_t tallest = std::max<int64_t>(panel_rows, kMaxDecodeRows);
  arena.take(panels_, plan.max_panels);
  arena.take(loop_.query_offsets, rows);
  arena.take(loop_.next_query_offsets, rows);
  arena.take(loop_.out_offsets, rows);
  arena.take(queries_, std::max(rows * dim, rows_of_heads * plan.scratch_columns));
  arena.take(rotated_, problem_.has_integer_cache() ? tallest * dim : 0);
  arena.take(accs_, rows * dim_v);
  arena.take(staging_, tallest * std::max(dim, dim_v));
  arena.take(loop_.scores, std::max(panel_rows, rows_of_heads) * (keys + kMaxLanes));
  arena.take(loop_.key_indices, keys + kMaxLanes);
  arena.take(loop_.listed.keys, keys + kMaxLanes);
  arena.take(loop_.listed.seen_by, keys + kMaxLanes);
  arena.take(loop_.steps, plan.max_panels);
  arena.take(loop_.pv, rows_of_heads * (dim_v + plan.scratch_columns));
  arena.take(loop_.bias, problem_.mask ? panel_rows * keys : 0);
  loop_.blocks.allocate(arena, keys, plan.list_queries);
  if (programs_ != nullptr) loop_.functions = programs_->for_thread(arena, keys);
  chunks_.allocate(arena, plan.has_chunks ? rows : 1);
}

void ForwardWorker::drain() {
  loop_.queue.drain([&](int64_t index) {
    const WorkTile work = loop_.plan.work_tile(index);
    problem_.chosen ? run_chosen(work) : run(work);
  });
}

void ForwardWorker::run_chosen(WorkTile work) {
  const Range rows = {work.first_row, work.first_row + work.rows};
  work.end_key = std::min(work.end_key, loop_.blocks.list_chosen(*work.plan, work.kv_head, rows, {0, problem_.seq_k}));
  // The functions would take this list for another that begins alike.
  loop_.functions.across_keys.mask.pairs = loop_.functions.across_keys.score.pairs = {};
  const int64_t end_head = work.kv_head + work.kv_heads;
  if (!work.plan->family_plan.single_panel) work.kv_heads = 1;
  for (; work.kv_head < end_head; work.kv_head += work.kv_heads) run(work);
}

void ForwardWorker::run(const WorkTile& work) {
  loop_.work = work;
  loop_.prefetched_next_work = false;
  loop_.prefetch.clear();
  divide_into_panels();
  const bool in_chunks = work.end_key > work.first_key && work.end_key > work.plan->chunk_end(work.first_key);
  if (work.plan->family_plan.streams_panels && !in_chunks) {
    loop_.stream = this;
  } else {
    for (QueryPanel& panel : loop_.panels) load(panel);
  }
  if (in_chunks) return run_in_chunks();
  overflowed_ = false;
  work.plan->family->launch(loop_, work.first_key, work.end_key);
  loop_.stream = nullptr;
  for (QueryPanel& panel : loop_.panels) {
    if (!panel.stored) store(panel);
  }
  if (overflowed_) run_shrunk();
}

void ForwardWorker::load(QueryPanel& panel) {
  int64_t offsets[kMaxPanelRows];
  const Rows queries = rows_of_panel(panel).in(problem_.q, problem_.dim, offsets);
  problem_.has_integer_cache() ? pack_rotated(queries, panel.panel) : pack_scaled(queries, panel);
  panel.loaded = true;
}

void ForwardWorker::store(QueryPanel& panel) {
  panel.stored = true;
  if (overflowed_) return;
  if (epilogue_.can_write(loop_.work)) {
    overflowed_ = !epilogue_.write(loop_.work, rows_of_panel(panel), panel.panel);
    return;
  }
  const SoftmaxState state = state_of(panel);
  overflowed_ = !is_finite(panel, state);
  if (!overflowed_) epilogue_.store(loop_.work, rows_of_panel(panel), state);
}

/// Runs the main loop again, with P shrunk by the factor that it returns, so that huge values cannot overflow the
/// accumulator. Always shrinking P would lose tiny values instead.
float ForwardWorker::launch_shrunk(int64_t begin, int64_t end) {
  loop_.params.shrink = shrink_for(static_cast<float>(end - begin) * loop_.work.plan->family_plan.max_weight);
  loop_.work.plan->family->launch(loop_, begin, end);
  return std::exchange(loop_.params.shrink, 1);
}

void ForwardWorker::run_shrunk() {
  const WorkTile& work = loop_.work;
  const int64_t stride = padded_columns(problem_.dim_v);
  const float shrink = launch_shrunk(work.first_key, work.end_key);
  for (QueryPanel& each : loop_.panels) {
    SoftmaxState state = state_of(each);
    state.shrunk = true;
    for (int row = 0; row < each.panel.rows; ++row) {
      chunks_.clear(0);
      chunks_.add(0, state.row_max[row], state.row_sum[row], state.acc + row * stride, shrink);
      chunks_.read(0, state, row);
    }
    epilogue_.store(work, rows_of_panel(each), state);
  }
}

/// Starts the online softmax afresh for each chunk of keys, and combines the chunks in double precision.
void ForwardWorker::run_in_chunks() {
  const WorkTile& work = loop_.work;
  const int64_t stride = padded_columns(problem_.dim_v);
  for (int row = 0; row < work.kv_heads * work.rows; ++row) chunks_.clear(row);
  for (int64_t begin = work.first_key; begin < work.end_key;) {
    const int64_t end = std::min(work.end_key, work.plan->chunk_end(begin));
    work.plan->family->launch(loop_, begin, end);
    const bool finite = std::ranges::all_of(loop_.panels, [&](auto& each) { return is_finite(each, state_of(each)); });
    const float shrink = finite ? 1 : launch_shrunk(begin, end);
    begin = work.blocks.trim({end, work.end_key}).begin;
    int tile_row = 0;
    for (QueryPanel& each : loop_.panels) {
      const SoftmaxState chunk = state_of(each);
      for (int row = 0; row < each.panel.rows; ++row) {
        chunks_.add(tile_row++, chunk.row_max[row], chunk.row_sum[row], chunk.acc + row * stride, shrink);
      }
    }
  }
  int tile_row = 0;
  for (QueryPanel& each : loop_.panels) {
    const SoftmaxState whole{each.panel.row_max, each.panel.row_sum, staging_, /*shrunk=*/true};
    for (int row = 0; row < each.panel.rows; ++row) chunks_.read(tile_row++, whole, row);
    epilogue_.store(work, rows_of_panel(each), whole);
  }
}

void ForwardWorker::divide_into_panels() {
  const WorkTile& work = loop_.work;
  const int panel_rows = work.plan->family_plan.single_panel ? kMaxDecodeRows : loop_.plan.panel_rows();
  const Partition panels =
      work.plan->panels(problem_, {work.first_row, work.first_row + work.rows}, panel_rows, loop_.plan.lanes);
  // Decode takes the heads in turn. Far apart, their few rows would fall into the same sets of the cache.
  const int64_t room = work.plan->family_plan.single_panel ? round_up(work.rows, 4) : panel_rows;
  const int64_t query_stride = std::max(loop_.blocks.key_stride(), work.plan->family_plan.scratch_columns);
  loop_.panels = {panels_, static_cast<size_t>(work.kv_heads * panels.parts)};
  for (int index = 0; index < std::ssize(loop_.panels); ++index) {
    QueryPanel& each = panels_[index];
    each.kv_head = work.kv_head + index / panels.parts;
    each.first_row = work.first_row + panels.start(index % panels.parts);
    each.panel.rows = panels.size(index % panels.parts);
    each.panel.queries = queries_ + query_stride * room * index;
    each.panel.acc = accs_ + loop_.blocks.value_stride() * room * index;
    each.loaded = each.stored = false;
    each.load_row_params(problem_, *work.plan, kernels_);
  }
}

void ForwardWorker::pack_scaled(const Rows& queries, QueryPanel& each) const {
  // Only a power of two is exact in packed queries of any dtype.
  const float key_scale = loop_.blocks.key_scale(kernels_, each.kv_head);
  const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(key_scale) & 0xff800000U);
  each.panel.key_factor = key_scale / power;
  loop_.kernel().pack_queries(queries, loop_.params.query_scale * power, staging_, each.panel.queries);
}

void ForwardWorker::pack_rotated(const Rows& queries, Panel& panel) const {
  const int64_t columns = loop_.blocks.key_columns();
  kernels_.integers.rotate_queries(queries, loop_.params.query_scale, rotated_);
  int64_t offsets[kMaxPanelRows];
  for (int row = 0; row < queries.count; ++row) offsets[row] = row * columns;
  const Rows rotated = {rotated_, offsets, 1, queries.count, static_cast<int>(columns), DType::float32};
  loop_.kernel().pack_queries(rotated, 1, staging_, panel.queries);
}

/// Unpacks the panel's accumulator, and applies an fp8 cache's scale to it, or undoes an integer cache's rotation.
SoftmaxState ForwardWorker::state_of(QueryPanel& panel) const {
  float* acc = loop_.kernel().unpack_acc(panel.panel, static_cast<int>(loop_.blocks.value_columns()), staging_);
  if (problem_.has_integer_cache()) {
    kernels_.integers.restore_values(acc, {staging_, panel.panel.rows, static_cast<int>(problem_.dim_v)});
    acc = staging_;
  } else if (const float scale = loop_.blocks.value_scale(kernels_, panel.kv_head); scale != 1) {
    const int64_t floats = panel.panel.rows * padded_columns(problem_.dim_v);
    std::transform(acc, acc + floats, staging_, [scale](float x) { return x * scale; });
    acc = staging_;
  }
  return {panel.panel.row_max, panel.panel.row_sum, acc};
}

bool ForwardWorker::is_finite(const QueryPanel& panel, const SoftmaxState& state) const {
  return kernels_.all_finite(state.acc, panel.panel.rows * padded_columns(problem_.dim_v));
}

QueryRows ForwardWorker::rows_of_panel(const QueryPanel& panel) const { return panel.rows(problem_, *loop_.work.plan); }

}  // namespace foveal::cpu
