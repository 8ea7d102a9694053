// The backward kernel: the five products of FlashAttention's backward pass, for a group of panels and one key block.
// The forward's kernel does two. The others are those of `Products`: VectorGradients or AmxGradients.
#pragma once

#include "backends/cpu/kernels/backward/products.h"
#include "backends/cpu/kernels/backward/softmax.h"

namespace foveal::cpu {

template <class V, class Products = VectorGradients<V>>
class Gradients {
 public:
  static constexpr AttentionKernel added_to(AttentionKernel kernel) {
    kernel.pack_columns = Products::pack_columns;
    kernel.accumulate_gradients = [](const BackwardGroup& group) { Gradients(group).run(); };
    return kernel;
  }

 private:
  explicit Gradients(const BackwardGroup& group) : group_(group), block_(*group.steps[0].block) {}

  void run() {
    ActivePanels active{.begin = block_.keys.count};
    for (int index = 0, row = 0; index < group_.panels; row += group_.steps[index++].panel->rows) {
      const BackwardStep& step = group_.steps[index];
      if (step.begin >= step.end) continue;
      const VisibleKeys visible = find_visible_keys<V>(step);
      if (visible.count == 0) continue;
      ActivePanel& panel = active.panels[active.count++];
      panel = {&step, step.panel->end_key, visible.begin, visible.begin + visible.count, row, step.panel->rows};
      active.begin = min<V>(active.begin, panel.begin);
      active.end = max<V>(active.end, panel.end);
      find_p_and_ds(visible, panel);
      Products::accumulate_dq(group_, panel);  // dQ += dS K
    }
    // dV += P^T dO
    Products::accumulate_transposed(group_, active, kP, {group_.grad_out, group_.rows, block_.values.columns},
                                    group_.grad_v);
    // dK += dS^T Q
    Products::accumulate_transposed(group_, active, kDs, {group_.queries, group_.rows, block_.keys.columns},
                                    group_.grad_k);
  }

  [[gnu::noinline]] void find_p_and_ds(const VisibleKeys& visible, ActivePanel& panel) const {
    const BackwardStep& step = *panel.step;
    QkProduct product = qk_product<V>(step, visible);
    product.staging = group_.staging;
    group_.kernel->multiply_qk(product);  // S = Q K^T
    product.queries = step.grad_out;
    product.keys = &block_.values;
    product.packed_keys = block_.packed_values;
    product.scores = step.grad_scores;
    group_.kernel->multiply_qk(product);  // dP = dO V^T
    for (int row = 0; row < panel.rows; row += V::kLanes) {
      const int vector = row / V::kLanes, count = panel.counts[vector] = product.counts[vector];
      // A tile of dQ may have rows of the next vector too, and goes on as far as they do.
      const int end = row + V::kLanes < panel.rows ? product.counts[vector + 1] : count;
      const SoftmaxBackward<V> softmax(step, visible, row, count);
      const PanelTile<V> ds{step.grad_scores + row};
      if constexpr (HasDot<V>) {
        const PairedScores<V> pairs(group_, panel.begin, panel.first_row + row, panel.rows - row, ds);
        softmax.run(group_.staging, pairs);
        pairs.pad(count, end);
      } else {
        softmax.run(group_.staging);
        for (int key = count + kOverrun; key < end; ++key) ds.set(key, Float<V>{});
      }
    }
  }

  const BackwardGroup& group_;
  const KvBlock& block_;
};

}  // namespace foveal::cpu
