// The gathered kernel, for both passes: the prefill kernel with a list of keys for each vector of rows, in place of a
// range for the whole panel.
#pragma once

#include "backends/cpu/kernels/backward/softmax.h"
#include "backends/cpu/kernels/gathered/products.h"
#include "backends/cpu/kernels/prefill/attend.h"

namespace foveal::cpu {

/// See AttentionKernel. The packed values and the accumulator are padded rows.
template <class V>
struct Gathered {
  static void pack_block(const KvBlock& block) {
    pack_rows<V>(block.keys, 1, block.packed_keys);
    pack_rows<V>(block.values, 1, block.packed_values);
  }

  static void attend(const Step& step) {
    const KvBlock& block = *step.block;
    for (int row = 0; row < step.panel->rows; row += V::kLanes) {
      const GatheredProducts<V> products(step, row);
      if (products.count() == 0) continue;
      const VisibleKeys visible = products.visible();
      products.multiply_qk(step.panel->queries, block.packed_keys, block.keys.columns, step.scores);  // S = Q K^T
      const Float<V> rescales = PrefillSoftmax<V>(step, visible, row, visible.count).run(step);
      rescale(step.panel->acc, padded<V>(block.values.columns), row, rescales);
      products.accumulate_rows(step.scores, block.packed_values, block.values.columns);  // acc += P V
    }
  }

  FOVEAL_INLINE static void rescale(float* acc, int64_t stride, int first_row, Float<V> rescales) {
    float factors[V::kLanes];
    store<V>(factors, rescales);
    acc += first_row * stride;
    for (const float factor : factors) {
      for (const float* end = acc + stride; acc < end; acc += V::kLanes) store<V>(acc, load<V>(acc) * factor);
    }
  }

  static float* unpack_acc(const Panel& panel, int /*columns*/, float* /*staging*/) { return panel.acc; }

  static void multiply_qk(const QkProduct& product) {
    const KeysInOrder<V> in_order{product.begin};
    for (int row = 0; row < product.rows; row += V::kLanes) {
      GatheredQk<V>::multiply({product.queries + row}, product.packed_keys, product.keys->columns, in_order,
                              product.counts[row / V::kLanes], {product.scores + row}, *product.prefetch);
    }
  }

  static void backward(const BackwardGroup& group) {
    for (int index = 0, first_row = 0; index < group.panels; first_row += group.steps[index++].panel->rows) {
      const BackwardStep& step = group.steps[index];
      if (step.begin >= step.end) continue;
      const KvBlock& block = *step.block;
      const int dim = block.keys.columns, dim_v = block.values.columns;
      for (int row = 0; row < step.panel->rows; row += V::kLanes) {
        const GatheredProducts<V> products(step, row);
        if (products.count() == 0) continue;
        const VisibleKeys visible = products.visible();
        products.multiply_qk(step.panel->queries, block.packed_keys, dim, step.scores);     // S = Q K^T
        products.multiply_qk(step.grad_out, block.packed_values, dim_v, step.grad_scores);  // dP = dO V^T
        SoftmaxBackward<V>(step, visible, row, visible.count).run(group.staging);
        products.accumulate_rows(step.grad_scores, block.packed_keys, dim);                                     // dQ
        products.accumulate_keys(step.scores, {group.grad_out, group.rows, dim_v}, first_row, group.grad_v);    // dV
        products.accumulate_keys(step.grad_scores, {group.queries, group.rows, dim}, first_row, group.grad_k);  // dK
      }
    }
  }

  static constexpr AttentionKernel kKernel = {.pack_queries = GatheredQk<V>::pack_queries,
                                              .pack_block = pack_block,
                                              .attend = attend,
                                              .unpack_acc = unpack_acc,
                                              .work_per_iteration = Prefill<V>::kKernel.work_per_iteration,
                                              .pack_keys = Prefill<V>::pack_keys,
                                              .multiply_qk = multiply_qk,
                                              .row_alignment = V::kLanes,
                                              .pack_columns = pack_column_tiles<V>,
                                              .accumulate_gradients = backward};
};

}  // namespace foveal::cpu
