// Launches kernels/block_map.metal, which classifies blocks by the call's masks and reports the functions' faults.
#pragma once

#include "backends/metal/common/functions.h"
#include "backends/metal/families/simdgroup/plan/block_map.h"
#include "backends/metal/families/simdgroup/plan/launches.h"

namespace foveal::metal::simdgroup {

class BlockMapper {
 public:
  /// The arguments of the tiles' kernel that this one needs too.
  struct Inputs {
    runtime::Argument sequences, mask;
    std::span<const runtime::Argument> captured;  ///< See BoundFunctions::inputs.
  };

  BlockMapper(DeviceState& state, const AttentionProblem& problem, Shape shape, const MapPlan& plan,
              const Inputs& inputs);

  const runtime::Argument& map() const { return map_; }
  /// Fills the rows of a span's tiles, unless that has been done, and gives `params` their layout.
  void prepare(const TileSpan& span, abi::AttentionParams& params) const;

 private:
  MapPlan plan_;
  Shape shape_;
  std::shared_ptr<runtime::Library> library_;
  runtime::Argument map_;
  std::vector<runtime::Argument> arguments_;  ///< The first is left for the parameters.
};

}  // namespace foveal::metal::simdgroup
