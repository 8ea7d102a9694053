// From the entries of `indices` to keys: collecting, sorting and merging them.
#include "backends/cpu/masks/chosen_list.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "backends/cpu/masks/block_lists.h"

namespace foveal::cpu {

void ChosenList::allocate(Arena& arena, int64_t queries) {
  if (!problem_.chosen) return;
  const ChosenKeys& chosen = *problem_.chosen;
  constexpr int64_t kMostHashes = 1 << 16;
  const int64_t keys = most_chosen_keys(chosen, queries, problem_.seq_k) + kMaxLanes;
  hash_mask_ = std::bit_ceil<uint32_t>(std::min(8 * chosen.count, kMostHashes)) - 1;
  arena.take(entries_, queries * chosen.count);
  arena.take(spare_entries_, queries * chosen.count);
  arena.take(last_places_, queries > 1 ? hash_mask_ + 1 : 0);
  arena.take(keys_, keys);
  arena.take(seen_by_, keys);
}

void ChosenList::make(const Sequence& sequence, int64_t kv_head, Range queries, Range keys) {
  const ChosenKeys& chosen = *problem_.chosen;
  keys = keys.within(keys_by_position(problem_, sequence, queries));
  const decltype(made_for_) wanted = {sequence.batch, sequence.first_q, chosen.differ_by_head() ? kv_head : 0,
                                      queries.begin,  queries.end,      keys.begin,
                                      keys.end};
  if (std::exchange(made_for_, wanted) == wanted) return;
  several_ = queries.size() > 1;
  entry_count_ = size_ = 0;
  if (keys.empty() || chosen.count == 0) return;

  const Range values = {keys.begin / chosen.block, ceil_div(keys.end, chosen.block)};
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    const Indices list = chosen.list(sequence.batch, sequence.first_q + query, kv_head);
    const uint32_t bit = 1U << (query - queries.begin);
    list.wide ? collect(static_cast<const int64_t*>(list.data), values, bit)
              : collect(static_cast<const int32_t*>(list.data), values, bit);
  }
  sort_entries();
  list_keys(sequence, queries, keys);
}

/// Most of what neighbouring queries have in common is merged here, which leaves less to sort. The hash table is never
/// cleared, since what it says is checked.
template <class Index>
void ChosenList::collect(const Index* list, Range wanted, uint32_t bit) {
  const int64_t count = problem_.chosen->count, stride = problem_.chosen->lists.column_stride;
  Entry* const entries = entries_;
  uint32_t* const last_places = several_ ? last_places_ : nullptr;
  const uint32_t hash_mask = hash_mask_;
  auto end = static_cast<uint32_t>(entry_count_);
  for (int64_t i = 0; i < count; ++i) {
    if (list[i * stride] < wanted.begin || list[i * stride] >= wanted.end) continue;
    const auto value = static_cast<uint32_t>(list[i * stride]);
    if (last_places != nullptr) {
      uint32_t& place = last_places[(value + (value >> 11)) & hash_mask];
      if (place < end && entries[place].value == value) {
        entries[place].chosen_by |= bit;
        continue;
      }
      place = end;
    }
    entries[end++] = {value, bit};
  }
  entry_count_ = end;
}

/// A radix sort, which at a few thousand entries takes a tenth of the time of one by comparisons.
void ChosenList::sort_entries() {
  constexpr int kMostDigitBits = 10, kFewEntries = 64;
  const std::span entries(entries_, entry_count_);
  if (std::ranges::is_sorted(entries, {}, &Entry::value)) return;
  if (entry_count_ < kFewEntries) return static_cast<void>(std::ranges::sort(entries, {}, &Entry::value));
  uint32_t any = 0;
  for (const Entry& entry : entries) any |= entry.value;
  const int bits = static_cast<int>(std::bit_width(any)), digit_bits = ceil_div(bits, ceil_div(bits, kMostDigitBits));
  const uint32_t digits = 1U << digit_bits;
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const std::span from(entries_, entry_count_);
    uint32_t starts[1 << kMostDigitBits];
    std::fill_n(starts, digits, 0);
    for (const Entry& entry : from) ++starts[entry.value >> shift & (digits - 1)];
    std::exclusive_scan(starts, starts + digits, starts, 0U);
    for (const Entry& entry : from) spare_entries_[starts[entry.value >> shift & (digits - 1)]++] = entry;
    std::swap(entries_, spare_entries_);
  }
}

void ChosenList::list_keys(const Sequence& sequence, Range queries, Range keys) {
  const Range seen_by_all = {sequence.first_key(problem_, queries.end - 1), sequence.end_key(problem_, queries.begin)};
  const auto by_position = [&](int64_t key) {
    const auto bits_below = [&](int64_t query) {
      return (uint64_t{1} << std::clamp<int64_t>(query - queries.begin, 0, kMaxListQueries)) - 1;
    };
    const int64_t on_key = key - sequence.offset;
    return static_cast<uint32_t>(bits_below(on_key + problem_.window_left + 1) &
                                 ~bits_below(on_key - problem_.window_right));
  };
  const int64_t block = problem_.chosen->block;
  int64_t size = 0;
  for (const Entry *next = entries_, *const end = next + entry_count_; next != end;) {
    Entry entry = *next++;
    for (; next != end && next->value == entry.value; ++next) entry.chosen_by |= next->chosen_by;
    const Range shown = keys.within({entry.value * block, (entry.value + 1) * block});
    for (int64_t key = shown.begin; key < shown.end; ++key) {
      const uint32_t seen_by =
          key >= seen_by_all.begin && key < seen_by_all.end ? entry.chosen_by : entry.chosen_by & by_position(key);
      keys_[size] = static_cast<int32_t>(key);
      seen_by_[size] = static_cast<int32_t>(seen_by);
      size += seen_by != 0 ? 1 : 0;
    }
  }
  if (size > 0) std::fill_n(keys_ + size, kMaxLanes, keys_[size - 1]);
  size_ = size;
}

}  // namespace foveal::cpu
