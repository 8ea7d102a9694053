#include "backends/cuda/common/key_lists.h"

#include <algorithm>
#include <numeric>

#include "backends/cuda/common/to_abi.h"

namespace foveal::cuda {
namespace {

using abi::u32;

int unit_of(const ChosenKeys& chosen) { return static_cast<int>(std::gcd(chosen.block, abi::kMostUnitKeys)); }

bool tiles_share_queries(const Plan& plan) { return plan.tile_rows % plan.pack != 0; }

bool has_one_query(const AttentionProblem& problem, const Plan& plan) {
  return !problem.packed() && problem.seq_q == 1 && plan.pack <= plan.tile_rows;
}

}  // namespace

void use_key_lists(const AttentionProblem& problem, Plan& plan) {
  plan.defines.add("UNIT", unit_of(*problem.chosen));
  if (problem.variant != nullptr && problem.variant->fault)
    plan.defines.add("FAULT_FUNCTION", problem.variant->fault.source);
  plan.rows_to_gather = 0;
}

int64_t queries_in_tile(const AttentionProblem& problem, const Plan& plan) {
  const int64_t latest_start = plan.pack - std::gcd(plan.pack, plan.tile_rows);  // within a query's rows
  return std::min(ceil_div(latest_start + plan.tile_rows, plan.pack), problem.seq_q);
}

int key_registers(const AttentionProblem& problem, int scores) {
  const bool needed = problem.variant != nullptr || problem.mask || problem.dropout || problem.presets.is_positional();
  return problem.chosen && needed ? scores / 2 : 0;
}

runtime::Defines key_list_defines(const AttentionProblem& problem, const Plan& plan) {
  const ChosenKeys& chosen = *problem.chosen;
  runtime::Defines defines;
  defines.add("UNIT", unit_of(chosen))
      .add("WHOLE_UNITS", unit_of(chosen) == chosen.block)
      .add("INDEX", chosen.lists.dtype == DType::int64 ? "i64" : "int")
      .add("CONTIGUOUS", chosen.lists.column_stride == 1)
      .add("EACH_HEAD", chosen.differ_by_head())
      .add("ONE_QUERY", has_one_query(problem, plan))
      .add("BLOCK_M", plan.tile_rows);
  if (problem.paging) defines.add("PAGED", 1).add("KEY_STEP", 1);
  return defines;
}

abi::KeyLists list_keys(Call& call, const AttentionProblem& problem, const Plan& plan,
                        const abi::AttentionParams& params) {
  // A CTA then takes up to 80 KiB of shared memory, which every GPU has.
  constexpr int64_t kMostWindowWords = 8 << 10, kUsualMemberWords = 4 << 10;
  const ChosenKeys& chosen = *problem.chosen;
  const int unit = unit_of(chosen);
  const int64_t all_units = ceil_div(problem.seq_k, unit), queries = queries_in_tile(problem, plan);
  const int64_t units = std::min(chosen.count * (chosen.block / unit), all_units);
  const int64_t words_each = units + (queries > 1 ? queries * ceil_div(units, 32) : 0);
  const int64_t heads = chosen.differ_by_head() ? problem.kv_heads : 1;
  const int64_t batch_heads = (problem.packed() ? 1 : problem.batch) * heads;
  const int64_t rooms = problem.seq_q + (tiles_share_queries(plan) ? params.tiles_per_head : 0);
  const auto tiles = static_cast<uint64_t>(batch_heads * params.tiles_per_head);
  const abi::KeyLists lists = {.headers = call.scratch<abi::ListHeader>(tiles),
                               .words = call.scratch<u32>(batch_heads * rooms * words_each),
                               .heads = static_cast<u32>(heads),
                               .units_each = static_cast<u32>(units),
                               .words_each = static_cast<u32>(words_each),
                               .rooms = static_cast<u32>(rooms),
                               .tiles_share_queries = tiles_share_queries(plan)};

  // A window's ranks may start and end within a word.
  const int64_t window_words = std::min(2 * ceil_div(all_units, 64), kMostWindowWords);
  const int64_t row_words = std::min(window_words, ceil_div(queries * units, 32)) + 1;
  const int64_t member_words = queries > 1 ? std::max(row_words, std::min(queries * row_words, kUsualMemberWords)) : 0;
  const abi::ListParams listing = {.view = params,
                                   .lists = lists,
                                   .indices = to_abi(chosen.lists),
                                   .cu_seqlens_q = to_abi(problem.cu_seqlens_q),
                                   .batch = static_cast<int>(problem.batch),
                                   .count = static_cast<u32>(chosen.count),
                                   .index_block = static_cast<u32>(chosen.block),
                                   .window_words = static_cast<u32>(window_words),
                                   .member_words = static_cast<u32>(member_words)};
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/chosen/lists.cu");
  call.launch(
      call.compile(source, key_list_defines(problem, plan))->kernel("list_keys"),
      {.groups = {tiles},
       .group_size = {static_cast<uint64_t>(has_one_query(problem, plan) ? abi::kMostListThreads : abi::kListThreads)},
       .group_memory = sizeof(u32) * (window_words * 3 / 2 + member_words),
       .overlaps = problem.packed()},  // with the launch that lists the tiles
      listing);
  return lists;
}

}  // namespace foveal::cuda
