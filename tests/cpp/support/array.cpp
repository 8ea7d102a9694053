#include "array.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/numbers.h"

namespace foveal::test {
namespace {

/// Gaps hold NaN in every floating dtype, so reading one shows too.
constexpr std::byte kGap{0xFF};

/// A 16-bit floating format, converted by arithmetic so as to share nothing with the kernels' conversions.
struct Format {
  int fraction_bits, bias;

  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF, one = 1 << fraction_bits, exponent = magnitude / one;
    double value = std::ldexp(magnitude % one + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? HUGE_VAL : std::nan("");
    return bits == magnitude ? value : -value;
  }

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7FFF;
    const double size = std::min(std::abs(value), std::ldexp(1, bias + 1));
    const int exponent = std::max(std::ilogb(size), 1 - bias);
    const int units = static_cast<int>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
    return static_cast<uint16_t>(((exponent + bias - 1) << fraction_bits) + units + (std::signbit(value) ? 0x8000 : 0));
  }
};

Format format_of(DType dtype) { return dtype == DType::float16 ? Format{10, 15} : Format{7, 127}; }

template <class T>
T& element(const TensorView& view, const Index& index) {
  return *reinterpret_cast<T*>(address(view, index));
}

}  // namespace

std::byte* address(const TensorView& view, const Index& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < view.rank; ++axis) offset += index[axis] * view.strides[axis];
  return static_cast<std::byte*>(view.data) + offset * size_of(view.dtype);
}

double load(const TensorView& view, const Index& index) {
  switch (view.dtype) {
    case DType::float32: return element<float>(view, index);
    case DType::float16:
    case DType::bfloat16: return format_of(view.dtype).decode(element<uint16_t>(view, index));
    case DType::uint8:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::boolean: return element<uint8_t>(view, index);
    case DType::int32: return element<int32_t>(view, index);
    case DType::int64: return static_cast<double>(element<int64_t>(view, index));
  }
  return 0;
}

void store(const TensorView& view, const Index& index, double value) {
  switch (view.dtype) {
    case DType::float32: element<float>(view, index) = static_cast<float>(value); break;
    case DType::float16:
    case DType::bfloat16: element<uint16_t>(view, index) = format_of(view.dtype).encode(value); break;
    case DType::boolean: element<uint8_t>(view, index) = value != 0 ? 1 : 0; break;
    case DType::uint8:
    case DType::float8_e4m3:
    case DType::float8_e5m2: element<uint8_t>(view, index) = static_cast<uint8_t>(static_cast<int>(value)); break;
    case DType::int32: element<int32_t>(view, index) = static_cast<int32_t>(value); break;
    case DType::int64: element<int64_t>(view, index) = static_cast<int64_t>(value); break;
  }
}

void for_each_index(const TensorView& view, const std::function<void(const Index&)>& visit) {
  const auto size = [&](int axis) { return axis < view.rank ? view.shape[axis] : 1; };
  for (int64_t a = 0; a < size(0); ++a) {
    for (int64_t b = 0; b < size(1); ++b) {
      for (int64_t c = 0; c < size(2); ++c) {
        for (int64_t d = 0; d < size(3); ++d) visit({a, b, c, d});
      }
    }
  }
}

void fill(const TensorView& view, const std::function<double(const Index&)>& value) {
  for_each_index(view, [&](const Index& index) { store(view, index, value(index)); });
}

void fill(const TensorView& view, double value) {
  fill(view, [value](const Index&) { return value; });
}

TensorView slice(TensorView view, int axis, int64_t begin, int64_t end) {
  Index first{};
  first[axis] = begin;
  if (view.data != nullptr && begin < end) view.data = address(view, first);
  view.shape[axis] = end - begin;
  return view;
}

TensorView with_batch(TensorView view) {
  std::shift_right(view.shape.begin(), view.shape.end(), 1);
  std::shift_right(view.strides.begin(), view.strides.end(), 1);
  view.shape[0] = 1;
  ++view.rank;
  return view;
}

double epsilon(DType dtype) {
  if (dtype == DType::float32) return std::numeric_limits<float>::epsilon();
  return std::ldexp(1, -format_of(dtype).fraction_bits);
}

TensorView Arrays::make(DType dtype, const std::vector<int64_t>& shape) {
  TensorView view(nullptr, dtype, shape, {});
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return view;
  if (layout_ == Layout::scattered) {
    std::vector<int> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    // Adjacent columns have paths of their own in the kernels, so half of the arrays keep them.
    const bool any_columns = draw(0, 1) == 1;
    if (!order.empty()) std::shuffle(order.begin() + (any_columns ? 0 : 1), order.end(), random_);
    int64_t step = 1;
    for (const int axis : order) {
      const bool free = any_columns || axis != order[0];
      if (free) step += draw(0, 1);
      view.strides[axis] = free && draw(0, 3) == 0 ? -step : step;
      step *= shape[axis];
    }
  }
  int64_t before = 0, elements = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t reach = (shape[axis] - 1) * view.strides[axis];
    before -= std::min<int64_t>(reach, 0);
    elements += std::abs(reach);
  }
  std::vector<std::byte> bytes(elements * size_of(dtype), kGap);
  view.data = bytes.data() + before * size_of(dtype);
  allocations_.push_back({std::move(bytes), view});
  fill(view, kPoison);
  return view;
}

TensorView Arrays::zeros(DType dtype, const std::vector<int64_t>& shape) {
  std::vector<std::byte> bytes(std::accumulate(shape.begin(), shape.end(), int64_t{size_of(dtype)}, std::multiplies()));
  const TensorView view(bytes.data(), dtype, shape, {});
  allocations_.push_back({std::move(bytes), view});
  return view;
}

TensorView Arrays::normal(DType dtype, const std::vector<int64_t>& shape, double deviation) {
  const TensorView view = make(dtype, shape);
  std::normal_distribution<double> distribution(0, deviation);
  fill(view, [&](const Index&) { return distribution(random_); });
  return view;
}

TensorView Arrays::indices(const std::vector<int64_t>& values, DType dtype) {
  const TensorView view = make(dtype, {std::ssize(values)});
  fill(view, [&](const Index& index) { return static_cast<double>(values[index[0]]); });
  return view;
}

int64_t Arrays::draw(int64_t least, int64_t most) {
  return std::uniform_int_distribution<int64_t>(least, most)(random_);
}

bool Arrays::gaps_untouched() const {
  return std::all_of(allocations_.begin(), allocations_.end(), [](const Allocation& allocation) {
    const TensorView& view = allocation.view;
    std::vector<std::byte> copy = allocation.bytes;
    for_each_index(view, [&](const Index& index) {
      std::fill_n(copy.begin() + (address(view, index) - allocation.bytes.data()), size_of(view.dtype), kGap);
    });
    return std::count(copy.begin(), copy.end(), kGap) == std::ssize(copy);
  });
}

}  // namespace foveal::test
