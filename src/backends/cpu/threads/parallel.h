// A parallel for with dynamic scheduling. A task is one index of it: a work tile, a token, or a page to copy.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

namespace foveal::cpu {

/// How many tasks a thread takes at a time: a fraction of those that are left, within bounds.
struct Grain {
  int64_t least = 1, most = least;
  double fraction = 0;

  int64_t when_left(int64_t tasks) const {
    return std::clamp(static_cast<int64_t>(static_cast<double>(tasks) * fraction), least, most);
  }
};

struct Tasks {
  int64_t count;
  int threads;
  Grain grain;
};

/// Chooses the threads and the grain for memory-bound tasks that each move this many elements.
Tasks light_tasks(int64_t count, int64_t elements);

/// One thread's view of the tasks, which are handed out in order and each once.
class TaskQueue {
 public:
  /// `taken` is shared by all the threads.
  TaskQueue(std::atomic<int64_t>& taken, const Tasks& tasks) : taken_(taken), tasks_(tasks) {}

  template <class Function>
  void drain(const Function& function) {
    while (next_ < end_ || take()) function(next_++);
  }

  /// Reserves the task that this thread will run next. There is none if reserving one could leave another thread idle.
  std::optional<int64_t> peek() {
    const auto plenty = [&] { return tasks_.count - taken_.load(std::memory_order_relaxed) >= tasks_.threads; };
    return next_ < end_ || (plenty() && take()) ? std::optional(next_) : std::nullopt;
  }

 private:
  bool take() {
    const int64_t grain = tasks_.grain.when_left(tasks_.count - taken_.load(std::memory_order_relaxed));
    next_ = taken_.fetch_add(grain, std::memory_order_relaxed);
    end_ = std::min(next_ + grain, tasks_.count);
    return next_ < end_;
  }

  std::atomic<int64_t>& taken_;
  Tasks tasks_;
  int64_t next_ = 0, end_ = 0;
};

void run_workers(const Tasks& tasks, void (*worker)(const void*, TaskQueue&), const void* context);

/// Calls worker(queue) on up to `tasks.threads` threads, each in the kernels' floating-point mode. If any of them
/// throws, one of the exceptions is thrown from here once all have stopped.
template <class Worker>
void in_parallel(const Tasks& tasks, const Worker& worker) {
  run_workers(
      tasks, [](const void* context, TaskQueue& queue) { (*static_cast<const Worker*>(context))(queue); }, &worker);
}

}  // namespace foveal::cpu
