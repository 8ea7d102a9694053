// The prefill families: a query row in each lane, and each key block packed once for a whole query tile. They share
// their main loop, and differ in the instructions that multiply: AMX, bfloat16 dot products, or float32 FMA, which
// `gathered` applies to lists of keys. Their kernels are in kernels/prefill, kernels/prefill_amx and kernels/gathered.
#include <algorithm>
#include <utility>

#include "backends/cpu/families/family.h"
#include "backends/cpu/forward/mainloop.h"

namespace foveal::cpu {
namespace {

const char* why_not_bfloat16(const AttentionProblem& problem) {
  return problem.dtype != DType::bfloat16 ? "the dtype is not bfloat16" : nullptr;
}

void prefetch_block(Mainloop& loop, const KvBlock& block) {
  const KvBlock footprint = loop.blocks.footprint(block);
  if (!loop.blocks.values_in_keys()) loop.prefetch.push(footprint.values);
  loop.prefetch.push(footprint.keys);
}

/// Prefetches this work tile's output and the next one's first inputs, which with short sequences would otherwise take
/// much of the time.
void prefetch_next_work(Mainloop& loop) {
  if (std::exchange(loop.prefetched_next_work, true)) return;
  const AttentionProblem& problem = loop.problem;
  const auto push = [&](const WorkTile& work, const Strided& tensor, int64_t columns, int64_t* offsets) {
    const QueryRows rows = work.plan->rows_at(problem, work.kv_head, work.first_row, work.rows);
    loop.prefetch.push(rows.in(tensor, columns, offsets));
  };
  if (const auto index = loop.queue.peek()) {
    const WorkTile next = loop.plan.work_tile(*index);
    if (!problem.chosen) prefetch_block(loop, loop.blocks.at(*next.plan, next.kv_head, next.first_key, next.end_key));
    push(next, problem.q, problem.dim, loop.query_offsets);
  }
  if (loop.work.plan->writes_output()) push(loop.work, problem.out, problem.dim_v, loop.out_offsets);
}

/// Each panel of the query tile against one key block.
void attend_block(Mainloop& loop, KvBlock block) {
  block.calibration = loop.calibration;
  const AttentionKernel& kernel = loop.kernel();
  int64_t keys = 0, mask_rows = 0;
  Step* end = loop.steps;
  for (QueryPanel& panel : loop.panels) {
    *end = loop.step_at(block);
    keys += panel.bind(loop.problem, *end);
    mask_rows += end->mask.count;
    if (end->begin < end->end) ++end;
  }
  if (end == loop.steps) return;
  if (!loop.rounded.has(loop.work)) kernel.pack_block(block);
  loop.prefetch.spread_over(keys * (loop.problem.dim + loop.problem.dim_v) / kernel.work_per_iteration, mask_rows);
  for (const Step* step = loop.steps; step != end; ++step) {
    PrefetchRows* const level = loop.prefetch.level();
    if (step + 1 != end) loop.prefetch.push(step[1].mask);
    kernel.attend(*step);
    loop.prefetch.drop_to(level);
  }
}

void launch(Mainloop& loop, int64_t begin, int64_t end) {
  loop.start_softmax(loop.plan.panel_rows());
  for (KvBlock block = loop.block_at(begin, end); block.keys.count > 0;) {
    if (loop.work.end_key - block.place <= 2 * loop.work.plan->block_keys) prefetch_next_work(loop);
    const bool shared = loop.rounded.has(loop.work);
    if (shared) block = loop.rounded.get(loop, block.first_key);
    const KvBlock next = loop.block_after(block, end);
    PrefetchRows* const level = loop.prefetch.level();
    const Rows rounded = shared && next.keys.count > 0 ? loop.rounded.footprint(loop.work, next.first_key) : Rows{};
    rounded.count > 0 ? loop.prefetch.push(rounded) : prefetch_block(loop, next);
    attend_block(loop, shared ? block : loop.blocks.packable(loop.kernels, block));
    loop.prefetch.drop_to(level);
    block = next;
  }
}

}  // namespace

extern constinit const Family kGatheredFamily = {
    .name = "gathered",
    .why_not = [](const AttentionProblem& /*problem*/, const Isa& /*isa*/,
                  const Workload& work) { return work.gathered ? nullptr : "no lists of keys were worth making"; },
    .plan = [](const AttentionProblem& /*problem*/,
               const Isa& isa) { return FamilyPlan{.kernel = &isa.kernels->gathered}; },
    .launch = launch};

extern constinit const Family kAmxPrefillFamily = {
    .name = "prefill_amx",
    .why_not =
        [](const AttentionProblem& problem, const Isa& isa, const Workload& /*work*/) {
          return isa.prefill_amx == nullptr ? "the instruction set is not amx" : why_not_bfloat16(problem);
        },
    .plan = [](const AttentionProblem& /*problem*/,
               const Isa& isa) { return FamilyPlan{.kernel = isa.prefill_amx, .speed = 2.5, .needs_amx = true}; },
    .launch = launch};

extern constinit const Family kBf16PrefillFamily = {
    .name = "prefill_bf16",
    .why_not =
        [](const AttentionProblem& problem, const Isa& isa, const Workload& /*work*/) {
          return isa.prefill_bf16 == nullptr ? "the instruction set is not avx512_bf16" : why_not_bfloat16(problem);
        },
    .plan = [](const AttentionProblem& /*problem*/,
               const Isa& isa) { return FamilyPlan{.kernel = isa.prefill_bf16, .speed = 1.6}; },
    .launch = launch};

extern constinit const Family kPrefillFamily = {
    .name = "prefill",
    .why_not = [](const AttentionProblem& /*problem*/, const Isa& /*isa*/, const Workload& /*work*/) -> const char* {
      return nullptr;
    },
    .plan = [](const AttentionProblem& /*problem*/,
               const Isa& isa) { return FamilyPlan{.kernel = &isa.kernels->prefill}; },
    .launch = launch};

}  // namespace foveal::cpu
