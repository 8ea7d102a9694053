// The products of one vector of rows with a list of a block's keys. The rows are in ascending order, so under most
// masks the first and last keys are seen by few of them, and each register tile leaves out what it can.
#pragma once

#include "backends/cpu/kernels/backward/microkernel.h"
#include "backends/cpu/kernels/gathered/qk.h"

namespace foveal::cpu {

/// Consecutive keys that all rows see.
template <class V>
struct KeysInOrder {
  int first;

  FOVEAL_INLINE int operator()(int index) const { return first + index; }
  FOVEAL_INLINE static uint32_t lanes(int /*index*/, int /*count*/) { return ~0U; }
};

template <class V>
struct KeysFromList {
  ListedKeys list;

  FOVEAL_INLINE int operator()(int index) const { return list.keys[index]; }

  /// Those that see any of `count` keys.
  FOVEAL_INLINE uint32_t lanes(int index, int count) const {
    uint32_t any = 0;
    FOVEAL_UNROLL
    for (int i = 0; i < count; ++i) any |= list.seen_by[index + i];
    return any;
  }
};

template <class V>
class GatheredProducts {
 public:
  /// Fills the step's list for the vector that starts at `row` of its panel.
  GatheredProducts(const Step& step, int row) : step_(step), keys_{step.listed}, row_(row) {
    const KeyRuns runs = step.runs[row / V::kLanes];
    const int size = step.block->keys.count, origin = step.block->first_key;
    int32_t *const keys = step.listed.keys, *const lanes = step.listed.seen_by;
    int count = 0;
    for (const KeyRun* next = runs.first; next != runs.end; ++next) {
      const KeyRun run = *next;
      int first = run.first_key - origin, left = run.count;
      if (first + (left - 1) * run.step >= size) left = (size - first + run.step - 1) / run.step;
      if (first < 0) {
        const int skipped = (run.step - 1 - first) / run.step;
        first += skipped * run.step;
        left -= skipped;
      }
      const Int<V> seen_by = Int<V>{} + run.lanes;
      Int<V> numbers = lane_numbers<V>() * run.step + first;
      for (int at = 0; at < left; at += V::kLanes, numbers += V::kLanes * run.step) {
        store<V>(keys + count + at, numbers);
        store<V>(lanes + count + at, seen_by);
      }
      count += left;
    }
    // The products run over the end.
    for (int i = 0; count > 0 && i < kOverrun; ++i) keys[count + i] = keys[count - 1], lanes[count + i] = 0;
    count_ = count;
  }

  int count() const { return count_; }
  int rows() const { return min<V>(V::kLanes, step_.panel->rows - row_); }
  VisibleKeys visible() const { return {.begin = keys_(0), .count = count_}; }

  /// S = Q K^T, as a panel tile with an index for each listed key. `packed_keys` are padded rows.
  void multiply_qk(const float* queries, const float* packed_keys, int dim, float* scores) const {
    GatheredQk<V>::multiply({queries + row_}, packed_keys, dim, keys_, count_, {scores + row_}, *step_.prefetch);
  }

  /// The panel's accumulator += P V, or dS K. It and `packed` are padded rows.
  [[gnu::noinline]] void accumulate_rows(const float* weights, const float* packed, int columns) const {
    Prefetcher<V> prefetcher(*step_.prefetch);
    const auto multiply = [&](auto& tile, int row, int rows) __attribute__((always_inline)) {
      const uint32_t own = ((1U << rows) - 1) << (row - row_);
      int begin = 0, end = count_;
      while (begin < end && (keys_.lanes(begin, 1) & own) == 0) ++begin;
      while (begin < end && (keys_.lanes(end - 1, 1) & own) == 0) --end;
      prefetcher.advance(end - begin);
      tile.multiply_listed({weights + begin * kPanelRows<V> + row, 1, kPanelRows<V>}, keys_.list.keys + begin,
                           end - begin, padded<V>(columns));
    };
    accumulate_product<V>({packed, 1, columns}, step_.panel->acc, row_, row_ + rows(), multiply);
  }

  /// The listed rows of `acc` += P^T dO, or dS^T Q. The panel's rows start at `first_row` of b.
  [[gnu::noinline]] void accumulate_keys(const float* weights, const ColumnTiles& b, int first_row, float* acc) const {
    Prefetcher<V> prefetcher(*step_.prefetch);
    const auto multiply = [&](auto& tile, int key, int keys) __attribute__((always_inline)) {
      const uint32_t lanes = keys_.lanes(key, keys);
      const int begin = row_ + __builtin_ctz(lanes), end = row_ + 32 - __builtin_clz(lanes);
      prefetcher.advance(end - begin);
      tile.multiply({weights + key * kPanelRows<V> + begin, kPanelRows<V>, 1}, first_row + begin, first_row + end);
    };
    accumulate_product<V>(b, acc, 0, count_, multiply, keys_);
  }

 private:
  const Step& step_;
  KeysFromList<V> keys_;
  int row_, count_;
};

}  // namespace foveal::cpu
