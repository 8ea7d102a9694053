// The hash of src/problem/dropout.h, bit for bit.
#pragma once

#include "params.h"
#include "visibility.h"

FV_INLINE ulong scramble(ulong x) {
  x += kSplitMixStep;
  x = (x ^ (x >> 30)) * kSplitMixFirst;
  x = (x ^ (x >> 27)) * kSplitMixSecond;
  return x ^ (x >> 31);
}

// The hash's inputs for one row of scores.
struct DropoutStream {
  uint start, twist;
};

// `row` counts within its sequence.
FV_INLINE DropoutStream dropout_stream(constant Dropout& d, const device int* seeds, int batch, uint head, int row) {
  const ulong seed = present(d.seeds) ? ulong(load_index(seeds, d.seeds, 0)) : d.seed;
  const ulong bits = scramble(scramble(seed) ^ ((ulong(batch) << 32) | ulong(head)));
  return DropoutStream{uint(bits) + uint(row) * d.row_step, uint(bits >> 32)};
}

FV_INLINE float keep_factor(constant Dropout& d, uint counter, uint twist) {
  const uint x = (counter ^ (counter >> 16) ^ twist) * kFirstFactor;
  return (x ^ (x >> 15)) * kSecondFactor >= d.threshold ? d.keep_scale : 0.0f;
}

// What dropout multiplies P by: keep_scale or 0.
FV_INLINE void dropout_factors(thread ScoreTile& factors, constant Dropout& d, DropoutStream stream, Columns columns,
                               ThreadId tid) {
  const uint column_step = d.column_step;
  const int first = column_at(columns, tid, 0);
  const uint start = stream.start + uint(first) * column_step;
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) {
    // Between neighbouring columns, the distances are constants.
    const int even = column_at(columns, tid, 2 * i), odd = column_at(columns, tid, 2 * i + 1);
    const uint counter = start + uint(even - first) * column_step;
    factors.pairs[i] = float2(keep_factor(d, counter, stream.twist),
                              keep_factor(d, counter + uint(odd - even) * column_step, stream.twist));
  }
}
