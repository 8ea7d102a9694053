// The 8-bit prefill kernel: the prefill kernel's layouts, with both products on bytes. The codes of Q are signed, and
// those of P unsigned. Beyond kernels/vector.h, V has:
//
//   kSignedKeys, kSignedValues   whether the products take those signed
//   kDepth                       how many bytes they sum at a time
//   second_bytes(x)              of four vectors: byte i of each word is byte 1 of that word of x[i]
//
// `Products` is ByteDotProducts or AmxByteProducts.
#pragma once

#include "backends/cpu/kernels/prefill/attend.h"
#include "backends/cpu/kernels/prefill_8bit/samples.h"
#include "backends/cpu/kernels/prefill_8bit/softmax.h"

namespace foveal::cpu {

/// See EightBitKernel.
template <class V, class Products>
struct EightBitPrefill {
  static void attend(const Step& given) {
    const VisibleKeys visible = find_visible_keys<V>(given);
    if (visible.count == 0) return;
    // The keys of V's first step that lie before the visible ones
    const int lead = visible.begin % V::kDepth;
    Step step = given;
    step.scores += lead * kPanelRows<V>;
    const QkProduct qk = qk_product<V>(step, visible);
    PvProduct<V> pv{.block = step.block,
                    .begin = visible.begin - lead,
                    .p = {given.scores},
                    .prefetch = step.prefetch,
                    .acc = {step.panel->acc}};
    for (int v = 0; v < kPanelVectors; ++v) pv.depths[v] = (lead + qk.counts[v] + kBytesPerWord - 1) / kBytesPerWord;

    with_vectors<V>(qk.rows, [&]<int kVectors>() {
      Products::template multiply_qk<kVectors>(qk, QuantizedKeys<V>(*step.block));
      softmax(step, visible, qk, pv);
      Products::template accumulate_pv<kVectors>(pv);
    });
  }

  [[gnu::noinline]] static void softmax(const Step& step, const VisibleKeys& visible, const QkProduct& qk,
                                        PvProduct<V>& pv) {
    const QuantizedValues<V> values(*step.block);
    const bool finite = all_finite<V>(values.sizes, values.keys);
    for (int v = 0; v * V::kLanes < qk.rows; ++v) {
      const ByteSoftmax<V> softmax(step, visible, v * V::kLanes, qk.counts[v]);
      pv.scales[v] = softmax.run(step, values.sizes + visible.begin, finite, visible.begin - pv.begin);
    }
  }

  static void restore_acc(const Panel& panel, int columns, const Calibration& calibration, float largest) {
    for (int row = 0; row < panel.rows; row += V::kLanes) {
      const PanelTile<V> acc{panel.acc + row};
      const Float<V> most = load<V>(panel.row_sum + row) * largest;
      for (int column = 0; column < columns; ++column) {
        const Float<V> sum = acc.get(column), restored = sum * (1 / calibration.value_factors[column]);
        // A sum that has overflowed becomes NaN, so that the work tile runs again.
        acc.set(column, V::fma(sum, Float<V>{}, V::min(most, V::max(-most, restored))));
      }
    }
  }

  static constexpr EightBitKernel kKernel = {.attention = {.pack_queries = [](const Rows&, float, float*, float*) {},
                                                           .pack_block = Products::pack_block,
                                                           .attend = attend,
                                                           .unpack_acc = PanelRows<V>::unpack_acc,
                                                           .write_acc = PanelRows<V>::write_acc,
                                                           .work_per_iteration = Products::kWorkPerIteration},
                                             .quantize_queries = QuantizedQueries<V>::pack,
                                             .restore_acc = restore_acc,
                                             .measure_tokens = measure_tokens<V>,
                                             .sum_tokens = sum_tokens<V>};
};

}  // namespace foveal::cpu
