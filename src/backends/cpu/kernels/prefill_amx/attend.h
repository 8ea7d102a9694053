// The prefill kernel with both products on AMX tiles. A panel tile is just what the tile registers load and store, so
// the softmax is that of the plain prefill kernel.
#pragma once

#include "backends/cpu/kernels/prefill/attend.h"
#include "backends/cpu/kernels/prefill_amx/microkernel.h"

namespace foveal::cpu {

/// See AttentionKernel.
template <class V>
class AmxPrefill {
  static void pack_keys(const Rows& keys, float* packed) {
    pack_row_pairs<V>(keys, 1, amx_tiles<V>(keys.columns) * kAmxSide, packed);
  }

  /// An AMX tile is summed by itself before it is added, so the rounding depends on which keys share one. The tiles of
  /// V therefore lie on the grid of the key blocks, whichever keys the work tile skips: this many zero rows lead.
  static int lead(const KvBlock& block) { return block.skipped % (2 * kAmxSide); }

  static void pack_block(const KvBlock& block) {
    pack_keys(block.keys, block.packed_keys);
    pack_amx_columns<V>(block.values, lead(block), block.packed_values);
  }

  template <int kVectors>
  [[gnu::noinline]] static void multiply_qk(const QkProduct& product) {
    const int tiles = amx_tiles<V>(product.keys->columns);
    const int64_t stride = tiles * kAmxSide;
    Prefetcher<V> prefetcher(*product.prefetch);
    for (int key = 0; key < product.counts[kVectors - 1]; key += kAmxSide) {
      const AmxOperand k{product.packed_keys + (product.begin + key) * stride, stride, kAmxSide};
      AmxProduct<V, kVectors>::multiply(k, product.queries, tiles, PanelTile<V>{product.scores}.from(key));
      prefetcher.advance(tiles * kIterationsPerAmxTile);
    }
  }

  /// Moves P down by `shift` words and puts zeros around it, so that it lines up with `tiles` whole AMX tiles of V.
  static void align_p(const QkProduct& qk, int vectors, int shift, int tiles) {
    for (int v = 0; v < vectors; ++v) {
      const PanelTile<V> p{qk.scores + v * kAmxSide};
      const int count = words<V>(qk.counts[v]);
      for (int word = count - 1; shift > 0 && word >= 0; --word) p.set(word + shift, p.get(word));
      for (int word = 0; word < shift; ++word) p.set(word, Float<V>{});
      for (int word = shift + count; word < tiles * kAmxSide; ++word) p.set(word, Float<V>{});
    }
  }

  template <int kVectors>
  [[gnu::noinline]] static void accumulate_pv(const Step& step, const QkProduct& qk, const Float<V>* rescales) {
    const KvBlock& block = *step.block;
    const int begin = lead(block) + qk.begin, skipped = begin / (2 * kAmxSide);
    const int tiles = amx_tiles<V>(begin + qk.counts[kVectors - 1]) - skipped;
    align_p(qk, kVectors, begin / 2 % kAmxSide, tiles);

    const int64_t operand_words = amx_tiles<V>(lead(block) + block.values.count) * kAmxTileWords;
    const int operands = padded<V>(block.values.columns) / kAmxSide;
    constexpr int64_t kResultFloats = kAmxSide * kPanelRows<V>;
    alignas(64) float pv[2][kResultFloats];
    Prefetcher<V> prefetcher(*step.prefetch);
    // Double buffering: the vector units add kAmxSide columns to the accumulator while AMX works on the next.
    for (int i = 0; i <= operands; ++i) {
      if (i < operands) {
        const AmxOperand v{block.packed_values + i * operand_words + skipped * kAmxTileWords, kAmxSide, kAmxTileWords};
        AmxProduct<V, kVectors>::multiply(v, qk.scores, tiles, {pv[i % 2]});
        prefetcher.advance(tiles * kIterationsPerAmxTile);
      }
      if (i > 0) rescale_and_add<kVectors>({pv[(i - 1) % 2]}, rescales, {step.panel->acc + (i - 1) * kResultFloats});
    }
  }

  template <int kVectors>
  FOVEAL_INLINE static void rescale_and_add(ConstPanelTile<V> pv, const Float<V>* rescales, PanelTile<V> acc) {
    for (int v = 0; v < kVectors; ++v) {
      const Float<V> rescale = rescales[v];
      FOVEAL_UNROLL
      for (int column = 0; column < kAmxSide; ++column) {
        acc.set(column, v, V::fma(acc.get(column, v), rescale, pv.get(column, v)));
      }
    }
  }

  static void multiply_qk(const QkProduct& product) {
    with_vectors<V>(product.rows, [&]<int kVectors>() { multiply_qk<kVectors>(product); });
  }

  static void attend(const Step& step) {
    const VisibleKeys visible = find_visible_keys<V>(step);
    if (visible.count == 0) return;
    const QkProduct qk = qk_product<V>(step, visible);
    multiply_qk(qk);
    Float<V> rescales[kPanelVectors];
    online_softmax<V>(step, visible, qk, rescales);
    with_vectors<V>(qk.rows, [&]<int kVectors>() { accumulate_pv<kVectors>(step, qk, rescales); });
  }

 public:
  static constexpr AttentionKernel kKernel = {.pack_queries = PanelRows<V>::pack_queries,
                                              .pack_block = pack_block,
                                              .attend = attend,
                                              .unpack_acc = PanelRows<V>::unpack_acc,
                                              .write_acc = PanelRows<V>::write_acc,
                                              .work_per_iteration = 2 * kAmxTileWords / kIterationsPerAmxTile,
                                              .pack_keys = pack_keys,
                                              .multiply_qk = multiply_qk,
                                              .row_alignment = V::kLanes};
};

}  // namespace foveal::cpu
