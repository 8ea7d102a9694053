// What the kernels that work on tiles of scores have in common on the host: their parameters, inputs and launches.
#pragma once

#include <optional>
#include <vector>

#include "backends/metal/common/binding.h"
#include "backends/metal/families/simdgroup/block_mapper.h"
#include "backends/metal/families/simdgroup/plan/launches.h"

namespace foveal::metal::simdgroup {

/// What a work tile's rows are. The other side streams past it in blocks.
enum class Tiling : uint8_t {
  queries,
  keys,
  listed_keys,  ///< Those that a block of queries has chosen. The parameters' tiles are then those blocks.
};

class TiledCall {
 public:
  /// Fills `params`, which the launches read and which must outlive this, lists the sequences and cuts the launches.
  TiledCall(DeviceState& state, const AttentionProblem& problem, Shape shape, const Schedule& schedule, Tiling tiling,
            abi::AttentionParams& params);

  const runtime::Argument& sequences() const { return sequences_; }
  const Launches& launches() const { return launches_; }
  /// Of all the tiles, in multiply-adds.
  double cost() const { return cost_; }
  /// Scratch for the partial results of split-KV.
  runtime::Argument partials() const;
  /// `arguments`, and then q, k, v, the mask, the values per head, the seed, what a paged cache adds, what the
  /// functions capture, and the block map or the key lists.
  std::vector<runtime::Argument> with_inputs(std::vector<runtime::Argument> arguments) const;
  /// `arguments`, and then the block map or the key lists, if there is either.
  std::vector<runtime::Argument> with_map(std::vector<runtime::Argument> arguments) const;
  /// See BoundFunctions::inputs.
  std::span<const runtime::Argument> captured() const;
  /// See BoundFunctions::gradients.
  std::span<const runtime::Argument> captured_gradients() const;

  /// For a schedule that is `in_any_order`, whose kernel the caller launches.
  void map_all_tiles() const;
  /// Runs `kernel` on all the work tiles. After each span that is split it runs `combine`.
  void launch(runtime::Library& library, std::string_view kernel, std::span<const runtime::Argument> arguments,
              std::string_view combine, std::span<const runtime::Argument> combine_arguments) const;

 private:
  DeviceState& state_;
  Shape shape_;
  Launches launches_;
  double cost_ = 0;
  abi::AttentionParams& params_;
  runtime::Argument sequences_;
  std::vector<runtime::Argument> inputs_;
  std::optional<BoundFunctions> functions_;
  std::optional<BlockMapper> mapper_;
  std::optional<runtime::Argument> map_;
};

/// The sizes of an array with a row for each query and head.
Sizes query_sizes(const AttentionProblem& problem, int64_t columns = 1);
Sizes key_sizes(const AttentionProblem& problem, int64_t columns);

}  // namespace foveal::metal::simdgroup
