// Turning a sequence's keys into offsets in a paged cache.
#include "backends/cpu/cache/paged_rows.h"

#include <algorithm>
#include <array>

#include "problem/fp8.h"

namespace foveal::cpu {
namespace {

/// Whether a head's part of a page is contiguous.
bool fills_its_page(const Paging& paging, const Strided& cache, const CacheForm& form, int64_t columns) {
  const int64_t last = (paging.page - 1) * cache.row_stride + (columns / form.group - 1) * form.group_stride +
                       (form.group - 1) * cache.column_stride;
  return last + 1 == paging.page * columns;
}

}  // namespace

PagedRows::PagedRows(const Paging& paging, const Strided& cache, const CacheForm& form, int64_t columns)
    : paging_(paging),
      cache_(cache),
      form_(form),
      columns_(form.integers ? round_up<int64_t>(columns, gpu::kGroupColumns) : columns),
      contiguous_(form.group == columns && (cache.column_stride == 1 || columns == 1)),
      interleaved_(!contiguous_ && fills_its_page(paging, cache, form, columns)) {}

void PagedRows::allocate(Arena& arena, int64_t keys) {
  keys_ = keys;
  arena.take(offsets_, kLiveBlocks * keys);
  if (in_place() && !form_.integers) return;
  arena.take(footprints_, interleaved_ ? kLiveBlocks * keys : 0);
  arena.take(copy_, keys * columns_);
  arena.take(copy_offsets_, keys);
  for (int64_t key = 0; copy_offsets_ != nullptr && key < keys; ++key) copy_offsets_[key] = key * columns_;
}

template <class Runs>
Rows PagedRows::from_runs(const Sequence& sequence, int64_t kv_head, const Runs& runs) {
  const int64_t first = ring_index_ * keys_;
  int64_t* const offsets = offsets_ + first;
  ring_index_ = (ring_index_ + 1) % kLiveBlocks;
  int64_t key = 0;
  runs([&](int64_t page, int64_t slot, int64_t run) {
    const int64_t start = paging_.block(sequence.batch, page) * form_.block_stride;
    for (int64_t i = 0; i < run; ++i) offsets[key + i] = start + (slot + i) * cache_.row_stride;
    for (int64_t i = 0; interleaved_ && i < run; ++i) footprints_[first + key + i] = start + (slot + i) * columns_;
    key += run;
  });
  Rows rows = rows_of(cache_, kv_head * cache_.head_stride, offsets, key, columns_);
  if (form_.integers) rows.integers = static_cast<uint8_t>(*form_.integers);
  return rows;
}

Rows PagedRows::at(const Sequence& sequence, int64_t kv_head, int64_t begin, int64_t count) {
  return from_runs(sequence, kv_head, [&](const auto& add) {
    for (int64_t key = 0, page = begin / paging_.page, slot = begin % paging_.page; key < count; ++page, slot = 0) {
      const int64_t run = std::min(paging_.page - slot, count - key);
      add(page, slot, run);
      key += run;
    }
  });
}

Rows PagedRows::at(const Sequence& sequence, int64_t kv_head, const int32_t* keys, int64_t count) {
  const auto page = static_cast<int32_t>(std::min(paging_.page, kMaxLength));  // 32 bits divide faster.
  return from_runs(sequence, kv_head, [&](const auto& add) {
    for (int64_t i = 0; i < count; ++i) add(keys[i] / page, keys[i] % page, 1);
  });
}

Rows PagedRows::footprint(Rows rows) const {
  if (form_.integers) rows.columns = static_cast<int>(row_bytes(*form_.integers, columns_));
  if (!interleaved_ || rows.count == 0) return rows;
  rows.offsets = footprints_ + (rows.offsets - offsets_);
  rows.column_stride = 1;
  return rows;
}

Rows PagedRows::copied(const Kernels& kernels, const Rows& rows) const {
  kernels.copy_rows(rows, {form_.group, form_.group_stride}, copy_);
  return {copy_, copy_offsets_, 1, rows.count, rows.columns, rows.dtype};
}

Rows PagedRows::dequantized(const Kernels& kernels, const Rows& rows, DType dtype) const {
  const Rows copy = {copy_, copy_offsets_, 1, rows.count, rows.columns, dtype};
  kernels.integers.dequantize(rows, copy);
  return copy;
}

float PagedRows::scale(const Kernels& kernels, int64_t kv_head) const {
  std::array<float, kMaxLanes> scale = {form_.scale};
  const int64_t offset = kv_head * form_.scales.head_stride;
  if (form_.scales) kernels.read_rows(rows_of(form_.scales, 0, &offset, 1, 1), scale.data());
  return cache_.dtype == DType::float8_e4m3 ? scale[0] * static_cast<float>(gpu::kE4m3Factor) : scale[0];
}

}  // namespace foveal::cpu
