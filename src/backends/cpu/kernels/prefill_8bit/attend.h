// The 8-bit prefill kernel: the prefill kernel's layouts and microkernel, with both products on dot products of bytes.
// Beyond kernels/vector.h it asks one thing of V:
//
//   dot_bytes(a, b, sum)   adds the four products of a's unsigned and b's signed bytes to the int32 in each lane
#pragma once

#include "backends/cpu/kernels/prefill/attend.h"
#include "backends/cpu/kernels/prefill_8bit/softmax.h"

namespace foveal::cpu {

/// V as RegisterTile takes it. The unsigned operand is K, which is broadcast, or P, which is not.
template <class V, bool kBroadcastIsUnsigned>
struct ByteProducts : V {
  FOVEAL_INLINE static Float<V> dot(Float<V> word, Float<V> vector, Float<V> sum) {
    return kBroadcastIsUnsigned ? V::dot_bytes(word, vector, sum) : V::dot_bytes(vector, word, sum);
  }
};

template <class V>
class EightBitStep {
 public:
  EightBitStep(const Step& step, const VisibleKeys& visible)
      : step_(step), visible_(visible), lead_(visible.begin % kBytesPerWord), values_(*step.block) {
    step_.scores += lead_ * kPanelRows<V>;
    qk_ = qk_product<V>(step_, visible);
  }

  template <int kVectors>
  void run() {
    multiply_qk<kVectors>(0, 0);
    softmax();
    accumulate_pv<kVectors>();
  }

 private:
  FOVEAL_INLINE static Int<V> as_int(Float<V> sum) { return __builtin_bit_cast(Int<V>, sum); }

  /// See multiply_qk_from.
  template <int kVectors>
  [[gnu::noinline]] void multiply_qk(int vector, int begin) const {
    using Queries = QuantizedQueries<V>;
    using Tile = RegisterTile<ByteProducts<V, true>, kVectors>;
    const QuantizedKeys<V> keys(*step_.block);
    const int depth = Queries::depth(qk_.keys->columns), end = qk_.counts[vector];
    const ConstPanelTile<V> q{qk_.queries + vector * V::kLanes}, terms = q.from(depth);
    const PanelTile<V> s{qk_.scores + vector * V::kLanes};
    for (int key = begin; key < end; key += Tile::kHeight) {
      const float* key_scales = keys.scales + qk_.begin + key;
      Tile qk;
      qk.multiply({keys.words() + qk_.begin + key, 1, keys.stride}, {q.data}, depth, *qk_.prefetch);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Float<V> scale = terms.get(Queries::kScale, v), centre_dot = terms.get(Queries::kCentreDot, v);
        const Int<V> bias_dot = as_int(terms.get(Queries::kBiasDot, v));
        FOVEAL_UNROLL
        for (int i = 0; i < Tile::kHeight; ++i) {
          const Float<V> dot = __builtin_convertvector(as_int(qk.sum(i, v)) - bias_dot, Float<V>);
          s.set(key + i, v, V::fma(dot, scale * key_scales[i], centre_dot));
        }
      }
    }
    if constexpr (kVectors > 1) {
      if (end < qk_.counts[vector + kVectors - 1]) multiply_qk<kVectors - 1>(vector + 1, end);
    }
  }

  [[gnu::noinline]] void softmax() {
    const bool finite = all_finite<V>(values_.sizes, values_.keys);
    for (int v = 0; v * V::kLanes < qk_.rows; ++v) {
      const ByteSoftmax<V> softmax(step_, visible_, v * V::kLanes, qk_.counts[v]);
      updates_[v] = softmax.run(step_, values_.sizes + visible_.begin, finite, lead_);
    }
  }

  template <int kVectors>
  [[gnu::noinline]] void accumulate_pv() const {
    using Tile = RegisterTile<ByteProducts<V, false>, kVectors>;
    const float* p = step_.scores - lead_ * kPanelRows<V>;
    const PanelTile<V> acc{step_.panel->acc};
    const QuantizedValues<V> values = values_;
    int depths[kVectors];
    for (int v = 0; v < kVectors; ++v) depths[v] = (lead_ + qk_.counts[v] + kBytesPerWord - 1) / kBytesPerWord;
    for (int column = 0, columns = step_.block->values.columns; column < columns; column += Tile::kHeight) {
      const BroadcastTile words{values.word(visible_.begin - lead_, column), 1, kMaxLanes};
      Tile pv;
      pv.multiply(words, {p}, depths[0], *step_.prefetch);
      if (depths[0] < depths[kVectors - 1]) pv.extend(words, {p}, depths);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const AccUpdate<V> update = updates_[v];
        FOVEAL_UNROLL
        for (int i = 0; i < Tile::kHeight; ++i) {
          const Float<V> term = __builtin_convertvector(as_int(pv.sum(i, v)), Float<V>) * update.scale;
          acc.set(column + i, v, V::fma(acc.get(column + i, v), update.rescale, term));
        }
      }
    }
  }

  Step step_;
  VisibleKeys visible_;
  int lead_;  ///< The keys of V's first word that lie before the visible ones
  QuantizedValues<V> values_;
  QkProduct qk_;
  AccUpdate<V> updates_[kPanelVectors];
};

/// See EightBitKernel.
template <class V>
struct EightBitPrefill {
  static void pack_block(const KvBlock& block) {
    QuantizedKeys<V>(block).pack(block.keys, *block.calibration);
    QuantizedValues<V>(block).pack(block.values, *block.calibration);
  }

  static void attend(const Step& step) {
    const VisibleKeys visible = find_visible_keys<V>(step);
    if (visible.count == 0) return;
    EightBitStep<V> prefill(step, visible);
    with_vectors<V>(step.panel->rows, [&]<int kVectors>() { prefill.template run<kVectors>(); });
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

  static constexpr EightBitKernel kKernel = {
      .attention = {.pack_queries = [](const Rows&, float, float*, float*) {},
                    .pack_block = pack_block,
                    .attend = attend,
                    .unpack_acc = Prefill<V>::unpack_acc,
                    .work_per_iteration = kBytesPerWord * RegisterTile<V, kPanelVectors>::kHeight},
      .quantize_queries = QuantizedQueries<V>::pack,
      .restore_acc = restore_acc};
};

}  // namespace foveal::cpu
