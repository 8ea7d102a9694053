// How a paged cache lies, for the kernels that read it.
#pragma once

#include "problem/problem.h"
#include "runtime/device.h"

namespace foveal::cuda {

/// The most that one copy or load moves.
constexpr int kVectorBytes = 16;

/// How each cache can be loaded. See kByRow in kernels/params.h.
struct PageOrders {
  int keys, values;
};
PageOrders page_orders(const AttentionProblem& problem);

/// The bytes that the codes of every group of an integer cache start on.
int alignment_of(Strided cache, const CacheForm& form);

/// The macros of kernels/stored.cuh.
void add_format_defines(const AttentionProblem& problem, runtime::Defines& defines);
/// Those, and KEY_ORDER, VALUE_ORDER and KEY_GROUP, for a kernel that reads any layout.
void add_page_defines(const AttentionProblem& problem, runtime::Defines& defines);

}  // namespace foveal::cuda
