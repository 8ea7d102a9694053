// What the host passes to the backward pass over chosen keys. Both sides compile this file.
#pragma once

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/chosen/params.h"

namespace foveal::cuda::abi {

constexpr int kScatterWarps = 8;
constexpr int kSumColumns = 32;  // Heads are rounded up to a multiple of this.

// dK and dV as float32 sums; see key_sums.cuh.
struct KeySums {
  float* rows;  // by batch row, key and KV head: dK's columns, and then dV's
  u32* marks;   // by batch row, head of the lists and key: whether any list has it. Only those rows are in use.
  u32 heads, columns, columns_v;
};

struct ScatterParams {
  PassParams pass;  // over queries, whose tiles pack the heads of a group
  KeyLists lists;
  KeySums sums;
  u32* progress;  // if deterministic; see turns.cuh
  Array grad_mask;
};

constexpr int kKeySumThreads = 256;

struct KeySumParams {
  AttentionParams view;
  KeyLists lists;
  KeySums sums;
  Array grad_k, grad_v;
  u64 all_rows;
};

}  // namespace foveal::cuda::abi
