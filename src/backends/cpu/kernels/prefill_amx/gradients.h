// The backward's products for dQ, dK and dV on AMX tiles. The left operand is dS or P, rounded to bfloat16, and the
// right one is column tiles of K, Q or dO. Zeros fill both to whole tiles.
#pragma once

#include "backends/cpu/kernels/backward/products.h"
#include "backends/cpu/kernels/prefill_amx/microkernel.h"

namespace foveal::cpu {

/// See VectorGradients.
template <class V>
class AmxGradients {
 public:
  static void pack_columns(const Rows& source, float* target) {
    const int64_t all = height(source.count), used = words<V>(source.count);
    for (int column = 0; column < source.columns; column += kAmxSide) {
      clear<V>(target + column * all + used * kAmxSide, (all - used) * kAmxSide);
    }
    pack_column_tiles_of_height<V>(source, all, target);
  }

  [[gnu::noinline]] static void accumulate_dq(const BackwardGroup& group, const ActivePanel& panel) {
    const Rows& keys = panel.step->block->keys;
    const int lead = panel.begin % kDepth;
    const ColumnTiles k{group.keys + (panel.begin - lead) / 2 * kAmxSide, height(keys.count), keys.columns};
    Prefetcher<V> prefetcher(*panel.step->prefetch);
    with_vectors<V>(panel.rows, [&]<int kVectors>() {
      const int tiles = amx_tiles<V>(lead + panel.counts[kVectors - 1]);
      const AmxOperand ds{group.staging, kAmxSide, kAmxTileWords, tiles * kAmxTileWords};
      for (int v = 0; v < kVectors; ++v) {
        transpose_ds({panel.step->grad_scores + v * kAmxSide}, -lead, panel.counts[v], tiles,
                     group.staging + v * ds.group_stride);
      }
      // The accumulator has room for the idle lanes.
      add_product<kVectors>(ds, k, tiles, panel.step->panel->acc, prefetcher);
    });
  }

  [[gnu::noinline]] static void accumulate_transposed(const BackwardGroup& group, const ActivePanels& active,
                                                      Transposed which, const ColumnTiles& b, float* acc) {
    // The keys that each vector of the group's rows has written
    int begins[kGroupPanels * kPanelVectors] = {}, ends[kGroupPanels * kPanelVectors] = {};
    for (const ActivePanel* panel = active.panels; panel != active.panels + active.count; ++panel) {
      for (int v = 0, first = panel->first_row / kAmxSide; v * kAmxSide < panel->rows; ++v) {
        begins[first + v] = panel->begin;
        ends[first + v] = panel->counts[v] > 0 ? panel->begin + panel->counts[v] : 0;
      }
    }
    Prefetcher<V> prefetcher(*group.steps[0].prefetch);
    for (int key = active.begin, keys = 0; key < active.end; key += keys) {
      const bool two_tiles = group.slots == nullptr && active.end - key >= 2 * kAmxSide;
      keys = two_tiles ? 2 * kAmxSide : min<V>(active.end - key, kAmxSide);
      const auto sees = [&](int v) { return begins[v] < key + keys && key < ends[v]; };
      int first = 0, end = kGroupPanels * kPanelVectors;
      while (first < end && !sees(first)) ++first;
      while (first < end && !sees(end - 1)) --end;
      if (first == end) continue;
      first &= -2, end = (end + 1) & -2;
      for (int v = first; v < end; ++v) {
        if (begins[v] <= key && key + keys <= ends[v]) continue;
        for (int each = key; each < key + keys; ++each) {
          if (each < begins[v] || each >= ends[v])
            clear<V>(row_pairs<V>(group, which, each, v * kAmxSide), kAmxSide / 2);
        }
      }
      const AmxOperand a{row_pairs<V>(group, which, key, first * kAmxSide), kRowPairsStride, kAmxSide,
                         kAmxSide * kRowPairsStride};
      const ColumnTiles seen{b.data + first / 2 * kAmxTileWords, height(static_cast<int>(b.rows)), b.columns};
      const int tiles = (end - first) / 2;
      if (two_tiles) {
        add_product<2>(a, seen, tiles, acc + key * padded<V>(b.columns), prefetcher);
      } else {
        const auto slot_of = [key, slots = group.slots](int i) { return slots != nullptr ? slots[key + i] : key + i; };
        scatter_product(a, seen, tiles, acc, slot_of, keys, prefetcher);
      }
    }
  }

