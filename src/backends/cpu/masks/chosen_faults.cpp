// Each query's list is visited, since bounds over blocks would take time for all the keys.
#include "backends/cpu/masks/chosen_faults.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/cpu/functions/compile.h"
#include "backends/cpu/masks/block_lists.h"
#include "backends/cpu/masks/chosen_list.h"
#include "backends/cpu/masks/mask_tensor.h"
#include "backends/cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

/// Some queries of one sequence, and the first fault among them.
struct Task {
  Sequence sequence;
  Range queries;
  std::optional<std::string> fault;
};

class FaultFinder {
 public:
  FaultFinder(const AttentionProblem& problem, const Kernels& kernels, const CompiledFunction& fault)
      : problem_(problem), kernels_(kernels), list_(problem), scratch_([&](Arena& arena) {
          fault_ = fault.evaluator(arena);
          list_.allocate(arena, 1);
        }) {}

  void search(Task& task) {
    const int64_t group = problem_.heads / problem_.kv_heads;
    const int64_t step = lists_differ_by_head(problem_)      ? 1
                         : problem_.chosen->differ_by_head() ? group
                                                             : problem_.heads;
    for (int64_t query = task.queries.begin; query < task.queries.end; ++query) {
      for (int64_t head = 0; head < problem_.heads; head += step) {
        list_.make(task.sequence, head / group, {query, query + 1}, {0, problem_.seq_k});
        if (const auto key = first_fault(task.sequence.batch, head, query)) {
          task.fault = variant::describe_fault(query, *key);
          return;
        }
      }
    }
  }

 private:
  std::optional<int64_t> first_fault(int64_t batch, int64_t head, int64_t query) {
    const int64_t lanes = kernels_.lanes;
    for (int64_t place = 0; place < list_.size(); place += kRegisterVectors * lanes) {
      const int32_t* const keys = list_.from(place).keys;
      const int64_t count = std::min(list_.size() - place, kRegisterVectors * lanes);
      uint16_t faults[kRegisterVectors];
      fault_.pairs = {};  // It would take this list for another that begins alike.
      kernels_.functions.test(
          fault_,
          {.origin = {static_cast<int32_t>(batch), static_cast<int32_t>(head), static_cast<int32_t>(query), 0},
           .vectors = static_cast<int>(ceil_div(count, lanes)),
           .first_key = keys[0],
           .keys = keys,
           .key_count = static_cast<int>(count)},
          faults);
      for (int64_t first = 0; first < count; first += lanes) {
        const uint32_t bits = faults[first / lanes];
        for (int64_t i = first; bits != 0 && i < std::min(count, first + lanes); ++i) {
          if ((bits >> (i - first) & 1) != 0 && !MaskTensor{problem_.mask, kernels_, batch, head}.hides(query, keys[i]))
            return keys[i];
        }
      }
    }
    return std::nullopt;
  }

  const AttentionProblem& problem_;
  const Kernels& kernels_;
  Evaluator fault_{};
  ChosenList list_;
  Scratch scratch_;
};

}  // namespace

void check_chosen_faults(const AttentionProblem& problem, const Kernels& kernels, int threads) {
  const variant::Variant& functions = functions_of(problem);
  if (!functions.fault) return;
  constexpr int64_t kTaskQueries = 64;
  std::vector<Task> tasks;
  for (int64_t index = 0; index < problem.batch; ++index) {
    const Sequence sequence = sequence_at(problem, index);
    for (int64_t query = 0; query < sequence.queries; query += kTaskQueries) {
      tasks.push_back({sequence, {query, std::min(query + kTaskQueries, sequence.queries)}});
    }
  }
  if (tasks.empty()) return;
  const CompiledFunction fault(functions, functions.fault, {kernels.lanes, 1, false});
  in_parallel({std::ssize(tasks), threads}, [&](TaskQueue& queue) {
    FaultFinder finder(problem, kernels, fault);
    queue.drain([&](int64_t index) { finder.search(tasks[index]); });
  });
  for (const Task& task : tasks) {
    if (task.fault) throw std::out_of_range(*task.fault);
  }
}

}  // namespace foveal::cpu
