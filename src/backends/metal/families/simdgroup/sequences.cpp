#include "backends/metal/families/simdgroup/sequences.h"

#include <utility>
#include <vector>

#include "backends/metal/sources.h"
#include "base/numbers.h"
#include "problem/sequence.h"

namespace foveal::metal::simdgroup {

runtime::Argument list_sequences(DeviceState& state, const AttentionProblem& problem, Shape shape,
                                 const Schedule& schedule, abi::AttentionParams& params) {
  using runtime::Argument;
  const Binder bind(state, problem.device);
  params.lookup = abi::kUnlisted;
  if (!problem.packed() && !problem.key_start && !problem.key_end && !problem.q_offsets && !problem.paging)
    return bind.nothing();
  params.lookup = problem.packed() ? abi::kListedSequences : abi::kListedRows;
  params.listed = static_cast<uint32_t>(sequence_count(problem));

  const auto& paging = problem.paging;
  abi::ListingParams listing = {.queries = params.whole.queries,
                                .keys = params.whole.key_end,
                                .offset = params.whole.offset,
                                .batch = static_cast<int32_t>(problem.batch),
                                .bottom_right = !problem.q_offset,
                                .transposed = params.transposed,
                                .pack = params.pack,
                                .tile_rows = static_cast<uint32_t>(shape.rows()),
                                .word_columns = static_cast<uint32_t>(abi::kLanes * shape.block_rows),
                                .most_columns = static_cast<uint32_t>(schedule.most_keys + schedule.key_alignment - 1),
                                .paged = paging.has_value(),
                                .least_queries = static_cast<int32_t>(problem.least_queries),
                                .most_queries = static_cast<int32_t>(problem.most_queries),
                                .fault_tag = problem.fault_tag};
  Argument list = Argument::of(state.device().buffer(params.listed * sizeof(abi::Sequence)));
  std::vector arguments = {Argument::of(listing), list, Argument::of(state.fault())};
  const auto library =
      state.device().compile(source_of("backends/metal/families/simdgroup/kernels/sequences.metal"), {});
  if (problem.packed()) {
    Indices rows = problem.cu_seqlens_q, columns = problem.cu_seqlens_k;
    if (params.transposed != 0) std::swap(rows, columns);
    arguments.push_back(bind.input(listing.first, rows, problem.batch + 1));
    arguments.push_back(paging ? bind.input(listing.second, paging->seq_lens, problem.batch)
                               : bind.input(listing.second, columns, problem.batch + 1));
    library->kernel("list_sequences").launch({.group_size = {abi::kLanes}}, arguments);
  } else {
    arguments.push_back(bind.input(listing.first, problem.key_start, problem.batch));
    arguments.push_back(bind.input(listing.second, paging ? paging->seq_lens : problem.key_end, problem.batch));
    arguments.push_back(bind.input(listing.third, problem.q_offsets, problem.batch));
    library->kernel("list_rows").launch({{ceil_div<uint64_t>(problem.batch, abi::kLanes)}, {abi::kLanes}}, arguments);
  }
  return list;
}

}  // namespace foveal::metal::simdgroup
