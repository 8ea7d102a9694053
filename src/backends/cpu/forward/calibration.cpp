// The statistics of a sample of q, k and v, and the calibration that follows from them.
#include "backends/cpu/forward/calibration.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace foveal::cpu {
namespace {

constexpr int kSampleSize = 32;

using Channels = std::array<float, kMaxHeadColumns>;

/// A well-mixed function of a small number.
uint32_t scramble(int64_t index) {
  const uint32_t x = static_cast<uint32_t>(index) * 0x9e3779b9U;
  return (x ^ x >> 15) * 0x85ebca6bU;
}

/// One token from each of kSampleSize equal stretches, at uneven places in case the data has a period. The first token,
/// which is often a sink, is always taken.
int64_t sampled(Range tokens, int index) {
  return tokens.begin + (index * tokens.size() + (scramble(index) >> 8) % tokens.size()) / kSampleSize;
}

/// Tokens as padded rows. The statistics pass over those that are zero or not finite, and no outlier can sway them.
class Sample {
 public:
  Sample(const Isa& isa, int64_t columns)
      : isa_(isa), columns_(columns), stride_(padded_columns(columns)), tokens_(kSampleSize * stride_) {}

  void add(const Rows& token) { isa_.kernels->read_rows(token, row(count_++)); }

  /// Takes the mean of the ordinary tokens from all, and adds it to `centre`.
  void centre(float* centre) {
    const float limit = measure();
    const auto is_ordinary = [&](float size) { return size > 0 && size <= limit; };
    const auto ordinary = static_cast<float>(std::count_if(sizes_.begin(), sizes_.begin() + count_, is_ordinary));
    const Channels mean = sum([&](float size) { return is_ordinary(size) ? 1 / ordinary : 0; }, /*squares=*/false);
    for (int token = 0; token < count_; ++token) {
      if (sizes_[token] > 0) std::transform(row(token), row(token + 1), mean.begin(), row(token), std::minus());
    }
    std::transform(centre, centre + stride_, mean.begin(), centre, std::plus());
  }

  /// Each channel's mean square over that of all channels. None is under kFloor, since unsampled tokens may use it.
  Channels relative_power() {
    constexpr float kFloor = 1.0f / 256;
    const float limit = measure();
    Channels power = sum([&](float size) { return size > 0 ? 1 / std::max(limit, size) : 0; }, /*squares=*/true);
    const float mean = std::accumulate(power.begin(), power.begin() + columns_, 0.0f) / static_cast<float>(columns_);
    for (int64_t c = 0; c < stride_; ++c) power[c] = mean > 0 ? power[c] / mean + kFloor : 1;
    return power;
  }

 private:
  float* row(int token) { return tokens_.data() + token * stride_; }
  FloatRows rows() { return {tokens_.data(), count_, static_cast<int>(columns_)}; }

  /// Of the tokens, each times factor_for(its size).
  template <class Factor>
  Channels sum(const Factor& factor_for, bool squares) {
    std::array<float, kSampleSize> factors{};
    std::transform(sizes_.begin(), sizes_.begin() + count_, factors.begin(), factor_for);
    Channels sums{};
    isa_.prefill_8bit->sum_tokens(rows(), factors.data(), squares, sums.data());
    return sums;
  }

  /// Finds each token's largest magnitude, or 0 if it is of no use. Returns the size beyond which one is an outlier.
  float measure() {
    constexpr float kOutlier = 4, kSmallest = 0x1p-100f, kLargest = 0x1p120f;
    std::array<float, kSampleSize> useful{};
    int count = 0;
    isa_.prefill_8bit->measure_tokens(rows(), sizes_.data());
    for (int token = 0; token < count_; ++token) {
      const float size = sizes_[token];
      sizes_[token] = size > kSmallest && size < kLargest ? size : 0;
      if (sizes_[token] > 0) useful[count++] = size;
    }
    std::nth_element(useful.begin(), useful.begin() + count / 4, useful.begin() + count);
    return kOutlier * useful[count / 4];
  }

