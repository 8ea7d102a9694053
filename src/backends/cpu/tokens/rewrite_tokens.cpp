// The operations on each token's heads: RMSNorm, the rotary embedding, and the write to a paged KV cache.
#include <algorithm>
#include <cstring>
#include <string>

#include "backends/cpu/backend.h"
#include "backends/cpu/isa/isa.h"
#include "backends/cpu/threads/parallel.h"
#include "backends/cpu/tokens/heads.h"
#include "backends/cpu/tokens/integer_rows.h"
#include "base/log.h"
#include "base/numbers.h"
#include "problem/fp8.h"

namespace foveal::cpu {
namespace {

template <class Element>
void copy_strided(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t count) {
  constexpr int64_t kSize = sizeof(Element);
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
}

/// Copies a head's bits into the groups of a cache, from element `offset` on.
void copy_to_cache(const Rows& head, const TensorView& cache, int64_t offset) {
  constexpr int64_t kUsualGroup = 16;  // bytes, in the split layout. A known size spares each group a call.
  const int64_t size = size_of(cache.dtype), count = cache.shape[4], stride = cache.strides[4];
  const auto copy = size == 1 ? copy_strided<uint8_t> : size == 2 ? copy_strided<uint16_t> : copy_strided<uint32_t>;
  for (int64_t group = 0; group < cache.shape[3]; ++group) {
    const char* from = static_cast<const char*>(head.base) + group * count * head.column_stride * size;
    char* to = static_cast<char*>(cache.data) + (offset + group * cache.strides[3]) * size;
    if (head.column_stride != 1 || stride != 1) {
      copy(from, head.column_stride, to, stride, count);
    } else if (count * size == kUsualGroup) {
      std::memcpy(to, from, kUsualGroup);
    } else {
      std::memcpy(to, from, count * size);
    }
  }
}

class TokenWorker {
 public:
  TokenWorker(const TokenProblem& problem, const Kernels& kernels) : problem_(problem), heads_(problem, kernels) {}

  void run(int64_t token) {
    const auto& slots = problem_.slots;
    const int64_t slot = slots && token < slots->shape[0] ? index_at(*slots, token * slots->strides[0]) : -1;
    heads_.start_token(token);
    for (size_t index = 0; index < problem_.streams.size(); ++index) {
      const HeadStream& stream = problem_.streams[index];
      for (int64_t first = 0; first < stream.heads(); first += HeadRun::kMaxHeads) {
        HeadRun source = heads_.run(stream.from, first);
        if (stream.to) {
          rewrite(index, source, heads_.run(*stream.to, first));
        } else if (stream.cache && slot >= 0) {
          if (stream.rotates)
            source = rewrite(index, source, {moved_to(rounded_, source.first), stream.dim(), source.count});
          store(source, *stream.cache, slot, first);
        }
      }
    }
  }

 private:
  /// A contiguous head of the same size and dtype, in a buffer.
  static Rows moved_to(float* buffer, Rows head) {
    head.base = buffer;
    head.column_stride = 1;
    return head;
  }

  HeadRun rewrite(size_t index, const HeadRun& from, const HeadRun& to) {
    const HeadStream& stream = problem_.streams[index];
    const FloatRows rows = heads_.read(from, rows_);
    from.prefetch_next();
    if (stream.weight) heads_.normalize(rows, index);
    heads_.rotate(rows, stream);
    to.prefetch_next();
    heads_.write(rows.first, to);
    return to;
  }

  template <int kMantissa>
  Rows encode(const Rows& head, float scale) {
    heads_.read(head, rows_);
    std::transform(rows_, rows_ + head.columns, reinterpret_cast<uint8_t*>(codes_),
                   [scale](float x) { return static_cast<uint8_t>(gpu::encode_fp8<kMantissa>(x / scale)); });
    return moved_to(codes_, head);
  }

  float scale_of(const PagedCache& cache, int64_t head) const {
    std::array<float, kMaxLanes> scale = {cache.scale};
    if (cache.scales) {
      Rows number = row_at(*cache.scales, head * cache.scales->strides[0]);
      number.columns = 1;
      heads_.read(number, scale.data());
    }
    return scale[0];
  }

  void store(const HeadRun& run, const PagedCache& cache, int64_t slot, int64_t first) {
    const TensorView& view = cache.view;
    const int64_t start = slot / cache.page() * view.strides[0] + slot % cache.page() * view.strides[1];
    for (int index = 0; index < run.count; ++index) {
      Rows source = run.head(index);
      const int64_t offset = start + (first + index) * view.strides[2];
      if (is_integer(cache.format)) {
        heads_.read(source, rows_);
        encode_row(cache.format, rows_, source.columns, static_cast<uint8_t*>(view.data) + offset);
        continue;
      }
      if (cache.format == Format::fp8_e4m3) source = encode<3>(source, scale_of(cache, first + index));
      if (cache.format == Format::fp8_e5m2) source = encode<2>(source, scale_of(cache, first + index));
      copy_to_cache(source, view, offset);
    }
  }

  const TokenProblem& problem_;
  HeadBuffers heads_;
  float *rows_ = heads_.buffer(0), *rounded_ = heads_.buffer(1), *codes_ = heads_.buffer(2);
};

}  // namespace

void rewrite_tokens(const TokenProblem& problem) {
  const Isa& isa = chosen_isa();
  note_kernel(std::string("cpu ").append(isa.name).append(" tokens"));
  in_parallel(light_tasks(problem.tokens(), elements_per_token(problem)), [&](TaskQueue& queue) {
    TokenWorker worker(problem, *isa.kernels);
    queue.drain([&](int64_t token) { worker.run(token); });
  });
}

}  // namespace foveal::cpu
