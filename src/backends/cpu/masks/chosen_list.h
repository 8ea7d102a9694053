// The keys that a query tile's queries have chosen, as the list that takes the place of the sequence's keys.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/kernels/interface.h"
#include "backends/cpu/masks/block_list.h"
#include "backends/cpu/threads/scratch.h"
#include "problem/sequence.h"

namespace foveal::cpu {

/// Each query that shares a list has a bit in ListedKeys::seen_by.
constexpr int64_t kMaxListQueries = 32;

/// The most keys that so many queries can have chosen, of a sequence with `keys`.
inline int64_t most_chosen_keys(const ChosenKeys& chosen, int64_t queries, int64_t keys) {
  return std::min(keys, std::min(chosen.count * chosen.block, keys) * queries);
}

/// One thread's list. Making it takes time and memory for the queries' entries, and none for the keys that they pass
/// over.
class ChosenList {
 public:
  explicit ChosenList(const AttentionProblem& problem) : problem_(problem) {}

  /// For lists of up to so many queries.
  void allocate(Arena& arena, int64_t queries);

  /// Lists those of `keys` that any of the queries has chosen and sees by position, in ascending order and once each.
  void make(const Sequence& sequence, int64_t kv_head, Range queries, Range keys);

  int64_t size() const { return size_; }
  /// The list from a place on. The first query has the lowest bit, and the list of a single query has no bits.
  ListedKeys from(int64_t place) const { return {keys_ + place, several_ ? seen_by_ + place : nullptr}; }

 private:
  struct Entry {
    uint32_t value, chosen_by;
  };

  template <class Index>
  void collect(const Index* list, Range wanted, uint32_t bit);
  void sort_entries();
  void list_keys(const Sequence& sequence, Range queries, Range keys);

  const AttentionProblem& problem_;
  std::array<int64_t, 7> made_for_{};  // The arguments of `make`. Heads and splits often ask for the same list in turn.
  Entry *entries_ = nullptr, *spare_entries_ = nullptr;
  int64_t entry_count_ = 0;
  uint32_t* last_places_ = nullptr;  // By a hash of an entry's value: where it may be among the entries already
  uint32_t hash_mask_ = 0;
  int32_t *keys_ = nullptr, *seen_by_ = nullptr;
  int64_t size_ = 0;
  bool several_ = false;
};

}  // namespace foveal::cpu
