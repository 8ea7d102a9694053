// The end of a tile of 8-bit attention: the outliers that the blocks left out, and the output.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/job.cuh"
#include "backends/cuda/common/kernels/epilogue.cuh"

// How many times O's unit a block's may be before O is rescaled. With LEAST_VALUE_STEP, it keeps the sums finite.
constexpr float MOST_LEAD = 12, MOST_FACTOR = 1 << int(MOST_LEAD);

// Where a thread's accumulator has channel c of its vector v, in row r.
FV_INLINE constexpr int element_of(int v, int c, int r) { return 16 * v + c / 2 * 4 + 2 * r + c % 2; }

// A mean of finite values is finite, so only rounding can have taken it past the largest.
FV_INLINE u32 pack_finite(float low, float high) {
  u32 pair;
  if (OUTPUT == kFloat16) asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if (OUTPUT == kBfloat16) asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A thread's two rows, `row` and `row + 8` of the job.
struct RowResults {
  const AttentionParams& p;
  const Quantized& quantized;
  const Job& job;
  const int row;
  const u32 lane;
  Accumulator<DIM_V>& o;
  float factor[2];    // turns `o` into the mean
  float log2_sum[2];  // of the weights, with the keys centred

  // `o` and `sum` are in the unit 2^base.
  FV_INLINE void start(const float (&sum)[2], const float (&base)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      factor[r] = sum[r] == 0 ? 0 : fast_rcp(sum[r]);
      log2_sum[r] = sum[r] == 0 ? -infinity() : base[r] + fast_log2(sum[r]);
    }
    if constexpr (INTEGER_VALUES) {
      if (job.keys == 0) return;
      const float* factors = calibration_of(quantized, job.quantized_head).value_factors;
#pragma unroll
      for (int v = 0; v < DIM_V / 32; ++v) {
        const Floats of_vector = *reinterpret_cast<const Floats*>(factors + channel_of(lane, v));
#pragma unroll
        for (int i = 0; i < 16; ++i) o[element_of(v, i / 2, i % 2)] *= fast_rcp(of_vector.of[i / 2]);
      }
    }
  }

  FV_INLINE bool sees(int r, int key) const {
    const ScoreRow own = job.score_row(row + 8 * r);
    const bool in_window = key <= own.position + p.window_right && key >= own.position - p.window_left;
    return in_window && (!HAS_MASK_FUNCTION || mask_function(p, own.index_of<false>(key)).at[0].truth);
  }

  FV_INLINE void add_outlier(int key) {
    const bool seen[2] = {sees(0, key), sees(1, key)};
    if (!any_lane(seen[0] || seen[1])) return;
    const u32 k_row = job.first_k + job.first_key + key, kv_head = job.head / p.heads_per_kv;
    const char *k = key_address(p, p.k, job.batch, k_row, kv_head), *v = key_address(p, p.v, job.batch, k_row, kv_head);
    const u16* centre = calibration_of(quantized, job.quantized_head).key_centre;
    Vector values[DIM_V / 32];
    float scores[2] = {}, poison = 0;
#pragma unroll
    for (int i = 0; i < DIM_V / 32; ++i) values[i] = Vector::load(p.v, v, channel_of(lane, i), p.dim_v);
#pragma unroll(VECTORS <= 4 ? VECTORS : 1)
    for (int i = 0; i < VECTORS; ++i) {
      const Vector of_key = Vector::load(p.k, k, channel_of(lane, i), p.dim);
      const Vector of_centre = Vector::at(centre + channel_of(lane, i));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Vector query = Vector::load(p.q, job.query(p, row + 8 * r), channel_of(lane, i), p.dim);
#pragma unroll
        for (int c = 0; c < 8; ++c) scores[r] = fmaf(query[c], of_key[c] - of_centre[c], scores[r]);
      }
    }
#pragma unroll
    for (int i = 0; i < DIM_V / 4; ++i) poison = fmaf(values[i / 8][i % 8], 0, poison);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float score = quad_sum(scores[r] + poison) * (p.scale * LOG2_E);
      score = fmaf(score, 0, score);  // NaN unless all was finite
      if (!seen[r]) continue;
      const float highest = fmaxf(log2_sum[r], score);
      const float before = fast_exp2(log2_sum[r] - highest), weight = fast_exp2(score - highest);
      const float inverse = fast_rcp(before + weight), kept = factor[r] * before * inverse;
      log2_sum[r] = highest + fast_log2(before + weight);
      // Half the mean cannot overflow.
#pragma unroll
      for (int i = 0; i < DIM_V / 4; ++i) {
        float& sum = o[element_of(i / 8, i % 8, r)];
        sum = fmaf(sum, kept / 2, values[i / 8][i % 8] * (weight * inverse / 2));
      }
      factor[r] = 2;
    }
  }

  // A warp looks through 32 words of the outliers' bits at a time. It stops once its rows are all NaN.
  FV_INLINE void add_outliers() {
    constexpr u32 WORDS = BLOCK_N / 64;
#pragma unroll 1
    for (int first = job.first_outlier / 64; 64 * first < job.outliers_end; first += 32) {
      const int word = first + lane;
      const BlockHeader& header = block_at(quantized, job.first_block + word / WORDS).header;
      u64 bits = 64 * word < job.outliers_end ? __ldcg(header.outliers + word % WORDS) : 0;
#pragma unroll 1
      while (const u32 holders = __ballot_sync(ALL_LANES, bits != 0)) {
        const int holder = __ffs(holders) - 1, key = __shfl_sync(ALL_LANES, 64 * word + __ffsll(bits) - 1, holder);
        if (lane == holder) bits &= bits - 1;
        if (key < job.outliers_end) add_outlier(key);
        if (!any_lane(log2_sum[0] == log2_sum[0] || log2_sum[1] == log2_sum[1])) return;
      }
    }
  }

  // `centre(r)` gives what score_of_centre did.
  template <class Centre>
  FV_INLINE void store(Centre centre) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = row + 8 * r;
      if (own >= job.rows) continue;
      if (needs_centre(p) || job.bad) {
        const bool empty = log2_sum[r] == -infinity(), bad = job.bad || log2_sum[r] != log2_sum[r];
        const float log_sum = empty ? -infinity() : (log2_sum[r] + centre(r)) * LN_2;
        const RowEnd end = finish_row<0>(p, job.head, log_sum, empty ? 0 : 1, bad);
        if (lane % 4 == 0) store_statistics(p, job.batch, job.first_q + own, job.head, end);
        factor[r] *= end.factor;
      }
      char* to = address_of<OUTPUT>(p.out, job.batch, job.first_q + own, job.head);
#pragma unroll
      for (int v = 0; v < DIM_V / 32; ++v) {
        const auto pair = [&](int c) {
          return pack_finite(o[element_of(v, c, r)] * factor[r], o[element_of(v, c + 1, r)] * factor[r]);
        };
        const int channel = channel_of(lane, v);
        if (ALIGNED) {  // With the condition outside, there would be a branch for each store.
          asm volatile("{.reg .pred p; setp.lt.s32 p, %5, %6; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
                           to + 2 * channel_of(lane, 0) + 64 * v),
                       "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6)), "r"(32 * v),
                       "r"(p.dim_v - channel_of(lane, 0)));
        }
#pragma unroll
        for (int c = 0; !ALIGNED && c < 8; ++c) {
          u16* at = reinterpret_cast<u16*>(to + 2 * (channel + c) * p.out.column_stride);
          if (channel + c < p.dim_v) *at = pair(c & ~1) >> c % 2 * 16;
        }
      }
    }
  }
};
