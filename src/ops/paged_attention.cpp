#include "foveal/paged_attention.h"

#include <algorithm>
#include <utility>

#include "ops/attention_call.h"
#include "ops/paged_cache.h"
#include "ops/route.h"
#include "problem/overlap.h"
#include "problem/sequence.h"

namespace foveal {
namespace {

constexpr std::string_view kOperation = "paged_attention";

/// Returns the layout.
CacheLayout take_sizes(const Checker& check, const TensorView& q, const TensorView& keys, const TensorView& values,
                       const CacheOptions& options, AttentionProblem& p) {
  check.tensor("q", q);
  check.tensor("key_cache", keys);
  check.tensor("value_cache", values);
  check.floating("q", q);
  check.require(q.rank == 3, "q must be [tokens, heads, dim], but is ", q);
  check.require(keys.rank == 4 || keys.rank == 5,
                "key_cache must be [blocks, page, kv_heads, dim] or [blocks, kv_heads, dim / x, page, x], but is ",
                keys);
  check.require(values.rank == 4, "value_cache must have 4 axes, but is ", values);
  const bool split = keys.rank == 5;
  p.device = q.device;
  p.dtype = q.dtype;
  p.seq_q = q.shape[0];
  p.heads = q.shape[1];
  p.dim = q.shape[2];
  p.kv_heads = keys.shape[split ? 1 : 2];
  p.dim_v = split ? values.shape[2] : flash_dim_v(options, values.shape[3], p.dim);
  p.q = as_rows(q);
  check.require(p.heads == 0 || (p.kv_heads > 0 && p.heads % p.kv_heads == 0), "kv_heads must divide heads, but q ", q,
                " has ", p.heads, " heads and key_cache ", keys, " has ", p.kv_heads);
  check.require(p.dim >= 1 && p.dim <= kMaxHeadDim, "dim must be from 1 to ", kMaxHeadDim, ", but q ", q, " has ",
                p.dim);
  check.require(p.dim_v >= 1 && p.dim_v <= kMaxHeadDim, "dim_v must be from 1 to ", kMaxHeadDim, ", but value_cache ",
                values, " has ", p.dim_v);
  check.require(p.seq_q <= kMaxLength, "a length may be at most ", kMaxLength, ", but q is ", q);
  return split ? CacheLayout::split : CacheLayout::flash;
}

CacheForm take_cache(const PagedCache& cache, int64_t columns, Strided& rows) {
  const TensorView& view = cache.view;
  rows = {.data = view.data,
          .dtype = view.dtype,
          .row_stride = view.strides[1],
          .head_stride = view.strides[2],
          .column_stride = view.strides[4]};
  CacheForm form = {
      .block_stride = view.strides[0], .group = view.shape[4], .group_stride = view.strides[3], .scale = cache.scale};
  if (form.group == 1) {
    form.group = view.shape[3];
    rows.column_stride = std::exchange(form.group_stride, 0);
  }
  if (is_integer(cache.format)) {
    form.group = columns;
    form.integers = cache.format;
  }
  if (cache.scales) form.scales = as_heads(*cache.scales);
  return form;
}

/// Makes each token a batch row.
void unpack_tokens(AttentionProblem& p) {
  p.batch = std::exchange(p.seq_q, 1);
  for (Strided* array : {&p.q, &p.out, &p.lse}) std::swap(array->batch_stride, array->row_stride);
}

}  // namespace

void paged_attention(const TensorView& q, const TensorView& key_cache, const TensorView& value_cache,
                     const TensorView& block_table, const TensorView& seq_lens, const AttentionOutputs& outputs,
                     const PagedOptions& options, const Context& context) {
  AttentionProblem p;
  AttentionCall call(kOperation, q, p);
  Checker& check = call.check();
  const CacheLayout layout = take_sizes(check, q, key_cache, value_cache, options, p);
  check.require(!outputs.saved, "saved must be empty, since there is no backward pass");
  call.take_outputs(q, outputs);
  check.written("out", outputs.out);
  if (outputs.lse) check.written("lse", *outputs.lse);
  check.read("q", q);
  check.read("key_cache", key_cache);
  check.read("value_cache", value_cache);

  if (options.cu_seqlens_q) {
    call.take_query_boundaries(*options.cu_seqlens_q);
  } else {
    unpack_tokens(p);
  }
  call.take_hint("max_seqlen_q", options.max_seqlen_q);
  check.require(options.align == Align::bottom_right,
                "align must be bottom_right, since the queries are the newest keys");
  call.take_common_options(options);
  if (p.chosen && !p.packed()) std::swap(p.chosen->lists.batch_stride, p.chosen->lists.row_stride);
  p.deterministic = options.deterministic;

  const auto caches =
      take_caches(check, key_cache, value_cache, options, layout, {q.dtype, p.kv_heads, p.dim, p.dim_v});
  check.input("block_table", block_table);
  check.integer("block_table", block_table);
  check.require(block_table.rank == 2 && block_table.shape[0] == p.batch,
                "block_table must be [sequences, pages], with ", p.batch,
                options.cu_seqlens_q ? " sequences as in cu_seqlens_q" : " sequences, one for each token of q",
                ", but is ", block_table);
  p.seq_k = std::min(std::min(block_table.shape[1], kMaxLength) * caches[0].page(), kMaxLength);
  p.paging = {.table = as_rows(block_table),
              .seq_lens = call.indices("seq_lens", seq_lens, "[sequences]", p.batch),
              .blocks = key_cache.shape[0],
              .page = std::max<int64_t>(caches[0].page(), 1),
              .k = take_cache(caches[0], p.dim, p.k),
              .v = take_cache(caches[1], p.dim_v, p.v),
              .share_prefixes = options.share_prefixes && !options.deterministic && !p.chosen && p.batch > 0};
  std::swap(p.paging->table.batch_stride, p.paging->table.head_stride);
  call.take_functions(options);

  const Route route(kOperation, p.device, context);
  if (route.on_cpu()) {
    check_scales(check, caches);
    check_indices(kOperation, p);
  }
  p.fault_tag = route.fault_tag();
  if (!is_empty(outputs.out)) route.attend(p);
  route.finish();
}

}  // namespace foveal
