#include "workspace.h"

#include <algorithm>

#include "base/numbers.h"
#include "torch_tensors.h"

namespace foveal::python {
namespace {

void* address_in(const nb::object& number) { return PyLong_AsVoidPtr(number.ptr()); }

}  // namespace

Context Workspace::context(nb::handle array, Device device, bool is_torch) {
  static const nb::handle threads = interned("share_thread_count"), stream = interned("current_stream");
  if (is_torch && device.type == DeviceType::cpu) nb::getattr(adapter_, threads)();
  if (device.type != DeviceType::cuda) return {};
  return {address_in(nb::getattr(adapter_, stream)(device.index)),
          [this, array](size_t bytes) { return allocate(array, bytes); }};
}

/// An allocation takes about as long as a launch, so a call's small buffers share one.
void* Workspace::allocate(nb::handle like, size_t bytes) {
  if (bytes > spare_.size()) {
    const nb::gil_scoped_acquire lock;
    static const nb::handle method = interned("workspace"), least = interned("LEAST_WORKSPACE"),
                            pointer = interned("data_ptr");
    const size_t size = std::max(bytes, nb::cast<size_t>(nb::getattr(adapter_, least)));
    // The framework's allocator is ordered on the stream, so the buffer may be dropped as soon as the call returns.
    const nb::object& buffer = buffers_.emplace_back(nb::getattr(adapter_, method)(like, size));
    char* memory = static_cast<char*>(address_in(nb::getattr(buffer, pointer)()));
    if (size == bytes) return memory;
    spare_ = {memory, size};
  }
  constexpr size_t kAlignment = 256;
  char* memory = spare_.data();
  spare_ = spare_.subspan(std::min(round_up(bytes, kAlignment), spare_.size()));
  return memory;
}

}  // namespace foveal::python
