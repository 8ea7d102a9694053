#include "problem/sequence.h"

#include <stdexcept>

#include "base/text.h"

namespace foveal {
namespace {

/// The first page of these keys whose block is out of range.
std::optional<int64_t> bad_page(const Paging& paging, int64_t batch, int64_t first_key, int64_t end_key) {
  for (int64_t page = first_key / paging.page; first_key < end_key && page * paging.page < end_key; ++page) {
    if (const int64_t block = paging.block(batch, page); block < 0 || block >= paging.blocks) return page;
  }
  return std::nullopt;
}

template <class Visit>
void for_each_list(const AttentionProblem& problem, const ChosenKeys& chosen, const Sequence& sequence,
                   const Visit& visit) {
  const int64_t heads = chosen.differ_by_head() ? problem.kv_heads : 1;
  for (int64_t query = 0; chosen.count > 0 && query < sequence.queries; ++query) {
    for (int64_t head = 0; head < heads; ++head)
      visit(query, chosen.list(sequence.batch, sequence.first_q + query, head));
  }
}

int64_t greatest(const Indices& list, int64_t count) {
  const auto of = [&]<class Entry>(const Entry* entries) {
    Entry most = -1;
    for (int64_t i = 0; i < count; ++i) most = std::max(most, entries[i * list.stride]);
    return int64_t{most};
  };
  return list.wide ? of(static_cast<const int64_t*>(list.data)) : of(static_cast<const int32_t*>(list.data));
}

struct IndexCheck {
  std::string_view operation;

  void within(std::string_view name, const Indices& indices, int64_t count, int64_t least, int64_t most) const {
    if (indices.stride == 0) count = std::min<int64_t>(count, 1);
    for (int64_t i = 0; indices && i < count; ++i) {
      if (indices[i] < least || indices[i] > most) {
        throw std::out_of_range(concat(operation, ": ", name, " must lie from ", least, " to ", most, ", but ", name,
                                       "[", i, "] is ", indices[i]));
      }
    }
  }

  void boundaries(std::string_view name, const Indices& indices, int64_t sequences, int64_t tokens) const {
    within(name, indices, sequences + 1, 0, tokens);
    for (int64_t i = 0; i < sequences; ++i) {
      if (indices[i + 1] < indices[i]) {
        throw std::out_of_range(concat(operation, ": ", name, " must not fall, but ", name, "[", i, "] is ", indices[i],
                                       " and ", name, "[", i + 1, "] is ", indices[i + 1]));
      }
    }
  }

  void blocks(const AttentionProblem& problem, const Paging& paging) const {
    for (int64_t batch = 0; batch < problem.batch; ++batch) {
      const Sequence sequence = sequence_at(problem, batch);
      const int64_t first = sequence.first_key(problem, 0), end = sequence.end_key(problem, sequence.queries - 1);
      if (sequence.queries == 0) continue;
      if (!problem.chosen) {
        pages(paging, batch, first, end);
        continue;
      }
      // Only the pages of chosen keys count. Where the whole row is the shorter to read, it usually settles the matter.
      const ChosenKeys& chosen = *problem.chosen;
      if ((end - first) / paging.page < sequence.queries * chosen.count && !bad_page(paging, batch, first, end))
        continue;
      for_each_list(problem, chosen, sequence, [&](int64_t query, const Indices& list) {
        for (int64_t i = 0; i < chosen.count; ++i) {
          if (list[i] < 0) continue;
          pages(paging, batch, std::max(list[i] * chosen.block, sequence.first_key(problem, query)),
                std::min((list[i] + 1) * chosen.block, sequence.end_key(problem, query)));
        }
      });
    }
  }

  void pages(const Paging& paging, int64_t batch, int64_t first_key, int64_t end_key) const {
    if (const auto page = bad_page(paging, batch, first_key, end_key)) {
      throw std::out_of_range(concat(operation, ": block_table must lie from 0 to below the caches' ", paging.blocks,
                                     " blocks, but block_table[", batch, ", ", *page, "] is ",
                                     paging.block(batch, *page)));
    }
  }

  void chosen_keys(const AttentionProblem& problem, const ChosenKeys& chosen) const {
    for (int64_t batch = 0; batch < problem.batch; ++batch) {
      const Sequence sequence = sequence_at(problem, batch);
      const int64_t keys = problem.key_end ? problem.seq_k : sequence.key_end;
      const int64_t limit = (keys + chosen.block - 1) / chosen.block;
      for_each_list(problem, chosen, sequence, [&](int64_t query, const Indices& list) {
        if (const int64_t entry = greatest(list, chosen.count); entry >= limit) {
          throw std::out_of_range(concat(operation, ": indices must lie below ", limit, ", since sequence ", batch,
                                         " has ", keys, " keys and index_block is ", chosen.block, ", but its query ",
                                         query, " has ", entry));
        }
      });
    }
  }
};

}  // namespace

void check_indices(std::string_view operation, const AttentionProblem& problem) {
  const IndexCheck check{operation};
  if (problem.packed()) {
    check.boundaries("cu_seqlens_q", problem.cu_seqlens_q, problem.batch, problem.seq_q);
    if (problem.cu_seqlens_k) check.boundaries("cu_seqlens_k", problem.cu_seqlens_k, problem.batch, problem.seq_k);
  }
  check.within("key_start", problem.key_start, problem.batch, 0, problem.seq_k);
  check.within("key_end", problem.key_end, problem.batch, 0, problem.seq_k);
  check.within("q_offset", problem.q_offsets, problem.batch, -kMaxLength, kMaxLength);
  const auto& paging = problem.paging;
  if (paging) check.within("seq_lens", paging->seq_lens, problem.batch, 0, problem.seq_k);
  if (problem.heads == 0) return;
  if (problem.chosen) check.chosen_keys(problem, *problem.chosen);
  if (paging) check.blocks(problem, *paging);
}

Sequence sequence_at(const AttentionProblem& problem, int64_t index) {
  Sequence sequence{};
  int64_t keys = problem.seq_k;
  if (!problem.packed()) {
    sequence.queries = problem.seq_q;
  } else if (index < problem.batch) {
    sequence.first_q = problem.cu_seqlens_q[index];
    sequence.queries = problem.cu_seqlens_q[index + 1] - sequence.first_q;
  } else {
    const bool before = index == problem.batch;
    sequence.first_q = before ? 0 : problem.cu_seqlens_q[problem.batch];
    sequence.queries = (before ? problem.cu_seqlens_q[0] : problem.seq_q) - sequence.first_q;
    return sequence;
  }
  if (problem.paging) {
    keys = problem.paging->seq_lens[index];
  } else if (problem.packed()) {
    sequence.first_k = problem.cu_seqlens_k[index];
    keys = problem.cu_seqlens_k[index + 1] - sequence.first_k;
  }
  sequence.batch = index;
  sequence.key_start = problem.key_start ? problem.key_start[index] : 0;
  sequence.key_end = problem.key_end ? problem.key_end[index] : keys;
  sequence.offset = problem.q_offsets ? problem.q_offsets[index] : problem.q_offset.value_or(keys - sequence.queries);
  return sequence;
}

}  // namespace foveal
