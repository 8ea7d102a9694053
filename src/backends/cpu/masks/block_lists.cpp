// Deciding which sequences and heads share a list, and making the lists.
#include "backends/cpu/masks/block_lists.h"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>

#include "backends/cpu/masks/chosen_faults.h"
#include "backends/cpu/masks/classify.h"
#include "backends/cpu/masks/key_lists.h"
#include "backends/cpu/masks/mask_tensor.h"

namespace foveal::cpu {
namespace {

/// The inputs on which the lists or the faults depend. A mask tensor has a say in the faults.
uint8_t inputs_of(const AttentionProblem& problem) {
  const variant::Variant& functions = functions_of(problem);
  uint8_t inputs = functions.mask.inputs() | functions.fault.inputs();
  if (!functions.fault && !lists_mask_tensor(problem)) return inputs;
  if (problem.mask.batch_stride != 0) inputs |= variant::kOnBatch;
  if (problem.mask.head_stride != 0) inputs |= variant::kOnHead;
  return inputs;
}

}  // namespace

const variant::Variant& functions_of(const AttentionProblem& problem) {
  // Never destroyed, since other threads may still make calls while the process exits.
  static const auto* const none = new variant::Variant;
  return problem.variant != nullptr ? *problem.variant : *none;
}

bool lists_differ_by_head(const AttentionProblem& problem) { return (inputs_of(problem) & variant::kOnHead) != 0; }

BlockLists::BlockLists(const AttentionProblem& problem, const Isa& isa, int threads) {
  if (problem.chosen) {
    check_chosen_faults(problem, *isa.kernels, threads);
    return;
  }
  if (!functions_of(problem).bounds && !lists_mask_tensor(problem)) return;
  const bool by_batch = (inputs_of(problem) & variant::kOnBatch) != 0, by_head = lists_differ_by_head(problem);
  const int64_t group = by_head ? problem.heads / problem.kv_heads : 1;
  lists_per_sequence_ = by_head ? problem.kv_heads : 1;

  std::vector<BlockRow> rows;
  std::vector<ListScope> scopes;
  std::map<std::array<int64_t, 5>, size_t> known;
  for (int64_t index = 0; index < problem.batch; ++index) {
    const Sequence sequence = sequence_at(problem, index);
    const auto [found, is_new] = known.try_emplace(
        {by_batch ? index : 0, sequence.queries, sequence.key_start, sequence.key_end, sequence.offset}, lists_.size());
    first_lists_.push_back(found->second);
    for (int64_t kv_head = 0; is_new && kv_head < static_cast<int64_t>(lists_per_sequence_); ++kv_head) {
      scopes.push_back({sequence, {kv_head * group, (kv_head + 1) * group}});
      for (int64_t query = 0; query < sequence.queries; query += kBlockSide) {
        rows.push_back({.sequence = sequence,
                        .heads = scopes.back().heads,
                        .queries = {query, std::min(query + kBlockSide, sequence.queries)},
                        .list = lists_.size()});
      }
      lists_.emplace_back();
    }
  }

  if (!rows.empty()) classify(problem, *isa.kernels, threads, rows);
  for (BlockRow& row : rows) {
    if (row.fault) throw std::out_of_range(variant::describe_fault(row.fault->query, row.fault->key));
    lists_[row.list].push_back(std::move(row.runs));
  }
  if (functions_of(problem).mask || lists_mask_tensor(problem)) {
    key_lists_ = list_keys(problem, isa, threads, scopes, lists_, lists_per_sequence_);
  } else {
    first_lists_.clear();
  }
}

SequenceLists BlockLists::of(int64_t sequence) const {
  if (sequence >= std::ssize(first_lists_)) return {};
  const size_t first = first_lists_[sequence];
  return {.blocks = std::span(lists_).subspan(first, lists_per_sequence_),
          .keys = std::span(key_lists_).subspan(first, key_lists_[first].rows.empty() ? 0 : lists_per_sequence_)};
}

}  // namespace foveal::cpu
