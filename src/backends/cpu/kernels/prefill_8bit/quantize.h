// Rounding q, k and v to bytes, four to a word along the axis that their product sums over.
//
// Every query, key and value has a scale of its own. So a loud token costs the others no precision, and the codes do
// not depend on how the work is tiled. A token with a NaN or an infinity has a scale of NaN.
#pragma once

#include "backends/cpu/kernels/prefill/panel_tile.h"
#include "backends/cpu/kernels/prefill_8bit/interface.h"
#include "backends/cpu/kernels/rows.h"

namespace foveal::cpu {

constexpr int kBytesPerWord = 4;
constexpr float kLargestCode = 127;
/// Keys or values are stored with this added, where the dot product takes them unsigned.
constexpr int kCodeBias = 128;
/// A key's scale is its largest magnitude times this, so that its product with a sum of codes does not overflow.
constexpr float kKeyUnit = 0x1p-18f;
/// Adding this rounds a float to an integer, and leaves that in the low bits.
constexpr float kToInteger = 0x1.8p23f;

/// Rounds a count of bytes up to whole steps of a product.
template <class V>
constexpr int round_to_depth(int bytes) {
  const int step = max<V>(V::kDepth, kMaxLanes);
  return (bytes + step - 1) & -step;
}

/// The sum of the four rounded numbers, each a byte further up than the last, modulo 2^32. `x` have kToInteger added.
template <class V>
FOVEAL_INLINE Bits<V> join_bytes(const Float<V> (&x)[kBytesPerWord]) {
  constexpr uint32_t kToIntegerBits = 0x4b400000U * 0x101U;  // What the shifts leave of it
  return as_bits<V>(x[0]) + (as_bits<V>(x[1]) << 8) + (as_bits<V>(x[2]) << 16) + (as_bits<V>(x[3]) << 24) -
         kToIntegerBits;
}

/// A word of four codes. element(i, rounder) gives the sum of the rounder and a number within kLargestCode.
template <class V, bool kSigned, class Element>
FOVEAL_INLINE Float<V> word_of_codes(const Element& element) {
  Float<V> codes[kBytesPerWord];
  FOVEAL_UNROLL
  for (int i = 0; i < kBytesPerWord; ++i) codes[i] = element(i, V::splat(kToInteger + kCodeBias));
  return as_float<V>(kSigned ? join_bytes<V>(codes) ^ 0x80808080U : join_bytes<V>(codes));
}

/// Words of four biases. Their dot product with the other operand is what the bias adds to a sum.
template <class V>
FOVEAL_INLINE Float<V> biases() {
  return as_float<V>(Bits<V>{} + 0x01010101U * kCodeBias);
}

/// The largest magnitude in each lane. It compares bits, by which a NaN is the largest of all.
template <class V>
struct Largest {
  Int<V> bits{};

  FOVEAL_INLINE void add(Float<V> x) {
    const auto size = __builtin_bit_cast(Int<V>, magnitude<V>(x));
    bits = size > bits ? size : bits;
  }
  FOVEAL_INLINE Float<V> value() const { return __builtin_bit_cast(Float<V>, bits); }
  /// NaN for an infinity.
  FOVEAL_INLINE Float<V> value_or_nan() const { return V::fma(value(), Float<V>{}, value()); }
  /// What takes the largest to kLargestCode.
  FOVEAL_INLINE Float<V> to_codes() const { return kLargestCode / V::max(V::splat(0x1p-120f), value()); }
};

/// The Hadamard transform of each lane, without its normalisation.
template <class V, int kCount>
FOVEAL_INLINE void hadamard_in_lanes(Float<V> (&x)[kCount]) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance) != 0) continue;
      const Float<V> sum = x[i] + x[i + distance];
      x[i + distance] = x[i] - x[i + distance];
      x[i] = sum;
    }
  }
}

/// Up to kLanes tokens as floats: padded rows at first, and rows of zeros after the last.
template <class V>
class Tokens {
 public:
  /// Takes the rows from `first` on. Each vector goes through prepare(column, vector).
  template <class Prepare>
  FOVEAL_INLINE Tokens(Rows rows, int first, const Prepare& prepare)
      : columns_(static_cast<int>(padded<V>(rows.columns))) {
    rows.offsets += first;
    rows.count = min<V>(rows.count - first, V::kLanes);
    for_each_vector<V>(rows, [&](int row, int column, Float<V> x) { at(row, column) = prepare(column, x); });
    for (int row = rows.count; row < V::kLanes; ++row) {
      for (int column = 0; column < columns_; column += V::kLanes) at(row, column) = Float<V>{};
    }
  }

