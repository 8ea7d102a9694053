// The backward's epilogue: from a work tile's accumulators to the gradients of q, k, v, the mask and captured tensors.
// The work tiles of a reduction add to a float32 workspace in the order of their tickets, and the last one writes the
// gradient.
#pragma once

#include <atomic>
#include <memory>

#include "backends/cpu/backward/captured_queue.h"
#include "backends/cpu/backward/plan.h"

namespace foveal::cpu {

/// Padded rows, for some consecutive keys.
struct KvAccumulators {
  float *grad_k, *grad_v;
};

/// Thread-safe. The functions that take accumulators may wait for earlier work tiles, and may overwrite them.
class BackwardEpilogue {
 public:
  /// Clears the mask's gradient.
  BackwardEpilogue(const BackwardPlan& plan, const Kernels& kernels);

  void prefault_gradients() const;

  /// Takes one of the work tile's query tiles, as padded rows.
  void store_dq(const BackwardWorkTile& work, int64_t tile, float* acc) const;
  /// Takes the keys from `begin` to `end`. Those must be all the work tile's if they are part of a reduction.
  /// With `listed`, the two are places in that list of keys.
  void store_dkv(const BackwardWorkTile& work, int64_t begin, int64_t end, KvAccumulators acc,
                 const int32_t* listed = nullptr) const;
  void add_grad_mask(const BackwardWorkTile& work, const float* acc) const;
  void add_captured(const BackwardWorkTile& work, CapturedGradients& sums) const;

  /// Zeroes dK and dV of some keys of the work tile's head.
  void clear_keys(const BackwardWorkTile& work, int64_t begin, int64_t end) const;
  /// Does so for the keys that position hides from every row.
  void clear_hidden_keys(const BackwardWorkTile& work) const;

 private:
  class TicketLock;

  /// Adds `count` floats to those at `offset` of the reduction's workspace. Returns true if the sums are complete, and
  /// they are then in `acc`.
  bool reduce(Ticket ticket, int64_t offset, float* acc, int64_t count) const;

  const BackwardProblem& problem_;
  const BackwardPlan& plan_;
  const Kernels& kernels_;
  std::unique_ptr<std::atomic<int32_t>[]> counters_;
  std::unique_ptr<float[]> workspace_;
  mutable CapturedQueue captured_;
};

}  // namespace foveal::cpu
