// Rotary embeddings and QK-norm. docs/reference/rope.md defines the operations and their options.
//
// Inputs are [..., tokens, heads, dim], and `cos` and `sin` are [rows, pairs]. An output is shaped and typed like its
// input, and either is that input or lies apart from all of them.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "foveal/cache.h"

namespace foveal {

/// Pair j is the elements (j, j + pairs), (2j, 2j + 1) or (j, j + dim / 2).
enum class Pairing : uint8_t { half, interleaved, half_head };

struct RopeOptions {
  std::optional<TensorView> positions;  ///< Broadcasts to [..., tokens]; 0 to tokens - 1 if empty
  Pairing pairing = Pairing::half;
};

struct NormOptions : RopeOptions {
  double eps = 1e-6, weight_offset = 0;
};

/// Two arrays that differ only in their heads.
struct QkViews {
  TensorView q, k;
};

/// Each is [dim]. One that is empty leaves its array without a norm.
struct QkWeights {
  std::optional<TensorView> q, k;
};

struct RopeTables {
  TensorView cos, sin;
};

void rope(const TensorView& x, const RopeTables& tables, const TensorView& out, const RopeOptions& options = {},
          const Context& context = {});

void rope_qk(const QkViews& inputs, const RopeTables& tables, const QkViews& outputs, const RopeOptions& options = {},
             const Context& context = {});

/// Normalises each head by its root mean square, multiplies it by weight + weight_offset, and rotates it.
void qk_norm_rope(const QkViews& inputs, const QkWeights& weights, const RopeTables& tables, const QkViews& outputs,
                  const NormOptions& options = {}, const Context& context = {});

/// Where keys and values go. The caches have either layout.
struct CacheSlots {
  TensorView key_cache, value_cache, slot_mapping;
  CacheOptions options;
};

/// qk_norm_rope on [tokens, heads, dim] arrays, whose keys then go into the cache with `v`. `out` receives q.
void qk_norm_rope_and_cache(const QkViews& inputs, const TensorView& v, const QkWeights& weights,
                            const RopeTables& tables, const CacheSlots& cache, const TensorView& out,
                            const NormOptions& options = {}, const Context& context = {});

/// These take the gradients of the outputs, and write those of the inputs.
void rope_backward(const TensorView& upstream, const RopeTables& tables, const TensorView& gradient,
                   const RopeOptions& options = {}, const Context& context = {});

void rope_qk_backward(const QkViews& upstream, const RopeTables& tables, const QkViews& gradients,
                      const RopeOptions& options = {}, const Context& context = {});

struct NormGradients {
  QkViews inputs;
  QkWeights weights;  ///< float32; each optional
};

void qk_norm_rope_backward(const QkViews& inputs, const QkWeights& weights, const RopeTables& tables,
                           const QkViews& upstream, const NormGradients& gradients, const NormOptions& options = {},
                           const Context& context = {});

/// The ways to stretch the tables over a longer context. Their fields are those of transformers' rope_parameters.
struct LinearScaling {
  double factor = 1;
};

struct Llama3Scaling {
  double factor = 8, low_freq_factor = 1, high_freq_factor = 4, original_max_position_embeddings = 8192;
};

struct YarnScaling {
  double factor = 1, original_max_position_embeddings = 4096, beta_fast = 32, beta_slow = 1;
  std::optional<double> attention_factor, mscale, mscale_all_dim;
  bool truncate = true;
};

/// Dynamic NTK scaling, which raises the base when the tables are longer than max_position_embeddings.
struct DynamicScaling {
  double factor = 1, max_position_embeddings = 4096;
};

/// Each list has a divisor for each pair. Tables longer than the original context take the long ones.
struct LongRopeScaling {
  std::vector<double> short_factor, long_factor;
  double original_max_position_embeddings = 4096, factor = 1;
  std::optional<double> attention_factor;
};

/// The tables span the whole head, and only this fraction of their pairs turns.
struct ProportionalScaling {
  double partial_rotary_factor = 1, factor = 1;
};

using RopeScaling = std::variant<std::monostate, LinearScaling, Llama3Scaling, YarnScaling, DynamicScaling,
                                 LongRopeScaling, ProportionalScaling>;

/// Fills float32 [length, pairs] tables on the host. `rotary_dim` is twice the pairs unless it is given: a model whose
/// partial_rotary_factor leaves an odd one rounds the pairs up, but keeps the odd number in its exponents.
void rope_tables(const RopeTables& tables, double base = 10000, const RopeScaling& scaling = {},
                 std::optional<int64_t> rotary_dim = {});

}  // namespace foveal
