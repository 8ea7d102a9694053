// Arrays that own their memory, and slow, plain access to any view.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "foveal/tensor.h"

namespace foveal::test {

/// Entries beyond a view's rank are ignored.
using Index = std::array<int64_t, 4>;

std::byte* address(const TensorView& view, const Index& index);
/// A float8 element counts as its byte.
double load(const TensorView& view, const Index& index);
/// Rounds to nearest even.
void store(const TensorView& view, const Index& index, double value);

void for_each_index(const TensorView& view, const std::function<void(const Index&)>& visit);
void fill(const TensorView& view, const std::function<double(const Index&)>& value);
void fill(const TensorView& view, double value);

inline std::vector<int64_t> shape_of(const TensorView& view) {
  return {view.shape.begin(), view.shape.begin() + view.rank};
}

/// The part from `begin` up to `end` along one axis.
TensorView slice(TensorView view, int axis, int64_t begin, int64_t end);
/// The same elements with a leading axis of size 1.
TensorView with_batch(TensorView view);

/// The gap between 1 and the next number of a floating dtype.
double epsilon(DType dtype);
/// The gap between its subnormal numbers, or 0 if no test comes near those.
inline double smallest_step(DType dtype) { return dtype == DType::float16 ? 0x1p-24 : 0; }

enum class Layout : uint8_t {
  contiguous,
  scattered,  ///< The axes in a random order, with random gaps and directions
};

/// Makes arrays, which live as long as it does. Each has an allocation of its own with no slack, so that
/// AddressSanitizer sees a step past either end. The same calls always give the same values.
class Arrays {
 public:
  static constexpr double kPoison = -7168;

  explicit Arrays(Layout layout = Layout::contiguous, unsigned seed = 0) : layout_(layout), random_(seed) {}

  /// Filled with kPoison.
  TensorView make(DType dtype, const std::vector<int64_t>& shape);
  /// Always contiguous, and quick to make however large.
  TensorView zeros(DType dtype, const std::vector<int64_t>& shape);
  TensorView normal(DType dtype, const std::vector<int64_t>& shape, double deviation = 1);
  TensorView indices(const std::vector<int64_t>& values, DType dtype = DType::int32);

  /// From `least` to `most`, both included.
  int64_t draw(int64_t least, int64_t most);

  /// Whether the memory between the elements of scattered arrays is as it was made.
  bool gaps_untouched() const;

 private:
  struct Allocation {
    std::vector<std::byte> bytes;
    TensorView view;
  };

  Layout layout_;
  std::mt19937 random_;
  std::vector<Allocation> allocations_;
};

}  // namespace foveal::test
