// The decode families: few query rows, so the time goes in reading K and V. They share their main loop, and multiply by
// float32 FMA, by bfloat16 dot products, or by those of bytes. Their kernel is in kernels/decode, and the dot products
// in kernels/decode_bf16 and kernels/decode_int.
#include <algorithm>
#include <array>
#include <cstdlib>

#include "backends/cpu/families/family.h"
#include "backends/cpu/forward/mainloop.h"
#include "backends/cpu/masks/block_lists.h"

namespace foveal::cpu {
namespace {

constexpr const char* kSeveralLists = "the rows have chosen different keys";

const char* why_not(const AttentionProblem& problem, const Isa& isa, const Workload& work) {
  if (work.several_lists) return kSeveralLists;
  // One query's rows do not repay packing the keys that it chose, but for AMX.
  const bool has_amx = isa.prefill_amx != nullptr && problem.dtype == DType::bfloat16;
  if (problem.chosen && !has_amx && work.rows <= std::min(2 * isa.kernels->lanes, 16)) return nullptr;
  // Pages take longer to pack, which one vector of 8 rows does not repay.
  const int lanes = isa.kernels->lanes, enough = problem.paging && lanes == 8 ? 16 : std::max(lanes, 8);
  return work.rows < enough ? nullptr : "a KV head has enough query rows to fill a vector";
}

const char* why_not_rows(const Workload& work) {
  if (work.several_lists) return kSeveralLists;
  return work.gathered || work.rows > kMaxDecodeRows ? "a KV head has enough query rows to repay packing the keys"
                                                     : nullptr;
}

const char* why_not_integers(const AttentionProblem& problem, const Isa& isa, const Workload& work) {
  if (!problem.has_integer_cache()) return "the call has no int8 or int4 cache";
  if (isa.decode_int == nullptr) return "the instruction set has no dot products of bytes";
  return why_not_rows(work);
}

const char* why_not_bfloat16(const AttentionProblem& problem, const Isa& isa, const Workload& work) {
  static_assert(kMaxHeadDim <= kMaxHeadColumns);
  if (!problem.paging && !problem.chosen) return "the call has no paged cache, and no chosen keys";
  // The backward pass takes the output for keys too.
  const auto is_contiguous = [](const Strided& rows) { return rows.column_stride == 1; };
  if (!problem.paging && !std::ranges::all_of(std::array{problem.k, problem.v, problem.out}, is_contiguous))
    return "the columns are not contiguous";
  if (isa.decode_bf16 == nullptr) return "the instruction set is not avx512_bf16 with VBMI";
  if (problem.dtype != DType::bfloat16) return "the dtype is not bfloat16";
  if (problem.dim < 32) return "a key does not fill a vector";
  return problem.has_integer_cache() ? "the cache is int8 or int4" : why_not_rows(work);
}

FamilyPlan plan(const AttentionProblem& problem, const Isa& isa) {
  // Where the heads of a token lie side by side, one head's keys are short runs far apart, so a work tile takes several
  // heads. Memory idles during a block's softmax, so blocks are long.
  const bool heads_interleaved = std::abs(problem.k.head_stride) <= std::abs(problem.k.row_stride);
  const bool same_keys = problem.chosen ? !problem.chosen->differ_by_head() : !lists_differ_by_head(problem);
  return {.kernel = &isa.kernels->decode,
          .block_keys = problem.k.dtype == DType::float32 ? 128 : 256,
          .max_kv_heads = heads_interleaved && same_keys ? kMaxDecodeHeads : 1,
          .single_panel = true,
          .compute_bound = false};
}

FamilyPlan plan_bfloat16(const AttentionProblem& problem, const Isa& isa) {
  FamilyPlan result = plan(problem, isa);
  result.kernel = isa.decode_bf16;
  result.speed = 1.6;
  return result;
}

FamilyPlan plan_integers(const AttentionProblem& problem, const Isa& isa) {
  FamilyPlan result = plan_bfloat16(problem, isa);
  result.kernel = problem.key_format() == Format::int8 ? &isa.decode_int->int8 : &isa.decode_int->int4;
  result.block_keys = kMaxDecodeKeys;
  result.scratch_columns = ceil_div<int64_t>(std::max(problem.dim, problem.dim_v), 128) * kIntegerSectionFloats;
  return result;
}

/// Chosen keys lie in as many pages of memory. Asking for the start of each at once overlaps the waits for the page
/// tables.
void touch(const Rows& rows) {
  for (int row = 0; row < rows.count; ++row) {
    __builtin_prefetch(static_cast<const char*>(rows.base) + rows.offsets[row] * size_of(rows.dtype), 0, kIntoL2);
  }
}

/// All the work tile's heads against one key block. Both blocks are those of its first head.
void attend_block(Mainloop& loop, const KvBlock& first, const KvBlock& next) {
  const AttentionProblem& problem = loop.problem;
  const KvBlocks& blocks = loop.blocks;
  const int kv_heads = loop.work.kv_heads;
  if (problem.chosen) touch(first.keys);
  if (problem.chosen && !blocks.values_in_keys()) touch(first.values);
  // Scratch holds one head's copy of a block and one head's mask, so with either the heads go one by one.
  const bool in_place = blocks.in_place();
  DecodeHeads heads = {.count = in_place && !problem.mask ? kv_heads : 1,
                       .interleave = problem.paging || (problem.chosen && !problem.mask),
                       .values_in_keys = blocks.values_in_keys(),
                       .key_stride = problem.k.head_stride,
                       .value_stride = problem.v.head_stride,
                       .pv = loop.pv,
                       .key_indices = loop.key_indices};
  for (int head = 0; head < kv_heads; head += heads.count) {
    for (int i = 0; i < heads.count; ++i) heads.panels[i] = &loop.panels[head + i].panel;
    const KvBlock after =
        blocks.footprint(head + heads.count < kv_heads ? blocks.of_later_head(first, head + 1) : next);
    heads.next_keys = after.keys;
    if (!in_place) heads.next_values = after.values;
    const KvBlock block = blocks.readable(loop.kernels, blocks.of_later_head(first, head));
    Step step = loop.step_at(block);
    loop.panels[head].bind(problem, step);
    step.heads = &heads;
    if (step.begin < step.end) loop.kernel().attend(step);
  }
}

void launch(Mainloop& loop, int64_t begin, int64_t end) {
  loop.start_softmax(loop.work.rows);
  for (KvBlock block = loop.block_at(begin, end); block.keys.count > 0;) {
    const KvBlock next = loop.block_after(block, end);
    attend_block(loop, block, next);
    block = next;
  }
}

}  // namespace

extern constinit const Family kIntDecodeFamily = {"decode_int", why_not_integers, plan_integers, launch};
extern constinit const Family kBf16DecodeFamily = {"decode_bf16", why_not_bfloat16, plan_bfloat16, launch};
extern constinit const Family kDecodeFamily = {"decode", why_not, plan, launch};

}  // namespace foveal::cpu