  int columns() const { return columns_; }
  FOVEAL_INLINE Float<V>& at(int row, int column) { return vectors_[column + row]; }

  /// Puts a token in each lane, and mixes the channels by a Hadamard transform, which spreads a loud one over the rest.
  /// That multiplies the dot product of two tokens by mixed_channels().
  FOVEAL_INLINE Largest<V> transpose_and_mix() {
    for (int column = 0; column < columns_; column += V::kLanes) {
      Float<V> tile[V::kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) tile[i] = vectors_[column + i];
      V::transpose(tile);
      hadamard_in_lanes<V>(tile);
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) vectors_[column + i] = tile[i];
    }
    const int tiles = mixed_channels() / V::kLanes;
    return tiles == 4 ? mix_tiles<4>() : tiles == 2 ? mix_tiles<2>() : mix_tiles<1>();
  }

  int mixed_channels() const { return min<V>(columns_ & -columns_, 4 * V::kLanes); }

  /// After transpose_and_mix, the codes of the four channels from `column` on.
  template <bool kSigned>
  FOVEAL_INLINE Float<V> word(int column, Float<V> to_codes) const {
    return word_of_codes<V, kSigned>(
        [&](int i, Float<V> rounder) { return V::fma(vectors_[column + i], to_codes, rounder); });
  }

  /// Before any transposition, a lane for each token.
  FOVEAL_INLINE Largest<V> largest_of_rows() {
    Float<V> rows[V::kLanes];
    FOVEAL_UNROLL
    for (int row = 0; row < V::kLanes; ++row) {
      Largest<V> largest;
      for (int column = 0; column < columns_; column += V::kLanes) largest.add(at(row, column));
      rows[row] = largest.value();
    }
    V::transpose(rows);
    Largest<V> largest;
    FOVEAL_UNROLL
    for (int lane = 0; lane < V::kLanes; ++lane) largest.add(rows[lane]);
    return largest;
  }

 private:
  template <int kTiles>
  FOVEAL_INLINE Largest<V> mix_tiles() {
    Largest<V> largest;
    const int distance = columns_ / kTiles;
    for (int column = 0; column < distance; ++column) {
      Float<V> x[kTiles];
      FOVEAL_UNROLL
      for (int i = 0; i < kTiles; ++i) x[i] = vectors_[column + i * distance];
      hadamard_in_lanes<V>(x);
      FOVEAL_UNROLL
      for (int i = 0; i < kTiles; ++i) largest.add(vectors_[column + i * distance] = x[i]);
    }
    return largest;
  }

  int columns_;
  Float<V> vectors_[kMaxHeadColumns];  ///< Squares of kLanes by kLanes, one after another
};

/// A panel's queries as a PanelTile: signed words, and then what turns their dot product with a key's into a score.
template <class V>
struct QuantizedQueries {
  enum Term : uint8_t { kScale, kBiasDot, kCentreDot };

  /// In words. Zeros fill it to what the products take at a time.
  static int depth(int columns) { return round_to_depth<V>(columns) / kBytesPerWord; }

  static void pack(const Rows& queries, float scale, const Calibration& calibration, float* packed) {
    const int words = depth(queries.columns);
    for (int row = 0; row < queries.count; row += V::kLanes) {
      const PanelTile<V> target{packed + row};
      Tokens<V> tokens(queries, row, [&](int /*column*/, Float<V> x) { return x * scale; });
      target.set(words + kCentreDot, dot_centre_and_balance(tokens, calibration));
      const Largest<V> largest = tokens.transpose_and_mix();
      const Float<V> to_codes = largest.to_codes();
      Float<V> bias_dot{};
      for (int word = 0; word < words; ++word) {
        const int column = word * kBytesPerWord;
        const Float<V> codes = column < tokens.columns() ? tokens.template word<true>(column, to_codes) : Float<V>{};
        target.set(word, codes);
        if constexpr (!V::kSignedKeys) bias_dot = V::dot_keys(biases<V>(), codes, bias_dot);
      }
      target.set(words + kBiasDot, bias_dot);
      const float unit = 1 / (kLargestCode * kLargestCode * kKeyUnit * static_cast<float>(tokens.mixed_channels()));
      target.set(words + kScale, largest.value_or_nan() * unit);
    }
  }

