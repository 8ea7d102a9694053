#include "backends/cuda/backend.h"

#include "backends/cuda/common/sum_parts.h"
#include "backends/cuda/driver/gpu.h"

namespace foveal::cuda {

void clear(const ClearProblem& problem, const Context& context) {
  Call call(problem.device.index, context);
  clear(call, problem);
}

runtime::Device& users_device(int index) { return Gpu::at(index).users_device(); }

void synchronize() { Gpu::synchronize_all(); }

}  // namespace foveal::cuda
