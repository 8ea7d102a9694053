// The operations on each token's heads: RMSNorm, the rotary embedding, and the write to a paged KV cache.
#include <string>

#include "backends/cpu/backend.h"
#include "backends/cpu/isa/isa.h"
#include "backends/cpu/threads/parallel.h"
#include "backends/cpu/tokens/cache_writer.h"
#include "backends/cpu/tokens/heads.h"
#include "base/log.h"

namespace foveal::cpu {
namespace {

class TokenWorker {
 public:
  TokenWorker(const TokenProblem& problem, const Kernels& kernels)
      : problem_(problem),
        heads_(problem, kernels),
        cache_(heads_, kernels, rows_, heads_.buffer(2)),
        copies_(problem) {}

  void drain(TaskQueue& queue) {
    queue.drain([&](int64_t token) { run(token); });
    copies_.flush();
  }

 private:
  void run(int64_t token) {
    const auto& slots = problem_.slots;
    const int64_t slot = slots && token < slots->shape[0] ? index_at(*slots, token * slots->strides[0]) : -1;
    heads_.start_token(token);
    for (size_t index = 0; index < problem_.streams.size(); ++index) {
      const HeadStream& stream = problem_.streams[index];
      for (int64_t first = 0; first < stream.heads(); first += HeadRun::kMaxHeads) {
        HeadRun source = heads_.run(stream.from, first);
        source.prefetch(HeadBuffers::token_stride(stream.from));
        if (stream.to) {
          rewrite(index, source, heads_.run(*stream.to, first));
        } else if (stream.cache && slot >= 0 && !SlotRun::takes(stream)) {
          if (stream.rotates)
            source = rewrite(index, source, source.moved_to(rounded_, source.first.dtype, stream.dim()));
          cache_.store(source, *stream.cache, slot, first);
        }
      }
    }
    if (slot >= 0) copies_.add(token, slot);
  }

  HeadRun rewrite(size_t index, const HeadRun& from, const HeadRun& to) {
    const HeadStream& stream = problem_.streams[index];
    const FloatRows rows = heads_.read(from, rows_);
    if (stream.weight) heads_.normalize(rows, index);
    heads_.rotate(rows, stream);
    if (stream.to) to.prefetch(HeadBuffers::token_stride(*stream.to));
    heads_.write(rows.first, to);
    return to;
  }

  const TokenProblem& problem_;
  HeadBuffers heads_;
  float *rows_ = heads_.buffer(0), *rounded_ = heads_.buffer(1);
  CacheWriter cache_;
  SlotRun copies_;
};

}  // namespace

void rewrite_tokens(const TokenProblem& problem) {
  const Isa& isa = chosen_isa();
  note_kernel(std::string("cpu ").append(isa.name).append(" tokens"));
  in_parallel(light_tasks(problem.tokens(), elements_per_token(problem)),
              [&](TaskQueue& queue) { TokenWorker(problem, *isa.kernels).drain(queue); });
}

}  // namespace foveal::cpu
