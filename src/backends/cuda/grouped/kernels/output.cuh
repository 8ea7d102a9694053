// What both consumer warpgroups of the grouped attention kernel do: accumulate and store some of the output's columns.
// A thread has the same two rows as its counterpart in the other warpgroup.
#pragma once

#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/chosen/splits.cuh"
#include "backends/cuda/common/kernels/sm90/wgmma.cuh"
#include "backends/cuda/grouped/kernels/row_store.cuh"

using Probabilities = OperandA<BLOCK_N>;

// The high or the low columns. If there are none, this only has the softmax.
template <bool HIGH>
struct OutputColumns {
  static constexpr int FIRST = HIGH ? LOW_COLUMNS : 0, COUNT = HIGH ? V_HIGH : V_LOW, HELD = COUNT > 0 ? COUNT / 2 : 8;

  LazySoftmax softmax;
  float o[HELD];

  FV_INLINE void reset() {
    softmax.reset();
    softmax.unsafe_shift = true;
#pragma unroll
    for (int i = 0; i < HELD; ++i) o[i] = 0;
  }

  // In two products if it has two parts, or if one would not fit the registers that a thread starts with, before
  // setmaxnreg, as ptxas demands.
  FV_INLINE void accumulate_PV(Shared sm, Ring<STAGES> stage, Probabilities& probs) {
    constexpr Part LEFT_PART = Part::values(FIRST), RIGHT_PART = Part::values(FIRST + COUNT - 1);
    constexpr int LEFT = (Part::COLUMNS == 128 || FP8) && COUNT > 128 ? 128 : COUNT, RIGHT = COUNT - LEFT;
    const auto values = [&](int column) {
      return Operand<BLOCK_N, true>((sm.without_rank().at(stage.slot, LEFT_PART) + column / 64 * PANEL_BYTES) / 16);
    };
    if (!VALUES_IN_KEYS) sm.full(stage.slot, LEFT_PART).wait(stage.parity);
    pin(o);
    pin(probs);
    wgmma_fence();
    gemm<BLOCK_N / 16>(reinterpret_cast<Accumulator<LEFT>&>(o), probs, values(0), true);
    if constexpr (RIGHT > 0)
      gemm<BLOCK_N / 16>(reinterpret_cast<Accumulator<RIGHT>&>(o[LEFT / 2]), probs, values(LEFT), true);
    if (LEFT_PART.index != RIGHT_PART.index) {
      wgmma_wait<1>();
      sm.release(stage.slot, LEFT_PART);
    }
    wgmma_wait<0>();
    pin(o);
    sm.release(stage.slot, RIGHT_PART);
  }

  // Calls `step`, which advances the walk, for each block, and stores the results by way of `buffer`. It goes in
  // segments; see carry.cuh.
  template <class Step>
  FV_INLINE void run(const SplitKvParams& p, const Split& split, const BlockWalk& walk, u32 buffer, Step step) {
    Carry<HELD> carry;
#pragma unroll 1
    for (bool resumed = false;; resumed = true) {
      reset();
      const int stop = max(walk.lowest, walk.key + BLOCK_N - SEGMENT_KEYS);
#pragma unroll 1
      while (walk.key >= stop) step();
      if (COUNT > 0 && resumed) carry.add_to(softmax, o, p.rate);
      if (!walk.more()) break;
      if (COUNT > 0) carry.keep(softmax, o);
    }
#if CHOSEN
    if constexpr (COUNT > 0) check_results(p, split.work, own_row(0), o, softmax.row_sum);
#endif
    if constexpr (COUNT > 0) store_results<FIRST>(p, split, softmax, o, buffer);
  }
};
