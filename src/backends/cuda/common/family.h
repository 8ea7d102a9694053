// A kernel family: one design of attention kernel, with the problems that it takes, its plans and its launches.
// families.cpp has the list.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "backends/cuda/common/backward_plan.h"
#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/driver/call.h"
#include "base/settings.h"
#include "base/text.h"

namespace foveal::cuda {

/// Why a family does not take a problem; nothing if it does.
using Reason = std::optional<std::string>;

/// What a family is asked to take.
struct Request {
  const AttentionProblem& problem;
  const runtime::Limits& limits;
  std::optional<Tiles> tiles;  ///< FOVEAL_TILES
  bool forced = false;         ///< FOVEAL_CUDA_FAMILY names it, so being slower than another is no reason to refuse
  bool explains = false;

  /// A refusal, in words that can follow the family's name, such as "needs 16-bit inputs". They are put together only
  /// if someone will read them.
  template <class... Parts>
  Reason refuse(const Parts&... words) const {
    return explains ? concat(words...) : std::string();
  }
};

struct EightBitPlan;

/// `why_not` and `plan` are pure functions, and need no GPU. A family leaves null the kernels that it lacks.
struct Family {
  struct Forward {
    Reason (*why_not)(const Request& request) = nullptr;
    /// Throws std::invalid_argument if forced tiles do not fit.
    Plan (*plan)(const Request& request) = nullptr;
    void (*launch)(Call& call, const AttentionProblem& problem, const Plan& plan) = nullptr;
  };

  /// The forward pass for precision="8bit". See eight_bit.h.
  struct EightBit {
    Reason (*why_not)(const Request& request) = nullptr;
    EightBitPlan (*plan)(const Request& request) = nullptr;
    void (*launch)(Call& call, const AttentionProblem& problem, const EightBitPlan& plan) = nullptr;
  };

  struct Backward {
    Reason (*why_not)(const Request& request) = nullptr;
    /// Unless the pass over keys adds up dQ, this is asked for a pass over queries too.
    Pass (*plan)(const BackwardProblem& problem, const runtime::Limits& limits, Side side) = nullptr;
    /// The rows' statistics are ready, and `params` says where the results go.
    void (*launch)(Call& call, const BackwardProblem& problem, const Pass& pass,
                   const abi::PassParams& params) = nullptr;
  };

  std::string_view name;
  std::string_view forced_by;  ///< The value of FOVEAL_CUDA_FAMILY that selects it. Several may have the same.
  Forward forward;
  EightBit eight_bit;
  Backward backward, mask_gradient;
};

}  // namespace foveal::cuda
