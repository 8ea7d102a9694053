// Frequencies and angles are rounded to float32 where transformers rounds them. A model has learnt its positions with
// those roundings, which far into a context are much larger than a cosine's own.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/cpu/threads/parallel.h"
#include "foveal/rope.h"
#include "ops/checks.h"

namespace foveal {
namespace {

constexpr int64_t kMaxRotaryDim = int64_t{1} << 16;
constexpr double kTurn = 2 * std::numbers::pi;

float to_float(double x) { return static_cast<float>(x); }

class Frequencies {
 public:
  Frequencies(const Checker& check, int64_t rows, int64_t rotary_dim, double base)
      : check_(check), rows_(static_cast<double>(rows)), dim_(static_cast<double>(rotary_dim)) {
    check.require(base > 1 && std::isfinite(to_float(base)), "base must be over 1 and finite, but is ", base);
    values.resize((rotary_dim + 1) / 2);
    periods_.resize(values.size());
    set_base(base);
  }

  void operator()(std::monostate /*none*/) {}

  void operator()(const LinearScaling& scaling) {
    for (float& frequency : values) frequency /= positive("factor", scaling.factor);
  }

  /// Slows the pairs that turn less than low_freq_factor times in the original context, and blends those near them.
  void operator()(const Llama3Scaling& scaling) {
    const float factor = positive("factor", scaling.factor), low = positive("low_freq_factor", scaling.low_freq_factor);
    const float context = positive("original_max_position_embeddings", scaling.original_max_position_embeddings);
    const float high = positive("high_freq_factor", scaling.high_freq_factor);
    check_.require(high >= low, "high_freq_factor must be at least low_freq_factor, but they are ", high, " and ", low);
    for (float& frequency : values) {
      const float turns = context / (to_float(kTurn) / frequency);
      const float kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }

  /// Likewise, between beta_slow and beta_fast turns, by the pair's number. It lengthens the vectors too.
  void operator()(const YarnScaling& scaling) {
    const float factor = positive("factor", scaling.factor);
    const double context = positive("original_max_position_embeddings", scaling.original_max_position_embeddings);
    const double pairs = dim_ / 2;
    const auto pair_with = [&](double turns) { return pairs * std::log(context / (turns * kTurn)) / std::log(base_); };
    double first = pair_with(positive("beta_fast", scaling.beta_fast)),
           last = pair_with(positive("beta_slow", scaling.beta_slow));
    first = std::max(scaling.truncate ? std::floor(first) : first, 0.0);
    last = std::min(scaling.truncate ? std::ceil(last) : last, 2 * pairs - 1);
    const float ramp = last == first ? 0.001F : to_float(last - first);
    for (size_t j = 0; j < values.size(); ++j) {
      const float kept = 1 - std::clamp((static_cast<float>(j) - to_float(first)) / ramp, 0.0F, 1.0F);
      values[j] = 1 / (factor * periods_[j]) * (1 - kept) + values[j] * kept;
    }
    const auto gain = [&](double mscale) { return factor <= 1 ? 1 : 0.1 * mscale * std::log(scaling.factor) + 1; };
    const double mscale = scaling.mscale.value_or(0), all_dim = scaling.mscale_all_dim.value_or(0);
    amplitude = positive("attention_factor", scaling.attention_factor.value_or(
                                                 mscale != 0 && all_dim != 0 ? gain(mscale) / gain(all_dim) : gain(1)));
  }

  void operator()(const DynamicScaling& scaling) {
    const float factor = positive("factor", scaling.factor);
    const float context = positive("max_position_embeddings", scaling.max_position_embeddings);
    if (rows_ <= context || dim_ <= 2) return;  // The first pair's frequency is 1 under any base.
    const float stretch = factor * to_float(rows_) / context - to_float(scaling.factor - 1);
    set_base(positive("the stretched base", to_float(base_) * to_float(std::pow(stretch, dim_ / (dim_ - 2)))));
  }

  void operator()(const LongRopeScaling& scaling) {
    const double context = positive("original_max_position_embeddings", scaling.original_max_position_embeddings);
    for (const auto& [name, list] :
         {std::pair{"short_factor", &scaling.short_factor}, std::pair{"long_factor", &scaling.long_factor}}) {
      check_.require(list->size() == values.size(), name, " must have a number for each of the ", values.size(),
                     " pairs, but has ", list->size());
      for (const double factor : *list) positive(name, factor);
    }
    const std::vector<double>& factors = rows_ > context ? scaling.long_factor : scaling.short_factor;
    for (size_t j = 0; j < values.size(); ++j) values[j] = 1 / (to_float(factors[j]) * periods_[j]);
    const bool stretched = positive("factor", scaling.factor) > 1;
    const double usual = stretched ? std::sqrt(1 + std::log(scaling.factor) / std::log(context)) : 1;
    amplitude = positive("attention_factor", scaling.attention_factor.value_or(usual));
  }

  void operator()(const ProportionalScaling& scaling) {
    const double fraction = scaling.partial_rotary_factor;
    check_.require(fraction >= 0 && fraction <= 1, "partial_rotary_factor must be from 0 to 1, but is ", fraction);
    std::fill(values.begin() + static_cast<int64_t>(fraction * dim_ / 2), values.end(), 0.0F);
    (*this)(LinearScaling{scaling.factor});
  }

  std::vector<float> values;
  float amplitude = 1;  ///< Multiplies both tables

 private:
  void set_base(double base) {
    base_ = base;
    for (size_t j = 0; j < values.size(); ++j) {
      periods_[j] = to_float(std::pow(double{to_float(base)}, static_cast<float>(2 * j) / to_float(dim_)));
      values[j] = 1 / periods_[j];
    }
  }

  float positive(std::string_view name, double value) const {
    check_.require(to_float(value) > 0 && std::isfinite(to_float(value)), name, " must be positive and finite, but is ",
                   value);
    return to_float(value);
  }

  const Checker& check_;
  double rows_, dim_, base_ = 0;
  std::vector<float> periods_;  ///< Over 2 pi, before any scaling
};

}  // namespace

void rope_tables(const RopeTables& tables, double base, const RopeScaling& scaling, std::optional<int64_t> rotary_dim) {
  const TensorView &cos = tables.cos, &sin = tables.sin;
  Checker check("rope_tables", "the host", {});
  check.like("cos", cos, DType::float32, "cos", cos);
  check.require(cos.rank == 2, "cos must be [length, rotary_dim / 2], but is ", cos);
  check.like("sin", sin, DType::float32, "cos", cos);
  check.written("cos", cos);
  check.written("sin", sin);
  const int64_t pairs = cos.shape[1];
  const int64_t dim = rotary_dim.value_or(2 * pairs);
  check.require(dim == 2 * pairs || (pairs > 0 && dim == 2 * pairs - 1), "rotary_dim must be twice the pairs of cos ",
                cos, ", or one less, but is ", dim);
  check.require(dim <= kMaxRotaryDim, "rotary_dim may be at most ", kMaxRotaryDim, ", but is ", dim);
  Frequencies frequencies(check, cos.shape[0], dim, base);
  std::visit(frequencies, scaling);
  if (pairs == 0) return;

  cpu::in_parallel(cpu::light_tasks(cos.shape[0], pairs), [&](cpu::TaskQueue& queue) {
    queue.drain([&](int64_t row) {
      for (int64_t j = 0; j < pairs; ++j) {
        const float angle = static_cast<float>(row) * frequencies.values[j];
        static_cast<float*>(cos.data)[row * cos.strides[0] + j * cos.strides[1]] =
            std::cos(angle) * frequencies.amplitude;
        static_cast<float*>(sin.data)[row * sin.strides[0] + j * sin.strides[1]] =
            std::sin(angle) * frequencies.amplitude;
      }
    });
  });
}

}  // namespace foveal
