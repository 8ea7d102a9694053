// The CPU's task queue, and that its results repeat bit for bit.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstring>
#include <new>
#include <vector>

#include "backends/cpu/threads/parallel.h"
#include "base/numbers.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

TEST(CpuTasks, EachRunsOnceAndAPeekNamesTheNext) {
  for (const cpu::Tasks tasks :
       {cpu::Tasks{0, 3}, {1, 3}, {1000, 1}, {1000, 3}, {1000, 3, {7}}, {1000, 3, {2, 50, 0.1}}}) {
    std::vector<std::atomic<int>> runs(tasks.count);
    cpu::in_parallel(tasks, [&](cpu::TaskQueue& queue) {
      std::optional<int64_t> promised;
      queue.drain([&](int64_t task) {
        EXPECT_EQ(task, promised.value_or(task));
        ++runs[task];
        promised = task % 3 == 0 ? queue.peek() : std::nullopt;
      });
      EXPECT_FALSE(promised);
    });
    EXPECT_EQ(std::count(runs.begin(), runs.end(), 1), tasks.count);
  }
}

TEST(CpuTasks, AWorkersExceptionReachesTheCaller) {
  EXPECT_THROW(cpu::in_parallel({100, 3}, [](cpu::TaskQueue&) { throw std::bad_alloc(); }), std::bad_alloc);
}

class CpuRepeats : public KernelTest {
 protected:
  ~CpuRepeats() override { set_num_threads(0); }

  std::vector<std::byte> result(const Inputs& inputs, const AttentionOptions& options) {
    const AttentionOutputs outputs = make_outputs(inputs);
    attention(inputs.q, inputs.k, inputs.v, outputs, options);
    const auto& shape = outputs.out.shape;
    const int64_t rows = shape[0] * shape[1] * shape[2];
    const auto *out = static_cast<std::byte*>(outputs.out.data), *lse = static_cast<std::byte*>(outputs.lse->data);
    std::vector<std::byte> bytes(out, out + rows * shape[3] * size_of(dtype()));
    bytes.insert(bytes.end(), lse, lse + rows * sizeof(float));
    return bytes;
  }
};

TEST_P(CpuRepeats, BitForBitOnAnyNumberOfThreads) {
  // Tiles this small bring chunks and split-KV within reach of short sequences.
  for (const char* tiles : {"", "576x16"}) {
    const ScopedSetting setting("FOVEAL_TILES", tiles);
    for (const auto& [seq_q, seq_k] : {std::pair{2, 1500}, {330, 700}}) {
      const Inputs inputs =
          make_inputs({.batch = 1, .seq_q = seq_q, .seq_k = seq_k, .heads = 2, .kv_heads = 2, .dim = 8, .dim_v = 8});
      AttentionOptions options;
      options.causal = true;
      options.window.left = seq_k - 201;
      set_num_threads(1);
      const auto expected = result(inputs, options);
      set_num_threads(5);
      EXPECT_TRUE(result(inputs, options) == expected) << seq_q << " queries, tiles " << tiles;
    }
  }
}

TEST_P(CpuRepeats, BitForBitWhicheverKeysAMaskLetsAPanelSkip) {
  const Inputs inputs =
      make_inputs({.batch = 1, .seq_q = 330, .seq_k = 450, .heads = 1, .kv_heads = 1, .dim = 8, .dim_v = 8});
  const TensorView band = arrays_.make(DType::boolean, {330, 450});
  for_each_index(band, [&](const Index& index) {
    const int64_t distance = index[1] - index[0];
    store(band, index, distance >= 7 && distance < 110 ? 1 : 0);
  });
  AttentionOptions options;
  options.mask = band;
  set_num_threads(1);
  const auto expected = result(inputs, options);
  set_num_threads(5);
  EXPECT_TRUE(result(inputs, options) == expected);
  EXPECT_EQ(fault(inputs, options), "");
}

TEST_P(CpuRepeats, BitForBitInAnyRoundingModeWhichIsLeftAsFound) {
  const Inputs inputs = make_inputs();
  AttentionOptions options;
  options.scale = 0.25;
  const auto expected = result(inputs, options);
  std::fesetround(FE_UPWARD);
  const auto found = result(inputs, options);
  // Arithmetic shows the mode that the vector unit is in, which fegetround does not on x86.
  const volatile float tiny = 1e-30f, least = 0x1p-126f;
  const volatile float sum = 1 + tiny, subnormal = least / 2;
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(found == expected);
  EXPECT_GT(sum, 1);
  EXPECT_GT(subnormal, 0);
}

FOVEAL_ON_EVERY_KERNEL(CpuRepeats);

}  // namespace
}  // namespace foveal::test
