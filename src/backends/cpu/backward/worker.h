// One thread of the backward pass. For each query tile of a work tile it loops over the key blocks, and accumulates dQ,
// dK and dV in float32 scratch of its own.
#pragma once

#include "backends/cpu/backward/epilogue.h"
#include "backends/cpu/backward/key_slots.h"
#include "backends/cpu/backward/query_tile.h"
#include "backends/cpu/common/kv_blocks.h"
#include "backends/cpu/common/prefetch_list.h"
#include "backends/cpu/functions/programs.h"
#include "backends/cpu/threads/parallel.h"

namespace foveal::cpu {

class BackwardWorker {
 public:
  /// `programs` is null if the call has no functions.
  BackwardWorker(const BackwardPlan& plan, const Kernels& kernels, const ScoreParams& params, const Programs* programs,
                 const BackwardEpilogue& epilogue, const RowGradients& row_gradients, TaskQueue& queue);

  /// Runs work tiles until there are none left.
  void drain();

 private:
  /// The rows of one query tile, and what is visible to them of the work tile's keys.
  struct Extent {
    int64_t first_row, first_key, end_key;
    int rows;
    bool last;
    QueryBlocks blocks;
  };

  void allocate(Arena& arena);
  Extent extent_of(const BackwardWorkTile& work, int64_t tile) const;
  void find_final_ends();
  void run(const BackwardWorkTile& work);
  void run_query_tile(int64_t tile);
  void run_chosen_tile(int64_t tile);
  void prefetch_after(int64_t tile);
  /// See BackwardGroup for the slots.
  void run_block(const KvBlock& block, const int32_t* slots = nullptr);
  int bind(const PanelGroup& rows, const KvBlock& block, const int32_t* slots, BackwardGroup& group);
  void skip_to(int64_t key);
  void store_dkv(int64_t end);
  KvAccumulators dkv_at(int64_t index) const;
  void clear_dkv(int64_t end);

  const BackwardProblem& problem_;
  const BackwardPlan& plan_;
  const ScoreParams& params_;
  const Programs* programs_;
  const BackwardEpilogue& epilogue_;
  TaskQueue& queue_;
  int64_t panel_floats_;  // Of a panel by a block, with kOverrun keys at either end

  const BackwardWorkTile* work_ = nullptr;
  int64_t dkv_first_key_ = 0;  // The key at the start of dkv_
  int64_t cleared_end_ = 0;    // The accumulators of the keys before this one have been cleared.
  int64_t* final_ends_ =
      nullptr;              // For each query tile: nothing after it adds to dK or dV of the keys before this one.
  int64_t stored_end_ = 0;  // The work tile's keys before this one have gone to the epilogue.

  float *key_columns_ = nullptr, *scores_ = nullptr, *grad_scores_ = nullptr, *bias_ = nullptr, *staging_ = nullptr;
  float *grad_mask_ = nullptr, *row_pairs_ = nullptr;
  BackwardGroup* groups_ = nullptr;
  ListedKeys listed_{};
  KvAccumulators dkv_{};
  KeySlots slots_{plan_};
  int64_t* prefetch_offsets_ = nullptr;
  ScoreFunctions functions_{};
  CapturedGradients captured_;
  QueryTile queries_;
  KvBlocks blocks_;
  DenseRows grad_k_rows_, grad_v_rows_;
  PrefetchList prefetch_;
  Scratch scratch_;
};

}  // namespace foveal::cpu
