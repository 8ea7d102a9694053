// Loading each row's position, value for the presets, mask row and dropout state, and finding a panel's keys in a
// block.
#include "backends/cpu/common/panel.h"

#include "backends/cpu/masks/mask_tensor.h"
#include "problem/dropout.h"

namespace foveal::cpu {

void QueryPanel::load_row_params(const AttentionProblem& problem, const SequencePlan& plan, const Kernels& kernels) {
  const Sequence& sequence = plan.sequence;
  const QueryRows rows = this->rows(problem, plan);
  rows.for_each([&](int index, const QueryRow& row) {
    panel.position[index] = static_cast<int32_t>(row.query + row.sequence.offset);
    panel.first_key[index] = static_cast<int32_t>(row.sequence.first_key(problem, row.query));
    panel.end_key[index] = static_cast<int32_t>(row.sequence.end_key(problem, row.query));
  });
  if (problem.per_head) rows.read(kernels, problem.per_head, panel.per_head);
  for (int row = panel.rows, end = round_up(panel.rows, kernels.lanes); row < end; ++row) {
    panel.per_head[row] = 0;
    panel.position[row] = panel.first_key[row] = panel.end_key[row] = 0;
  }

  lanes = kernels.lanes;
  if (plan.gathered() || plan.chosen) load_row_bits(problem, plan);
  panel.key_factor = 1;
  runs = plan.gathered() ? &plan.key_list(kv_head).runs[first_row / lanes] : nullptr;
  const bool by_blocks = !plan.gathered() && !plan.lists.blocks.empty();
  blocks = by_blocks ? plan.reach_of(problem, kv_head, {first_row, first_row + panel.rows}).blocks : QueryBlocks();
  if (by_blocks && panel.rows > lanes) end_rows_at_hidden_keys(problem, plan);
  if (problem.variant != nullptr) {
    const int64_t group = problem.heads / problem.kv_heads;
    panel.origin = {.batch = static_cast<int32_t>(sequence.batch),
                    .first_head = static_cast<int32_t>(kv_head * group),
                    .query = static_cast<int32_t>(first_row / group),
                    .member = static_cast<int32_t>(first_row % group)};
    panel.listed = plan.listed();
    for (int32_t* indices : {panel.batch, panel.head, panel.query}) std::fill_n(indices, kMaxPanelRows, 0);
    rows.for_each([&](int index, const QueryRow& row) {
      panel.batch[index] = static_cast<int32_t>(row.sequence.batch);
      panel.head[index] = static_cast<int32_t>(row.head);
      panel.query[index] = static_cast<int32_t>(row.query);
    });
  }

  if (problem.mask) {
    int64_t* first = mask_offsets;
    rows.in(problem.mask, problem.seq_k, first);
    mask_rows = std::count(first, first + panel.rows, *first) == panel.rows ? 1 : panel.rows;
  }

  if (const Dropout& drop = problem.dropout) {
    const uint64_t seed = drop.seeds ? drop.seeds[0] : drop.seed;
    rows.for_each([&](int index, const QueryRow& row) {
      const dropout::Stream stream = dropout::stream_of(seed, sequence.batch, row.head);
      panel.dropout_counter[index] = stream.start + static_cast<uint32_t>(row.query) * dropout::kQueryStep;
      panel.dropout_twist[index] = stream.twist;
    });
  }
}

void QueryPanel::load_row_bits(const AttentionProblem& problem, const SequencePlan& plan) {
  const int64_t group = problem.heads / problem.kv_heads;
  const int64_t first_query = plan.chosen ? (first_row - first_row % plan.chosen.rows) / group : 0;
  std::fill_n(panel.row_bit, kMaxPanelRows, 0);
  rows(problem, plan).for_each([&](int index, const QueryRow& row) {
    panel.row_bit[index] = static_cast<int32_t>(1U << (plan.chosen ? row.query - first_query : index & (lanes - 1)));
  });
}

/// The products stop early for a panel's first vectors as on the causal diagonal, wherever the mask allows that.
void QueryPanel::end_rows_at_hidden_keys(const AttentionProblem& problem, const SequencePlan& plan) {
  int64_t end = 0;
  for (int row = 0; row + lanes < panel.rows; row += lanes) {
    const Reach reach = plan.reach_of(problem, kv_head, {first_row + row, first_row + row + lanes});
    if (const Range keys = reach.blocks.trim(reach.keys); !keys.empty()) end = std::max(end, keys.end);
    for (int32_t& own : std::span(panel.end_key + row, lanes)) own = static_cast<int32_t>(std::min<int64_t>(own, end));
  }
}

int QueryPanel::bind(const AttentionProblem& problem, Step& step) {
  const KvBlock& block = *step.block;
  step.panel = &panel;
  if (runs != nullptr) return find_runs(step);
  // A listed key lies at least as far from the block's first as its place says, so only the end is known from that.
  step.begin = problem.chosen ? 0 : std::max(panel.first_key[0] - block.first_key, 0) & -2;
  if (problem.chosen) step.masked_end = kMaxLength;
  step.end = std::min(panel.end_key[panel.rows - 1] - block.first_key, block.keys.count);
  if (blocks && step.begin < step.end) skip_hidden_keys(step);
  if (step.begin >= step.end) return 0;
  const bool full = lists_mask_tensor(problem) && step.masked_begin >= step.masked_end;
  if (problem.mask && !full) {
    const int64_t origin = (block.first_key + step.begin) * problem.mask.column_stride;
    step.mask = rows_of(problem.mask, origin, mask_offsets, mask_rows, step.end - step.begin);
  }
  if (problem.variant == nullptr || !problem.variant->mask) step.masked_end = step.masked_begin;
  return step.end - step.begin;
}

int QueryPanel::find_runs(Step& step) const {
  const int32_t begin = step.block->first_key, size = step.block->keys.count;
  int keys = 0;
  for (int vector = 0; vector * lanes < panel.rows; ++vector) {
    const std::vector<KeyRun>& all = runs[vector];
    if (all.empty() || all.front().first_key >= begin + size || last_key(all.back()) < begin) continue;
    const KeyRun* const first = std::to_address(std::ranges::lower_bound(all, begin, {}, last_key));
    const KeyRun* end = first;
    int count = 0;
    while (end != all.data() + all.size() && end->first_key < begin + size) count += end++->count;
    step.runs[vector] = {first, end};
    keys += std::min(count, size);
  }
  step.end = keys > 0 ? size : 0;
  return keys / kPanelVectors;
}

void QueryPanel::skip_hidden_keys(Step& step) const {
  const int64_t first_key = step.block->first_key;
  const Range keys = blocks.trim({first_key + step.begin, first_key + step.end}), masked = blocks.masked(keys);
  step.begin = static_cast<int>(keys.begin - first_key);
  step.end = static_cast<int>(keys.end - first_key);
  step.masked_begin = static_cast<int>(masked.begin);
  step.masked_end = static_cast<int>(masked.end);
}

}  // namespace foveal::cpu
