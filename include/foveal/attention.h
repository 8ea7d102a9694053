// Attention. docs/reference/api.md defines the operations and their options.
//
// Wrong shapes, dtypes, devices or options throw std::invalid_argument, an index out of range std::out_of_range, and
// compile or device faults std::runtime_error. On a GPU, a bad value in a tensor is thrown later; see synchronize.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "foveal/expression.h"
#include "foveal/runtime.h"
#include "foveal/tensor.h"

namespace foveal {

/// Whether the last query sits on the last key, or the first on the first.
enum class Align : uint8_t { bottom_right, top_left };

/// `half` lets float32 inputs be rounded to float16 for the matrix units. `eight_bit` lets the forward pass multiply in
/// 8 bits where that is faster. It is for inference, and the backward pass refuses it.
enum class Precision : uint8_t { full, half, eight_bit };

/// A query on key p sees keys p - left to p + right. A side left empty has no bound.
struct Window {
  std::optional<int64_t> left, right;
};

struct CommonOptions {
  bool causal = false;
  Align align = Align::bottom_right;
  std::optional<double> scale;  ///< 1 / sqrt(dim) if empty
  Window window;
  std::optional<double> softcap;
  std::optional<TensorView> alibi_slopes;  ///< [heads] or [batch, heads]
  std::optional<TensorView> sinks;         ///< [heads]
  Precision precision = Precision::full;
  bool deterministic = false;           ///< Makes the backward pass repeat bit for bit, as the forward always does.
  std::optional<Expression> score_mod;  ///< Gives each visible key's new score
  std::optional<Expression> mask_mod;   ///< Whether a key is visible, if the other rules leave it so
  /// The keys that each query has chosen: int32 or int64 [batch, seq_q, count] or [batch, seq_q, kv_heads, count], with
  /// tokens for the first two axes if packed or paged. A negative entry is filler. See docs/reference/chosen-keys.md.
  std::optional<TensorView> indices;
  int64_t index_block = 1;  ///< Entry n shows the keys from n * index_block up to (n + 1) * index_block.
};

/// A number, or an int32 or int64 tensor of one element, which the kernel reads when it runs. Dropout needs one,
/// which differs from call to call, and is the same in a call's backward pass.
using Seed = std::variant<std::monostate, uint64_t, TensorView>;

struct AttentionOptions : CommonOptions {
  std::optional<TensorView> mask;                ///< Boolean or floating; broadcasts to [batch, heads, seq_q, seq_k]
  std::optional<TensorView> key_start, key_end;  ///< [batch]
  std::variant<std::monostate, int64_t, TensorView> q_offset;  ///< A number or [batch]; takes the place of `align`
  double dropout_p = 0;
  Seed seed;
};

struct VarlenOptions : CommonOptions {
  std::optional<int64_t> max_seqlen_q, max_seqlen_k;  ///< Hints: a wrong one changes no result.
  double dropout_p = 0;
  Seed seed;
};

/// The size of the last axis of AttentionOutputs::saved. It may change between releases.
constexpr int64_t kSavedPerRow = 2;

/// Outputs may not overlap each other or an input.
struct AttentionOutputs {
  TensorView out;                 ///< q's dtype and shape, with dim_v for dim
  std::optional<TensorView> lse;  ///< float32 [batch, heads, seq_q], or [heads, tokens] if packed
  /// What the backward pass needs, in a form that is foveal's own: float32, shaped like `lse` with a last axis of
  /// kSavedPerRow. merge_attention saves nothing.
  std::optional<TensorView> saved;
};

/// q is [batch, seq_q, heads, dim], k [batch, seq_k, kv_heads, dim] and v [batch, seq_k, kv_heads, dim_v].
void attention(const TensorView& q, const TensorView& k, const TensorView& v, const AttentionOutputs& outputs,
               const AttentionOptions& options = {}, const Context& context = {});

/// Attention within each of several sequences packed along the first axis of [tokens, heads, dim] tensors.
void attention_varlen(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& cu_seqlens_q,
                      const TensorView& cu_seqlens_k, const AttentionOutputs& outputs,
                      const VarlenOptions& options = {}, const Context& context = {});

/// Combines the results of attention over disjoint sets of keys, dense or packed, into the result over all of them.
void merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                     const AttentionOutputs& outputs, const Context& context = {});

}  // namespace foveal
