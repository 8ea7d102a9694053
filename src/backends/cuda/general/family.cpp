#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/general/general.h"

namespace foveal::cuda {
namespace {

/// It takes every problem.
Reason why_not(const Request& /*request*/) { return std::nullopt; }

}  // namespace

extern const Family kGeneralFamily = {
    .name = "general",
    .forced_by = "general",
    .forward = {why_not, general::plan_forward, launch_split_kv},
    .eight_bit = {general::why_not_8bit, general::plan_8bit, general::launch_8bit},
    .backward = {why_not, general::plan_pass, general::launch_pass},
    .mask_gradient = {why_not, general::plan_mask_gradient, general::launch_mask_gradient}};

}  // namespace foveal::cuda
