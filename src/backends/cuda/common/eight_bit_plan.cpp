#include <algorithm>
#include <bit>
#include <limits>

#include "backends/cuda/common/eight_bit.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/scores.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

constexpr int64_t kMaxDim = 256;

bool device_decides(const AttentionProblem& problem) {
  return problem.packed() || problem.key_start || problem.key_end || problem.q_offsets || has_mask_function(problem);
}

/// How much longer the tiles take because their last wave leaves SMs idle. Those of a triangle even themselves out,
/// and of a packed batch's the host knows neither the number nor the lengths.
float wave_penalty(const Request& request, const EightBitDesign& design) {
  const AttentionProblem& problem = request.problem;
  const int64_t tiles = count_tiles(problem, design), wave = int64_t{request.limits.processors} * design.resident;
  if (is_triangle(problem) || problem.packed() || tiles <= wave) return 1;
  return static_cast<float>(round_up(tiles, wave)) / static_cast<float>(tiles);
}

abi::Tradeoff make_tradeoff(const Request& request, const EightBitDesign& design) {
  const AttentionProblem& problem = request.problem;
  abi::Tradeoff tradeoff = {.score_gain = 1,
                            .call_cost = -std::numeric_limits<float>::infinity(),
                            .heads = static_cast<float>(problem.heads),
                            .kv_heads = static_cast<float>(problem.kv_heads),
                            .window_left = static_cast<float>(problem.window_left),
                            .window_right = static_cast<float>(problem.window_right)};
  if (request.forced) return tradeoff;
  // The 16-bit kernels pad a head less, and their softmax takes as long as so many more columns would.
  constexpr int64_t kSoftmax = 48, kMeasured = 2 * 128 + kSoftmax;
  const auto padded = static_cast<float>(design.shape.dim + design.shape.dim_v + kSoftmax);
  const auto own =
      static_cast<float>(round_up<int64_t>(problem.dim, 16) + round_up<int64_t>(problem.dim_v, 16) + kSoftmax);
  const EightBitCosts& costs = design.costs;
  tradeoff.score_gain = (own / padded - costs.padded_score * wave_penalty(request, design)) / (1 - costs.padded_score);
  tradeoff.query_cost = costs.query;
  tradeoff.key_cost = costs.key;
  const float launches = device_decides(problem) ? 2.5F : 1;
  tradeoff.call_cost = launches * costs.call * static_cast<float>(request.limits.processors) * kMeasured / padded;
  return tradeoff;
}

/// The keys that the queries may see, of a sequence with these lengths and no index tensors.
abi::KeyRange key_range(const AttentionProblem& problem, int64_t queries, int64_t keys, int block) {
  return abi::KeyRange::of(0, static_cast<int>(keys), static_cast<int>(queries),
                           static_cast<int>(problem.q_offset.value_or(keys - queries)),
                           static_cast<int>(problem.window_left), static_cast<int>(problem.window_right), block);
}

/// Where the host does not know the lengths, it takes a packed batch's to be even, and a paged one to have one prompt
/// that fills its table.
float expected_gain(const AttentionProblem& problem, const abi::Tradeoff& tradeoff) {
  const int64_t sequences = problem.paging ? 1 : problem.batch, parts = problem.cu_seqlens_k ? problem.batch : 1;
  const int64_t queries = problem.paging ? problem.seq_q - problem.batch + 1 : problem.seq_q / parts;
  const abi::KeyRange range = key_range(problem, queries, problem.seq_k / parts, 1);
  const auto rows = static_cast<float>(queries);
  const float gain = tradeoff.gain(rows, range, tradeoff.visible_scores(rows, range));
  return static_cast<float>(sequences) * gain;
}

/// The sequences and the blocks of one KV head that there is room for, which is at most the size of k and v. A dense
/// batch has none unless there is room for all.
abi::Placement make_room(const Request& request, const abi::BlockShape& shape) {
  const AttentionProblem& problem = request.problem;
  const int64_t sequences =
      problem.packed() ? std::min(problem.batch, problem.seq_q / (kFewQueries + 1)) : problem.batch;
  int64_t keys = problem.cu_seqlens_k ? problem.seq_k : problem.batch * problem.seq_k;
  int64_t each = ceil_div<int64_t>(problem.seq_k, shape.keys), blocks = sequences * each;
  int64_t most_bytes = std::numeric_limits<int64_t>::max();
  if (const auto& paging = problem.paging) {
    // A table may be far wider than its sequences, so the output's size bounds the room too.
    constexpr int64_t kOutputs = 32, kMostBytes = 512 << 20;
    keys = std::min(keys, paging->blocks * paging->page);
    blocks = sequences * std::min(each, (problem.window_left + problem.seq_q) / shape.keys + 2);
    most_bytes = std::min(kOutputs * 2 * problem.seq_q * problem.heads * problem.dim_v, kMostBytes) / problem.kv_heads;
  } else if (problem.packed()) {
    blocks = each + sequences;
  } else if (!device_decides(problem)) {
    each = key_range(problem, problem.seq_q, problem.seq_k, shape.keys).blocks(shape.keys);
    blocks = sequences * each;
  }
  most_bytes = std::min(most_bytes, 2 * keys * (problem.dim + problem.dim_v));
  const int64_t head_bytes = shape.calibration_bytes() + int64_t{sizeof(abi::QuantizedHead)};
  const int64_t block_bytes = shape.bytes() + int64_t{sizeof(abi::BlockSource)};
  const int64_t room = std::min(request.forced ? blocks : (most_bytes - sequences * head_bytes) / block_bytes,
                                std::numeric_limits<int>::max() / 2 / problem.kv_heads);
  if (room <= 0 || (room < blocks && !problem.packed())) return {};
  return {.most_sequences = static_cast<int>(sequences),
          .most_blocks = static_cast<int>(std::min(room, blocks)),
          .blocks_each = static_cast<int>(each)};
}

