// The GEMM microkernel of both prefill products. One operand is a panel tile, loaded as vectors: Q in Q K^T, and P in
// P V. The other, K or V, is broadcast a word at a time.
#pragma once

#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/prefetch.h"
#include "backends/cpu/kernels/prefill/panel_tile.h"

namespace foveal::cpu {

/// The broadcast operand of a product. Word (i, k) is words[i * stride + k * k_stride], and the product sums over k.
struct BroadcastTile {
  const float* words;
  int64_t stride, k_stride;
};

/// kHeight indices by kVectors of a product's result. It is sized to fill the registers, and to have enough independent
/// sums to hide their latency.
template <class V, int kVectors>
class RegisterTile {
 public:
  static constexpr int kHeight = V::kRegisters >= 32 || kVectors == 1 ? 8 : 4;
  static_assert(kHeight <= kOverrun);

  /// Index i becomes the sum over k < depth of a(i, k) times index k of b.
  FOVEAL_INLINE void multiply(BroadcastTile a, ConstPanelTile<V> b, int depth, PrefetchStack& prefetch) {
    FOVEAL_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[i][v] = Float<V>{};
    }
    const float* next = b.data;
    const float* const end = next + depth * kPanelRows<V>;
    while (next != end) {
      const float* pause = end;
      if (prefetch.top != prefetch.bottom) {
        prefetch_one<V>(prefetch);
        if (prefetch.interval * kPanelRows<V> < end - next) pause = next + prefetch.interval * kPanelRows<V>;
      }
      do {
        add_outer_product<0>(a, {next});
        a.words += a.k_stride;
        next += kPanelRows<V>;
      } while (next != pause);
    }
  }

  /// Carries on from depths[0], and takes vector v as far as depths[v]. The depths never decrease.
  template <int kFirst = 1>
  FOVEAL_INLINE void extend(BroadcastTile a, ConstPanelTile<V> b, const int (&depths)[kVectors]) {
    if constexpr (kFirst < kVectors) {
      for (int64_t k = depths[kFirst - 1]; k < depths[kFirst]; ++k) {
        add_outer_product<kFirst>({a.words + k * a.k_stride, a.stride, 0}, b.from(k));
      }
      extend<kFirst + 1>(a, b, depths);
    }
  }

  FOVEAL_INLINE Float<V> sum(int index, int vector) const { return sums_[index][vector]; }

  /// Stores the tile at `index` of the target.
  FOVEAL_INLINE void store_to(PanelTile<V> target, int index) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) target.set(index + i, v, sums_[i][v]);
    }
  }

  /// acc = acc * rescale + this tile, at `index` of the accumulator.
  FOVEAL_INLINE void rescale_and_add_to(PanelTile<V> acc, int index, const Float<V>* rescales) const {
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Float<V> rescale = rescales[v];
      FOVEAL_UNROLL
      for (int i = 0; i < kHeight; ++i) acc.set(index + i, v, V::fma(acc.get(index + i, v), rescale, sums_[i][v]));
    }
  }

 private:
  /// For the vectors from kFirst on.
  template <int kFirst>
  FOVEAL_INLINE void add_outer_product(BroadcastTile a, ConstPanelTile<V> b) {
    Float<V> vectors[kVectors];
    FOVEAL_UNROLL
    for (int v = kFirst; v < kVectors; ++v) vectors[v] = b.get(0, v);
    FOVEAL_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      const Float<V> word = V::splat(a.words[i * a.stride]);
      FOVEAL_UNROLL
      for (int v = kFirst; v < kVectors; ++v) sums_[i][v] = multiply_add<V>(word, vectors[v], sums_[i][v]);
    }
  }

  Float<V> sums_[kHeight][kVectors];
};

}  // namespace foveal::cpu