 private:
  /// Gives each query's dot product with the keys' centre, and then applies the query factors.
  FOVEAL_INLINE static Float<V> dot_centre_and_balance(Tokens<V>& tokens, const Calibration& calibration) {
    Float<V> dots[V::kLanes] = {}, sum{};
    for (int column = 0; column < tokens.columns(); column += V::kLanes) {
      FOVEAL_UNROLL
      for (int row = 0; row < V::kLanes; ++row) {
        dots[row] = V::fma(tokens.at(row, column), load<V>(calibration.key_centre + column), dots[row]);
        tokens.at(row, column) *= load<V>(calibration.query_factors + column);
      }
    }
    V::transpose(dots);
    FOVEAL_UNROLL
    for (int lane = 0; lane < V::kLanes; ++lane) sum += dots[lane];
    return sum;
  }
};

/// A block's keys: their scales, and then their words, which the products lay out as they need.
template <class V>
struct QuantizedKeys {
  float* scales;
  int64_t keys;  ///< With padding

  explicit QuantizedKeys(const KvBlock& block)
      : scales(block.packed_keys), keys(padded<V>(block.keys.count) + kMaxLanes) {}

  float* words() const { return scales + keys; }

  /// Calls keep(key, word) for each kLanes keys from `key` on, where word(i) gives word i of each.
  template <class Keep>
  FOVEAL_INLINE void pack(const Rows& rows, const Calibration& calibration, const Keep& keep) const {
    for (int key = 0; key < rows.count; key += V::kLanes) {
      Tokens<V> tokens(rows, key, [&](int column, Float<V> x) {
        return (x - load<V>(calibration.key_centre + column)) * load<V>(calibration.key_factors + column);
      });
      const Largest<V> largest = tokens.transpose_and_mix();
      const Float<V> to_codes = largest.to_codes();
      keep(key, [&](int i) { return tokens.template word<V::kSignedKeys>(i * kBytesPerWord, to_codes); });
      store<V>(scales + key, largest.value_or_nan() * kKeyUnit);
      store<V>(scales + key + V::kLanes, Float<V>{});  // The products overrun, and leftovers could be slow subnormals.
    }
  }
};

/// A block's values: each one's largest magnitude, and then words as [column / kMaxLanes][word][column %
/// kMaxLanes].
template <class V>
struct QuantizedValues {
  float* sizes;
  int64_t keys;  ///< With padding

  explicit QuantizedValues(const KvBlock& block)
      : sizes(block.packed_values), keys(round_to_depth<V>(block.values.count)) {}

  /// Of a column, and the four keys from `key` on.
  float* word(int key, int column) const {
    return sizes + keys + kMaxLanes + ((column & -kMaxLanes) * keys + int64_t{key} * kMaxLanes) / kBytesPerWord +
           column % kMaxLanes;
  }

  void pack(const Rows& values, const Calibration& calibration) const {
    clear<V>(sizes, keys + kMaxLanes);  // The softmax overruns.
    for (int key = 0; key < values.count; key += V::kLanes) {
      Tokens<V> tokens(values, key,
                       [&](int column, Float<V> x) { return x * load<V>(calibration.value_factors + column); });
      const Largest<V> largest = tokens.largest_of_rows();
      store<V>(sizes + key, largest.value_or_nan());
      float to_codes[V::kLanes];
      store<V>(to_codes, largest.to_codes());
      for (int row = 0; row < V::kLanes; ++row) {
        // The code of a NaN would carry into its neighbours' in a word.
        for (int column = 0; !(largest.value()[row] < kInfinity) && column < tokens.columns(); column += V::kLanes) {
          tokens.at(row, column) = Float<V>{};
          to_codes[row] = 0;
        }
      }
      for (int column = 0, columns = tokens.columns(); column < columns; column += V::kLanes) {
        float* target = word(key, column);
        FOVEAL_UNROLL
        for (int row = 0; row < V::kLanes; row += kBytesPerWord, target += kMaxLanes) {
          store<V>(target, word_of_codes<V, V::kSignedValues>([&](int i, Float<V> rounder) {
                     return V::fma(tokens.at(row + i, column), V::splat(to_codes[row + i]), rounder);
                   }));
        }
      }
    }
  }
};

}  // namespace foveal::cpu
