// The decode family: a forward kernel for tiles of few rows, whose warps divide the keys. It has two kinds of warp.
#pragma once

#include "backends/cuda/common/family.h"
#include "base/numbers.h"

namespace foveal::cuda::decode {

constexpr int kWarps = 4;

inline int padded(int64_t dim) { return round_up(static_cast<int>(dim), 64); }

/// What a kind of warp takes, and its part of the plan: tiles, threads, shared memory, splits and macros of its own.
struct WarpKind {
  Reason (*why_not)(const Request& request);
  Plan (*plan)(const Request& request);
};

/// For keys and values in 16 bits or fp8, and for int8 and int4 caches. The second takes q in any dtype and layout, if
/// it is to rotate q itself; see common/rotation.h.
extern const WarpKind kFloatWarp, kIntegerWarp;

/// Unless the pages are whole runs of keys.
Reason why_not_in_runs(const Request& request, int run);

/// Splits the keys among CTAs of one team. Under stream-K it then makes an SM's CTAs the teams of one, which are of so
/// many `lines`. The CTAs that take no keys thus leave whole SMs to a kernel beside this one.
void divide_among_teams(const Request& request, Plan& plan, int lines = 1);

/// The size of WarpResults in kernels/team.cuh.
size_t result_bytes(int rows, int64_t dim_v);

}  // namespace foveal::cuda::decode
