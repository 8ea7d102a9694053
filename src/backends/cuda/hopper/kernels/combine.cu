// Combines the splits of the Hopper attention kernel. Each of its tiles is a consumer group's rows.
//
// Macros: those of the attention kernel
#include "backends/cuda/hopper/kernels/optimistic_softmax.cuh"

constexpr int BLOCK_M = 64, WARPS = 4;

#include "backends/cuda/common/kernels/split_kv/combine.cuh"
