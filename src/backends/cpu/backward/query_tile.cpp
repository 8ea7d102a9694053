// Loading a query tile for the backward pass.
#include "backends/cpu/backward/query_tile.h"

#include <algorithm>
#include <cmath>

namespace foveal::cpu {

void QueryTile::allocate(Arena& arena) {
  const int64_t panel_rows = plan_.panel_rows(), panels = ceil_div(plan_.max_rows, panel_rows);
  const int64_t rows = panels * panel_rows, dim = padded_columns(problem_.dim), dim_v = padded_columns(problem_.dim_v);
  arena.take(panels_, panels);
  arena.take(groups_, ceil_div(panels, kGroupPanels));
  arena.take(queries_, rows * dim);
  arena.take(grad_out_, rows * dim_v);
  arena.take(query_columns_, rows * dim);
  arena.take(grad_out_columns_, rows * dim_v);
  arena.take(grad_q_, rows * dim);
  arena.take(staging_, (panel_rows + kOverrun) * std::max(dim, dim_v));
  arena.take(delta_staging_, int64_t{kMaxDecodeRows} * (kMaxDecodeRows + kMaxLanes));
}

void QueryTile::load(const BackwardWorkTile& work, int64_t first_row, int rows) {
  work_ = &work;
  kernel_ = work.plan->family_plan.kernel;
  const int64_t dim = padded_columns(problem_.dim), dim_v = padded_columns(problem_.dim_v);
  const int64_t panel_rows = plan_.panel_rows();
  const auto panels = Partition::at_most(rows, panel_rows, plan_.lanes);
  for (int64_t index = 0; index < panels.parts; ++index) {
    BackwardPanel& each = panels_[index];
    each.kv_head = work.kv_head;
    each.first_row = first_row + panels.start(index);
    each.panel.rows = panels.size(index);
    each.panel.queries = queries_ + index * panel_rows * dim;
    each.panel.acc = grad_q_ + panels.start(index) * dim;
    each.grad_out = grad_out_ + index * panel_rows * dim_v;
  }
  std::fill_n(grad_q_, rows * dim, 0.0f);

  const auto groups = Partition::at_most(panels.parts, kGroupPanels, 1);
  group_count_ = groups.parts;
  for (int64_t index = 0; index < groups.parts; ++index) {
    const int64_t start = panels.start(groups.start(index));
    groups_[index] = {.panels = {panels_ + groups.start(index), static_cast<size_t>(groups.size(index))},
                      .rows = static_cast<int>(panels.start(groups.start(index + 1)) - start),
                      .query_columns = query_columns_ + start * dim,
                      .grad_out_columns = grad_out_columns_ + start * dim_v};
    load_group(groups_[index]);
  }
}

void QueryTile::load_group(PanelGroup& group) {
  const SequencePlan& sequence = *work_->plan;
  const int64_t first_row = group.panels[0].first_row;
  bool has_keys[kMaxGroupRows];
  for (BackwardPanel& each : group.panels) {
    each.load_row_params(problem_, *work_->plan, kernels_);
    load_stats(each, has_keys + (each.first_row - first_row));
  }

  const int64_t stand_in = std::find(has_keys, has_keys + group.rows, true) - has_keys;
  group.has_keys = stand_in < group.rows;
  const auto pack = [&](const Strided& tensor, int64_t columns, float scale, float* column_tiles,
                        const auto& panel_of) {
    int64_t offsets[kMaxGroupRows];
    const Rows rows = sequence.rows_at(problem_, work_->kv_head, first_row, group.rows).in(tensor, columns, offsets);
    // A fully masked row may be padding that holds NaN, which its P of 0 would not stop. Another row stands in for it.
    for (int row = 0; row < group.rows; ++row) offsets[row] = offsets[has_keys[row] ? row : stand_in];
    for (BackwardPanel& each : group.panels) {
      const Rows panel = rows_of(tensor, 0, offsets + (each.first_row - first_row), each.panel.rows, columns);
      kernel_->pack_queries(panel, scale, staging_, panel_of(each));
    }
    gradients().pack_columns(rows, column_tiles);
  };
  if (group.has_keys) {
    pack(problem_.q, problem_.dim, params_.query_scale, group.query_columns,
         [](QueryPanel& p) { return p.panel.queries; });
    pack(problem_.grad_out, problem_.dim_v, 1, group.grad_out_columns, [](BackwardPanel& p) { return p.grad_out; });
  }

  for (BackwardPanel& each : group.panels) {
    if (group.has_keys) finish_delta(each, has_keys + (each.first_row - first_row));
    if (work_->dq_ticket.place == 0) row_gradients_.record(kernels_, each.rows(problem_, sequence), each.stats);
  }
}

/// Reads what the forward pass saved, and starts delta at -grad_lse.
void QueryTile::load_stats(BackwardPanel& each, bool* has_keys) const {
  const Panel& panel = each.panel;
  RowStats& stats = each.stats;
  const Strided &saved = problem_.saved, &grad_lse = problem_.grad_lse;
  const QueryRows rows = each.rows(problem_, *work_->plan);
  rows.for_each([&](int row, const QueryRow& at) {
    const int64_t offset = at.offset(saved);
    const float row_max = float_at(saved, offset), log_sum = float_at(saved, offset + saved.column_stride);
    const bool empty = row_max == -INFINITY && !std::isnan(log_sum);
    stats.row_max[row] = empty ? INFINITY : row_max;
    stats.log_sum[row] = empty ? 0 : log_sum;
    stats.delta[row] = grad_lse && !empty ? -float_at(grad_lse, at.offset(grad_lse)) : 0;
    has_keys[row] = !empty && panel.first_key[row] < panel.end_key[row];
  });
  for (int row = panel.rows, end = round_up(panel.rows, plan_.lanes); row < end; ++row) {
    stats.row_max[row] = INFINITY;
    stats.log_sum[row] = stats.delta[row] = 0;
  }

  const int64_t mask_rows = plan_.mask_rows(*work_), stride = BackwardPlan::mask_stride(*work_);
  for (int row = 0; mask_rows > 0 && row < panel.rows; ++row) {
    each.grad_mask_offsets[row] = (each.first_row - work_->first_row + row) % mask_rows * stride;
  }
}

/// Adds rowsum(dO * O) to delta, as the diagonal of dO O^T from the kernel that computes dP. Both then round alike, and
/// dP - delta is exactly 0 in a row that attends to one key, where any remainder would be multiplied by a huge q or k.
void QueryTile::finish_delta(BackwardPanel& each, const bool* has_keys) const {
  const int rows = each.panel.rows, panel_rows = plan_.panel_rows();
  int64_t offsets[kMaxPanelRows];
  const Rows outs = each.rows(problem_, *work_->plan).in(problem_.out, problem_.dim_v, offsets);
  kernel_->pack_keys(outs, staging_);

  alignas(64) float products[kMaxDecodeRows * kMaxPanelRows];
  PrefetchStack nothing{};
  const int batch = kernel_->row_alignment;
  for (int first = 0; first < rows; first += batch) {
    const int count = std::min(batch, rows - first);
    kernel_->multiply_qk({.queries = each.grad_out + first,
                          .rows = count,
                          .keys = &outs,
                          .packed_keys = staging_,
                          .begin = first,
                          .counts = {count, count, count},
                          .prefetch = &nothing,
                          .scores = products,
                          .staging = delta_staging_});
    for (int i = 0; i < count; ++i) {
      if (has_keys[first + i]) each.stats.delta[first + i] += products[i * panel_rows + i];
    }
  }
}

}  // namespace foveal::cpu