 private:
  static constexpr int kDepth = 2 * kAmxSide;

  static constexpr int64_t height(int rows) { return int64_t{amx_tiles<V>(rows)} * kAmxSide; }

  /// One vector's dS as tiles of [row][pair of keys], from the even key `first` on. Only those from 0 to `end` count.
  [[gnu::noinline]] static void transpose_ds(ConstPanelTile<V> ds, int first, int end, int tiles, float* target) {
    for (; tiles > 0; --tiles, first += kDepth, target += kAmxTileWords) {
      Float<V> tile[kAmxSide];
      FOVEAL_UNROLL
      for (int i = 0; i < kAmxSide; ++i) {
        const int key = first + 2 * i;
        tile[i] = key >= 0 && key < end ? ds.get(key / 2) : Float<V>{};
      }
      V::transpose(tile);
      FOVEAL_UNROLL
      for (int i = 0; i < kAmxSide; ++i) store<V>(target + i * kAmxSide, tile[i]);
    }
  }

  /// Adds kGroups tiles of rows of a b to consecutive padded rows, from `column` on.
  template <int kGroups, int kVectors = kGroups == 3 ? 1 : 2>
  FOVEAL_INLINE static void add_product(AmxOperand a, const ColumnTiles& b, int tiles, float* acc,
                                        Prefetcher<V>& prefetcher, int column = 0) {
    const int64_t stride = padded<V>(b.columns);
    for (; column + kVectors * kAmxSide <= stride; column += kVectors * kAmxSide) {
      AmxProduct<V, kVectors, AmxTypes::bfloat16, kGroups>::accumulate(a, columns_at(b, column), tiles, acc + column,
                                                                       stride);
      prefetcher.advance(int64_t{tiles} * kIterationsPerAmxTile * kGroups);
    }
    if constexpr (kVectors > 1) add_product<kGroups, 1>(a, b, tiles, acc, prefetcher, column);
  }

  FOVEAL_INLINE static AmxColumns columns_at(const ColumnTiles& b, int column) {
    return {b.data + column * b.rows, kAmxSide, b.rows * kAmxSide};
  }

  /// Adds the first `rows` of a b to the padded rows of `acc` that row_at names. The vector units add some columns
  /// while AMX works on the next.
  template <class Target>
  FOVEAL_INLINE static void scatter_product(AmxOperand a, const ColumnTiles& b, int tiles, float* acc,
                                            const Target& row_at, int rows, Prefetcher<V>& prefetcher) {
    const int stride = static_cast<int>(padded<V>(b.columns));
    alignas(64) float sums[2][kAmxSide * kPanelRows<V>];
    for (int column = 0, last = 0, turn = 0; last < stride; turn ^= 1) {
      // Two and two vectors take fewer loads than three and one.
      const int left = stride - column, width = left == 4 * kAmxSide ? 2 * kAmxSide : min<V>(left, kMaxPanelRows);
      if (width > 0) {
        const AmxColumns columns = columns_at(b, column);
        with_vectors<V>(width,
                        [&]<int kVectors>() { AmxProduct<V, kVectors>::multiply(a, columns, tiles, {sums[turn]}); });
        prefetcher.advance(int64_t{tiles} * kIterationsPerAmxTile);
      }
      for (int row = 0; row < rows && last < column; ++row) {
        const float* from = sums[turn ^ 1] + row * kPanelRows<V>;
        float* const to = acc + int64_t{row_at(row)} * stride;
        for (int at = last; at < column; at += kAmxSide, from += kAmxSide)
          store<V>(to + at, load<V>(to + at) + load<V>(from));
      }
      last = column, column += width;
    }
  }
};

}  // namespace foveal::cpu
