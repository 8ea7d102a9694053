// Reducing, scaling and writing the gradients.
#include "backends/cpu/backward/epilogue.h"

#include <algorithm>
#include <functional>
#include <thread>

#include "backends/cpu/backend.h"
#include "backends/cpu/common/addressing.h"
#include "backends/cpu/common/clear.h"

namespace foveal::cpu {
namespace {

/// Writes padded rows times a factor. locate(first, count, offsets) gives some of the target's rows.
template <class Locate>
void write_scaled(const Kernels& kernels, const float* acc, int64_t rows, float factor, const Locate& locate) {
  float factors[kMaxPanelRows];
  int64_t offsets[kMaxPanelRows];
  std::fill_n(factors, kMaxPanelRows, factor);
  for (int64_t row = 0; row < rows; row += kMaxPanelRows) {
    const Rows target = locate(row, static_cast<int>(std::min<int64_t>(kMaxPanelRows, rows - row)), offsets);
    kernels.write_rows(acc + row * padded_columns(target.columns), factors, target);
  }
}

void add_to_row(Strided tensor, int64_t offset, const float* acc, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = offset + i * tensor.column_stride;
    set_float(tensor, at, float_at(tensor, at) + acc[i]);
  }
}

}  // namespace

/// Waits for the earlier work tiles of a reduction, and holds back the later ones while it lives.
class BackwardEpilogue::TicketLock {
 public:
  TicketLock(const BackwardEpilogue& epilogue, Ticket ticket, int64_t counter = 0) {
    if (ticket.alone()) return;
    counter_ = &epilogue.counters_[epilogue.plan_.reductions[ticket.reduction].first_counter + counter];
    while (counter_->load(std::memory_order_acquire) != ticket.place) std::this_thread::yield();
  }
  ~TicketLock() {
    if (counter_ != nullptr) counter_->fetch_add(1, std::memory_order_release);
  }

  TicketLock(const TicketLock&) = delete;
  TicketLock& operator=(const TicketLock&) = delete;

 private:
  std::atomic<int32_t>* counter_ = nullptr;
};

BackwardEpilogue::BackwardEpilogue(const BackwardPlan& plan, const Kernels& kernels)
    : problem_(plan.problem),
      plan_(plan),
      kernels_(kernels),
      counters_(plan.counters > 0 ? new std::atomic<int32_t>[plan.counters]() : nullptr),
      workspace_(plan.floats > 0 ? new float[plan.floats] : nullptr) {
  if (!plan.accumulates_mask()) return;
  const Strided& mask = problem_.grad_mask;
  clear({.array = mask,
         .batch = mask.batch_stride != 0 ? problem_.batch : 1,
         .rows = mask.row_stride != 0 ? problem_.seq_q : 1,
         .heads = mask.head_stride != 0 ? problem_.heads : 1,
         .columns = mask.column_stride != 0 ? problem_.seq_k : 1});
}

void BackwardEpilogue::prefault_gradients() const {
  const BackwardProblem& p = problem_;
  if (p.kv_heads == 1) return;
  const int64_t batch = p.packed() ? 1 : p.batch;
  prefault({{p.device, p.grad_q, batch, p.seq_q, p.heads, p.dim},
            {p.device, p.grad_k, batch, p.seq_k, p.kv_heads, p.dim},
            {p.device, p.grad_v, batch, p.seq_k, p.kv_heads, p.dim_v}},
           plan_.threads);
}

bool BackwardEpilogue::reduce(Ticket ticket, int64_t offset, float* acc, int64_t count) const {
  if (ticket.alone()) return true;
  const Reduction& reduction = plan_.reductions[ticket.reduction];
  float* total = workspace_.get() + reduction.first_float + offset;
  const bool last = ticket.place + 1 == reduction.work_tiles;
  if (ticket.place == 0) {
    std::copy_n(acc, count, total);
  } else {
    std::transform(acc, acc + count, total, last ? acc : total, std::plus());
  }
  return last;
}

void BackwardEpilogue::store_dq(const BackwardWorkTile& work, int64_t tile, float* acc) const {
  const Partition tiles = plan_.query_tiles(work);
  const int64_t stride = padded_columns(problem_.dim), start = tiles.start(tile), rows = tiles.size(tile);
  const TicketLock lock(*this, work.dq_ticket, tile);
  if (!reduce(work.dq_ticket, start * stride, acc, rows * stride)) return;
  write_scaled(kernels_, acc, rows, problem_.scale, [&](int64_t row, int count, int64_t* offsets) {
    const QueryRows some = work.plan->rows_at(problem_, work.kv_head, work.first_row + start + row, count);
    return some.in(problem_.grad_q, problem_.dim, offsets);
  });
}

void BackwardEpilogue::store_dkv(const BackwardWorkTile& work, int64_t begin, int64_t end, KvAccumulators acc,
                                 const int32_t* listed) const {
  const Sequence& sequence = work.plan->sequence;
  const int64_t keys = end - begin;
  const auto store = [&](const Strided& tensor, int64_t columns, float factor, float* rows, int64_t workspace_offset) {
    if (!reduce(work.dkv_ticket, workspace_offset, rows, keys * padded_columns(columns))) return;
    write_scaled(kernels_, rows, keys, factor, [&](int64_t key, int count, int64_t* offsets) {
      for (int64_t i = 0, at = begin + key; i < count; ++i, ++at)
        offsets[i] = (listed != nullptr ? listed[at] : at) * tensor.row_stride;
      return rows_of(tensor, tensor.offset(sequence.batch, sequence.first_k, work.kv_head), offsets, count, columns);
    });
  };
  const TicketLock lock(*this, work.dkv_ticket);
  store(problem_.grad_k, problem_.dim, problem_.scale, acc.grad_k, 0);
  store(problem_.grad_v, problem_.dim_v, problem_.dropout.keep_scale, acc.grad_v, keys * padded_columns(problem_.dim));
}

void BackwardEpilogue::add_grad_mask(const BackwardWorkTile& work, const float* acc) const {
  const Strided& mask = problem_.grad_mask;
  const QueryRows rows =
      work.plan->rows_at(problem_, work.kv_head, work.first_row, static_cast<int>(plan_.mask_rows(work)));
  const TicketLock lock(*this, work.mask_ticket);
  rows.for_each([&](int row, const QueryRow& at) {
    add_to_row(mask, at.offset(mask) + work.first_key * mask.column_stride, acc + row * BackwardPlan::mask_stride(work),
               work.end_key - work.first_key);
  });
}

void BackwardEpilogue::add_captured(const BackwardWorkTile& work, CapturedGradients& sums) const {
  captured_.add(work.captured_ticket.place, sums);
}

void BackwardEpilogue::clear_keys(const BackwardWorkTile& work, int64_t begin, int64_t end) const {
  const BackwardSequence& plan = *work.plan;
  for (int64_t row = plan.sequence.first_k + begin; row < plan.sequence.first_k + end; ++row) {
    clear_row(problem_.grad_k, problem_.grad_k.offset(plan.sequence.batch, row, work.kv_head), problem_.dim);
    clear_row(problem_.grad_v, problem_.grad_v.offset(plan.sequence.batch, row, work.kv_head), problem_.dim_v);
  }
}

void BackwardEpilogue::clear_hidden_keys(const BackwardWorkTile& work) const {
  const BackwardSequence& plan = *work.plan;
  clear_keys(work, 0, std::min(plan.first_key, plan.keys));
  clear_keys(work, plan.end_key, plan.keys);
}

}  // namespace foveal::cpu
