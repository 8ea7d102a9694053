// The CPU's kernel families, and the choice among them.
//
// The choice is made for each sequence, so that one call can mix decode and prefill. The work tiles of all the families
// go into one queue, and a family is launched for each work tile, on the thread that took it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "backends/cpu/isa/isa.h"
#include "problem/problem.h"

namespace foveal::cpu {

struct Mainloop;
struct SequencePlan;

/// What a family asks of the plans of both passes.
struct FamilyPlan {
  const AttentionKernel* kernel;
  /// In the forward pass, in place of what the plan prefers. They are not evened out, so that they stay whole pages.
  std::optional<int> block_keys;
  /// The forward's query tiles and key blocks are this many times their usual size. Faster products need larger ones,
  /// to spread the cost of packing and of updating the accumulator.
  int tile_factor = 1;
  int max_kv_heads = 1;         ///< In a work tile of the forward pass
  bool single_panel = false;    ///< Whether a KV head's rows always make one panel, and so one query tile
  bool compute_bound = true;    ///< Whether its products leave time to prefetch the next query tile
  bool streams_panels = false;  ///< Whether its main loop takes Mainloop::stream
  double speed = 1;             ///< Roughly, its scores a second over those of float32 FMA
  /// Floats for each row, if its packed query or its part of DecodeHeads::pv takes more than a padded row
  int64_t scratch_columns = 0;
  /// How many times as long its key blocks take to pack. The forward's query tiles share them, or grow.
  int packing_cost = 1;
  int setup_cost = 0;         ///< What a work tile of the forward takes to start, in its own scores
  float max_weight = 1;       ///< The most that P can be in the forward: above 1 if the row max may lag
  bool pairs_scores = false;  ///< Whether its backward keeps P and dS in BackwardGroup::row_pairs
  bool needs_amx = false;     ///< Whether it must run under an AmxConfig
};

/// What the choice of a family needs to know about a sequence.
struct Workload {
  int64_t rows;                        ///< For each KV head, or with chosen keys for each of its query tiles
  bool gathered = false;               ///< Whether it has key lists
  const SequencePlan* plan = nullptr;  ///< For what it sees. Null while its lists are being made.
  bool several_lists = false;          ///< Whether the rows are of several queries, each with chosen keys of its own
};

struct Family {
  std::string_view name;
  /// Why it cannot take such a sequence. Null if it can.
  const char* (*why_not)(const AttentionProblem& problem, const Isa& isa, const Workload& work);
  FamilyPlan (*plan)(const AttentionProblem& problem, const Isa& isa);
  /// The forward's main loop: the online softmax of a work tile, from its start, over the keys from `begin` to `end`.
  void (*launch)(Mainloop& loop, int64_t begin, int64_t end);
};

/// In order of preference. The last takes anything.
std::span<const Family* const> families();

/// The first family that can take such a sequence.
const Family& choose_family(const AttentionProblem& problem, const Isa& isa, const Workload& work);

/// Logs why choose_family passes over each family before its choice.
void log_passed_over(const AttentionProblem& problem, const Isa& isa, const Workload& work);

}  // namespace foveal::cpu
