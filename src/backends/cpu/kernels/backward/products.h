// The backward's products for dQ, dK and dV on the vector units: by float32 FMA, or by bfloat16 dot products, for which
// P and dS are rounded.
#pragma once

#include "backends/cpu/kernels/backward/microkernel.h"
#include "backends/cpu/kernels/backward/paired_scores.h"

namespace foveal::cpu {

/// A panel that sees some of the block's keys. Keys count from the block's start, and rows from the group's.
struct ActivePanel {
  const BackwardStep* step;
  const int32_t* end_keys;
  int begin, end, first_row, rows;
  int counts[kPanelVectors];  ///< See QkProduct.
};

struct ActivePanels {
  ActivePanel panels[kGroupPanels];
  int count, begin, end;
};

template <class V>
struct VectorGradients {
  static void pack_columns(const Rows& source, float* target) { pack_column_tiles<V>(source, target); }

  [[gnu::noinline]] static void accumulate_dq(const BackwardGroup& group, const ActivePanel& panel) {
    const KvBlock& block = *panel.step->block;
    const ColumnTiles k{group.keys, words<V>(block.keys.count), block.keys.columns};
    const float* ds = panel.step->grad_scores;
    Prefetcher<V> prefetcher(*panel.step->prefetch);
    const auto multiply = [&](auto& dq, int row, int rows) __attribute__((always_inline)) {
      // The tile's earlier rows may see fewer keys, which the zeros past their ends cover.
      const int last_rows_end = panel.end_keys[min<V>(row + rows, panel.rows) - 1] - block.first_key;
      const int begin = words<V>(panel.begin), end = max<V>(words<V>(min<V>(last_rows_end, panel.end)), begin);
      prefetcher.advance(end - begin);
      dq.multiply({ds + row, 1, kPanelRows<V>}, begin, end);
    };
    accumulate_product<V>(k, panel.step->panel->acc, 0, panel.rows, multiply);
  }

  /// acc += a^T b, where a is P or dS of all the active panels, and b has the group's rows.
  [[gnu::noinline]] static void accumulate_transposed(const BackwardGroup& group, const ActivePanels& active,
                                                      Transposed which, ColumnTiles b, float* acc) {
    b.rows = words<V>(static_cast<int>(b.rows));
    const int first_key = group.steps[0].block->first_key;
    const auto scores = which == kP ? &BackwardStep::scores : &BackwardStep::grad_scores;
    const ActivePanel* const end = active.panels + active.count;
    Prefetcher<V> prefetcher(*group.steps[0].prefetch);
    const auto multiply = [&](auto& tile, int key, int keys) __attribute__((always_inline)) {
      for (const ActivePanel* panel = active.panels; panel != end; ++panel) {
        if (key + keys <= panel->begin || key >= panel->end) continue;
        // Skips the rows above the causal diagonal. The last row sees every key before panel->end, which ends the loop.
        int row = 0;
        while (panel->end_keys[row] <= first_key + key) ++row;
        BroadcastTile a{panel->step->*scores + (key - panel->begin) * kPanelRows<V> + row, kPanelRows<V>, 1};
        if constexpr (HasDot<V>) a = {row_pairs<V>(group, which, key, panel->first_row + row), kRowPairsStride, 1};
        prefetcher.advance(words<V>(panel->rows - row));
        tile.multiply(a, (panel->first_row + row) / kElementsPerWord<V>, words<V>(panel->first_row + panel->rows));
      }
    };
    const auto slot_of = [slots = group.slots](int key) { return slots != nullptr ? slots[key] : key; };
    accumulate_product<V>(b, acc, active.begin, active.end, multiply, slot_of);
  }
};

}  // namespace foveal::cpu
