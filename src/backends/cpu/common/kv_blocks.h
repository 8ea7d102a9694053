// Finding blocks of keys and values in dense, packed and paged tensors. The kernels take any list of row offsets, so
// only this file and cache/paged_rows.h know how the rows are stored.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "backends/cpu/cache/paged_rows.h"
#include "backends/cpu/common/addressing.h"
#include "backends/cpu/common/tiling.h"
#include "backends/cpu/masks/chosen_list.h"
#include "problem/layout.h"

namespace foveal::cpu {

/// The rows of a dense or packed tensor that is indexed as k is, up to a block at a time.
class DenseRows {
 public:
  DenseRows(const Strided& tensor, int64_t columns) : tensor_(tensor), columns_(columns) {}

  void allocate(Arena& arena, int64_t keys) {
    arena.take(offsets_, keys);
    for (int64_t key = 0; offsets_ != nullptr && key < keys; ++key) offsets_[key] = key * tensor_.row_stride;
  }

  /// In place of `allocate`, for rows at listed keys.
  void allocate_for_lists(Arena& arena, int64_t keys) {
    arena.take(offsets_, 2 * keys);
    other_offsets_ = offsets_ != nullptr ? offsets_ + keys : nullptr;
  }

  /// They stay valid through the next call.
  Rows at(const Sequence& sequence, int64_t kv_head, const int32_t* keys, int64_t count) {
    std::swap(offsets_, other_offsets_);
    for (int64_t i = 0; i < count; ++i) offsets_[i] = keys[i] * tensor_.row_stride;
    return rows_of(tensor_, tensor_.offset(sequence.batch, sequence.first_k, kv_head), offsets_, count, columns_);
  }

  Rows at(const Sequence& sequence, int64_t kv_head, int64_t begin, int64_t count) const {
    const int64_t origin = tensor_.offset(sequence.batch, sequence.first_k + begin, kv_head);
    return rows_of(tensor_, origin, offsets_, count, columns_);
  }

 private:
  const Strided& tensor_;
  int64_t columns_;
  int64_t *offsets_ = nullptr, *other_offsets_ = nullptr;
};

class KvBlocks {
 public:
  explicit KvBlocks(const AttentionProblem& problem)
      : problem_(problem), keys_(problem.k, problem.dim), values_(problem.v, problem.dim_v), chosen_(problem) {
    if (const auto& paging = problem.paging) {
      paged_.emplace(
          Paged{{*paging, problem.k, paging->k, problem.dim}, {*paging, problem.v, paging->v, problem.dim_v}});
    }
  }

  /// The columns that the kernels see. An int8 or int4 cache pads them to whole groups.
  int64_t key_columns() const { return paged_ ? paged_->keys.columns() : problem_.dim; }
  int64_t value_columns() const { return paged_ ? paged_->values.columns() : problem_.dim_v; }
  /// Of the padded rows that hold those
  int64_t key_stride() const { return padded_columns(key_columns()); }
  int64_t value_stride() const { return padded_columns(value_columns()); }

  /// For blocks of up to so many keys, and with chosen keys for query tiles of up to `list_queries`.
  void allocate(Arena& arena, int64_t keys, int64_t list_queries) {
    chosen_.allocate(arena, list_queries);
    if (paged_) {
      paged_->keys.allocate(arena, keys);
      paged_->values.allocate(arena, keys);
    } else if (problem_.chosen) {
      keys_.allocate_for_lists(arena, keys);
      values_.allocate_for_lists(arena, keys);
    } else {
      keys_.allocate(arena, std::min(keys, problem_.seq_k));
      values_.allocate(arena, std::min(keys, problem_.seq_k));
    }
    arena.take(packed_keys_, (keys + kMaxLanes) * key_stride());
    arena.take(packed_values_, (keys + kMaxLanes) * value_stride());
  }

  /// Lists what some rows have chosen among `keys`, and returns how many those are. Until the next call, the other
  /// functions take places in that list for keys.
  int64_t list_chosen(const SequencePlan& plan, int64_t kv_head, Range rows, Range keys) {
    const int64_t group = problem_.heads / problem_.kv_heads;
    chosen_.make(plan.sequence, kv_head, {rows.begin / group, ceil_div(rows.end, group)}, keys);
    return chosen_.size();
  }

