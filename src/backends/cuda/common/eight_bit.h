// What the families' kernels for precision="8bit" share: the problems that they take, whether those gain, and the
// launches that quantise k and v. kernels/eight_bit has those kernels.
#pragma once

#include "backends/cuda/common/family.h"
#include "backends/cuda/common/kernels/eight_bit/params.h"

namespace foveal::cuda {

/// What a family's 8-bit kernel costs beside its 16-bit one, as measured at a head size of 128. The unit is the time
/// that it saves on a score.
struct EightBitCosts {
  float query, key;
  float call;          ///< For each SM
  float padded_score;  ///< Its time for a score, as a share of the 16-bit kernel's at the padded head sizes
};

/// What a family's 8-bit kernel asks of the quantising ones.
struct EightBitDesign {
  abi::BlockShape shape;
  int tile_rows = 0, resident = 1;  ///< As in Plan
  bool integer_values = false;
  bool overlaps = false;  ///< It starts while they run, on the SMs that they leave it.
  EightBitCosts costs;
};

struct EightBitPlan : Plan {
  EightBitDesign design;
  abi::Tradeoff tradeoff;
  abi::Placement placement = {};  ///< It has only its sizes until place_sequences is called.
  bool device_decides = false;    ///< Whether sequences may be left to the 16-bit kernel

  runtime::Defines quantizing_defines;
  int quantizing_teams = 1, quantizing_residents = 1;
};

/// Pads the head sizes.
abi::BlockShape block_shape(const AttentionProblem& problem, int keys);

/// Whether q, k, v and the output all have rows of whole, aligned vectors.
bool has_aligned_vectors(const AttentionProblem& problem);

/// Of the attention kernel, as if a packed batch were one sequence.
inline int64_t count_tiles(const AttentionProblem& problem, const EightBitDesign& design) {
  return count_batch_heads(problem, 1) * ceil_div(problem.seq_q, design.tile_rows);
}

Reason why_not_8bit(const Request& request, const EightBitDesign& design);

/// All but the attention kernel's source, its launch and its own macros.
EightBitPlan start_8bit_plan(const Request& request, const EightBitDesign& design);

/// Launches kernels/eight_bit/place.cu, and fills in `plan.placement`.
void place_sequences(Call& call, const AttentionProblem& problem, EightBitPlan& plan);

/// The parameters of an attention kernel, with a packed batch's tiles listed.
abi::AttentionParams make_8bit_params(Call& call, const AttentionProblem& problem, const EightBitPlan& plan);

/// Launches kernels/eight_bit/quantize.cu. Attention must be the next launch.
abi::Quantized quantize(Call& call, const AttentionProblem& problem, const EightBitPlan& plan);

}  // namespace foveal::cuda
