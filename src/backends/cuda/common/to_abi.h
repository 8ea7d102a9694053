// A problem's arrays, as kernels take them.
#pragma once

#include "backends/cuda/common/kernels/params.h"
#include "problem/layout.h"

namespace foveal::cuda {

inline abi::Array to_abi(const Strided& array) {
  const bool aligned = array.column_stride == 1 && rows_are_aligned(array, 1, 16);
  return {array.data,
          array.batch_stride,
          array.row_stride,
          array.head_stride,
          array.column_stride,
          static_cast<int>(array.dtype),
          aligned};
}

inline abi::Indices to_abi(const Indices& indices) { return {indices.data, indices.stride, indices.wide ? 1 : 0}; }

/// A cache's pages are its batch rows.
inline abi::Array to_abi(const Strided& cache, const CacheForm& form) {
  abi::Array array = to_abi(cache);
  array.batch_stride = form.block_stride;
  return array;
}

inline abi::Paging to_abi(const Paging& paging) {
  const auto form = [](const CacheForm& cache) {
    return abi::CacheForm{cache.group_stride, to_abi(cache.scales), cache.scale};
  };
  return {.table = {paging.table.data, paging.table.column_stride, paging.table.dtype == DType::int64},
          .seq_lens = to_abi(paging.seq_lens),
          .table_row_stride = paging.table.batch_stride,
          .pages = static_cast<abi::u32>(paging.blocks),
          .page_size = static_cast<abi::u32>(paging.page),
          .k = form(paging.k),
          .v = form(paging.v)};
}

}  // namespace foveal::cuda
