// The 8-bit kernel's products on AMX tiles. In each, the vector units finish one result while AMX works on the next.
//
// Q and P are filled with zeros to whole tiles. The sums are of integers, so whatever lies beside K and V adds nothing.
#pragma once

#include "backends/cpu/kernels/prefetch.h"
#include "backends/cpu/kernels/prefill_8bit/softmax.h"
#include "backends/cpu/kernels/prefill_amx/microkernel.h"

namespace foveal::cpu {

/// See ByteDotProducts.
template <class V>
class AmxByteProducts {
 public:
  static constexpr int kWorkPerIteration = kBytesPerWord * kAmxTileWords / kIterationsPerAmxTile;

  /// The keys' words go as [key][word], and each tile of the values' as [column][word].
  static void pack_block(const KvBlock& block) {
    const QuantizedKeys<V> keys(block);
    const int depth = QuantizedQueries<V>::depth(block.keys.columns);
    const int words = static_cast<int>(padded<V>(block.keys.columns)) / kBytesPerWord;
    keys.pack(block.keys, *block.calibration, [&](int key, const auto& word) {
      for (int first = 0; first < depth; first += kAmxSide) {
        Float<V> tile[kAmxSide];
        FOVEAL_UNROLL
        for (int i = 0; i < kAmxSide; ++i) tile[i] = first + i < words ? word(first + i) : Float<V>{};
        V::transpose(tile);
        FOVEAL_UNROLL
        for (int i = 0; i < kAmxSide; ++i) store<V>(keys.words() + int64_t{key + i} * depth + first, tile[i]);
      }
    });
    const QuantizedValues<V> values(block);
    values.pack(block.values, *block.calibration);
    float* const end = values.word(0, static_cast<int>(padded<V>(block.values.columns)));
    for (float* tile = values.word(0, 0); tile != end; tile += kAmxTileWords) {
      transpose<V>(tile, kAmxSide, kAmxSide, kAmxSide, tile, kAmxSide);
    }
  }

  template <int kVectors>
  [[gnu::noinline]] static void multiply_qk(const QkProduct& product, const QuantizedKeys<V> keys) {
    const int64_t depth = QuantizedQueries<V>::depth(product.keys->columns);
    const int tiles = static_cast<int>(depth / kAmxSide), end = product.counts[kVectors - 1];
    const PanelTile<V> s{product.scores};
    Prefetcher<V> prefetcher(*product.prefetch);
    for (int key = 0; key < end + kAmxSide; key += kAmxSide) {
      if (key < end) {
        const AmxOperand k{keys.words() + (product.begin + key) * depth, depth, kAmxSide};
        AmxProduct<V, kVectors, AmxTypes::signed_bytes>::multiply(k, product.queries, tiles, s.from(key));
        prefetcher.advance(int64_t{tiles} * kIterationsPerAmxTile);
      }
      if (key > 0) scale_sums<kVectors>(s.from(key - kAmxSide), keys.scales + product.begin + key - kAmxSide);
    }
  }

  template <int kVectors>
  [[gnu::noinline]] static void accumulate_pv(const PvProduct<V>& product) {
    const int tiles = (product.depths[kVectors - 1] + kAmxSide - 1) / kAmxSide;
    const PanelTile<V> p = product.p;
    for (int v = 0; v < kVectors; ++v) {
      for (int word = product.depths[v]; word < tiles * kAmxSide; ++word) p.set(word, v, Float<V>{});
    }
    const QuantizedValues<V> values(*product.block);
    alignas(64) float sums[2][kAmxSide * kPanelRows<V>];
    Prefetcher<V> prefetcher(*product.prefetch);
    for (int i = 0, operands = padded<V>(product.block->values.columns) / kAmxSide; i <= operands; ++i) {
      if (i < operands) {
        const AmxOperand v{values.word(product.begin, i * kAmxSide), kAmxSide, kAmxTileWords};
        AmxProduct<V, kVectors, AmxTypes::signed_by_unsigned_bytes>::multiply(v, p.data, tiles, {sums[i % 2]});
        prefetcher.advance(int64_t{tiles} * kIterationsPerAmxTile);
      }
      if (i > 0) add_sums<kVectors>({sums[(i - 1) % 2]}, product.scales, product.acc.from((i - 1) * kAmxSide));
    }
  }

 private:
  template <int kVectors>
  FOVEAL_INLINE static void scale_sums(PanelTile<V> s, const float* key_scales) {
    FOVEAL_UNROLL
    for (int key = 0; key < kAmxSide; ++key) {
      const float scale = key_scales[key];
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) s.set(key, v, real<V>(as_int<V>(s.get(key, v))) * scale);
    }
  }

  template <int kVectors>
  FOVEAL_INLINE static void add_sums(ConstPanelTile<V> sums, const Float<V>* scales, PanelTile<V> acc) {
    for (int v = 0; v < kVectors; ++v) {
      const Float<V> scale = scales[v];
      FOVEAL_UNROLL
      for (int column = 0; column < kAmxSide; ++column) {
        acc.set(column, v, V::fma(real<V>(as_int<V>(sums.get(column, v))), scale, acc.get(column, v)));
      }
    }
  }
};

}  // namespace foveal::cpu
