// The forward's epilogue: from the state of the online softmax to the output and the log-sum-exp. With split-KV or
// shared prefixes it keeps each part's state, and combines them at the end.
#pragma once

#include <memory>

#include "backends/cpu/forward/plan.h"
#include "backends/cpu/forward/softmax_state.h"

namespace foveal::cpu {

class Epilogue {
 public:
  Epilogue(const ForwardPlan& plan, const Kernels& kernels, float exp_scale);

  void prefault_output() const;

  /// Takes up to a panel of a work tile's rows, complete over its split. May overwrite `state`. Thread-safe.
  void store(const WorkTile& work, const QueryRows& rows, const SoftmaxState& state) const;

  /// Whether `write` can take the panels of such a work tile.
  bool can_write(const WorkTile& work) const;
  /// The same as `store`, from the kernel's own accumulator. If that is not finite it returns false, and the rows must
  /// be stored again.
  bool write(const WorkTile& work, const QueryRows& rows, Panel& panel) const;

  /// Finishes the sequences that have several parts, once every work tile is stored.
  void combine_splits() const;

 private:
  /// Of a panel's rows, in true scores. `rescale` is what a sink that raises the row max asks of the accumulator.
  struct RowSums {
    double max[kMaxPanelRows], sum[kMaxPanelRows], rescale[kMaxPanelRows];
  };

  void add_sinks(const QueryRows& rows, RowSums& sums) const;
  /// The log-sum-exp, and what the backward pass needs.
  void write_statistics(const QueryRows& rows, const RowSums& sums) const;
  /// Adds the sinks, writes the statistics, and gives what turns each row of the accumulator into the output.
  void normalize(const QueryRows& rows, const SoftmaxState& state, float* factors) const;
  void finish(const QueryRows& rows, const SoftmaxState& state) const;
  SoftmaxState partial(int64_t index) const;
  int64_t partial_index(const WorkTile& work, int64_t kv_head, int64_t row) const;

  const AttentionProblem& problem_;
  const ForwardPlan& plan_;
  const Kernels& kernels_;
  double exp_scale_;
  int64_t stride_;
  std::unique_ptr<float[]> partials_;
};

}  // namespace foveal::cpu
