#include "backends/cuda/common/pages.h"

#include "backends/cuda/common/kernels/params.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

int order_of_rows(const Strided& cache, const CacheForm& form, int64_t columns) {
  if (!has_pieces_of_rows(cache, form, columns, kVectorBytes / size_of(cache.dtype))) return abi::kByElement;
  return form.group == columns ? abi::kByRow : abi::kByGroup;
}

}  // namespace

int alignment_of(Strided cache, const CacheForm& form) {
  const bool has_sections = form.group > int64_t{gpu::kSectionGroups} * gpu::kGroupColumns;
  cache.batch_stride = form.block_stride |
                       (has_sections ? gpu::section_bytes(static_cast<int>(*form.integers), gpu::kSectionGroups) : 0);
  int bytes = kVectorBytes;
  while (!rows_are_aligned(cache, 1, bytes)) bytes /= 2;
  return bytes;
}

void add_format_defines(const AttentionProblem& problem, runtime::Defines& defines) {
  defines.add("STORED", static_cast<int>(problem.key_format()));
  if (!problem.has_integer_cache()) return;
  defines.add("STORED_VALUES", static_cast<int>(problem.value_format()))
      .add("KEY_ALIGNMENT", alignment_of(problem.k, problem.paging->k))
      .add("VALUE_ALIGNMENT", alignment_of(problem.v, problem.paging->v));
}

PageOrders page_orders(const AttentionProblem& problem) {
  if (problem.has_integer_cache()) return {abi::kByRow, abi::kByRow};
  const Paging& paging = *problem.paging;
  PageOrders orders = {order_of_rows(problem.k, paging.k, problem.dim),
                       order_of_rows(problem.v, paging.v, problem.dim_v)};
  if (orders.values == abi::kByElement && size_of(problem.dtype) == 2 && !problem.chosen &&
      has_pieces_of_columns(problem.v, paging.v, paging.page, kVectorBytes / size_of(problem.v.dtype))) {
    orders.values = abi::kByColumn;
  }
  return orders;
}

void add_page_defines(const AttentionProblem& problem, runtime::Defines& defines) {
  const PageOrders orders = page_orders(problem);
  const int64_t group = problem.paging->k.group;
  add_format_defines(problem, defines);
  defines.add("KEY_ORDER", orders.keys)
      .add("VALUE_ORDER", orders.values)
      .add("KEY_GROUP", group == problem.dim ? 0 : static_cast<int>(group));
}

}  // namespace foveal::cuda
