// What happens to a vector of scores between Q K^T and P V: the presets, masks, exp and dropout. All the
// attention kernels are built from these.
#pragma once

#include "backends/cpu/kernels/functions/presets.h"
#include "backends/cpu/kernels/math.h"
#include "backends/cpu/kernels/packing.h"
#include "problem/dropout.h"

namespace foveal::cpu {

/// Op::add_bias, which the kernels do while they have the mask in registers. A boolean mask is a bias of 0 or -inf.
template <class V>
FOVEAL_INLINE Float<V> add_bias(Float<V> score, Float<V> bias) {
  return bias == -kInfinity ? bias : score + bias;
}

template <class V>
FOVEAL_INLINE Float<V> mask_outside(Float<V> score, Int<V> key, Int<V> first_key, Int<V> end_key) {
  const Float<V> masked = V::splat(-kInfinity);
  score = key < first_key ? masked : score;
  return key < end_key ? score : masked;
}

/// P = exp(S - row max).
template <class V>
struct SoftmaxExp {
  Float<V> shift;

  // A row with no visible key yet has a max of -inf, and -inf minus -inf is NaN.
  FOVEAL_INLINE static SoftmaxExp with_max(Float<V> max) { return {max == -kInfinity ? Float<V>{} : max}; }

  /// `to_log2` is exp_scale times log2(e). It comes after the subtraction because it could overflow a score.
  FOVEAL_INLINE Float<V> exponent(Float<V> score, float to_log2) const { return (score - shift) * to_log2; }
  FOVEAL_INLINE Float<V> operator()(Float<V> score, float to_log2) const { return exp2<V>(exponent(score, to_log2)); }
};

/// Which elements of P dropout keeps: dropout::draw, a vector at a time.
template <class V>
struct DropoutMask {
  Bits<V> counter, twist;
  uint32_t threshold;

  /// For the rows from `row` on, one to a lane.
  FOVEAL_INLINE static DropoutMask across_rows(const Step& step, int row, uint32_t key) {
    const Panel& panel = *step.panel;
    return {load<V>(panel.dropout_counter + row) + key * dropout::kKeyStep, load<V>(panel.dropout_twist + row),
            step.params->dropout_threshold};
  }

  /// For one row, with a key in each lane.
  FOVEAL_INLINE static DropoutMask across_keys(const Step& step, int row, Int<V> keys) {
    return {__builtin_bit_cast(Bits<V>, keys) * dropout::kKeyStep + step.panel->dropout_counter[row],
            Bits<V>{} + step.panel->dropout_twist[row], step.params->dropout_threshold};
  }

  /// Says which lanes are kept, and moves on by `keys`.
  FOVEAL_INLINE Int<V> next(uint32_t keys = 1) {
    const Bits<V> draws = dropout::hash(counter, twist);
    counter += keys * dropout::kKeyStep;
    return draws >= threshold;
  }
};

/// The keys of a step that are worth computing, and the mask over them as an additive bias.
struct VisibleKeys {
  int begin, count;
  const float* bias;      ///< From key `begin`; null if there is no mask
  int64_t bias_stride;    ///< Zero if the queries share a row
  bool in_place = false;  ///< Whether the kernel is to read the step's mask itself, in the place of `bias`
};

/// read_rows, for a mask's columns at listed keys. The rows start at the first of those.
template <class V>
[[gnu::noinline]] void read_listed_columns(const Rows& mask, const int32_t* keys, float* target) {
  const auto read = [&]<class T>(const T* base) {
    for (int row = 0; row < mask.count; ++row) {
      for (int column = 0; column < padded<V>(mask.columns); column += V::kLanes, target += V::kLanes) {
        T elements[V::kLanes] = {};
        for (int i = 0; i < min<V>(V::kLanes, mask.columns - column); ++i) {
          __builtin_memcpy(&elements[i], base + mask.offsets[row] + (keys[column + i] - keys[0]) * mask.column_stride,
                           sizeof(T));
        }
        store<V>(target, load<V>(elements));
      }
    }
  };
  mask.dtype == DType::boolean ? read(static_cast<const Flag*>(mask.base)) : with_elements<V>(mask, read);
}

/// Reads the step's mask, and drops the keys at either end that it hides from the whole panel. A list keeps its start.
template <class V>
VisibleKeys find_visible_keys(const Step& step) {
  int begin = 0, end = step.end - step.begin;
  if (step.mask.count == 0) return {step.begin, end, nullptr, 0};
  const int32_t* const listed = step.listed.keys;
  // The prefill kernels transpose the mask, which takes half as long in pairs.
  const bool in_place =
      HasDot<V> && holds_pairs<V>(step.mask) && step.heads == nullptr && listed == nullptr && step.mask.count > 1;
  if (listed != nullptr) {
    read_listed_columns<V>(step.mask, listed, step.bias);
  } else if (!in_place) {
    read_rows<V>(step.mask, step.bias);
  }
  const int64_t stride = padded<V>(end);
  const auto bias_at = [&](int row, int key) {
    if (!in_place) return load<V>(step.bias + row * stride + key);
    const BFloat* const source = static_cast<const BFloat*>(step.mask.base) + step.mask.offsets[row];
    return key + V::kLanes <= step.mask.columns ? load<V>(source + key) : gather<V>(source, key, step.mask);
  };
  const auto all_masked = [&](int key) {
    const uint32_t lanes = V::lane_bits(lane_numbers<V>() < end - key);
    for (int row = 0; row < step.mask.count; ++row) {
      if ((V::lane_bits(bias_at(row, key) != -kInfinity) & lanes) != 0) return false;
    }
    return true;
  };
  while (listed == nullptr && begin < end && all_masked(begin)) begin += V::kLanes;
  while (begin < end && all_masked((end - 1) & -V::kLanes)) end = (end - 1) & -V::kLanes;
  if (in_place) return {.begin = step.begin + begin, .count = max<V>(end - begin, 0), .in_place = true};
  return {step.begin + begin, max<V>(end - begin, 0), step.bias + begin, step.mask.count > 1 ? stride : 0};
}

}  // namespace foveal::cpu
