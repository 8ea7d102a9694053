#include "backends/metal/families/simdgroup/block_mapper.h"

#include <algorithm>

#include "backends/metal/sources.h"

namespace foveal::metal::simdgroup {

using runtime::Argument;

BlockMapper::BlockMapper(DeviceState& state, const AttentionProblem& problem, Shape shape, const MapPlan& plan,
                         const Inputs& inputs)
    : plan_(plan),
      shape_(shape),
      library_(state.device().compile(source_of("backends/metal/families/simdgroup/kernels/block_map.metal"),
                                      block_defines(mapped_functions(problem)))),
      map_(Argument::of(state.device().buffer(plan.words * abi::kMapWordBytes))),
      arguments_{{}, inputs.sequences, map_, Argument::of(state.fault()), inputs.mask} {
  if (mapped_functions(problem).bounds)
    arguments_.insert(arguments_.end(), inputs.captured.begin(), inputs.captured.end());
}

void BlockMapper::prepare(const TileSpan& span, abi::AttentionParams& params) const {
  if (plan_.whole && span.first_tile > 0) return;
  params.map = plan_.layout;
  params.map.first_tile = static_cast<uint32_t>(span.first_tile);
  abi::MapParams own = {.attention = params,
                        .tile_rows = shape_.rows(),
                        .block_rows = shape_.block_rows,
                        .bounded_heads = plan_.bounded_heads,
                        .lines_are_columns = plan_.lines_are_columns,
                        .lines_are_equal = plan_.lines_are_equal};
  own.attention.first_tile = 0;
  std::vector arguments = arguments_;
  arguments[0] = Argument::of(own);

  const int64_t words = plan_.whole ? plan_.words : span.tiles * plan_.row_words();
  const int64_t most = launch_share(host::launch_budget(), plan_.word_cost);
  for (int64_t first = 0; first < words; first += most) {
    const uint64_t groups = std::min(most, words - first);
    own.first_word = static_cast<uint32_t>(first);
    library_->kernel("map_blocks")
        .launch({.groups = {groups}, .group_size = {abi::kLanes}, .cost = plan_.word_cost * groups}, arguments);
  }
}

}  // namespace foveal::metal::simdgroup