  const Isa& isa_;
  int64_t columns_, stride_;
  std::vector<float> tokens_;
  std::array<float, kSampleSize> sizes_{};
  int count_ = 0;
};

float median(Channels channels, int64_t count) {
  std::nth_element(channels.begin(), channels.begin() + count / 2, channels.begin() + count);
  return channels[count / 2];
}

/// Only among the keys that the block lists leave visible, since the others may hold anything.
template <class Visit>
void sample_keys(Mainloop& loop, const Visit& visit) {
  const SequencePlan& plan = *loop.work.plan;
  const QueryBlocks blocks = plan.reach_of(loop.problem, loop.work.kv_head, {0, plan.rows}).blocks;
  const Range range = blocks.trim({plan.first_key, plan.end_key});
  for (int index = 0; index < kSampleSize && !range.empty(); ++index) {
    const int64_t key = sampled(range, index);
    if (blocks.trim({key, key + 1}).empty()) continue;
    visit(loop.blocks.at(plan, loop.work.kv_head, key, key + 1));
  }
}

void prefetch(const Rows& token) {
  const int64_t size = size_of(token.dtype);
  const char* const first = static_cast<const char*>(token.base) + token.offsets[0] * size;
  for (int64_t at = 0; token.column_stride == 1 && at < token.columns * size; at += kCacheLine) {
    __builtin_prefetch(first + at);
  }
}

template <class Visit>
void sample_queries(const Mainloop& loop, const Visit& visit) {
  const AttentionProblem& problem = loop.problem;
  const SequencePlan& plan = *loop.work.plan;
  for (int index = 0; index < kSampleSize; ++index) {
    int64_t offset = 0;
    const QueryRows row = plan.rows_at(problem, loop.work.kv_head, sampled({0, plan.rows}, index), 1);
    visit(row.in(problem.q, problem.dim, &offset));
  }
}

}  // namespace

void calibrate(Mainloop& loop, Calibration& calibration) {
  const int64_t dim = loop.problem.dim, dim_v = loop.problem.dim_v;
  // The tokens lie far apart, so their waits for memory should overlap.
  sample_queries(loop, prefetch);
  sample_keys(loop, [](const KvBlock& token) { prefetch(token.keys), prefetch(token.values); });
  Sample queries(loop.plan.isa, dim), keys(loop.plan.isa, dim), values(loop.plan.isa, dim_v);
  sample_queries(loop, [&](const Rows& token) { queries.add(token); });
  sample_keys(loop, [&](const KvBlock& stored) {
    const KvBlock token = loop.blocks.readable(loop.kernels, stored);
    keys.add(token.keys);
    values.add(token.values);
  });

  // Twice, because a large mean hides the outliers from the first.
  std::fill_n(calibration.key_centre, padded_columns(dim), 0.0f);
  keys.centre(calibration.key_centre);
  keys.centre(calibration.key_centre);

  // A sink that the sample missed may be the only key to use a channel, so none is turned up far beyond the others.
  constexpr float kQuietestKeys = 1.0f / 32;
  const Channels query_power = queries.relative_power(), key_power = keys.relative_power();
  const float least_key_power = kQuietestKeys * median(key_power, dim);
  for (int64_t c = 0; c < padded_columns(dim); ++c) {
    // The signs keep a token whose channels are alike from being mixed into a single loud one.
    const float factor = std::sqrt(std::sqrt(std::max(key_power[c], least_key_power) / query_power[c]));
    calibration.query_factors[c] = scramble(c) >> 31 == 0 ? factor : -factor;
    calibration.key_factors[c] = 1 / calibration.query_factors[c];
  }

  const Channels value_power = values.relative_power();
  const float usual_power = median(value_power, dim_v);
  for (int64_t c = 0; c < padded_columns(dim_v); ++c) {
    calibration.value_factors[c] = std::sqrt(std::min(1.0f, usual_power / value_power[c]));
  }
}

}  // namespace foveal::cpu
