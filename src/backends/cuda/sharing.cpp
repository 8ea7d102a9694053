#include "backends/cuda/sharing.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/gpu_common/kernels/token_params.h"

namespace foveal::cuda {

extern const Family kPairedFamily;

namespace {

using abi::u32;

/// The shared tiles as a problem: all tokens are one sequence's queries, and see all keys.
AttentionProblem shared_view(const AttentionProblem& problem) {
  AttentionProblem view = problem;
  if (!problem.packed()) view.q.row_stride = std::exchange(view.q.batch_stride, 0);
  view.cu_seqlens_q = {};
  view.batch = 1;
  view.window_left = view.window_right = kUnbounded;
  return view;
}

/// The host does not know the groups' sizes, so it plans for one that fills a tile.
Plan plan_shared_tiles(const AttentionProblem& problem, const runtime::Limits& limits, const Overrides& overrides) {
  AttentionProblem view = shared_view(problem);
  const auto with_rows = [&](int64_t rows) -> const AttentionProblem& {
    view.seq_q = view.most_queries = std::max<int64_t>(rows / (problem.heads / problem.kv_heads), 1);
    return view;
  };
  const Request request = {with_rows(kGroupRows), limits, overrides.tiles, /*forced=*/true};
  if (overrides.family.empty() || overrides.family == kPairedFamily.forced_by) {
    if (!kPairedFamily.forward.why_not(request)) {
      Plan plan = kPairedFamily.forward.plan(request);
      plan.family = &kPairedFamily;
      return plan;
    }
    // The grouped kernel takes all of a tile's rows to be of one sequence. If it refuses, this gives the usual choice.
    if (!problem.presets.is_positional() && problem.variant == nullptr) {
      Plan plan = plan_attention(view, limits, {kPairedFamily.forced_by, overrides.tiles, /*quiet=*/true});
      if (plan.family->forced_by == kPairedFamily.forced_by) return plan;
    }
  }
  return plan_attention(with_rows(int64_t{2} * kGroupRows), limits, {"general", overrides.tiles, /*quiet=*/true});
}

/// More would delay the kernels that find the groups.
int count_prefetched_keys(const AttentionProblem& problem, const Plan& own) {
  constexpr int64_t kBytes = 4 << 20, kMost = 128;
  const int64_t sequences = std::min<int64_t>(problem.batch, int64_t{own.stream_k_ctas} * own.teams);
  const int64_t each = sequences * problem.kv_heads * (problem.dim + problem.dim_v) * size_of(problem.k.dtype);
  return static_cast<int>(std::min(kBytes / each, kMost));
}

abi::Prefixes find_prefixes(Call& call, const AttentionProblem& problem, const SharingPlan& plan) {
  static const runtime::Source source = embedded_source("prefixes.h");
  const auto library = call.compile(source, plan.lists.defines);
  const gpu::abi::PrefixParams& lists = plan.lists.params;
  // The tiles come last, and kernels/split_kv/shared_tiles.cuh reads a round past them.
  int* words =
      call.scratch<int>(plan.lists.scratch_words + plan.shared.stream_k_ctas * sizeof(abi::PrefixTile) / sizeof(int));
  const runtime::Extent threads = {gpu::abi::kGroupThreads};
  call.launch(library->kernel("match_prefixes"), {{static_cast<uint64_t>(problem.batch)}, threads}, lists, words,
              problem.paging->table.data, problem.paging->seq_lens.data, problem.cu_seqlens_q.data);
  call.launch(library->kernel("list_shared_tiles"), {.group_size = threads, .overlaps = true}, lists, words);
  return {.counts = reinterpret_cast<const u32*>(words),
          .tiles = reinterpret_cast<const abi::PrefixTile*>(words + lists.tiles),
          .members = reinterpret_cast<const abi::PrefixMember*>(words + lists.members),
          .sequences = reinterpret_cast<const abi::PrefixSequence*>(words + lists.sequences),
          .groups = reinterpret_cast<const abi::PrefixGroup*>(words + lists.groups),
          .batch = static_cast<u32>(problem.batch),
          .prefetched_keys = count_prefetched_keys(problem, plan.own)};
}

}  // namespace

std::optional<SharingPlan> plan_sharing(const AttentionProblem& problem, const Plan& plan,
                                        const runtime::Limits& limits, const Overrides& overrides) {
  if (plan.stream_k_ctas == 0 || !gpu::may_share_prefixes(problem)) return std::nullopt;
  SharingPlan sharing = {plan, plan_shared_tiles(problem, limits, overrides)};
  Plan &own = sharing.own, &shared = sharing.shared;
  own.defines.add("PREFIXES", abi::kOwnKeys);
  shared.defines.add("PREFIXES", abi::kSharedKeys);
  // The two kernels can divide the SMs if a CTA of either fills one, and one's launch can overlap the other's.
  // With an fp8 cache that is slower.
  const bool side_by_side = limits.architecture >= 90 && own.resident == 1 && shared.resident == 1 &&
                            count_lines(problem, own) == count_lines(problem, shared) && !is_float8(problem.k.dtype);
  // The own keys start on a block, so that their block mask is that of the whole sequence.
  sharing.lists = gpu::plan_prefixes(problem, {.pack = static_cast<int>(shared.pack),
                                               .tile_rows = shared.tile_rows,
                                               .places = shared.stream_k_ctas,
                                               .key_step = own.tile_keys,
                                               .side_by_side = side_by_side});
  return sharing;
}

void launch_sharing(Call& call, const AttentionProblem& problem, const SharingPlan& plan) {
  const Plan& shared = plan.shared;
  const auto library = call.compile(*shared.source, shared.defines);
  const AttentionProblem view = shared_view(problem);
  const uint64_t lines = count_lines(view, shared), line_partials = plan.lists.most_slots * shared.pack;
  abi::SplitKvParams params = {make_params(call, view, shared), static_cast<u32>(shared.chunks)};
  params.partials = allocate_partials(call, shared, lines * line_partials);
  params.line_partials = static_cast<u32>(line_partials);

  StreamKLaunch own(call, problem, plan.own, plan.lists.params.most_own_slots);
  abi::Prefixes& prefixes = own.params().prefixes = params.prefixes = find_prefixes(call, problem, plan);
  prefixes.partials = params.partials;
  prefixes.line_partials = params.line_partials;
  prefixes.pack = params.pack;
  prefixes.chunks = params.chunks;
  prefixes.columns = shared.chunk_columns;

  own.attend();
  runtime::Launch launch = launch_of(shared, {lines, static_cast<uint64_t>(shared.stream_k_ctas)});
  launch.overlaps = true;
  launch_with_functions(call, problem, library->kernel("attention"), launch, params);
  own.combine();
}

std::string describe(const SharingPlan& plan) {
  const Plan& shared = plan.shared;
  std::string text = ", sharing prefixes in ";
  text.append(shared.family->name).append(" ");
  return text.append(std::to_string(shared.tile_rows)).append("x").append(std::to_string(shared.tile_keys));
}

}  // namespace foveal::cuda
