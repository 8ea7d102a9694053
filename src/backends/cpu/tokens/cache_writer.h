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

}  // namespace foveal::cpu
