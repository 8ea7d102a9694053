// The prefill families: a query row in each lane, and each key block packed once for a whole query tile. They share
// their main loop, and differ in the instructions that multiply: AMX, bfloat16 dot products, or float32 FMA, which
// `gathered` applies to lists of keys. Their kernels are in kernels/prefill, kernels/prefill_amx and kernels/gathered.
#include <algorithm>
#include <span>

#include "backends/cpu/families/family.h"
#include "backends/cpu/forward/mainloop.h"
#include "backends/cpu/forward/prefetching.h"

namespace foveal::cpu {
namespace {

const char* why_not_bfloat16(const AttentionProblem& problem) {
  return problem.dtype != DType::bfloat16 ? "the dtype is not bfloat16" : nullptr;
}

/// The rows of the panels that have their last step before the next block, and are not yet stored.
Range rows_that_end(const Mainloop& loop, const KvBlock& next) {
  Range rows{0, 0};
  for (const QueryPanel& each : loop.panels) {
    const bool sees_next = loop.work.plan->listed() || each.panel.end_key[each.panel.rows - 1] > next.first_key;
    if (next.keys.count > 0 && sees_next) break;
    rows.end += each.panel.rows;
    if (each.stored) rows.begin = rows.end;
  }
  return rows;
}

/// Each panel of the query tile against one key block. Those within the first `ending_rows` are then complete.
void attend_block(Mainloop& loop, KvBlock block, int64_t ending_rows) {
  block.calibration = loop.calibration;
  const AttentionKernel& kernel = loop.kernel();
  const std::span steps(loop.steps, loop.panels.size());
  int64_t keys = 0, mask_rows = 0;
  for (size_t index = 0; index < steps.size(); ++index) {
    steps[index] = loop.step_at(block);
    keys += loop.panels[index].bind(loop.problem, steps[index]);
    mask_rows += steps[index].mask.count;
  }
  const auto has_keys = [](const Step& step) { return step.begin < step.end; };
  if (!loop.rounded.has(loop.work) && std::ranges::any_of(steps, has_keys)) kernel.pack_block(block);
  loop.prefetch.spread_over(keys * (loop.problem.dim + loop.problem.dim_v) / kernel.work_per_iteration, mask_rows);
  for (size_t index = 0; index < steps.size(); ++index) {
    QueryPanel& panel = loop.panels[index];
    if (has_keys(steps[index])) {
      if (!panel.loaded) loop.stream->load(panel);
      PrefetchRows* const level = loop.prefetch.level();
      if (index + 1 < steps.size()) loop.prefetch.push(steps[index + 1].mask);
      kernel.attend(steps[index]);
      loop.prefetch.drop_to(level);
    }
    if (!panel.stored && panel.first_row - loop.work.first_row < ending_rows) loop.stream->store(panel);
  }
}

void launch(Mainloop& loop, int64_t begin, int64_t end) {
  const WorkTile& work = loop.work;
  loop.start_softmax(loop.plan.panel_rows());
  bool first = true;
  for (KvBlock block = loop.block_at(begin, end); block.keys.count > 0; first = false) {
    if (work.end_key - block.place <= 2 * work.plan->block_keys) prefetch_next_work(loop);
    const bool shared = loop.rounded.has(work);
    if (shared) block = loop.rounded.get(loop, block.first_key);
    const KvBlock next = loop.block_after(block, end);
    PrefetchRows* const level = loop.prefetch.level();
    const Rows rounded = shared && next.keys.count > 0 ? loop.rounded.footprint(work, next.first_key) : Rows{};
    rounded.count > 0 ? loop.prefetch.push(rounded) : prefetch_block(loop, next);
    const Range ending = loop.stream != nullptr ? rows_that_end(loop, next) : Range{0, 0};
    if (loop.stream != nullptr) prefetch_panels(loop, first, ending);
    attend_block(loop, shared ? block : loop.blocks.packable(loop.kernels, block), ending.end);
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
               const Isa& isa) { return FamilyPlan{.kernel = &isa.kernels->gathered, .streams_panels = true}; },
    .launch = launch};

extern constinit const Family kAmxPrefillFamily = {
    .name = "prefill_amx",
    .why_not =
        [](const AttentionProblem& problem, const Isa& isa, const Workload& /*work*/) {
          return isa.prefill_amx == nullptr ? "the instruction set is not amx" : why_not_bfloat16(problem);
        },
    .plan =
        [](const AttentionProblem& /*problem*/, const Isa& isa) {
          return FamilyPlan{.kernel = isa.prefill_amx,
                            .tile_factor = 2,
                            .streams_panels = true,
                            .speed = 2.5,
                            .pairs_scores = true,
                            .needs_amx = true};
        },
    .launch = launch};

extern constinit const Family kBf16PrefillFamily = {
    .name = "prefill_bf16",
    .why_not =
        [](const AttentionProblem& problem, const Isa& isa, const Workload& /*work*/) {
          return isa.prefill_bf16 == nullptr ? "the instruction set is not avx512_bf16" : why_not_bfloat16(problem);
        },
    .plan =
        [](const AttentionProblem& /*problem*/, const Isa& isa) {
          return FamilyPlan{.kernel = isa.prefill_bf16, .streams_panels = true, .speed = 1.6, .pairs_scores = true};
        },
    .launch = launch};

extern constinit const Family kPrefillFamily = {
    .name = "prefill",
    .why_not = [](const AttentionProblem& /*problem*/, const Isa& /*isa*/, const Workload& /*work*/) -> const char* {
      return nullptr;
    },
    .plan = [](const AttentionProblem& /*problem*/,
               const Isa& isa) { return FamilyPlan{.kernel = &isa.kernels->prefill, .streams_panels = true}; },
    .launch = launch};

}  // namespace foveal::cpu
