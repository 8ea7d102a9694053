// How both products of the integer decode kernel walk through a block: 16 keys at a time, a head and a section after
// another. problem/integer_rows.h has the format, and simd/avx512_vnni.cpp what these kernels ask of V.
//
// These rows are so short that the count of instructions sets the time. With a key in each lane, the scales of 16 keys
// cost as much as those of one.
#pragma once

#include "backends/cpu/kernels/decode/streams.h"

namespace foveal::cpu {

constexpr int kSection = gpu::kSectionGroups * kGroup;

template <class V>
constexpr int count_sections(int columns) {
  return (columns + kSection - 1) / kSection;
}

/// Calls function<kRows>(first row) for tiles of four rows, and one of what is left.
template <class V, class Function>
FOVEAL_INLINE void in_row_tiles(int rows, const Function& function) {
  int row = 0;
  for (; row + 4 <= rows; row += 4) function.template operator()<4>(row);
  if (rows - row == 3) function.template operator()<3>(row);
  if (rows - row == 2) function.template operator()<2>(row);
  if (rows - row == 1) function.template operator()<1>(row);
}

/// Prefetches rounds in the order of memory, which is not that of the loads.
template <class V>
class RoundPrefetcher {
 public:
  static constexpr int kRounds = V::kLanes / kStreams;

  explicit RoundPrefetcher(const StreamedRows<V>& rows)
      : round_(rows.ahead < rows.rows + V::kLanes ? rows.rows + V::kLanes : rows.ahead),
        head_stride_(rows.head_stride),
        heads_(rows.heads),
        row_bytes_(bytes_in_row<V>(rows)) {}

  /// Takes one head of one round, if any is due. The products call this now and then, to spread the prefetches out.
  FOVEAL_INLINE void step() {
    if (due_ == 0) return;
    --due_;
    for (int64_t at = head_ * head_stride_, end = at + row_bytes_; at < end; at += kCacheLine) {
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k) __builtin_prefetch(static_cast<const char*>(round_[k]) + at);
    }
    if (++head_ == heads_) head_ = 0, round_ += kStreams;
  }

  /// Catches up, and allows as many steps as one head's 16 keys are worth.
  FOVEAL_INLINE void next_head() {
    while (due_ > 0) step();
    due_ = kRounds;
  }

 private:
  const void* const* round_;
  int64_t head_stride_, head_ = 0, heads_, row_bytes_, due_ = 0;
};

/// One section of one head of 16 keys. The last key of a block repeats to make up that number.
template <class V, int kFormat>
struct Section {
  static constexpr bool kInt4 = kFormat == gpu::kInt4Rows;

  const void* const* rows;
  int64_t at;
  int key, head, index, groups;

  /// Calls function(section, prefetcher) for all those of a block.
  template <class Function>
  FOVEAL_INLINE static void for_each(const StreamedRows<V>& block, const Function& function) {
    RoundPrefetcher<V> prefetcher(block);
    const int groups = block.columns / kGroup;
    for (int key = 0; key < block.count; key += V::kLanes) {
      const void* last[V::kLanes];
      const bool whole = key + V::kLanes <= block.count;
      for (int k = 0; !whole && k < V::kLanes; ++k) last[k] = block.rows[min<V>(key + k, block.count - 1)];
      for (int head = 0; head < block.heads; ++head) {
        prefetcher.next_head();
        Section section{whole ? block.rows + key : last, head * block.head_stride, key, head};
        for (int left = groups; left > 0; left -= gpu::kSectionGroups, ++section.index) {
          section.groups = min<V>(left, gpu::kSectionGroups);
          function(section, prefetcher);
          section.at += gpu::section_bytes(kFormat, gpu::kSectionGroups);
        }
      }
    }
  }

  FOVEAL_INLINE int code_bytes() const { return groups * gpu::group_code_bytes(kFormat); }
  FOVEAL_INLINE const uint8_t* codes(int k) const { return static_cast<const uint8_t*>(rows[k]) + at; }

  /// Reads the last four words of each key into `words`, and returns the first that is a scale word.
  FOVEAL_INLINE const Bits<V>* scale_words(Bits<V> (&words)[4]) const {
    const int bytes = gpu::section_bytes(kFormat, groups);
    V::gather_words(rows, at + bytes - 16, words);
    return words + 4 - (bytes - code_bytes()) / 4;
  }

  FOVEAL_INLINE static Float<V> scales(Bits<V> words) { return as_float<V>(kInt4 ? words & 0xffff0000U : words); }
  FOVEAL_INLINE static Float<V> peaks(Bits<V> words) { return as_float<V>(words << 16); }

  /// gpu::peak_column. A peak belongs to one column of the unrotated head, so the products take it through a table.
  FOVEAL_INLINE static Bits<V> peak_columns(Bits<V> words) {
    return (words & 3) | (words >> 14 & 12) | (words >> 27 & 16);
  }
};

}  // namespace foveal::cpu