  /// The keys from `begin` to the end of its block, or to `end`; perhaps none. All blocks share the scratch for
  /// packing.
  KvBlock at(const SequencePlan& plan, int64_t kv_head, int64_t begin, int64_t end) {
    if (begin >= end) return {};
    const int64_t block_end = plan.block_end(begin), count = std::min(end, block_end) - begin;
    const ListedKeys listed = plan.chosen ? chosen_.from(begin) : ListedKeys{};
    const auto rows_in = [&](auto& source) {
      return plan.chosen ? source.at(plan.sequence, kv_head, listed.keys, count)
                         : source.at(plan.sequence, kv_head, begin, count);
    };
    return {.keys = paged_ ? rows_in(paged_->keys) : rows_in(keys_),
            .values = paged_ ? rows_in(paged_->values) : rows_in(values_),
            .packed_keys = packed_keys_,
            .packed_values = packed_values_,
            .first_key = plan.chosen ? listed.keys[0] : static_cast<int>(begin),
            .place = static_cast<int>(begin),
            .listed = listed,
            .skipped = static_cast<int>(begin + plan.block_keys - block_end)};
  }

  /// The first block from `begin` on that the mask function does not hide, without the hidden keys at its ends.
  KvBlock next_visible(const SequencePlan& plan, int64_t kv_head, const QueryBlocks& mask, int64_t begin, int64_t end) {
    for (; mask && begin < end; begin = plan.block_end(begin)) {
      const Range keys = mask.trim({begin, std::min(end, plan.block_end(begin))});
      if (!keys.empty()) return at(plan, kv_head, keys.begin, keys.end);
    }
    return at(plan, kv_head, begin, end);
  }

  /// The same keys of the KV head that is `heads` further on.
  KvBlock of_later_head(KvBlock block, int heads) const {
    const auto move = [&](Rows& rows, const Strided& tensor) {
      rows.base = static_cast<char*>(rows.base) + heads * tensor.head_stride * size_of(tensor.dtype);
    };
    move(block.keys, problem_.k);
    move(block.values, problem_.v);
    return block;
  }

  /// What to prefetch for a block.
  KvBlock footprint(KvBlock block) const {
    if (!paged_) return block;
    block.keys = paged_->keys.footprint(block.keys);
    block.values = paged_->values.footprint(block.values);
    return block;
  }

  /// Whether a block's values are a view of its keys, as in MLA.
  bool values_in_keys() const { return values_in_keys_; }

  /// Whether the decode kernels take the blocks where they lie.
  bool in_place() const { return !paged_ || (paged_->keys.in_place() && paged_->values.in_place()); }

  /// The block itself if the decode kernels can read it, or else a copy that lasts until the next.
  KvBlock readable(const Kernels& kernels, KvBlock block) const {
    if (!paged_) return block;
    if (!paged_->keys.in_place()) block.keys = paged_->keys.copied(kernels, block.keys);
    if (!paged_->values.in_place()) block.values = paged_->values.copied(kernels, block.values);
    return block;
  }

  /// The same for the kernels that pack a block, which take no integers.
  KvBlock packable(const Kernels& kernels, KvBlock block) const {
    if (!problem_.has_integer_cache()) return readable(kernels, block);
    const DType dtype = problem_.dtype == DType::bfloat16 ? DType::bfloat16 : DType::float32;
    block.keys = paged_->keys.dequantized(kernels, block.keys, dtype);
    block.values = paged_->values.dequantized(kernels, block.values, dtype);
    return block;
  }

  /// The dequantisation scales of an fp8 cache; else 1.
  float key_scale(const Kernels& kernels, int64_t kv_head) const {
    return paged_ ? paged_->keys.scale(kernels, kv_head) : 1;
  }
  float value_scale(const Kernels& kernels, int64_t kv_head) const {
    return paged_ ? paged_->values.scale(kernels, kv_head) : 1;
  }

 private:
  struct Paged {
    PagedRows keys, values;
  };

  const AttentionProblem& problem_;
  const bool values_in_keys_ = values_are_keys(problem_);
  DenseRows keys_, values_;
  ChosenList chosen_;
  std::optional<Paged> paged_;
  float *packed_keys_ = nullptr, *packed_values_ = nullptr;
};

}  // namespace foveal::cpu
