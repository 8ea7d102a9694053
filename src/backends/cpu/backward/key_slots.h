// With chosen keys, where a work tile accumulates dK and dV: a key gets the next free row when a query first lists it.
// So the keys that no query chose take neither time nor memory, beyond the zeros of their gradients.
#pragma once

#include <memory>

#include "backends/cpu/backward/epilogue.h"
#include "backends/cpu/threads/scratch.h"

namespace foveal::cpu {

class KeySlots {
 public:
  explicit KeySlots(const BackwardPlan& plan);

  KvAccumulators accumulators() const { return acc_; }
  void allocate(Arena& arena);
  void start(const BackwardWorkTile& work);
  /// See BackwardGroup::slots. They last until the next call.
  const int32_t* find(const KvBlock& block);
  /// Gives the epilogue all the work tile's keys.
  void store(const BackwardEpilogue& epilogue) const;

 private:
  static constexpr int32_t kNone = -1;

  int32_t slot_of(int64_t key);

  const BackwardPlan& plan_;
  const int64_t dim_ = padded_columns(plan_.problem.dim), dim_v_ = padded_columns(plan_.problem.dim_v);
  std::unique_ptr<float[]> memory_;  // Not scratch, all of which is written once, but only as far as it is used
  KvAccumulators acc_{};
  const BackwardWorkTile* work_ = nullptr;
  int32_t used_ = 0;
  int32_t *slots_ = nullptr, *keys_ = nullptr;  // By key from the work tile's first, and by slot
  int32_t* block_slots_ = nullptr;
};

}  // namespace foveal::cpu
