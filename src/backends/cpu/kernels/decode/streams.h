// The order in which the decode kernels read a key block, and what they prefetch meanwhile.
//
// Memory is fastest when it is read as a few sequential streams side by side. So a block is cut into kStreams runs of
// keys, often whole pages of the cache, and a round takes one key from each run. Neighbouring heads all take a round
// before the next begins, since they usually lie side by side. Each cache line that a product loads comes with a
// prefetch further down the same stream: a burst of them would stall the arithmetic, and a pause would idle the memory.
#pragma once

#include "backends/cpu/kernels/integer_rows.h"

namespace foveal::cpu {

constexpr int kStreams = 4;

/// Covers the rows from `row` to `end` with groups of kRows, and what is left with smaller powers of two.
template <class V, int kRows, class Function>
FOVEAL_INLINE void in_row_groups(int row, int end, const Function& function) {
  for (; row + kRows <= end; row += kRows) function.template operator()<kRows>(row);
  if constexpr (kRows > 1) in_row_groups<V, kRows / 2>(row, end, function);
}

/// Calls function<kColumns>(), with the commonest head sizes as constants, and else with 0. The products have so little
/// to do for each round that their loops' overhead counts.
template <class V, class Function>
FOVEAL_INLINE void with_columns(int columns, const Function& function) {
  if (columns == 64) return function.template operator()<64>();
  if (columns == 128) return function.template operator()<128>();
  function.template operator()<0>();
}

/// Lists value(key) round by round. The keys that fill no round come last, as all do without `interleave`.
template <class V, class T, class Value>
FOVEAL_INLINE void list_in_rounds(int count, bool interleave, T* list, const Value& value) {
  const int rounds = interleave ? count / kStreams : 0;
  for (int round = 0; round < rounds; ++round) {
    FOVEAL_UNROLL
    for (int k = 0; k < kStreams; ++k) list[round * kStreams + k] = value(k * rounds + round);
  }
  for (int key = rounds * kStreams; key < count; ++key) list[key] = value(key);
}

template <class V>
FOVEAL_INLINE int bytes_in_row(const Rows& rows) {
  return rows.integers != 0 ? gpu::row_bytes(rows.integers, rows.columns / kGroup)
                            : rows.columns * element_bytes<V>(rows);
}

/// kKeys rows of the first head, and for each a row to prefetch. One index serves them all, which spares registers.
template <class V, class T, int kKeys = kStreams>
struct Round {
  const T *rows[kKeys], *ahead[kKeys];

  /// Prefetches what goes with kCount elements of row k, from index `at` on.
  template <int kCount>
  FOVEAL_INLINE void prefetch(int k, int64_t at) const {
    FOVEAL_UNROLL
    for (int line = 0; line < kCount; line += kCacheLine / sizeof(T)) __builtin_prefetch(ahead[k] + at + line);
  }
};

/// A block's keys or its values, for several heads, as a product reads them. It has no use for `offsets`.
template <class V>
struct StreamedRows : Rows {
  int heads;
  int64_t head_stride;
  const void* const* rows;  ///< The first head's, in whole rounds. The last row repeats to fill them.
  /// The prefetches are this far down the streams: in these rows, and that many heads further on.
  const void* const* ahead;
  int lead_heads;

  /// Calls function(round, head, the index of the head's first element) for the kKeys rows from `key` on.
  template <class T, int kKeys = kStreams, class Function>
  FOVEAL_INLINE void for_each_head(int key, const Function& function) const {
    for (int head = 0; head < heads;) {
      const bool next_round = head > 0;
      const int64_t lead = (lead_heads - (next_round ? heads : 0)) * head_stride;
      Round<V, T, kKeys> round;
      FOVEAL_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        round.rows[k] = static_cast<const T*>(rows[key + k]);
        round.ahead[k] = static_cast<const T*>(ahead[key + k + (next_round ? kStreams : 0)]) + lead;
      }
      for (const int end = next_round ? heads : heads - lead_heads; head < end; ++head)
        function(round, head, head * head_stride);
    }
  }
};

/// The addresses of the rows that one step reads, and of those that it prefetches.
template <class V>
class Streams {
 public:
  /// For at most kMaxDecodeKeys keys.
  Streams(const Rows& key_rows, const Rows& value_rows, const DecodeHeads& heads) : interleave_(heads.interleave) {
    const void** const first_value = list(key_rows, rows_);
    const void** const end = list(value_rows, first_value);
    keys = describe(key_rows, heads.count, heads.key_stride, rows_);
    values = describe(value_rows, heads.count, heads.value_stride, first_value);
    // The prefetches run on through the values and into the next block's keys.
    const void** const next_end = list(heads.next_keys, end);
    if (heads.next_values.count > 0) {
      // This block is a copy, and in the processor's cache already, so they keep a whole block ahead.
      pad(list(heads.next_values, next_end), end + max<V>(static_cast<int>(end - rows_), kMostLead));
      keys.ahead = end, values.ahead = end + (first_value - rows_);
      keys.lead_heads = values.lead_heads = 0;
    } else if (heads.values_in_keys) {
      pad(next_end, end + (end - first_value) + kMostLead + kMaxLanes);
      values.ahead = end;
    } else {
      pad(next_end, end + kMostLead + kMaxLanes);
    }
  }

  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  StreamedRows<V> keys, values;

 private:
  static constexpr int kMostLead = 16 * kStreams;  // in keys

  static StreamedRows<V> describe(const Rows& rows, int heads, int64_t head_stride, const void* const* listed) {
    // In each stream. At 2 or 4 KiB, the usual distances between keys, a cache that lies in L3 is read a quarter
    // slower.
    constexpr int kLeadBytes = 2560;
    const int row_bytes = max<V>(bytes_in_row<V>(rows), 1);
    const int lead = min<V>((kLeadBytes + row_bytes / 2) / row_bytes, kMostLead / kStreams * heads);
    return {rows, heads, head_stride, listed, listed + lead / heads * kStreams, lead % heads};
  }

  /// Returns the end of the last round.
  const void** list(const Rows& rows, const void** target) const {
    const auto address = [base = static_cast<const char*>(rows.base), offsets = rows.offsets,
                          bytes = element_bytes<V>(rows)](int key) { return base + offsets[key] * bytes; };
    list_in_rounds<V>(rows.count, interleave_, target, address);
    return pad(target + rows.count, target + ((rows.count + kStreams - 1) & -kStreams));
  }

  static const void** pad(const void** first, const void** end) {
    for (const void* const last = first[-1]; first < end; ++first) *first = last;
    return end;
  }

  bool interleave_;
  const void* rows_[4 * kMaxDecodeKeys];
};

}  // namespace foveal::cpu
