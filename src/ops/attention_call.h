// The arguments that attention's forward, backward and paged calls share.
#pragma once

#include <optional>
#include <string_view>

#include "ops/checks.h"
#include "problem/problem.h"

namespace foveal {

/// Checks the arguments of one call while it fills in a problem. A call takes q, k and v first, then whatever it
/// writes, and then the rest, which is checked to lie apart from that.
class AttentionCall {
 public:
  AttentionCall(std::string_view operation, const TensorView& q, AttentionProblem& problem)
      : operation_(operation), check_(operation, "q", q.device), q_(q), problem_(problem) {}

  Checker& check() { return check_; }

  void take_tensors(const TensorView& q, const TensorView& k, const TensorView& v, bool packed);
  /// The forward pass's outputs, which the caller then declares written or read.
  void take_outputs(const TensorView& q, const AttentionOutputs& outputs);
  void take_options(const AttentionOptions& options);
  void take_options(const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k, const VarlenOptions& options);
  /// Once the problem has its sizes. `wanted` is given only for a backward pass.
  void take_functions(const CommonOptions& options,
                      std::optional<std::span<const variant::WantedGradient>> wanted = std::nullopt);

  /// The parts of those, for a call with other arguments.
  void take_query_boundaries(const TensorView& cu_seqlens_q);
  /// After the mask, if there is one.
  void take_common_options(const CommonOptions& options);
  void take_hint(std::string_view name, std::optional<int64_t> hint) const;
  Indices indices(std::string_view name, const TensorView& view, std::string_view axes, int64_t length) const;

 private:
  void take_dropout(double probability, const Seed& seed);
  void take_mask(const TensorView& mask);
  void take_chosen_keys(const TensorView& indices, int64_t block);

  Strided per_head(std::string_view name, const TensorView& view) const;
  TensorView for_each_row(TensorView scalar) const;
  int64_t window_side(std::string_view name, std::optional<int64_t> side) const;

  std::string_view operation_;
  Checker check_;
  const TensorView& q_;
  AttentionProblem& problem_;
  std::shared_ptr<const variant::Variant> variant_;
};

}  // namespace foveal
