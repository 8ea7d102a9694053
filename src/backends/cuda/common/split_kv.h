// Split-KV and stream-K: dividing keys among CTAs in the forward pass. kernels/split_kv has the device's side.
#pragma once

#include "backends/cuda/common/kernels/split_kv/params.h"
#include "backends/cuda/common/plan.h"
#include "backends/cuda/driver/call.h"

namespace foveal::cuda {

/// Whether this is a paged batch's pass of few queries, and its other pass is to run at the same time.
bool runs_beside_prefill(const AttentionProblem& problem, const runtime::Limits& limits);

/// See AttentionParams::pack.
int64_t heads_in_tile(const AttentionProblem& problem);

/// Sets the plan's `splits` or `stream_k_ctas`, given its tiles and residents.
void split_keys(const AttentionProblem& problem, const runtime::Limits& limits, Plan& plan);

/// Launches the `attention` kernel of a source that includes kernels/split_kv/combine.cuh, and the combine if it is
/// needed.
void launch_split_kv(Call& call, const AttentionProblem& problem, const Plan& plan);

/// Launches `combine_splits`, for tiles of up to `rows` rows.
void combine_splits(Call& call, const AttentionProblem& problem, runtime::Library& library,
                    const abi::SplitKvParams& params, int64_t rows);

/// The steps of launch_split_kv under stream-K, for a caller that has launches to put between them.
class StreamKLaunch {
 public:
  /// Launches what lists the tiles and builds the block mask. With shared prefixes, `own_slots` are the queries that
  /// may have one.
  StreamKLaunch(Call& call, const AttentionProblem& problem, const Plan& plan, std::optional<int64_t> own_slots = {});

  abi::SplitKvParams& params() { return params_; }
  void attend() const;
  void combine() const;

 private:
  Call& call_;
  const AttentionProblem& problem_;
  const Plan& plan_;
  std::shared_ptr<runtime::Library> library_;
  abi::SplitKvParams params_;
  bool has_prefixes_;
};

/// The grid's columns under stream-K.
inline int64_t count_lines(const AttentionProblem& problem, const Plan& plan) {
  return problem.heads / plan.pack * plan.chunks;
}

/// Room for the partial results of so many rows.
float* allocate_partials(Call& call, const Plan& plan, uint64_t rows);

}  // namespace foveal::cuda
