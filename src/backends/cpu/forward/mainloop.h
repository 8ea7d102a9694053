// What a kernel family's main loop works on: one thread's work tile, its loaded queries, and scratch.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "backends/cpu/common/kv_blocks.h"
#include "backends/cpu/common/panel.h"
#include "backends/cpu/common/prefetch_list.h"
#include "backends/cpu/forward/rounded_blocks.h"
#include "backends/cpu/threads/parallel.h"

namespace foveal::cpu {

/// Lets a main loop have each panel's queries packed just before its first step, and its result stored just after its
/// last. A head's rows fall into few sets of the cache, which would not hold what is prefetched for a whole work tile.
class PanelStream {
 public:
  virtual void load(QueryPanel& panel) = 0;
  virtual void store(QueryPanel& panel) = 0;

 protected:
  ~PanelStream() = default;
};

struct Mainloop {
  const AttentionProblem& problem;
  const ForwardPlan& plan;
  const Kernels& kernels;
  ScoreParams params;
  TaskQueue& queue;
  RoundedBlocks& rounded;
  KvBlocks blocks{problem};
  PrefetchList prefetch;
  ScoreFunctions functions{};

  WorkTile work{};
  std::span<QueryPanel> panels;   ///< By KV head and then by row
  PanelStream* stream = nullptr;  ///< If null, the panels are loaded already, and will be stored afterwards.
  bool prefetched_next_work = false;
  const Calibration* calibration = nullptr;  ///< See KvBlock.

  float *scores = nullptr, *bias = nullptr;  ///< See Step.
  /// For prefetching: each for the rows of a work tile
  int64_t *query_offsets = nullptr, *next_query_offsets = nullptr, *out_offsets = nullptr;
  float* pv = nullptr;  ///< For this and the next, see DecodeHeads.
  int32_t* key_indices = nullptr;
  ListedKeys listed{};
  Step* steps = nullptr;  ///< One for each panel

  const AttentionKernel& kernel() const { return *work.plan->family_plan.kernel; }

  /// Resets each panel's row max, its row sum, and an accumulator that has room for `acc_rows`.
  void start_softmax(int acc_rows) const {
    for (QueryPanel& each : panels) {
      std::fill_n(each.panel.row_max, kMaxPanelRows, -INFINITY);
      std::fill_n(each.panel.row_sum, kMaxPanelRows, 0.0f);
      std::fill_n(each.panel.acc, blocks.value_stride() * acc_rows, 0.0f);
    }
  }

  /// The first visible block of the work tile's first KV head from `begin` on, short of `end`. It has no keys if there
  /// is none.
  KvBlock block_at(int64_t begin, int64_t end) {
    return blocks.next_visible(*work.plan, work.kv_head, work.blocks, begin, end);
  }
  KvBlock block_after(const KvBlock& block, int64_t end) { return block_at(work.plan->block_end(block.place), end); }

  /// For QueryPanel::bind to complete.
  Step step_at(const KvBlock& block) {
    return {.params = &params,
            .block = &block,
            .prefetch = prefetch.stack(),
            .scores = scores,
            .bias = bias,
            .functions = problem.variant != nullptr ? &functions : nullptr,
            .listed = work.plan->gathered() ? listed : block.listed};
  }
};

}  // namespace foveal::cpu
