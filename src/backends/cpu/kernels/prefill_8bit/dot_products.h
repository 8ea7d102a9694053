// The 8-bit kernel's products on the prefill kernel's microkernel, with dot products of bytes. V has:
//
//   dot_keys(k, q, sum), dot_values(v, p, sum)   add the four products of each lane's bytes to its int32
#pragma once

#include "backends/cpu/kernels/prefill/microkernel.h"
#include "backends/cpu/kernels/prefill_8bit/softmax.h"

namespace foveal::cpu {

template <class V>
class ByteDotProducts {
 public:
  static constexpr int kWorkPerIteration = kBytesPerWord * RegisterTile<V, kPanelVectors>::kHeight;

  /// The keys' words go as [word][key].
  static void pack_block(const KvBlock& block) {
    const QuantizedKeys<V> keys(block);
    const int depth = QuantizedQueries<V>::depth(block.keys.columns);
    keys.pack(block.keys, *block.calibration, [&](int key, const auto& word) {
      for (int i = 0; i < depth; ++i) store<V>(keys.words() + i * keys.keys + key, word(i));
    });
    QuantizedValues<V>(block).pack(block.values, *block.calibration);
  }

  /// The sums times the keys' scales. See multiply_qk_from.
  template <int kVectors>
  [[gnu::noinline]] static void multiply_qk(const QkProduct& product, const QuantizedKeys<V> keys, int vector = 0,
                                            int begin = 0) {
    using Queries = QuantizedQueries<V>;
    using Tile = RegisterTile<With<V::dot_keys>, kVectors>;
    const int depth = Queries::depth(product.keys->columns), end = product.counts[vector];
    const ConstPanelTile<V> q{product.queries + vector * V::kLanes};
    const PanelTile<V> s{product.scores + vector * V::kLanes};
    for (int key = begin; key < end; key += Tile::kHeight) {
      const float* key_scales = keys.scales + product.begin + key;
      Tile qk;
      qk.multiply({keys.words() + product.begin + key, 1, keys.keys}, {q.data}, depth, *product.prefetch);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Int<V> excess = V::kSignedKeys ? Int<V>{} : as_int<V>(q.get(depth + Queries::kBiasDot, v));
        FOVEAL_UNROLL
        for (int i = 0; i < Tile::kHeight; ++i) {
          s.set(key + i, v, real<V>(as_int<V>(qk.sum(i, v)) - excess) * key_scales[i]);
        }
      }
    }
    if constexpr (kVectors > 1) {
      if (end < product.counts[vector + kVectors - 1]) multiply_qk<kVectors - 1>(product, keys, vector + 1, end);
    }
  }

  template <int kVectors>
  [[gnu::noinline]] static void accumulate_pv(const PvProduct<V>& product) {
    using Tile = RegisterTile<With<V::dot_values>, kVectors>;
    const QuantizedValues<V> values(*product.block);
    const PanelTile<V> p = product.p, acc = product.acc;
    int depths[kVectors];
    Float<V> excess[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) {
      depths[v] = product.depths[v];
      for (int word = 0; !V::kSignedValues && word < depths[v]; ++word) {
        excess[v] = V::dot_values(biases<V>(), p.get(word, v), excess[v]);
      }
    }
    for (int column = 0, columns = product.block->values.columns; column < columns; column += Tile::kHeight) {
      const BroadcastTile words{values.word(product.begin, column), 1, kMaxLanes};
      Tile pv;
      pv.multiply(words, {p.data}, depths[0], *product.prefetch);
      if (depths[0] < depths[kVectors - 1]) pv.extend(words, {p.data}, depths);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Float<V> scale = product.scales[v];
        FOVEAL_UNROLL
        for (int i = 0; i < Tile::kHeight; ++i) {
          const Float<V> sum = real<V>(as_int<V>(pv.sum(i, v)) - as_int<V>(excess[v]));
          acc.set(column + i, v, V::fma(sum, scale, acc.get(column + i, v)));
        }
      }
    }
  }

 private:
  /// V as RegisterTile takes it.
  template <auto kDot>
  struct With : V {
    FOVEAL_INLINE static Float<V> dot(Float<V> word, Float<V> vector, Float<V> sum) { return kDot(word, vector, sum); }
  };
};

}  // namespace foveal::cpu
