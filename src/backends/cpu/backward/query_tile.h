// The backward's prologue: packs Q and dO of a query tile, and finds each row's softmax statistics and delta.
#pragma once

#include <span>

#include "backends/cpu/backward/plan.h"
#include "backends/cpu/backward/row_gradients.h"
#include "backends/cpu/common/panel.h"
#include "backends/cpu/threads/scratch.h"

namespace foveal::cpu {

/// See BackwardStep.
struct BackwardPanel : QueryPanel {
  RowStats stats;
  float* grad_out;
  int64_t grad_mask_offsets[kMaxPanelRows];
};

/// Up to kGroupPanels consecutive panels.
struct PanelGroup {
  std::span<BackwardPanel> panels;
  int rows;
  bool has_keys;                            ///< Whether any row may see a key. If not, nothing is packed.
  float *query_columns, *grad_out_columns;  ///< Q and dO again, as column tiles, for dK and dV
};

class QueryTile {
 public:
  QueryTile(const BackwardPlan& plan, const Kernels& kernels, const ScoreParams& params,
            const RowGradients& row_gradients)
      : problem_(plan.problem), plan_(plan), kernels_(kernels), params_(params), row_gradients_(row_gradients) {}

  void allocate(Arena& arena);
  /// Packs some of the work tile's rows, and clears their accumulator.
  void load(const BackwardWorkTile& work, int64_t first_row, int rows);

  /// The kernel for the products of dQ, dK and dV. The decode kernels borrow those of prefill.
  const AttentionKernel& gradients() const { return kernel_->pack_columns != nullptr ? *kernel_ : kernels_.prefill; }
  std::span<const PanelGroup> groups() const { return {groups_, group_count_}; }
  /// The accumulator of dQ, as padded rows.
  float* grad_q() const { return grad_q_; }

 private:
  static constexpr int kMaxGroupRows = kGroupPanels * kMaxPanelRows;

  void load_group(PanelGroup& group);
  void load_stats(BackwardPanel& each, bool* has_keys) const;
  void finish_delta(BackwardPanel& each, const bool* has_keys) const;

  const BackwardProblem& problem_;
  const BackwardPlan& plan_;
  const Kernels& kernels_;
  const ScoreParams& params_;
  const RowGradients& row_gradients_;

  const BackwardWorkTile* work_ = nullptr;
  const AttentionKernel* kernel_ = nullptr;
  size_t group_count_ = 0;

  BackwardPanel* panels_ = nullptr;
  PanelGroup* groups_ = nullptr;
  float *queries_ = nullptr, *grad_out_ = nullptr, *query_columns_ = nullptr, *grad_out_columns_ = nullptr;
  float *grad_q_ = nullptr, *staging_ = nullptr, *delta_staging_ = nullptr;
};

}  // namespace foveal::cpu
