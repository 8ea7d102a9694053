// Checked arguments in the plain form that back ends take. Strides count elements, and an axis of size 1 has stride 0.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "foveal/attention.h"
#include "problem/constants.h"
#include "problem/format.h"
#include "variant/presets.h"
#include "variant/variant.h"

namespace foveal {

static_assert(static_cast<int>(DType::float32) == constants::kFloat32 &&
              static_cast<int>(DType::float16) == constants::kFloat16 &&
              static_cast<int>(DType::bfloat16) == constants::kBfloat16 &&
              static_cast<int>(DType::boolean) == constants::kBoolean &&
              static_cast<int>(DType::int32) == constants::kInt32 &&
              static_cast<int>(DType::int64) == constants::kInt64 &&
              static_cast<int>(DType::float8_e4m3) == constants::kFloat8E4m3 &&
              static_cast<int>(DType::float8_e5m2) == constants::kFloat8E5m2);

constexpr int64_t kMaxHeadDim = 576;
constexpr int64_t kMaxLength = constants::kMaxOffset;
/// A window side that hides no key. Longer sides are cut to it.
constexpr int64_t kUnbounded = 4 * kMaxLength;

/// An array indexed by (batch, row, head, column). Axes that it lacks, or that it broadcasts along, have stride 0.
struct Strided {
  void* data = nullptr;  ///< Null if an optional argument is absent
  DType dtype = DType::float32;
  int64_t batch_stride = 0, row_stride = 0, head_stride = 0, column_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t offset(int64_t batch, int64_t row, int64_t head, int64_t column = 0) const {
    return batch * batch_stride + row * row_stride + head * head_stride + column * column_stride;
  }
};

/// An int32 or int64 vector.
struct Indices {
  const void* data = nullptr;  ///< Null if absent
  bool wide = false;
  int64_t stride = 0;

  explicit operator bool() const { return data != nullptr; }
  /// Only for memory on the host.
  int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride] : static_cast<const int32_t*>(data)[i * stride];
  }
};

/// Drops weights after the softmax, so it changes neither the log-sum-exp nor what is saved. See problem/dropout.h.
struct Dropout {
  uint32_t threshold = 0;  ///< Zero if there is no dropout
  float keep_scale = 1;    ///< Multiplies the weights that are kept; zero if none is
  uint64_t seed = 0;
  Indices seeds;  ///< Optional; its one element, sign-extended, takes the place of `seed`

  explicit operator bool() const { return threshold != 0; }
};

/// How a cache lies, beyond what its Strided says. That one's rows are the slots of a block.
struct CacheForm {
  int64_t block_stride = 0;
  int64_t group = 1, group_stride = 0;  ///< Column c lies at c / group * group_stride + c % group * column_stride.
  float scale = 1;                      ///< Multiplies what is stored
  Strided scales;                       ///< Optional; floating; by key head; takes the place of `scale`
  /// Set for an int8 or int4 cache. Its Strided is then uint8, with contiguous rows that start on 4 bytes, and has no
  /// scales beside those in its rows. The keys' cache and the values' both have one, or neither has.
  std::optional<Format> integers;
};

/// Some of a batch's sequences, which a kernel has chosen. Rows that are in no sequence count as not marked.
struct Selection {
  const int* marks = nullptr;  ///< On the device, one for each sequence. If null, all are selected.
  bool marked = false;         ///< Whether those with a 1 are the selected ones, or those with a 0
  /// A dense batch is selected whole, by this word on the device, which is all ones or else zero.
  const uint32_t* whole = nullptr;
};

/// Key j of a sequence lies in slot j % page of the block that the table lists at j / page.
struct Paging {
  Strided table;  ///< int32 or int64; by batch and column
  Indices seq_lens;
  int64_t blocks = 0, page = 1;
  CacheForm k, v;
  /// Whether to look for sequences whose tables begin alike, and read those pages once. Never with `deterministic`.
  bool share_prefixes = false;

  /// Only for memory on the host.
  int64_t block(int64_t batch, int64_t column) const {
    return Indices{table.data, table.dtype == DType::int64, 1}[table.offset(batch, 0, 0, column)];
  }
};

/// The keys that each query has chosen, which is one more rule of visibility. Entry n shows the keys from n * block up
/// to (n + 1) * block of the query's sequence. Entries come in any order and may repeat. A negative one is filler, and
/// one whose first key the sequence lacks is out of range. The lists of query rows in no sequence are not to be read.
struct ChosenKeys {
  /// int32 or int64. Its batch and rows are q's, its heads are KV heads, and its columns are a list's entries.
  Strided lists;
  int64_t count = 0;  ///< Entries in a list, up to kMaxLength. If there are none, `lists` may be null.
  int64_t block = 1;  ///< From 1 to kMaxLength

  bool differ_by_head() const { return lists.head_stride != 0; }
  /// Only for memory on the host.
  Indices list(int64_t batch, int64_t row, int64_t kv_head) const {
    const bool wide = lists.dtype == DType::int64;
    const int64_t bytes = lists.offset(batch, row, kv_head) * (wide ? 8 : 4);
    return {static_cast<const char*>(lists.data) + bytes, wide, lists.column_stride};
  }
};

