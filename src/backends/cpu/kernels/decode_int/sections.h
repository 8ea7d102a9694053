// A way for the products to walk through a block of an int8 or int4 cache: 16 keys at a time, a head and a section
// after another. problem/integer_rows.h has the format. V has:
//
//   gather_words(rows, at, words)   lane k of words[i] gets word i of the four from byte `at` on in row k
//
// These rows are so short that the count of instructions sets the time. With a key in each lane, the scales of a vector
// of keys cost as much as those of one.
#pragma once

#include "backends/cpu/kernels/decode/streams.h"

namespace foveal::cpu {

/// The keys and the query rows that go together.
constexpr int kTileKeys = kMaxLanes, kTileRows = 4;

/// Prefetches rounds in the order of memory, which is not that of the loads.
template <class V>
class RoundPrefetcher {
 public:
  static constexpr int kRounds = kTileKeys / kStreams;

  RoundPrefetcher(const StreamedRows<V>& rows, int row_bytes)
      : round_(rows.ahead < rows.rows + kTileKeys ? rows.rows + kTileKeys : rows.ahead),
        head_stride_(rows.head_stride),
        heads_(rows.heads),
        row_bytes_(row_bytes) {}

  /// Takes one head of one round, if any is due. The products call this now and then, to spread the prefetches out.
  FOVEAL_INLINE void step() {
    if (due_ == 0) return;
    --due_;
    for (int64_t at = 0; at < row_bytes_; at += kCacheLine) {
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k)
        __builtin_prefetch(static_cast<const char*>(round_[k]) + head_ * head_stride_ + at);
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
struct CacheSection {
  const void* const* rows;
  int64_t at;
  int key, head, index, groups;

  /// Calls function(section, prefetcher) for all those of a block.
  template <class Function>
  FOVEAL_INLINE static void for_each(const StreamedRows<V>& block, int columns, const Function& function) {
    const int groups = columns / kGroup;
    RoundPrefetcher<V> prefetcher(block, gpu::row_bytes(kFormat, groups));
    const void* last[kTileKeys];
    for (int key = 0; key < block.count; key += kTileKeys) {
      const bool whole = key + kTileKeys <= block.count;
      for (int k = 0; !whole && k < kTileKeys; ++k) last[k] = block.rows[min<V>(key + k, block.count - 1)];
      for (int head = 0; head < block.heads; ++head) {
        prefetcher.next_head();
        CacheSection section{whole ? block.rows + key : last, head * block.head_stride, key, head};
        for (int left = groups; left > 0; left -= gpu::kSectionGroups, ++section.index) {
          section.groups = min<V>(left, gpu::kSectionGroups);
          function(section, prefetcher);
          section.at += gpu::section_bytes(kFormat, gpu::kSectionGroups);
        }
      }
    }
  }

  /// Calls function<kRows>() with the size of the first tile of that many query rows.
  template <class Function>
  FOVEAL_INLINE static void with_rows(int count, const Function& function) {
    if (count >= kTileRows) return function.template operator()<kTileRows>();
    if (count == 3) return function.template operator()<3>();
    count == 2 ? function.template operator()<2>() : function.template operator()<1>();
  }

  /// Calls function<kGroups>(first group) for the groups two by two, and for one that is left.
  template <class Function>
  FOVEAL_INLINE void in_chunks(const Function& function) const {
    FOVEAL_UNROLL
    for (int group = 0; group < gpu::kSectionGroups; group += 2) {
      asm volatile("" ::: "memory");  // GCC would load ahead for all the chunks, and run out of registers.
      if (group + 2 <= groups) function.template operator()<2>(group);
    }
    if (groups % 2 != 0) function.template operator()<1>(groups - 1);
  }

  FOVEAL_INLINE int code_bytes() const { return groups * gpu::group_code_bytes(kFormat); }
  FOVEAL_INLINE const uint8_t* codes(int k) const { return static_cast<const uint8_t*>(rows[k]) + at; }

  /// For a vector of keys from `first` on. Reads four words of each into `words`, and returns the first that is a
  /// scale word.
  FOVEAL_INLINE const Bits<V>* scale_words(Bits<V> (&words)[4], int first = 0) const {
    const int count = kFormat == gpu::kInt4Rows ? groups : 1;
    V::gather_words(rows + first, at + code_bytes() + 4 * count - 16, words);
    return words + 4 - count;
  }

  FOVEAL_INLINE static Float<V> scales(Bits<V> words) { return as_float<V>(words & 0xffff0000U); }
  FOVEAL_INLINE static Float<V> peaks(Bits<V> words) { return as_float<V>(words << 16); }

  /// gpu::peak_column. A peak belongs to one column of the unrotated head, so the products take it through a table.
  FOVEAL_INLINE static Bits<V> peak_columns(Bits<V> words) {
    return (words & 3) | (words >> 14 & 12) | (words >> 27 & 16);
  }
};

}  // namespace foveal::cpu
