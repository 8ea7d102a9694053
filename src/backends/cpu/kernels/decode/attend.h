// The decode kernel: FlashAttention's inner step for too few query rows to fill a vector. Lanes run along the columns
// in the products and along the keys in the softmax. K and V are read once, where they are and in their own dtype.
#pragma once

#include "backends/cpu/kernels/decode/products.h"
#include "backends/cpu/kernels/decode/softmax.h"
#include "backends/cpu/kernels/prefill/panel_tile.h"

namespace foveal::cpu {

template <class V>
Rows slice(Rows rows, int begin, int count) {
  rows.offsets += begin;
  rows.count = count;
  return rows;
}

/// See AttentionKernel. The queries and the accumulator are padded rows.
template <class V, class Products = FloatProducts<V>>
struct Decode {
  using Rescales = float[kMaxDecodeHeads][kMaxDecodeRows];

  static void pack_queries(const Rows& queries, float scale, float* /*staging*/, float* packed) {
    read_scaled_rows<V>(queries, scale, packed);
  }

  static void attend(const Step& step) {
    const VisibleKeys visible = find_visible_keys<V>(step);
    if (visible.count == 0) return;
    const DecodeHeads& heads = *step.heads;
    const int rows = step.panel->rows;

    const Streams<V> streams(slice<V>(step.block->keys, visible.begin, visible.count),
                             slice<V>(step.block->values, visible.begin, visible.count), heads);
    list_key_indices(heads, step.block->first_key + visible.begin, step.listed.keys, visible.count);
    const float* q[kMaxDecodeHeads];
    for (int head = 0; head < heads.count; ++head) q[head] = heads.panels[head]->queries;

    Rescales rescales;
    Products::multiply_qk(streams.keys, q, rows, step.scores);           // S = Q K^T
    online_softmax(step, visible, heads, rows, rescales);                // P = exp(S - row max)
    Products::multiply_pv(streams.values, step.scores, rows, heads.pv);  // P V
    rescale_and_add(heads, rows, streams.values, rescales);              // acc = acc * rescale + P V
  }

  /// Says which key each score belongs to, for masking by position and for the presets.
  FOVEAL_INLINE static void list_key_indices(const DecodeHeads& heads, int first_key, const int32_t* listed,
                                             int count) {
    if (listed != nullptr) {
      list_in_rounds<V>(count, heads.interleave, heads.key_indices, [listed](int key) { return listed[key]; });
    } else {
      list_in_rounds<V>(count, heads.interleave, heads.key_indices, [first_key](int key) { return first_key + key; });
    }
    const int past = listed != nullptr ? listed[count - 1] + 1 : first_key + count;
    for (int key = count; key < score_stride<V>(count); ++key) heads.key_indices[key] = past + (key - count);
  }

  FOVEAL_INLINE static void online_softmax(const Step& step, const VisibleKeys& visible, const DecodeHeads& heads,
                                           int rows, Rescales& rescales) {
    const int64_t floats = rows * score_stride<V>(visible.count);
    for (int head = 0; head < heads.count; ++head) {
      const float factor = heads.panels[head]->key_factor;
      float* const scores = step.scores + head * floats;
      for (int64_t at = 0; factor != 1 && at < floats; at += V::kLanes)
        store<V>(scores + at, load<V>(scores + at) * factor);
    }
    if (const PresetProgram* presets = step.params->presets.score)
      PresetInterpreter<V>::across_keys(*presets, step, visible.count);
    Step of_head = step;
    for (int head = 0; head < heads.count; ++head, of_head.scores += floats) {
      of_head.panel = heads.panels[head];
      DecodeSoftmax<V>(of_head, visible).run(rescales[head]);
    }
  }

  FOVEAL_INLINE static void rescale_and_add(const DecodeHeads& heads, int rows, const Rows& values,
                                            const Rescales& rescales) {
    const int64_t stride = padded<V>(values.columns);
    const float* pv = heads.pv;
    for (int head = 0; head < heads.count; ++head) {
      float* acc = heads.panels[head]->acc;
      for (int row = 0; row < rows; ++row) {
        const Float<V> rescale = V::splat(rescales[head][row]);
        for (int at = 0; at < values.columns; at += V::kLanes)
          store<V>(acc + at, V::fma(load<V>(acc + at), rescale, load<V>(pv + at)));
        acc += stride;
        pv += stride;
      }
    }
  }

  static float* unpack_acc(const Panel& panel, int /*columns*/, float* /*staging*/) { return panel.acc; }

  static void pack_keys(const Rows& /*keys*/, float* /*packed*/) {}

  /// The backward kernel takes the scores as a panel tile, so they are transposed.
  static void multiply_qk(const QkProduct& product) {
    const int all = product.counts[(product.rows - 1) / V::kLanes];
    for (int key = 0; key < all; key += kMaxDecodeKeys) {
      const int count = min<V>(all - key, kMaxDecodeKeys);
      const Streams<V> streams(slice<V>(*product.keys, product.begin + key, count), {}, {.count = 1});
      Products::multiply_qk(streams.keys, &product.queries, product.rows, product.staging);
      transpose<V>(product.staging, score_stride<V>(count), product.rows, count, product.scores + key * kPanelRows<V>,
                   kPanelRows<V>);
    }
  }

  static constexpr AttentionKernel kKernel = {.pack_queries = pack_queries,
                                              .pack_block = nullptr,
                                              .attend = attend,
                                              .unpack_acc = unpack_acc,
                                              .work_per_iteration = 1,
                                              .pack_keys = pack_keys,
                                              .multiply_qk = multiply_qk,
                                              .row_alignment = kMaxPanelRows};
};

}  // namespace foveal::cpu
