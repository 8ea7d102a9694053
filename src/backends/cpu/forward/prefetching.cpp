// Listing the prefill families' prefetches. What is pushed last is prefetched first.
#include "backends/cpu/forward/prefetching.h"

#include <algorithm>
#include <utility>

namespace foveal::cpu {
namespace {

/// These queries are needed before a work tile's own steps could prefetch them.
constexpr int kEarlyRows = kMaxPanelRows;

/// `rows` count from the work tile's first, as do `offsets`.
void push_rows(Mainloop& loop, const WorkTile& work, Range rows, const Strided& tensor, int64_t columns,
               int64_t* offsets) {
  if (rows.empty()) return;
  const QueryRows some =
      work.plan->rows_at(loop.problem, work.kv_head, work.first_row + rows.begin, static_cast<int>(rows.size()));
  loop.prefetch.push(some.in(tensor, columns, offsets + rows.begin));
}

void push_output(Mainloop& loop, Range rows) {
  if (loop.work.plan->writes_output())
    push_rows(loop, loop.work, rows, loop.problem.out, loop.problem.dim_v, loop.out_offsets);
}

}  // namespace

void prefetch_block(Mainloop& loop, const KvBlock& block) {
  const KvBlock footprint = loop.blocks.footprint(block);
  if (!loop.blocks.values_in_keys()) loop.prefetch.push(footprint.values);
  loop.prefetch.push(footprint.keys);
}

void prefetch_next_work(Mainloop& loop) {
  if (std::exchange(loop.prefetched_next_work, true)) return;
  const AttentionProblem& problem = loop.problem;
  if (const auto index = loop.queue.peek()) {
    const WorkTile next = loop.plan.work_tile(*index);
    if (!problem.chosen) prefetch_block(loop, loop.blocks.at(*next.plan, next.kv_head, next.first_key, next.end_key));
    const int rows = next.plan->family_plan.streams_panels ? std::min(next.rows, kEarlyRows) : next.rows;
    push_rows(loop, next, {0, rows}, problem.q, problem.dim, loop.next_query_offsets);
  }
  if (loop.stream == nullptr) push_output(loop, {0, loop.work.rows});
}

void prefetch_panels(Mainloop& loop, bool first_block, Range ending) {
  if (!first_block) return push_output(loop, ending);
  const WorkTile& work = loop.work;
  for (int64_t end = round_up<int64_t>(work.rows, kEarlyRows); end > 0; end -= kEarlyRows) {
    push_rows(loop, work, {end, std::min<int64_t>(end + kEarlyRows, work.rows)}, loop.problem.q, loop.problem.dim,
              loop.query_offsets);
    push_output(loop, ending.within({end - kEarlyRows, end}));
  }
}

}  // namespace foveal::cpu
