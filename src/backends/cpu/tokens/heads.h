// A few heads of one token as floats, for RMSNorm and the rotary embedding.
#pragma once

#include <array>
#include <vector>

#include "backends/cpu/kernels/interface.h"
#include "backends/cpu/threads/scratch.h"
#include "problem/token_problem.h"

namespace foveal::cpu {

/// Neighbouring heads of one token.
struct HeadRun {
  static constexpr int kMaxHeads = 8;
  using Offsets = std::array<int64_t, kMaxHeads>;

  Rows first;
  int64_t stride;
  int count;

  Rows head(int index) const;
  /// All the heads. They point to `offsets`.
  Rows rows(Offsets& offsets) const;
  /// As many contiguous heads of this size, in a buffer.
  HeadRun moved_to(void* buffer, DType dtype, int64_t head_stride) const;
  /// Prefetches the heads that lie `distance` elements further on.
  void prefetch(int64_t distance) const;
};

/// One thread's scratch for heads as padded rows, and the operations on them. Reading fills the padding with zeros.
class HeadBuffers {
 public:
  HeadBuffers(const TokenProblem& problem, const Kernels& kernels);

  /// One of three buffers, each large enough for any run of heads.
  float* buffer(int index) const { return buffers_[index]; }
  /// The stream's norm weight plus weight_offset, if it has one.
  const float* weight(size_t stream) const { return weights_[stream]; }

  /// Moves on to a token, and reads its cos and sin.
  void start_token(int64_t token);
  /// As many of that token's heads as a run holds, from `first` on, in a view with the problem's leading axes.
  HeadRun run(const TensorView& view, int64_t first) const;

  /// The elements from one token to the next, in most cases.
  static int64_t token_stride(const TensorView& view) { return view.strides[view.rank - 3]; }

  void read(const Rows& head, float* row) const { kernels_.read_rows(head, row); }
  FloatRows read(const HeadRun& run, float* rows) const;
  void write(const float* rows, const HeadRun& run) const;

  void normalize(const FloatRows& rows, size_t stream) const {
    kernels_.normalize_rows(rows, weight(stream), problem_.eps);
  }
  void rotate(const FloatRows& rows, const HeadStream& stream) const;

 private:
  void allocate(Arena& arena);

  const TokenProblem& problem_;
  const Kernels& kernels_;
  int64_t token_ = 0;
  float *cos_ = nullptr, *sin_ = nullptr;
  std::array<float*, 3> buffers_{};
  std::vector<float*> weights_;
  Scratch scratch_;
};

/// The last axis of a view, from element `offset` on.
Rows row_at(const TensorView& view, int64_t offset);

/// The elements that each token has in all streams.
int64_t elements_per_token(const TokenProblem& problem);

}  // namespace foveal::cpu
