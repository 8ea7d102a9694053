// Storing heads in a paged KV cache, of any layout and format.
#pragma once

#include "backends/cpu/tokens/heads.h"

namespace foveal::cpu {

class CacheWriter {
 public:
  /// `floats` and `codes` are two of the buffers of `heads`.
  CacheWriter(const HeadBuffers& heads, const Kernels& kernels, float* floats, float* codes)
      : heads_(heads), kernels_(kernels), floats_(floats), codes_(reinterpret_cast<uint8_t*>(codes)) {}

  /// The run becomes the slot's heads from `first` on.
  void store(const HeadRun& run, const PagedCache& cache, int64_t slot, int64_t first) const;

 private:
  HeadRun as_fp8(const HeadRun& run, const PagedCache& cache, int64_t first) const;

  const HeadBuffers& heads_;
  const Kernels& kernels_;
  float* floats_;
  uint8_t* codes_;
};

/// Tokens on their way to consecutive slots of a page. Copied together, they fill whole cache lines of the split
/// layout.
class SlotRun {
 public:
  explicit SlotRun(const TokenProblem& problem) : problem_(problem) {}

  /// Whether the stream's heads go as they are into a cache in which neighbouring slots interleave.
  static bool takes(const HeadStream& stream);

  /// The token is copied by the next flush, for all such streams.
  void add(int64_t token, int64_t slot);
  void flush();

 private:
  static constexpr int kMaxTokens = 16;

  bool starts_page(int64_t slot) const;
  void prefetch_share(int64_t slot) const;

  const TokenProblem& problem_;
  std::array<int64_t, kMaxTokens> tokens_{};
  int64_t first_slot_ = 0;
  int count_ = 0;
};

}  // namespace foveal::cpu
