#include "ops/attention_call.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/log.h"
#include "base/numbers.h"
#include "problem/overlap.h"

namespace foveal {

void AttentionCall::take_tensors(const TensorView& q, const TensorView& k, const TensorView& v, bool packed) {
  check_.tensor("q", q);
  check_.tensor("k", k);
  check_.tensor("v", v);
  const int rank = packed ? 3 : 4;
  const char* lead = packed ? "[tokens" : "[batch, seq";
  check_.require(q.rank == rank, "q must be ", lead, ", heads, dim], but is ", q);
  check_.require(k.rank == rank, "k must be ", lead, ", kv_heads, dim], but is ", k);
  check_.require(v.rank == rank, "v must be ", lead, ", kv_heads, dim_v], but is ", v);
  check_.floating("q", q);
  check_.same_dtype("k", k, q.dtype);
  check_.same_dtype("v", v, q.dtype);

  AttentionProblem& p = problem_;
  p.device = q.device;
  p.dtype = q.dtype;
  p.batch = packed ? 1 : q.shape[0];
  p.seq_q = q.shape[rank - 3];
  p.seq_k = k.shape[rank - 3];
  p.heads = q.shape[rank - 2];
  p.kv_heads = k.shape[rank - 2];
  p.dim = q.shape[rank - 1];
  p.dim_v = v.shape[rank - 1];
  check_.require(packed || k.shape[0] == p.batch, "q and k must have the same batch, but q is ", q, " and k is ", k);
  check_.require(k.shape[rank - 1] == p.dim, "q and k must have the same dim, but q is ", q, " and k is ", k);
  check_.require(std::equal(k.shape.begin(), k.shape.begin() + rank - 1, v.shape.begin()),
                 "k and v may differ only in their last axis, but k is ", k, " and v is ", v);
  check_.require(p.heads == 0 || (p.kv_heads > 0 && p.heads % p.kv_heads == 0), "kv_heads must divide heads, but q ", q,
                 " has ", p.heads, " heads and k ", k, " has ", p.kv_heads);
  check_.require(p.dim >= 1 && p.dim <= kMaxHeadDim, "dim must be from 1 to ", kMaxHeadDim, ", but q ", q, " has ",
                 p.dim);
  check_.require(p.dim_v >= 1 && p.dim_v <= kMaxHeadDim, "dim_v must be from 1 to ", kMaxHeadDim, ", but v ", v,
                 " has ", p.dim_v);
  check_.require(std::max(p.seq_q, p.seq_k) <= kMaxLength, "a length may be at most ", kMaxLength, ", but q is ", q,
                 " and k is ", k);

  p.q = as_rows(q);
  p.k = as_rows(k);
  p.v = as_rows(v);
}

void AttentionCall::take_outputs(const TensorView& q, const AttentionOutputs& outputs) {
  check_.rows("out", outputs.out, q, problem_.dim_v);
  problem_.out = as_rows(outputs.out);
  if (const auto& lse = outputs.lse) {
    check_.lse("lse", *lse, q);
    problem_.lse = as_lse(*lse);
  }
  if (const auto& saved = outputs.saved) {
    check_.saved("saved", *saved, q);
    problem_.saved = as_mask(*saved);
  }
}

void AttentionCall::take_options(const AttentionOptions& options) {
  if (options.mask) take_mask(*options.mask);
  take_common_options(options);
  take_dropout(options.dropout_p, options.seed);
  AttentionProblem& p = problem_;
  if (options.key_start) p.key_start = indices("key_start", *options.key_start, "[batch]", p.batch);
  if (options.key_end) p.key_end = indices("key_end", *options.key_end, "[batch]", p.batch);
  if (const auto* offsets = std::get_if<TensorView>(&options.q_offset)) {
    p.q_offsets = indices("q_offset", offsets->rank == 0 ? for_each_row(*offsets) : *offsets, "[batch]", p.batch);
  } else if (const auto* offset = std::get_if<int64_t>(&options.q_offset)) {
    check_.require(*offset >= -kMaxLength && *offset <= kMaxLength, "q_offset must lie from ", -kMaxLength, " to ",
                   kMaxLength, ", but is ", *offset);
    p.q_offset = *offset;
  }
}

void AttentionCall::take_query_boundaries(const TensorView& cu_seqlens_q) {
  check_.tensor("cu_seqlens_q", cu_seqlens_q);
  check_.require(cu_seqlens_q.rank == 1 && cu_seqlens_q.shape[0] >= 1, "cu_seqlens_q must be [sequences + 1], but is ",
                 cu_seqlens_q);
  problem_.batch = cu_seqlens_q.shape[0] - 1;
  // Each sequence costs time and memory to plan, even if it is empty.
  constexpr int64_t kMaxSequences = int64_t{1} << 24;
  check_.require(problem_.batch <= kMaxSequences, "a call may have at most ", kMaxSequences,
                 " packed sequences, but cu_seqlens_q is ", cu_seqlens_q);
  problem_.cu_seqlens_q = indices("cu_seqlens_q", cu_seqlens_q, "[sequences + 1]", problem_.batch + 1);
}

void AttentionCall::take_options(const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                                 const VarlenOptions& options) {
  take_query_boundaries(cu_seqlens_q);
  problem_.cu_seqlens_k = indices("cu_seqlens_k", cu_seqlens_k, "[sequences + 1]", problem_.batch + 1);
  take_hint("max_seqlen_q", options.max_seqlen_q);
  take_hint("max_seqlen_k", options.max_seqlen_k);
  take_common_options(options);
  take_dropout(options.dropout_p, options.seed);
}

void AttentionCall::take_common_options(const CommonOptions& options) {
  AttentionProblem& p = problem_;
  constexpr double kLargest = std::numeric_limits<float>::max();
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(p.dim)));
  check_.require(std::abs(scale) <= kLargest, "scale must be finite in float32, but is ", scale);
  p.scale = static_cast<float>(scale);
  p.presets = variant::make_presets(operation_, options, p.scale, p.mask && is_floating(p.mask.dtype));
  p.window_left = window_side("left", options.window.left);
  p.window_right = window_side("right", options.window.right);
  if (options.causal) p.window_right = 0;
  if (options.align == Align::top_left) p.q_offset = 0;
  p.precision = options.precision;

  if (const auto [name, tensor] = variant::per_head_option(options); tensor) {
    p.per_head = per_head(name, *tensor);
    if (tensor->rank == 2) {
      check_.shape(name, *tensor, "[heads] or [batch, heads]", {p.batch, p.heads});
    } else {
      check_.shape(name, *tensor, "[batch, heads] or [heads]", {p.heads});
    }
  }
  if (const auto& sinks = options.sinks) {
    p.sinks = per_head("sinks", *sinks);
    check_.shape("sinks", *sinks, "[heads]", {p.heads});
  }
  if (options.indices) take_chosen_keys(*options.indices, options.index_block);
}