Reason why_not_options(const Request& request) {
  const AttentionProblem& problem = request.problem;
  if (problem.dtype == DType::float32) return request.refuse("needs 16-bit inputs, but q is float32");
  if (std::max(problem.dim, problem.dim_v) > kMaxDim) {
    return request.refuse("needs head sizes up to ", kMaxDim, ", but dim is ", problem.dim, " and dim_v is ",
                          problem.dim_v);
  }
  if (problem.mask) return request.refuse("takes no dense mask");
  if (problem.presets || has_score_function(problem)) return request.refuse("takes no cap, ALiBi or score function");
  if (problem.dropout) return request.refuse("takes no dropout");
  if (problem.chosen) return request.refuse("takes no chosen keys");
  if (request.tiles) return request.refuse("has its own tiles, but FOVEAL_TILES is set");
  if (!problem.paging) return std::nullopt;
  if (problem.deterministic) return request.refuse("is chosen by the whole batch, but deterministic is set");
  if (problem.k.dtype != problem.dtype) return request.refuse("takes no cache that is rounded already");
  if (problem.paging->k.group != problem.dim) return request.refuse("needs the flash layout");
  return std::nullopt;
}

/// Teams that must share SMs with attention fill a CTA, and so an SM. Others are a CTA each.
void plan_quantizing(const runtime::Limits& limits, EightBitPlan& plan) {
  const abi::BlockShape& shape = plan.design.shape;
  const int threads = std::max(shape.dim, shape.dim_v) > (plan.design.integer_values ? 64 : 128)
                          ? 512
                          : 1024;  // that have registers enough
  const size_t bytes = shape.team_bytes() + (plan.design.overlaps ? 0 : kReservedShared);
  const int teams = std::min(threads / (2 * shape.keys), static_cast<int>(limits.group_memory / bytes));
  (plan.design.overlaps ? plan.quantizing_teams : plan.quantizing_residents) = teams;
  plan.quantizing_defines.add("TEAMS", plan.quantizing_teams).add("RESIDENTS", plan.quantizing_residents);
}

}  // namespace

abi::BlockShape block_shape(const AttentionProblem& problem, int keys) {
  return {round_up(static_cast<int>(problem.dim), 64),
          static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>(problem.dim_v, 64))), keys};
}

bool has_aligned_vectors(const AttentionProblem& problem) {
  const PageOrders orders = problem.paging ? page_orders(problem) : PageOrders{abi::kByRow, abi::kByRow};
  return (problem.dim | problem.dim_v) % 8 == 0 && inputs_are_aligned(problem) &&
         rows_are_aligned(problem.out, problem.dim_v, 16) && orders.keys == abi::kByRow && orders.values == abi::kByRow;
}

Reason why_not_8bit(const Request& request, const EightBitDesign& design) {
  const AttentionProblem& problem = request.problem;
  if (problem.most_queries <= kFewQueries || is_decoding(problem) || (problem.paging && !problem.packed())) {
    return request.refuse("gains nothing with few queries, which are bound by reading the keys");
  }
  if (Reason reason = why_not_options(request)) return reason;
  if (problem.batch == 0 || problem.seq_k == 0 || (problem.paging && problem.paging->blocks == 0)) {
    return request.refuse("needs keys, but there are none");
  }
  const abi::Tradeoff tradeoff = make_tradeoff(request, design);
  if (expected_gain(problem, tradeoff) < tradeoff.call_cost) {
    return request.refuse("would have too few scores to repay the rounding");
  }
  if (make_room(request, design.shape).most_blocks == 0) {
    return request.refuse("would have no keys to round, or take more memory than k and v");
  }
  return std::nullopt;
}

EightBitPlan start_8bit_plan(const Request& request, const EightBitDesign& design) {
  const AttentionProblem& problem = request.problem;
  EightBitPlan plan = {{.defines = score_defines(problem),
                        .tile_rows = design.tile_rows,
                        .tile_keys = design.shape.keys,
                        .resident = design.resident},
                       design,
                       make_tradeoff(request, design),
                       make_room(request, design.shape),
                       device_decides(problem)};
  plan.block_mask = has_mask_function(problem);
  plan.defines.add("BLOCK_MASK", plan.block_mask);
  plan.quantizing_defines.add("ELEMENT", static_cast<int>(problem.dtype));
  for (runtime::Defines* defines : {&plan.defines, &plan.quantizing_defines}) {
    defines->add("DIM", design.shape.dim)
        .add("DIM_V", design.shape.dim_v)
        .add("BLOCK_N", design.shape.keys)
        .add("INTEGER_VALUES", design.integer_values)
        .add("ALIGNED", has_aligned_vectors(problem))
        .add("PAGED", problem.paging.has_value())
        .add("KEY_STEP", design.shape.keys);
  }
  plan_quantizing(request.limits, plan);
  return plan;
}

}  // namespace foveal::cuda
