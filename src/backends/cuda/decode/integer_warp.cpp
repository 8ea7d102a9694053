// Plans for kernels/integer_warp.cuh.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/cuda/common/kernels/split_kv/params.h"
#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/decode/decode.h"

namespace foveal::cuda::decode {
namespace {

constexpr int kRowTile = 8, kKeyTile = 16, kShortRun = 8, kStages = 2, kResidentWarps = 8;

/// A warp has 4,096 registers for its output, or a few more for the widest heads.
int most_rows(const AttentionProblem& problem) {
  constexpr unsigned kOutputs = 4096;
  return std::clamp(static_cast<int>(std::bit_floor(kOutputs / padded(problem.dim_v))), kRowTile, 4 * kRowTile);
}

/// Each tile of a sequence reads all its keys, so a batch that does not divide evenly gets room for a few queries. It
/// may as well be single queries beside a short prompt, so it gets more room only in int8, where that costs no time.
int count_rows(const AttentionProblem& problem) {
  constexpr int64_t kMostSpeculated = 8;
  const int64_t pack = heads_in_tile(problem);
  int64_t rows = typical_rows(problem, pack);
  if (problem.packed() && !problem.deterministic && rows * problem.batch != problem.seq_q * pack) {
    const int64_t mean = ceil_div(problem.seq_q, std::max<int64_t>(problem.batch, 1));
    const bool is_int8 = problem.key_format() == Format::int8 && problem.value_format() == Format::int8;
    rows = std::max<int64_t>(is_int8 && mean <= kMostSpeculated ? mean * pack : pack, int64_t{2} * kRowTile);
  }
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(rows, kRowTile, most_rows(problem))));
}

/// The room for a row in a stage; see StagedRows.
int pitch_of(const Strided& cache, const CacheForm& form, int64_t columns) {
  const auto bytes = static_cast<int>(row_bytes(*form.integers, columns));
  return round_up(bytes + kVectorBytes - alignment_of(cache, form), kVectorBytes);
}

/// The sizes of a CTA that has one team. It has no residents if it does not fit.
Plan plan_team(const AttentionProblem& problem, const runtime::Limits& limits, int rows, int warps) {
  const Paging& paging = *problem.paging;
  const int key_bytes = pitch_of(problem.k, paging.k, problem.dim) + pitch_of(problem.v, paging.v, problem.dim_v);
  // Short rows take more keys to repay a step. The registers must hold their scores, and longer blocks would leave a
  // small call too few splits.
  constexpr int kMostStageBytes = 6 << 10, kMostScores = 512, kMostBlockKeys = 128;
  const int most_keys = std::min({kMostStageBytes / key_bytes, kMostScores / rows, kMostBlockKeys / warps});
  const int stage_keys = std::max(static_cast<int>(std::bit_floor<unsigned>(most_keys)), kKeyTile);
  const size_t warp_bytes = std::max(size_t{kStages} * stage_keys * key_bytes, result_bytes(rows, problem.dim_v));
  Plan plan{.tile_rows = rows,
            .tile_keys = stage_keys * warps,
            .threads = 32 * warps,
            .shared_bytes = sizeof(uint16_t) * rows * padded(problem.dim) + warps * warp_bytes};
  // See kernels/cluster_combine.cuh and common/kernels/split_kv/stream_k.cuh.
  const bool has_inbox = limits.architecture == 90 && warps == kWarps;
  const size_t inbox = has_inbox ? result_bytes(rows + abi::kMostClusterSplits, problem.dim_v) : 0;
  plan.resident = count_residents(plan, limits, inbox + sizeof(uint32_t) * plan.threads);
  return plan;
}

bool has_constant_skews(const Strided& cache, const CacheForm& form) {
  constexpr int64_t kMostStride = 1 << 26;  // for offsets of 32 bits within a run
  return form.block_stride % kVectorBytes == 0 && cache.row_stride >= 0 && cache.row_stride < kMostStride;
}

Reason why_not(const Request& request) {
  const AttentionProblem& problem = request.problem;
  // Two tiles, each of which reads all the keys, still beat the general family's one.
  const int rows = 2 * most_rows(problem);
  if (typical_rows(problem, heads_in_tile(problem)) > rows) {
    return request.refuse("needs up to ", rows, " query rows for each key head, but expects more");
  }
  if (!has_constant_skews(problem.k, problem.paging->k) || !has_constant_skews(problem.v, problem.paging->v))
    return request.refuse("needs pages a multiple of 16 bytes apart, and slots in order and less than 64 MiB apart");
  if (plan_team(problem, request.limits, count_rows(problem), kWarps).resident == 0)
    return request.refuse("needs more shared memory than the GPU has");
  return why_not_in_runs(request, kShortRun);
}

/// Neighbouring heads share sectors of memory, which L2 serves slowly to different SMs. So under stream-K one CTA takes
/// the same keys of up to four. With more rows, memory is not the bound.
int count_lines_in_cta(const AttentionProblem& problem, int rows) {
  if (rows > kRowTile || problem.paging->share_prefixes || problem.k.head_stride > problem.k.row_stride) return 1;
  return static_cast<int>(std::gcd(problem.kv_heads, 4));
}

Plan plan_teams(const Request& request) {
  const int rows = count_rows(request.problem), lines = count_lines_in_cta(request.problem, rows);
  if (lines > 1) {
    Plan plan = plan_team(request.problem, request.limits, rows, kResidentWarps / lines);
    if (plan.resident == lines) divide_among_teams(request, plan, lines);
    if (plan.lines == lines) return plan;
  }
  Plan plan = plan_team(request.problem, request.limits, rows, kWarps);
  divide_among_teams(request, plan);
  return plan;
}

Plan plan(const Request& request) {
  AttentionProblem problem = request.problem;
  problem.dtype = DType::bfloat16;
  Plan plan = plan_teams(request);
  const int run = problem.paging->page % kKeyTile == 0 ? kKeyTile : kShortRun;
  plan.defines = score_defines(problem);
  plan.defines.add("RUN", run)
      .add("KEY_STEP", run)
      .add("STAGES", kStages)
      .add("PAGE_SIZE", static_cast<int>(problem.paging->page))
      .add("KEY_COLUMNS", round_up(static_cast<int>(problem.dim), gpu::kGroupColumns))
      .add("VALUE_COLUMNS", round_up(static_cast<int>(problem.dim_v), gpu::kGroupColumns));
  return plan;
}

}  // namespace

const WarpKind kIntegerWarp = {why_not, plan};

}  // namespace foveal::cuda::decode
