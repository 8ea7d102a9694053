// The thread count, and running workers on a team of threads.
#include "backends/cpu/threads/parallel.h"

#include <exception>

#include "backends/cpu/backend.h"
#include "backends/cpu/threads/float_mode.h"
#include "backends/cpu/threads/team.h"
#include "base/numbers.h"

namespace foveal::cpu {
namespace {

std::atomic<int> chosen_threads = 0;

struct Job {
  Tasks tasks;
  void (*worker)(const void*, TaskQueue&);
  const void* context;
  std::atomic<int64_t> taken = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
};

void work(void* argument) noexcept {
  Job& job = *static_cast<Job*>(argument);
  if (job.taken >= job.tasks.count) return;
  TaskQueue queue(job.taken, job.tasks);
  const FloatMode mode;
  try {
    job.worker(job.context, queue);
  } catch (...) {
    if (!job.failed.exchange(true)) job.error = std::current_exception();
  }
}

}  // namespace

void set_num_threads(int count) { chosen_threads = count; }

int num_threads() {
  if (!can_run_team()) return 1;
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : default_team_size();
}

Tasks light_tasks(int64_t count, int64_t elements) {
  constexpr int64_t kMinParallelElements = 16384, kMinGrainElements = 4096, kMaxGrainElements = 131072,
                    kGrainsPerThread = 8;
  const int threads = count < ceil_div(kMinParallelElements, elements) ? 1 : num_threads();
  // Large grains let the hardware prefetch, and keep threads from writing to the same page of a KV cache.
  const int64_t grain = std::clamp(count / (threads * kGrainsPerThread), ceil_div(kMinGrainElements, elements),
                                   ceil_div(kMaxGrainElements, elements));
  return {.count = count, .threads = threads, .grain = {grain}};
}

void run_workers(const Tasks& tasks, void (*worker)(const void*, TaskQueue&), const void* context) {
  Job job{tasks, worker, context};
  if (tasks.threads > 1 && tasks.count > 1) {
    // The team is whole even for few tasks: libgomp ends the threads that a smaller one leaves out.
    run_team(tasks.threads, work, &job);
  } else {
    work(&job);
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace foveal::cpu