void AttentionCall::take_chosen_keys(const TensorView& indices, int64_t block) {
  check_.input("indices", indices);
  check_.integer("indices", indices);
  check_.require(block >= 1, "index_block must be at least 1, but is ", block);
  const bool has_rank = indices.rank == q_.rank || indices.rank == q_.rank - 1;
  const int heads_axis = q_.rank - 2;
  const int64_t count = has_rank ? indices.shape[indices.rank - 1] : 0;
  TensorView lists = indices, whole = q_;
  whole.shape[heads_axis] = problem_.kv_heads;
  whole.shape[heads_axis + 1] = count;
  if (indices.rank == q_.rank - 1) {  // The heads share a list.
    lists.rank = q_.rank;
    lists.shape[heads_axis + 1] = std::exchange(lists.shape[heads_axis], 1);
    lists.strides[heads_axis + 1] = lists.strides[heads_axis];
  }
  const char* rows = q_.rank == 4 ? "[batch, seq_q" : "[tokens";
  check_.require(has_rank && broadcasts(lists, whole), "indices must be ", rows, ", count] or ", rows,
                 ", kv_heads, count], but is ", indices, ", where q is ", q_, " and kv_heads is ", problem_.kv_heads);
  check_.require(count <= kMaxLength, "a query may have at most ", kMaxLength, " entries, but indices is ", indices);
  ChosenKeys chosen = {.lists = as_rows(lists), .count = count, .block = std::min(block, kMaxLength)};
  if (chosen.lists.column_stride == 0) chosen.count = std::min<int64_t>(count, 1);  // The rest are repeats.
  if (is_empty(indices)) chosen = {.lists = {.dtype = indices.dtype}};
  problem_.chosen = chosen;
  if (problem_.precision == Precision::eight_bit) {
    log("passed over 8 bits: the call has chosen keys");
    problem_.precision = Precision::full;
  }
}