/// Has at least one query row and one head. There may be no keys, and then k and v may be null.
struct AttentionProblem {
  Device device;
  DType dtype = DType::float32;  ///< Of q, k and v
  /// If packed, `batch` counts sequences (it may be 0), and seq_q and seq_k count the tokens of all of them.
  int64_t batch = 0, seq_q = 0, seq_k = 0, heads = 0, kv_heads = 0, dim = 0, dim_v = 0;

  Strided q, k, v, out;
  Strided lse;       ///< Optional; float32; no columns
  Strided mask;      ///< Optional; boolean or floating; its columns are keys; never with packed sequences
  Strided per_head;  ///< Optional; floating; by batch and head; an input of `presets`
  Strided sinks;     ///< Optional; floating; by head

  /// Optional; float32. Its two columns are a row's `row_max` and `log_sum`: each score, and the sink, has the weight
  /// exp((score - row_max) - log_sum). They stay apart since their sum, the log-sum-exp, loses the second beside a huge
  /// first. `row_max` is the highest score or sink, or one near it. It is -inf if the row has neither.
  Strided saved;
  Dropout dropout;

  Indices cu_seqlens_q, cu_seqlens_k;  ///< Both or neither, unless paged. Query rows in no sequence see no key.
  Indices key_start, key_end;          ///< Each optional
  std::optional<ChosenKeys> chosen;    ///< Never with Paging::share_prefixes

  /// Query i sits on key i + offset, where offset is q_offsets[batch], or else q_offset, or else seq_k - seq_q of
  /// its sequence.
  Indices q_offsets;
  std::optional<int64_t> q_offset;
  int64_t window_left = kUnbounded, window_right = kUnbounded;  ///< Causal attention has window_right 0.

  float scale = 1;  ///< Finite; may be zero or negative
  /// Turns q . k into a score, with the scale and a floating mask among its steps. It is present with such a mask.
  variant::Presets presets;
  Precision precision = Precision::full;

  /// If present, k and v are caches, which may have formats of their own, and seq_k is the most keys that a row of the
  /// table can list. There are no cu_seqlens_k, key ranges, mask or dropout.
  std::optional<Paging> paging;
  /// Set only for a backward pass, or for a paged call, where no sequence's result may then depend on another's.
  bool deterministic = false;
  /// A GPU may take a packed batch in two passes, each of which has only the sequences with this many queries.
  int64_t least_queries = 0, most_queries = kMaxLength;
  Selection selection;     ///< Only set by a GPU back end, to narrow a pass of its own
  uint32_t fault_tag = 0;  ///< See Route::fault_tag

  /// The score and mask functions, if there is either. It outlives the call. The score function comes after the presets
  /// and the mask, and dS reaches those through its derivative.
  const variant::Variant* variant = nullptr;
  Strided score_tables;  ///< Optional, and only set by a back end for its own kernels; see variant/tables.h

  bool packed() const { return static_cast<bool>(cu_seqlens_q); }
  Format key_format() const { return paging ? paging->k.integers.value_or(format_of(k.dtype)) : format_of(k.dtype); }
  Format value_format() const { return paging ? paging->v.integers.value_or(format_of(v.dtype)) : format_of(v.dtype); }
  /// Then q is to be rotated first, and the output restored last. See integer_rows.h.
  bool has_integer_cache() const { return is_integer(key_format()); }
  bool has_indices() const {
    return packed() || key_start || key_end || q_offsets || paging || chosen || (variant != nullptr && variant->fault);
  }
};

/// `out` and `saved` are present and are read; `lse` is absent. Every element of every gradient is to be written.
///
/// With P for the weights, D for keep_scale where dropout keeps one and else 0, and delta = grad_out . out - grad_lse:
///   grad_v = (P D)^T grad_out      grad_mask = dS = P (D grad_out v^T - delta)      grad_sinks = -P(sink) delta
/// and dS reaches q and k through the presets and the scale.
struct BackwardProblem : AttentionProblem {
  Strided grad_out;
  Strided grad_lse;                ///< Optional; float32
  Strided grad_q, grad_k, grad_v;  ///< The last two are null if there are no keys.
  /// Optional; float32; summed along each axis where its own stride is 0. The mask's stride may be 0 along more.
  Strided grad_mask;
  Strided grad_sinks;  ///< Optional; float32; by head
};

/// A floating array with at least one element, to be filled with zeros.
struct ClearProblem {
  Device device;
  Strided array;
  int64_t batch = 0, rows = 0, heads = 0, columns = 0;
};

/// Has at least one output element. Packed parts have a batch of 1.
struct MergeProblem {
  struct Part {
    Strided out, lse;
  };

  Device device;
  int64_t batch = 0, rows = 0, heads = 0, dim = 0;
  std::vector<Part> parts;  ///< At least one. All outs share a dtype. A row whose lse is -inf is not to be read.
  Strided out;
  Strided lse;  ///< Optional
};

/// `out` and `lse` are absent. With w = softmax(lses) over the parts and dot = grad_out . out for each, a part's
/// gradients are w grad_out and w (grad_lse + dot - sum(w dot)). Both are zero where its lse is -inf.
struct MergeBackwardProblem : MergeProblem {
  Part upstream;                ///< Its lse is optional.
  std::vector<Part> gradients;  ///< One for each part
};

}  // namespace foveal
