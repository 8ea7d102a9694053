// The family of precision="8bit": the prefill families' main loop, between a calibration and its undoing. Its kernel is
// in kernels/prefill_8bit.
#include <algorithm>

#include "backends/cpu/families/family.h"
#include "backends/cpu/forward/calibration.h"
#include "backends/cpu/forward/softmax_state.h"

namespace foveal::cpu {

extern const Family kPrefillFamily;

namespace {

constexpr int64_t kMinColumns = 32;
/// More than a sequence may have that shares a prefix, so that its batch cannot change its family.
constexpr int64_t kMinRows = 128;
/// In scores
constexpr int kCalibrationCost = 12'000;

/// How many scores repay the rounding of a key with its value, of a query, and the wait for the first calibration.
struct Costs {
  double key, query, start;
};

Costs costs_against_default(const AttentionProblem& problem, const Isa& isa) {
  // The products save less in small heads.
  const int64_t columns = problem.dim + problem.dim_v;
  const auto scaled = [](Costs costs, double by) { return Costs{costs.key * by, costs.query * by, costs.start * by}; };
  if (problem.dtype == DType::bfloat16 && isa.prefill_amx != nullptr) {
    return scaled({320, 500, 30'000}, columns < 128 ? 4 : columns < 256 ? 1.35 : 1);
  }
  if (problem.dtype == DType::bfloat16 && isa.prefill_bf16 != nullptr) {
    return scaled({180, 180, 60'000}, columns < 128 ? 1.65 : 1);
  }
  return scaled({72, 72, 24'000}, columns < 128 ? 1.65 : columns < 256 ? 1.2 : 1);
}

/// The share of the time that the 8-bit products save which goes into rounding their operands. It is judged from a few
/// query tiles of the first KV head. Neither the threads nor other sequences have a say, since it decides the result.
double rounding_share(const AttentionProblem& problem, const Isa& isa, const SequencePlan& plan) {
  constexpr int64_t kTileRows = 1024, kTiles = 4, kRowsOfTile = 4;
  const Costs costs = costs_against_default(problem, isa);
  const Partition tiles = Partition::at_most(plan.rows, kTileRows, 1);
  double cost = 0, scores = 0;
  for (int64_t index = 0, sampled = std::min(tiles.parts, kTiles); index < sampled; ++index) {
    const int64_t tile = (2 * index + 1) * tiles.parts / (2 * sampled), first = tiles.start(tile),
                  rows = tiles.size(tile);
    const auto [keys, blocks] = plan.reach_of(problem, 0, {first, first + rows});
    for (int64_t key = keys.begin; key < keys.end; key += kBlockSide) {
      cost += costs.key * static_cast<double>(blocks.trim({key, std::min(key + kBlockSide, keys.end)}).size());
    }
    cost += costs.query * static_cast<double>(rows);
    for (int64_t part = 0; part < kRowsOfTile; ++part) {
      const int64_t row = first + (2 * part + 1) * rows / (2 * kRowsOfTile);
      const Reach reach = plan.reach_of(problem, 0, {row, row + 1});
      if (reach.keys.empty()) continue;
      scores += static_cast<double>(reach.keys.size() * rows) / kRowsOfTile * reach.blocks.density(reach.keys);
    }
  }
  const double sampled_share = static_cast<double>(std::min(tiles.parts, kTiles)) / static_cast<double>(tiles.parts);
  return (cost + costs.start * sampled_share / static_cast<double>(problem.kv_heads)) / scores;
}

const char* why_not(const AttentionProblem& problem, const Isa& isa, const Workload& work) {
  if (problem.precision != Precision::eight_bit) return "precision is not 8bit";
  if (isa.prefill_8bit == nullptr) return "the instruction set has no dot products of bytes";
  if (problem.paging && problem.k.dtype != problem.dtype) return "the cache is rounded already";
  if (problem.dropout) return "the call has dropout";
  if (problem.mask && is_floating(problem.mask.dtype)) return "the mask is a floating one";
  if (work.gathered || problem.chosen) return "lists of keys are faster";
  if (work.plan == nullptr) return "what the rows see is not known";
  if (work.plan->shared != nullptr) return "the rows are those of several sequences, which share a prefix";
  if (std::min(problem.dim, problem.dim_v) < kMinColumns) return "the heads are too small to gain";
  if (work.rows < kMinRows) return "a KV head has too few query rows to repay rounding its keys";
  if (!(rounding_share(problem, isa, *work.plan) < 1)) return "too few scores are visible to repay the rounding";
  return nullptr;
}

void launch(Mainloop& loop, int64_t begin, int64_t end) {
  const AttentionProblem& problem = loop.problem;
  const EightBitKernel& kernel = *loop.plan.isa.prefill_8bit;
  Calibration own;
  const Calibration* const known = loop.rounded.calibration(loop.work);
  if (known == nullptr) calibrate(loop, own);
  const Calibration& calibration = known != nullptr ? *known : own;
  for (const QueryPanel& each : loop.panels) {
    int64_t offsets[kMaxPanelRows];
    const Rows queries = each.rows(problem, *loop.work.plan).in(problem.q, problem.dim, offsets);
    kernel.quantize_queries(queries, loop.params.query_scale, calibration, each.panel.queries);
  }
  loop.calibration = &calibration;
  kPrefillFamily.launch(loop, begin, end);
  loop.calibration = nullptr;
  const float largest = largest_output(problem.out.dtype) * loop.params.shrink;
  for (const QueryPanel& each : loop.panels) {
    kernel.restore_acc(each.panel, static_cast<int>(problem.dim_v), calibration, largest);
  }
}

FamilyPlan plan(const AttentionProblem& /*problem*/, const Isa& isa) {
  // Longer blocks round P more coarsely, which pays only on AMX.
  const int tile_factor = isa.prefill_amx != nullptr ? 2 : 1;
  return {.kernel = &isa.prefill_8bit->attention,
          .block_keys = kMaxByteKeys / 2 * tile_factor,
          .tile_factor = tile_factor,
          .packing_cost = 8,
          .setup_cost = kCalibrationCost,
          .max_weight = kMaxByteWeight,
          .needs_amx = isa.prefill_amx != nullptr};
}

}  // namespace

extern constinit const Family k8BitPrefillFamily = {"prefill_8bit", why_not, plan, launch};

}  // namespace foveal::cpu