void AttentionCall::take_functions(const CommonOptions& options,
                                   std::optional<std::span<const variant::WantedGradient>> wanted) {
  if (!options.score_mod && !options.mask_mod) return;
  const auto given = [](const std::optional<Expression>& function) { return function ? &*function : nullptr; };
  const variant::Extents extents = {problem_.batch, problem_.heads, problem_.seq_q, problem_.seq_k};
  variant_ = variant::lower_cached(operation_, given(options.score_mod), given(options.mask_mod), extents, wanted);
  problem_.variant = variant_.get();
  for (const variant::Captured& tensor : problem_.variant->tensors) check_.input("a captured tensor", tensor.view);
}

void AttentionCall::take_dropout(double probability, const Seed& seed) {
  check_.require(probability >= 0 && probability <= 1, "dropout_p must be a number from 0 to 1, but is ", probability);
  Dropout dropout;
  if (const auto* tensor = std::get_if<TensorView>(&seed)) {
    check_.input("seed", *tensor);
    const bool single = std::all_of(tensor->shape.begin(), tensor->shape.begin() + tensor->rank,
                                    [](int64_t size) { return size == 1; });
    check_.require(single, "seed must have one element, but is ", *tensor);
    dropout.seeds = check_.indices("seed", TensorView(tensor->data, tensor->dtype, {1}), "[1]", 1);
  } else if (const auto* number = std::get_if<uint64_t>(&seed)) {
    dropout.seed = *number;
  } else {
    check_.require(probability == 0, "dropout_p is ", probability,
                   ", so seed must be set, and differ from call to call");
  }
  if (probability == 0) return;
  dropout.threshold = static_cast<uint32_t>(std::clamp(std::round(probability * 0x1p32), 1.0, 0x1p32 - 1));
  dropout.keep_scale = probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0;
  problem_.dropout = dropout;
}

void AttentionCall::take_hint(std::string_view name, std::optional<int64_t> hint) const {
  check_.require(hint.value_or(0) >= 0, name, " must not be negative, but is ", hint.value_or(0));
}

void AttentionCall::take_mask(const TensorView& mask) {
  check_.input("mask", mask);
  check_.require(mask.dtype == DType::boolean || is_floating(mask.dtype),
                 "mask must be bool, float32, float16 or bfloat16, but is ", mask.dtype);
  const TensorView scores(nullptr, mask.dtype, {problem_.batch, problem_.heads, problem_.seq_q, problem_.seq_k});
  check_.require(broadcasts(mask, scores), "mask must broadcast to [batch, heads, seq_q, seq_k] = ", scores,
                 ", but is ", mask);
  if (!is_empty(mask)) problem_.mask = as_mask(mask);
}

Indices AttentionCall::indices(std::string_view name, const TensorView& view, std::string_view axes,
                               int64_t length) const {
  check_.input(name, view);
  return check_.indices(name, view, axes, length);
}

Strided AttentionCall::per_head(std::string_view name, const TensorView& view) const {
  check_.input(name, view);
  check_.floating(name, view);
  return as_heads(view);
}

TensorView AttentionCall::for_each_row(TensorView scalar) const {
  scalar.rank = 1;
  scalar.shape[0] = problem_.batch;
  scalar.strides[0] = 0;
  return scalar;
}

int64_t AttentionCall::window_side(std::string_view name, std::optional<int64_t> side) const {
  check_.require(side.value_or(0) >= 0, "the ", name, " side of window must not be negative, but is ", side.value_or(0),
                 "; leave it out (None) for no bound");
  return std::min(side.value_or(kUnbounded), kUnbounded);
}

}  // namespace foveal
