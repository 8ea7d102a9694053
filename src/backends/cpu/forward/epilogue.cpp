// Writing the forward's outputs, and the combine step of split-KV.
#include "backends/cpu/forward/epilogue.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "backends/cpu/common/clear.h"
#include "backends/cpu/threads/parallel.h"
#include "base/numbers.h"

namespace foveal::cpu {

Epilogue::Epilogue(const ForwardPlan& plan, const Kernels& kernels, float exp_scale)
    : problem_(plan.problem),
      plan_(plan),
      kernels_(kernels),
      exp_scale_(exp_scale),
      stride_(padded_columns(problem_.dim_v)),
      partials_(plan.partials > 0 ? new float[plan.partials * (problem_.dim_v + 2)] : nullptr) {}

int64_t Epilogue::partial_index(const WorkTile& work, int64_t kv_head, int64_t row) const {
  const ForwardSequence& plan = *work.plan;
  if (plan.shared == nullptr) return plan.partials.index(kv_head, row, work.split);
  const ListedRow& listed = plan.shared->rows[row];
  const int64_t own_row = listed.query * (problem_.heads / problem_.kv_heads) + listed.member;
  return plan.partials_of_members[listed.sequence].index(kv_head, own_row, work.split);
}

SoftmaxState Epilogue::partial(int64_t index) const {
  float* record = partials_.get() + index * (problem_.dim_v + 2);
  return {.row_max = record, .row_sum = record + 1, .acc = record + 2, .shrunk = true};
}

void Epilogue::prefault_output() const {
  if (problem_.kv_heads == 1) return;
  const int64_t batch = problem_.packed() ? 1 : problem_.batch;
  prefault({{problem_.device, problem_.out, batch, problem_.seq_q, problem_.heads, problem_.dim_v}}, plan_.threads);
}

void Epilogue::store(const WorkTile& work, const QueryRows& rows, const SoftmaxState& state) const {
  if (work.plan->writes_output()) return finish(rows, state);
  for (int row = 0; row < rows.count(); ++row) {
    const SoftmaxState target = partial(partial_index(work, rows.kv_head(), rows.first_row() + row));
    *target.row_max = state.row_max[row];
    *target.row_sum = state.row_sum[row];
    const float *acc = state.acc + row * stride_, shrink = state.shrunk ? 1 : shrink_for(*target.row_sum);
    std::transform(acc, acc + problem_.dim_v, target.acc, [=](float x) { return x * shrink; });
  }
}

void Epilogue::combine_splits() const {
  if (plan_.partials == 0) return;
  struct Row {
    const ForwardSequence* plan;
    int64_t kv_head, index;
  };
  std::vector<Row> rows;
  for (const ForwardSequence& plan : plan_.sequences) {
    for (int64_t kv_head = 0; plan.partials.parts > 1 && kv_head < problem_.kv_heads; ++kv_head) {
      for (int64_t index = 0; index < plan.rows; ++index) rows.push_back({&plan, kv_head, index});
    }
  }

  constexpr int64_t kMinParallelElements = 16384;
  const int threads = plan_.partials * problem_.dim_v < kMinParallelElements ? 1 : plan_.threads;
  in_parallel({std::ssize(rows), threads}, [&](TaskQueue& queue) {
    float max = 0, sum = 0;
    SoftmaxState combined{.row_max = &max, .row_sum = &sum, .shrunk = true};
    Combiner combiner(problem_.dim_v, exp_scale_, problem_.out.dtype);
    const Scratch scratch([&](Arena& arena) {
      arena.take(combined.acc, stride_);
      combiner.allocate(arena, 1);
    });
    queue.drain([&](int64_t task) {
      const Row& row = rows[task];
      combiner.clear(0);
      for (int64_t part = 0; part < row.plan->partials.parts; ++part) {
        const SoftmaxState source = partial(row.plan->partials.index(row.kv_head, row.index, part));
        combiner.add(0, *source.row_max, *source.row_sum, source.acc, shrink_for(*source.row_sum));
      }
      combiner.read(0, combined, 0);
      finish(row.plan->rows_at(problem_, row.kv_head, row.index, 1), combined);
    });
  });
}

void Epilogue::add_sinks(const QueryRows& rows, RowSums& sums) const {
  float sinks[kMaxPanelRows];
  rows.read(kernels_, problem_.sinks, sinks);
  for (int row = 0; row < rows.count(); ++row) {
    if (sinks[row] == -INFINITY) continue;
    const double gap = sinks[row] - sums.max[row];
    if (gap > 0) {
      sums.max[row] = sinks[row];
      sums.rescale[row] = std::exp(-gap);
    }
    sums.sum[row] = sums.sum[row] * sums.rescale[row] + (gap > 0 ? 1 : std::exp(gap));
  }
}

void Epilogue::write_statistics(const QueryRows& rows, const RowSums& sums) const {
  rows.for_each([&](int row, const QueryRow& at) {
    const double max = sums.max[row], log_sum = sums.sum[row] == 0 ? 0 : std::log(sums.sum[row]);
    if (const Strided& lse = problem_.lse) set_float(lse, at.offset(lse), static_cast<float>(max + log_sum));
    if (const Strided& saved = problem_.saved) {
      const int64_t offset = at.offset(saved);
      set_float(saved, offset, static_cast<float>(max));
      set_float(saved, offset + saved.column_stride, static_cast<float>(log_sum));
    }
  });
}

/// Each step is a loop of its own, since one loop with all their branches shows in the time of short sequences.
void Epilogue::normalize(const QueryRows& rows, const SoftmaxState& state, float* factors) const {
  const int count = rows.count();
  RowSums sums;
  for (int row = 0; row < count; ++row) {
    sums.max[row] = state.row_max[row] * exp_scale_;
    sums.sum[row] = state.row_sum[row];
    sums.rescale[row] = 1;
  }
  if (problem_.sinks) add_sinks(rows, sums);
  if (problem_.lse || problem_.saved) write_statistics(rows, sums);
  for (int row = 0; state.shrunk && row < count; ++row) sums.rescale[row] /= shrink_for(state.row_sum[row]);

  const float keep_scale = problem_.dropout.keep_scale;
  for (int row = 0; row < count; ++row)
    factors[row] = static_cast<float>(sums.rescale[row] / sums.sum[row]) * keep_scale;
  for (int row = 0; row < count; ++row) factors[row] = state.row_sum[row] == 0 ? 0 : factors[row];
}

bool Epilogue::can_write(const WorkTile& work) const {
  const bool plain_values = !problem_.paging || (problem_.v.dtype == problem_.dtype && !problem_.has_integer_cache());
  return work.plan->family_plan.kernel->write_acc != nullptr && work.plan->writes_output() && plain_values &&
         problem_.out.column_stride == 1 && problem_.dim_v % kernels_.lanes == 0;
}

bool Epilogue::write(const WorkTile& work, const QueryRows& rows, Panel& panel) const {
  float factors[kMaxPanelRows] = {};
  int64_t offsets[kMaxPanelRows];
  normalize(rows, {panel.row_max, panel.row_sum}, factors);
  return work.plan->family_plan.kernel->write_acc(panel, factors, rows.in(problem_.out, problem_.dim_v, offsets));
}

void Epilogue::finish(const QueryRows& rows, const SoftmaxState& state) const {
  const int count = rows.count();
  float factors[kMaxPanelRows];
  normalize(rows, state, factors);
  // A row that saw no key may still have picked up a NaN from a masked value.
  for (int row = 0; row < count; ++row) {
    if (state.row_sum[row] == 0) std::fill_n(state.acc + row * stride_, stride_, 0.0f);
  }
  // An integer cache holds no infinity, but the error of its codes can take a value out of range.
  for (int row = 0; problem_.has_integer_cache() && row < count; ++row)
    scale_and_clamp(state.acc + row * stride_, problem_.dim_v, std::exchange(factors[row], 1), problem_.out.dtype);
  int64_t offsets[kMaxPanelRows];
  kernels_.write_rows(state.acc, factors, rows.in(problem_.out, problem_.dim_v, offsets));
}

}  // namespace foveal::cpu
