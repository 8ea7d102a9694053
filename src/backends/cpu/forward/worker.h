// One thread of the forward pass. For each work tile it loads the queries, launches the family's main loop over the key
// blocks, and hands the result to the epilogue.
#pragma once

#include "backends/cpu/forward/epilogue.h"
#include "backends/cpu/forward/mainloop.h"
#include "backends/cpu/functions/programs.h"

namespace foveal::cpu {

class ForwardWorker final : PanelStream {
 public:
  /// `programs` is null if the call has no functions.
  ForwardWorker(const ForwardPlan& plan, const Kernels& kernels, const ScoreParams& params, const Programs* programs,
                const Epilogue& epilogue, RoundedBlocks& rounded, TaskQueue& queue);

  /// Runs work tiles until there are none left.
  void drain();

 private:
  void allocate(Arena& arena);
  void run(const WorkTile& work);
  void run_chosen(WorkTile work);
  void run_in_chunks();
  void run_shrunk();
  float launch_shrunk(int64_t begin, int64_t end);
  void divide_into_panels();
  void load(QueryPanel& panel) override;
  void store(QueryPanel& panel) override;
  void pack_scaled(const Rows& queries, QueryPanel& each) const;
  void pack_rotated(const Rows& queries, Panel& panel) const;
  SoftmaxState state_of(QueryPanel& panel) const;
  bool is_finite(const QueryPanel& panel, const SoftmaxState& state) const;
  QueryRows rows_of_panel(const QueryPanel& panel) const;

  const AttentionProblem& problem_;
  const Kernels& kernels_;
  const Programs* programs_;
  const Epilogue& epilogue_;
  Mainloop loop_;

  QueryPanel* panels_ = nullptr;
  float *queries_ = nullptr, *accs_ = nullptr, *staging_ = nullptr, *rotated_ = nullptr;
  bool overflowed_ = false;  ///< Whether a panel of this work tile was not finite
  Combiner chunks_;
  Scratch scratch_;
};

}  // namespace foveal::cpu
