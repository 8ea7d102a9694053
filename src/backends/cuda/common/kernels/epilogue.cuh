// The forward's epilogue: normalising a row and storing it. OUTPUT is the output's dtype.
#pragma once

#include "backends/cuda/common/kernels/mean.cuh"
#include "backends/cuda/common/kernels/online_softmax.cuh"
#include "backends/cuda/common/kernels/quad_store.cuh"

FV_INLINE constexpr float power_of_two(int n) {
  return n == 0 ? 1 : n > 0 ? 2 * power_of_two(n - 1) : power_of_two(n + 1) / 2;
}

struct RowEnd {
  float factor;  // turns the accumulator into the output
  float row_max, log_sum;
};

// Takes in the attention sink, if there is one. `sum` is the whole row's, and BIAS is the softmax's.
template <int BIAS>
FV_INLINE RowEnd finish_row(const AttentionParams& p, int head, float row_max, float sum, bool bad) {
  constexpr float UNBIAS = power_of_two(-BIAS);
  float factor = DROPOUT ? UNBIAS * p.dropout.keep_scale : UNBIAS;
  row_max = __fmul_rn(row_max, p.unit);
  sum = bad ? not_a_number() : sum * UNBIAS;
  if (__builtin_expect(p.sinks.data != nullptr, 0)) {
    const float sink = load_per_head(p.sinks, 0, head), highest = fmaxf(row_max, sink), base = finite_or_zero(highest);
    const float kept = fast_exp2((row_max - base) * LOG2_E);
    factor *= kept;
    sum = fmaf(sum, kept, fast_exp2((sink - base) * LOG2_E));
    row_max = highest;
  }
  const float divisor = ELEMENT == kFloat32 ? sum * p.value_shrink : sum;
  return {sum == 0 ? 0 : factor * fast_rcp(divisor), row_max, ELEMENT == kFloat32 ? logf(sum) : fast_log2(sum) * LN_2};
}

// Stores the log-sum-exp and what the backward pass needs, if they are wanted.
FV_INLINE void store_statistics(const AttentionParams& p, int batch, int row, int head, RowEnd end) {
  if (p.lse.data) *float_at(p.lse, batch, row, head) = end.row_max + end.log_sum;
  if (p.saved.data) {
    float* saved = float_at(p.saved, batch, row, head);
    saved[0] = end.row_max;
    saved[p.saved.column_stride] = end.log_sum;
  }
}

// Stores this thread's part of row r as a partial result of split-KV; see split_kv/work_tile.cuh.
template <int M>
FV_INLINE void store_partial_row(float* to, const float (&o)[M], int r, float row_max, float sum) {
#pragma unroll
  for (int i = 2 * r; i < M; i += 4) *reinterpret_cast<float2*>(to + first_column() + column_of(i)) = {o[i], o[i + 1]};
  if (threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(to + 2 * M) = {row_max, sum};
}

// For a whole warp, in which only `present` rows count. It stores nothing and returns false where store_row is needed.
template <int M>
FV_INLINE bool try_to_store_vectors(const AttentionParams& p, bool present, int batch, int row, int head, int column,
                                    const float (&o)[M], int r, float factor) {
  if (size_of(OUTPUT) != 2 || M % 8 != 0 || !takes_vectors(p.out, p.dim_v)) return false;
  OverflowCheck<OUTPUT> check;
  const auto pair = [&](int i) { return pack<OUTPUT>(o[i] * factor, o[i + 1] * factor); };
#pragma unroll
  for (int i = 2 * r; i < M; i += 8) check.add(pair(i), pair(i + 4));
  if (any_lane(present && check.failed())) return false;
  char* to = address_of<OUTPUT>(p.out, batch, row, head) + 2 * column;
  store_row_in_vectors<OUTPUT>(to, o, r, factor, present ? p.dim_v - column : 0);
  return true;
}

// Stores this thread's part of row r of the accumulator, whose column 0 is the output's `column`.
template <int M>
FV_INLINE void store_row(const AttentionParams& p, int batch, int row, int head, int column, const float (&o)[M], int r,
                         float factor) {
  constexpr int SIZE = size_of(OUTPUT);
  column += first_column();
  const int count = p.dim_v - column;
  const i64 step = p.out.column_stride * SIZE;
  char* to = address_of<OUTPUT>(p.out, batch, row, head) + column * step;
  if (p.paired_out) {
    OverflowCheck<OUTPUT> check;
    const auto pair = [&](int i) { return pack<OUTPUT>(o[i] * factor, o[i + 1] * factor); };
#pragma unroll
    for (int i = 2 * r; i < M; i += 4) {
      if (OUTPUT == kFloat32) {
        const float2 two = {o[i] * factor, o[i + 1] * factor};
        check.add(__float_as_uint(two.x), __float_as_uint(two.y));
        if (column_of(i) < count) *reinterpret_cast<float2*>(to + column_of(i) * SIZE) = two;
      } else {
        if (i % 8 >= 4) check.add(pair(i - 4), pair(i));
        if (column_of(i) < count) *reinterpret_cast<u32*>(to + column_of(i) * SIZE) = pair(i);
      }
    }
    if (__builtin_expect(!check.failed(), 1)) return;
  }
#pragma unroll
  for (int i = 2 * r; i < M; i += 4, to += 8 * step) {
    if (column_of(i) < count) store_float<OUTPUT>(to, normalise<OUTPUT>(o[i], factor));
    if (column_of(i) + 1 < count) store_float<OUTPUT>(to + step, normalise<OUTPUT>(o[i + 1], factor));
  }
}
