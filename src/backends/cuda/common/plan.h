// What a family decides for a problem, and the helpers that its plan uses. These are pure functions, and need no GPU.
#pragma once

#include "problem/problem.h"
#include "problem/tiling.h"
#include "runtime/device.h"

namespace foveal::cuda {

/// The rows of a warpgroup's products.
constexpr int kGroupRows = 64;
/// With no more queries than this, attention is bound by reading the keys.
constexpr int64_t kFewQueries = kGroupRows;

/// Up to so many keys, a backward pass is bound by memory.
constexpr int64_t kShortKeys = 128;
/// Up to so many columns of k and v together, short sequences are fastest in small CTAs.
constexpr int64_t kNarrowColumns = 192;
/// What a thread can have, rounded up.
constexpr int kMostRegisters = 256;

/// What the driver keeps of each CTA's shared memory.
constexpr size_t kReservedShared = 1024;

struct Family;

struct Plan {
  const Family* family = nullptr;  ///< Set after the family has made the plan
  const runtime::Source* source = nullptr;
  runtime::Defines defines;
  int tile_rows = 0, tile_keys = 0;
  int threads = 0;
  size_t shared_bytes = 0;
  int resident = 1;         ///< CTAs on an SM at once
  bool block_mask = false;  ///< Whether one is built for the kernel

  int64_t pack = 1;                  ///< Query heads that share a tile; see AttentionParams
  int64_t chunks = 1;                ///< CTAs that divide a tile's result columns
  int chunk_columns = 0;             ///< The columns of each, in the forward pass
  int64_t splits = 1;                ///< Split-KV: CTAs that divide a tile's keys
  bool combines_in_cluster = false;  ///< Those CTAs make a cluster, and need no second launch
  int stream_k_ctas = 0;             ///< If not 0, the CTAs that divide a head's keys under stream-K
  int lines = 1, teams = 1;          ///< Of a CTA, which has so many teams for each; see kernels/split_kv/stream_k.cuh

  /// For a paged prefill: with so many rows of queries for a key head, they lose more by reading a key in place than
  /// gathering it takes. 0 if the kernel reads this cache at its full speed. See gather.h.
  int rows_to_gather = 256;
};

/// Whether a call has so few queries that it is bound by reading the keys.
bool is_decoding(const AttentionProblem& problem);

/// Whether a call is large enough that work on each score outweighs another launch.
bool has_many_scores(const AttentionProblem& problem);

/// Whether to round float32 inputs to float16 first, and plan for those.
bool should_round_to_half(const AttentionProblem& problem);

/// Whether a call has sequences and key heads enough to fill the GPU several times, however short they are.
inline bool has_many_tiles(const AttentionProblem& problem, const runtime::Limits& limits) {
  return problem.batch * problem.kv_heads > 2 * int64_t{limits.processors};
}

/// Whether a call has very many sequences that each fit one block of keys, or is the pass that takes such sequences of
/// a packed batch. It is bound by memory and its latency, and is fastest in small CTAs, many to an SM.
inline bool has_many_short_rows(const AttentionProblem& problem, const runtime::Limits& limits) {
  return has_many_tiles(problem, limits) && mean_keys(problem) <= kGroupRows && !problem.paging && !problem.chosen &&
         (!problem.packed() || problem.most_queries <= kFewQueries);
}

/// Whether a packed batch's sequences are mostly so short that they repay such a pass. A second takes any others.
bool repays_short_pass(const AttentionProblem& problem, const runtime::Limits& limits);

/// Whether the visible scores make a triangle, as under a causal mask. Its tiles differ in length, and so fill
/// the last wave for each other.
inline bool is_triangle(const AttentionProblem& problem) {
  return problem.window_right < kUnbounded && problem.window_left >= problem.seq_q && 2 * problem.seq_q > problem.seq_k;
}

/// The CTAs that an SM holds at once, if each thread takes so many registers.
int count_residents(const Plan& plan, const runtime::Limits& limits, size_t static_bytes = 0,
                    int registers = kMostRegisters);
/// Whether q, and k and v unless they are caches, can be copied 16 bytes at a time.
bool inputs_are_aligned(const AttentionProblem& problem);
/// Whether two neighbouring elements can be stored at once.
bool can_store_pairs(const Strided& array, int64_t columns);

inline bool tiles_differ_by_position(const AttentionProblem& problem) {
  return problem.window_left < kUnbounded || problem.window_right < kUnbounded ||
         (problem.variant != nullptr && problem.variant->mask);
}

}  // namespace foveal::cuda
