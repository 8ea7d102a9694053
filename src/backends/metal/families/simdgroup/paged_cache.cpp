#include "backends/metal/families/simdgroup/paged_cache.h"

#include <algorithm>
#include <cstdlib>

#include "base/numbers.h"

namespace foveal::metal::simdgroup {
namespace {

runtime::Argument bind_cache(const Binder& bind, const AttentionProblem& problem, Strided cache, const CacheForm& form,
                             int64_t columns, abi::Array& layout) {
  const Paging& paging = *problem.paging;
  cache.batch_stride = form.block_stride;
  const int64_t pages = problem.seq_k > 0 ? paging.blocks : 0;
  const int64_t elements = form.integers ? row_bytes(*form.integers, columns) : form.group;
  runtime::Argument argument = bind.input(layout, cache, {pages, paging.page, problem.kv_heads, elements});
  if (layout.dtype == abi::kAbsent) return argument;
  // The split layout's groups of columns are a fifth axis, which widens the bound range.
  const int64_t reach = form.group_stride * (columns / form.group - 1), below = std::max<int64_t>(-reach, 0);
  layout.origin += below;
  argument.data =
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(argument.data) - below * size_of(cache.dtype));
  argument.size += std::abs(reach) * size_of(cache.dtype);
  return argument;
}

}  // namespace

std::array<runtime::Argument, 2> bind_caches(const Binder& bind, const AttentionProblem& problem,
                                             abi::AttentionParams& params) {
  return {bind_cache(bind, problem, problem.k, problem.paging->k, problem.dim, params.k),
          bind_cache(bind, problem, problem.v, problem.paging->v, problem.dim_v, params.v)};
}

std::vector<runtime::Argument> bind_paging(const DeviceState& state, const AttentionProblem& problem,
                                           abi::Paging& params) {
  const Binder bind(state, problem.device);
  const Paging& paging = *problem.paging;
  params.pages = static_cast<int32_t>(paging.blocks);
  params.page_size = static_cast<uint32_t>(paging.page);
  const auto bind_scales = [&](const CacheForm& form, abi::CacheForm& to) {
    to = {.group_stride = form.group_stride, .scale = form.scale};
    return bind.input(to.scales, form.scales, {.heads = problem.kv_heads});
  };
  const int64_t pages = ceil_div(problem.seq_k, paging.page);
  return {bind.input(params.table, paging.table, {.batch = pages > 0 ? problem.batch : 0, .columns = pages}),
          bind_scales(paging.k, params.k), bind_scales(paging.v, params.v), runtime::Argument::of(state.fault())};
}

}  // namespace foveal::metal::simdgroup
