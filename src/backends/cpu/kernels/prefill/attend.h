// The prefill kernel: FlashAttention's inner step with a query row in each lane. S is kept as [key][row] and the
// accumulator as [column][row], so neither K nor V is transposed, and the softmax never works across lanes.
#pragma once

#include "backends/cpu/kernels/prefill/microkernel.h"
#include "backends/cpu/kernels/prefill/panel_rows.h"
#include "backends/cpu/kernels/prefill/softmax.h"

namespace foveal::cpu {

/// S = Q K^T for the panel's last kVectors, which start at `vector`, and the keys from `begin` on. On the causal
/// diagonal the earlier vectors need fewer keys, and drop out one by one.
template <class V, int kVectors>
[[gnu::noinline]] void multiply_qk_from(const QkProduct& product, int vector, int begin) {
  using Tile = RegisterTile<V, kVectors>;
  const int dim = product.keys->columns, end = product.counts[vector];
  const int64_t stride = padded<V>(dim);
  const float* keys = product.packed_keys + product.begin * stride;
  const ConstPanelTile<V> q{product.queries + vector * V::kLanes};
  const PanelTile<V> s{product.scores + vector * V::kLanes};
  PrefetchStack& prefetch = *product.prefetch;
  for (int key = begin; key < end; key += Tile::kHeight) {
    const BroadcastTile k{keys + key * stride, stride, 1};
    Tile qk;
    qk.multiply(k, q, words<V>(dim), prefetch);
    qk.store_to(s, key);
  }
  if constexpr (kVectors > 1) {
    if (end < product.counts[vector + kVectors - 1]) multiply_qk_from<V, kVectors - 1>(product, vector + 1, end);
  }
}

template <class V>
class PrefillStep {
 public:
  PrefillStep(const Step& step, const VisibleKeys& visible)
      : step_(step), panel_(*step.panel), visible_(visible), qk_(qk_product<V>(step, visible)) {}

  template <int kVectors>
  void run() {
    multiply_qk_from<V, kVectors>(qk_, 0, 0);            // S = Q K^T
    online_softmax<V>(step_, visible_, qk_, rescales_);  // P = exp(S - row max)
    accumulate_pv<kVectors>();                           // acc = acc * rescale + P V
  }

 private:
  template <int kVectors>
  [[gnu::noinline]] void accumulate_pv() const {
    using Tile = RegisterTile<V, kVectors>;
    const int columns = step_.block->values.columns;
    const int64_t height = words<V>(step_.block->values.count);
    const float* values = step_.block->packed_values + words<V>(visible_.begin) * kMaxLanes;
    const ConstPanelTile<V> p{step_.scores};
    const PanelTile<V> acc{panel_.acc};
    int depths[kVectors];
    for (int vector = 0; vector < kVectors; ++vector)
      depths[vector] = words<V>(keys_of_vector<V>(step_, visible_, vector));
    for (int column = 0; column < columns; column += Tile::kHeight) {
      const BroadcastTile v{values + (column & -kMaxLanes) * height + column % kMaxLanes, 1, kMaxLanes};
      // A block is summed from zero and then added, so that a large accumulator does not swallow small terms.
      Tile pv;
      pv.multiply(v, p, depths[0], *step_.prefetch);
      if (depths[0] < depths[kVectors - 1]) pv.extend(v, p, depths);
      pv.rescale_and_add_to(acc, column, rescales_);
    }
  }

  const Step& step_;
  Panel& panel_;
  VisibleKeys visible_;
  QkProduct qk_;
  Float<V> rescales_[kPanelVectors];
};

/// See AttentionKernel.
template <class V>
struct Prefill {
  static void pack_keys(const Rows& keys, float* packed) {
    const int64_t stride = padded<V>(keys.columns);
    pack_rows<V>(keys, 1, packed);
    // The scores of these rows go unused, but leftovers in scratch could be subnormal, which is slow.
    clear<V>(packed + keys.count * stride, kOverrun * stride);
  }

  static void pack_block(const KvBlock& block) {
    pack_keys(block.keys, block.packed_keys);
    pack_column_tiles<V>(block.values, block.packed_values);
  }

  static void multiply_qk(const QkProduct& product) {
    with_vectors<V>(product.rows, [&]<int kVectors>() { multiply_qk_from<V, kVectors>(product, 0, 0); });
  }

  static void attend(const Step& step) {
    const VisibleKeys visible = find_visible_keys<V>(step);
    if (visible.count == 0) return;
    PrefillStep<V> prefill(step, visible);
    with_vectors<V>(step.panel->rows, [&]<int kVectors>() { prefill.template run<kVectors>(); });
  }

  static constexpr int kTileHeight = RegisterTile<V, kPanelVectors>::kHeight;
  static constexpr AttentionKernel kKernel = {.pack_queries = PanelRows<V>::pack_queries,
                                              .pack_block = pack_block,
                                              .attend = attend,
                                              .unpack_acc = PanelRows<V>::unpack_acc,
                                              .write_acc = PanelRows<V>::write_acc,
                                              .work_per_iteration = kElementsPerWord<V> * kTileHeight,
                                              .pack_keys = pack_keys,
                                              .multiply_qk = multiply_qk,
                                              .row_alignment = V::kLanes};
};

}  // namespace foveal::cpu
