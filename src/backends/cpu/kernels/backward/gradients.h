// The backward kernel: the five products of FlashAttention's backward pass, for a group of panels and one key block.
#pragma once

#include "backends/cpu/kernels/backward/microkernel.h"
#include "backends/cpu/kernels/backward/softmax.h"

namespace foveal::cpu {

template <class V>
class Gradients {
 public:
  static void accumulate(const BackwardGroup& group) { Gradients(group).run(); }

 private:
  /// A panel that sees some of the block's keys. Keys count from the block's start, and rows from the group's.
  struct ActivePanel {
    const BackwardStep* step;
    const int32_t* end_keys;
    int begin, end, first_row, rows;
  };

  explicit Gradients(const BackwardGroup& group) : group_(group), block_(*group.steps[0].block) {}

  void run() {
    int begin = block_.keys.count, end = 0;
    for (int index = 0, row = 0; index < group_.panels; row += group_.steps[index++].panel->rows) {
      const BackwardStep& step = group_.steps[index];
      if (step.begin >= step.end) continue;
      const VisibleKeys visible = find_visible_keys<V>(step);
      if (visible.count == 0) continue;
      ActivePanel& panel = active_[count_++];
      panel = {&step, step.panel->end_key, visible.begin, visible.begin + visible.count, row, step.panel->rows};
      begin = min<V>(begin, panel.begin);
      end = max<V>(end, panel.end);
      find_p_and_ds(step, visible);
      accumulate_dq(panel);  // dQ += dS K
    }
    // dV += P^T dO
    accumulate_transposed(&BackwardStep::scores, {group_.grad_out, group_.rows, block_.values.columns}, group_.grad_v,
                          begin, end);
    // dK += dS^T Q
    accumulate_transposed(&BackwardStep::grad_scores, {group_.queries, group_.rows, block_.keys.columns}, group_.grad_k,
                          begin, end);
  }

  [[gnu::noinline]] void find_p_and_ds(const BackwardStep& step, const VisibleKeys& visible) const {
    QkProduct product = qk_product<V>(step, visible);
    product.staging = group_.staging;
    group_.kernel->multiply_qk(product);  // S = Q K^T
    product.queries = step.grad_out;
    product.keys = &block_.values;
    product.packed_keys = block_.packed_values;
    product.scores = step.grad_scores;
    group_.kernel->multiply_qk(product);  // dP = dO V^T
    for (int row = 0; row < step.panel->rows; row += V::kLanes) {
      const int vector = row / V::kLanes, count = product.counts[vector];
      SoftmaxBackward<V>(step, visible, row, count).run(group_.staging);
      if (row + V::kLanes >= step.panel->rows) break;
      // A tile of dQ may have rows of the next vector too, and goes on as far as they do.
      const PanelTile<V> ds{step.grad_scores + row};
      for (int key = count + kOverrun; key < product.counts[vector + 1]; ++key) ds.set(key, Float<V>{});
    }
  }

  [[gnu::noinline]] void accumulate_dq(const ActivePanel& panel) const {
    const ColumnTiles k{group_.keys, block_.keys.count, block_.keys.columns};
    const float* ds = panel.step->grad_scores;
    Prefetcher<V> prefetcher(*panel.step->prefetch);
    const auto multiply = [&](auto& dq, int row, int rows) __attribute__((always_inline)) {
      // The tile's earlier rows may see fewer keys, which the zeros past their ends cover.
      const int last_rows_end = panel.end_keys[min<V>(row + rows, panel.rows) - 1] - block_.first_key;
      const int end = max<V>(min<V>(last_rows_end, panel.end), panel.begin);
      prefetcher.advance(end - panel.begin);
      dq.multiply({ds + row, 1, kPanelRows<V>}, panel.begin, end);
    };
    accumulate_product<V>(k, panel.step->panel->acc, 0, panel.rows, multiply);
  }

  /// acc += a^T b for the keys from `begin` to `end`, where a is P or dS of all the active panels.
  [[gnu::noinline]] void accumulate_transposed(float* BackwardStep::*a, const ColumnTiles& b, float* acc, int begin,
                                               int end) const {
    Prefetcher<V> prefetcher(*group_.steps[0].prefetch);
    const auto multiply = [&](auto& tile, int key, int keys) __attribute__((always_inline)) {
      for (const ActivePanel* panel = active_; panel != active_ + count_; ++panel) {
        if (key + keys <= panel->begin || key >= panel->end) continue;
        // Skips the rows above the causal diagonal. The last row sees every key before panel->end, which ends the loop.
        int row = 0;
        while (panel->end_keys[row] <= block_.first_key + key) ++row;
        const float* words = panel->step->*a + (key - panel->begin) * kPanelRows<V> + row;
        prefetcher.advance(panel->rows - row);
        tile.multiply({words, kPanelRows<V>, 1}, panel->first_row + row, panel->first_row + panel->rows);
      }
    };
    const auto slot_of = [slots = group_.slots](int key) { return slots != nullptr ? slots[key] : key; };
    accumulate_product<V>(b, acc, begin, end, multiply, slot_of);
  }

  const BackwardGroup& group_;
  const KvBlock& block_;
  ActivePanel active_[kGroupPanels];
  int count_ = 0;
};

}  // namespace foveal::cpu
