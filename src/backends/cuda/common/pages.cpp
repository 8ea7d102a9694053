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

PageOrders page_orders(const AttentionProblem& problem) {
  const Paging& paging = *problem.paging;
  PageOrders orders = {order_of_rows(problem.k, paging.k, problem.dim),
                       order_of_rows(problem.v, paging.v, problem.dim_v)};
  if (orders.values == abi::kByElement && size_of(problem.dtype) == 2 &&
      has_pieces_of_columns(problem.v, paging.v, paging.page, kVectorBytes / size_of(problem.v.dtype))) {
    orders.values = abi::kByColumn;
  }
  return orders;
}

void add_page_defines(const AttentionProblem& problem, runtime::Defines& defines) {
  const PageOrders orders = page_orders(problem);
  const int64_t group = problem.paging->k.group;
  defines.add("STORED", static_cast<int>(problem.k.dtype))
      .add("KEY_ORDER", orders.keys)
      .add("VALUE_ORDER", orders.values)
      .add("KEY_GROUP", group == problem.dim ? 0 : static_cast<int>(group));
}

}  // namespace foveal::cuda
