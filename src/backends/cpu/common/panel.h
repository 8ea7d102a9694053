// A panel of query rows as the code around the kernels sees it, in both passes.
#pragma once

#include <algorithm>

#include "backends/cpu/common/addressing.h"
#include "backends/cpu/common/tiling.h"

namespace foveal::cpu {

/// The kernels' Panel, and where its rows lie in the caller's tensors.
struct QueryPanel {
  Panel panel;
  int64_t kv_head, first_row;
  QueryBlocks blocks;
  const std::vector<KeyRun>* runs;  ///< Of each vector of rows, if the keys are gathered; else null
  int lanes;
  bool loaded, stored;  ///< In the forward pass: whether its queries are packed, and whether its result has been taken
  int mask_rows;        ///< 1 if all the rows share one row of the mask
  int64_t mask_offsets[kMaxPanelRows];

  QueryRows rows(const AttentionProblem& problem, const SequencePlan& plan) const {
    return plan.rows_at(problem, kv_head, first_row, panel.rows);
  }

  /// Fills in what masking, the presets, the functions and dropout need to know about each row.
  void load_row_params(const AttentionProblem& problem, const SequencePlan& plan, const Kernels& kernels);

  /// Completes a step that has its key block: sets the panel, the keys that position and the lists leave visible to any
  /// of its rows, and the mask over those. Returns its work, in keys for a whole panel.
  int bind(const AttentionProblem& problem, Step& step);

 private:
  void load_row_bits(const AttentionProblem& problem, const SequencePlan& plan);
  void end_rows_at_hidden_keys(const AttentionProblem& problem, const SequencePlan& plan);
  void skip_hidden_keys(Step& step) const;
  int find_runs(Step& step) const;
};

}  // namespace foveal::cpu
