// The loops over a calibration's sample of tokens. See EightBitKernel.
#pragma once

#include "backends/cpu/kernels/prefill_8bit/quantize.h"

namespace foveal::cpu {

template <class V>
void measure_tokens(const FloatRows& tokens, float* sizes) {
  const int64_t stride = padded<V>(tokens.columns);
  for (int token = 0; token < tokens.count; ++token) {
    Largest<V> largest;
    for (int64_t at = 0; at < stride; at += V::kLanes) largest.add(load<V>(tokens.first + token * stride + at));
    sizes[token] = lane_max<V>(largest.value())[0] + lane_sum<V>(largest.value() * 0.0f);
  }
}

template <class V>
void sum_tokens(const FloatRows& tokens, const float* factors, bool squares, float* sums) {
  const int64_t stride = padded<V>(tokens.columns);
  for (int64_t at = 0; at < stride; at += V::kLanes) {
    Float<V> sum{};
    for (int token = 0; token < tokens.count; ++token) {
      if (factors[token] == 0) continue;
      const Float<V> x = load<V>(tokens.first + token * stride + at) * factors[token];
      sum += squares ? x * x : x;
    }
    store<V>(sums + at, sum);
  }
}

}  // namespace foveal::cpu
