#include "backends/cuda/driver/library.h"

#include <map>
#include <set>
#include <stdexcept>
#include <vector>

#include "backends/cuda/driver/staging.h"
#include "base/text.h"

namespace foveal::cuda {
namespace {

using Kind = runtime::Argument::Kind;

constexpr runtime::Extent kMaxGroups = {0x7fffffff, 0xffff, 0xffff}, kMaxGroupSize = {1024, 1024, 64};
// CUfunction_attribute
constexpr int kMaxThreads = 0, kStaticShared = 1, kMaxDynamicShared = 8;
// CUlaunchAttributeID. A graph can capture the second from CUDA 12.3 on.
constexpr int kClusterDimension = 4, kProgrammaticSerialization = 6, kCapturesOverlap = 12030;

std::array<unsigned, 3> narrow(const runtime::Extent& extent) {
  return {static_cast<unsigned>(extent.x), static_cast<unsigned>(extent.y), static_cast<unsigned>(extent.z)};
}

class Kernel final : public runtime::Kernel {
 public:
  Kernel(const Device& device, const std::string& name, Handle function)
      : runtime::Kernel(name, kMaxGroups, kMaxGroupSize),
        context_(device.context()),
        function_(function),
        can_overlap_(device.limits().architecture >= 90 && driver().version >= kCapturesOverlap) {
    const Driver& api = driver();
    int fixed_memory = 0;
    api.check(api.function_attribute(&max_threads_, kMaxThreads, function_), "reading a kernel's limits");
    api.check(api.function_attribute(&fixed_memory, kStaticShared, function_), "reading a kernel's limits");
    max_memory_ = static_cast<int>(device.limits().group_memory) - fixed_memory;
    api.check(api.set_function_attribute(function_, kMaxDynamicShared, max_memory_), "raising a kernel's limits");
    if (!device.checks_arguments() || api.parameter_info == nullptr) return;
    parameters_.emplace();
    for (size_t offset = 0, size = 0; api.parameter_info(function_, parameters_->size(), &offset, &size) == 0;) {
      parameters_->push_back(size);
    }
  }

  int max_threads() const override { return max_threads_; }

 private:
  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) throw std::invalid_argument(concat(name(), ": ", message...));
  }

  void check(std::span<const runtime::Argument> arguments) const {
    if (!parameters_) return;
    require(arguments.size() == parameters_->size(), "the kernel takes ", parameters_->size(),
            " arguments, but was given ", arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool by_value = arguments[i].kind == Kind::value;
      const size_t size = by_value ? arguments[i].size : sizeof(void*);
      require(size == (*parameters_)[i], "argument ", i, " must have ", (*parameters_)[i], " bytes, but ",
              by_value ? "has " : "is a pointer, of ", size);
    }
  }

  void submit(const runtime::Launch& launch, std::span<const runtime::Argument> arguments) const override {
    require(launch.group_memory <= static_cast<size_t>(max_memory_), "group_memory may be ", max_memory_,
            " bytes for this kernel, but is ", launch.group_memory);
    check(arguments);
    const Staging staging(context_, arguments);
    // The first half points at each parameter's value, which for a pointer lies in the second half.
    const size_t count = arguments.size();
    std::vector<const void*> slots(2 * count);
    for (size_t i = 0; i < count; ++i) {
      const runtime::Argument& argument = arguments[i];
      slots[count + i] = argument.kind == Kind::host     ? staging.address_of(argument)
                         : argument.kind == Kind::buffer ? static_cast<const Buffer&>(*argument.buffer).address()
                                                         : argument.data;
      slots[i] = argument.kind == Kind::value ? argument.data : &slots[count + i];
    }
    std::array<LaunchAttribute, 2> attributes;
    unsigned used = 0;
    if (launch.overlaps && can_overlap_) attributes[used++] = {kProgrammaticSerialization, {1}};
    if (launch.cluster_rows > 1) attributes[used++] = {kClusterDimension, {1, launch.cluster_rows, 1}};
    const LaunchConfig config = {
        narrow(launch.groups), narrow(launch.group_size), static_cast<unsigned>(launch.group_memory),
        launch.stream,         attributes.data(),         used};
    const Driver& api = driver();
    const ContextScope scope(context_);
    api.check(api.launch(&config, function_, slots.data(), nullptr), "launching a kernel");
    staging.copy_back(arguments);
  }

  Handle context_, function_;
  bool can_overlap_;
  int max_threads_ = 0, max_memory_ = 0;
  std::optional<std::vector<size_t>> parameters_;  ///< Their sizes, if the driver can tell
};

/// The functions in a cubin, each of which has a section named after it, or the entries of PTX.
std::set<std::string> symbols_in(const std::string& binary) {
  using namespace std::string_view_literals;
  const std::string_view prefix = binary.starts_with("\177ELF") ? "\0.text."sv : ".entry "sv;
  std::set<std::string> symbols;
  for (size_t at = binary.find(prefix); at != std::string::npos; at = binary.find(prefix, at + 1)) {
    const size_t start = at + prefix.size();
    symbols.emplace(binary, start, binary.find_first_of("\0("sv, start) - start);
  }
  return symbols;
}

class Library final : public runtime::Library {
 public:
  Library(const Device& device, const std::string& binary) : device_(device), symbols_(symbols_in(binary)) {
    const SetUpScope scope(device.context());
    driver_.check(driver_.load_module(&module_, binary.data()), "loading compiled kernels");
  }
  ~Library() override {
    if (driver_.push_context(device_.context()) != 0) return;
    driver_.synchronize_context();
    driver_.unload_module(module_);
    Handle popped = nullptr;
    driver_.pop_context(&popped);
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  const runtime::Kernel& kernel(std::string_view name) override {
    const std::string key(name);
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
    const SetUpScope scope(device_.context());
    return kernels_.try_emplace(key, device_, key, find(key)).first->second;
  }

 private:
  /// A kernel that is not extern "C" has its name mangled, with its parameters' types after it.
  Handle find(const std::string& name) const {
    constexpr Status kNotFound = 500;
    std::vector<std::string> matches;
    std::string all;
    for (const std::string& symbol : symbols_) {
      if (symbol.starts_with(concat("_Z", name.size(), name))) matches.push_back(symbol);
      all += (all.empty() ? "" : ", ") + symbol;
    }
    const std::string& symbol = matches.size() == 1 && !symbols_.contains(name) ? matches[0] : name;
    Handle function = nullptr;
    const bool spellable = !name.empty() && name.find('\0') == std::string::npos;
    const Status status = spellable ? driver_.get_function(&function, module_, symbol.c_str()) : kNotFound;
    if (status == kNotFound) {
      throw std::invalid_argument(concat("kernel: ", matches.size() > 1 ? "several kernels are" : "no kernel is",
                                         " named \"", name, "\"; the library has: ", all));
    }
    driver_.check(status, "looking up a kernel");
    return function;
  }

  const Driver& driver_ = driver();
  const Device& device_;
  std::set<std::string> symbols_;
  Handle module_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace

std::shared_ptr<runtime::Library> load_library(const Device& device, const std::string& binary) {
  return std::make_shared<Library>(device, binary);
}

}  // namespace foveal::cuda
