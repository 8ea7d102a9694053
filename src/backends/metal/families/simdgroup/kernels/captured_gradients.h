// The gradients of the tensors that a score function reads. Any score may read any element, so they are added by float
// atomics, which Metal 3 has in device memory on all Apple silicon.
//
// A lane keeps adding in a register for as long as a read stays on one element, as it does for a parameter of a head or
// a far bucket of a relative bias. That saves most of the atomics, and most of their rounding.
#pragma once

#include "scores.h"

FV_INLINE void add_atomically(device atomic_float* sum, float term) {
  if (!is_zero(term)) atomic_fetch_add_explicit(sum, term, memory_order_relaxed);
}

#ifdef DIFFERENTIATED_READS
#define FV_GRADIENT_PARAMS FV_EIGHT(device atomic_float* gradient),

struct PendingSum {
  device atomic_float* gradient;
  long offset;
  float sum;
};

struct CapturedGradients {
  PendingSum reads[DIFFERENTIATED_READS];
};

FV_INLINE CapturedGradients start_captured(constant FunctionArguments& values,
                                           FV_EIGHT(device atomic_float* gradient)) {
  device atomic_float* buffers[kFunctionTensors] = {FV_EIGHT(gradient)};
  CapturedGradients captured;
  FV_UNROLL
  for (int i = 0; i < DIFFERENTIATED_READS; ++i) {
    captured.reads[i] = PendingSum{buffers[i] + values.gradients[i] / long(sizeof(float)), 0, 0.0f};
  }
  return captured;
}
#define FV_CAPTURED_GRADIENTS start_captured(function_values, FV_EIGHT(gradient))

FV_INLINE void flush(PendingSum pending) { add_atomically(pending.gradient + pending.offset, pending.sum); }

// `ds` is the gradient of the function's results. Each score must come here once.
FV_INLINE void add_captured(thread CapturedGradients& captured, const thread ScoreTile& ds,
                            const thread ScoreRecord& record, ScoreRow row, Columns columns, ThreadId tid) {
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const float upstream = ds.pairs[n / 2][n % 2];
    if (is_zero(upstream)) continue;
    const ScoreGradients gradients = gradients_at(record, row, columns, tid, n);
    FV_UNROLL
    for (int i = 0; i < DIFFERENTIATED_READS; ++i) {
      thread PendingSum& pending = captured.reads[i];
      if (gradients.offsets[i] != pending.offset) {
        flush(pending);
        pending = PendingSum{pending.gradient, gradients.offsets[i], 0.0f};
      }
      pending.sum = fma(upstream, gradients.by_element[i], pending.sum);
    }
  }
}

// The lanes that have ended on the highest offset share one atomic. Every lane of the SIMD group must come here.
FV_INLINE void finish_captured(const thread CapturedGradients& captured, ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < DIFFERENTIATED_READS; ++i) {
    const PendingSum pending = captured.reads[i];
    const long common = simd_max(int(pending.offset));
    const float total = simd_sum(pending.offset == common ? pending.sum : 0.0f);
    if (pending.offset != common) flush(pending);
    if (tid.lane == 0) flush(PendingSum{pending.gradient, common, total});
  }
}
#else
struct CapturedGradients {};
#define FV_GRADIENT_PARAMS
#define FV_CAPTURED_GRADIENTS \
  CapturedGradients {}

FV_INLINE void add_captured(thread CapturedGradients&, const thread ScoreTile&, const thread ScoreRecord&, ScoreRow,
                            Columns, ThreadId) {}
FV_INLINE void finish_captured(const thread CapturedGradients&, ThreadId) {}
#endif
