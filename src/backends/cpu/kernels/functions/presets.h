// Runs the presets on a tile of q . k. They have an instruction or two, so every value is simply computed for every
// score, and the last instruction writes to the tile.
#pragma once

#include "backends/cpu/kernels/functions/instructions.h"
#include "backends/cpu/kernels/prefill/panel_tile.h"

namespace foveal::cpu {

template <class V>
class PresetInterpreter {
 public:
  /// Vectors of a tile. The stride counts floats.
  struct Tile {
    float* first;
    int64_t stride;

    FOVEAL_INLINE float* at(int64_t vector) const { return first + vector * stride; }
    FOVEAL_INLINE Vectors from(int64_t vector) const {
      return {reinterpret_cast<const std::byte*>(at(vector)), stride * 4};
    }
  };

  /// With a row in each lane from `row` of the panel on, and a key in each of `count` vectors from `first_key` on.
  [[gnu::noinline]] static void across_rows(const PresetProgram& program, const Step& step, int row, int first_key,
                                            int count, Tile target) {
    const Float<V> per_head = load<V>(step.panel->per_head + row);
    const Int<V> first_distance = first_key - load<V>(step.panel->position + row);
    const int32_t* const listed = step.listed.keys;
    const auto positions = [=](int begin, int end, const auto& visit) {
      if (listed != nullptr) {
        for (int key = begin; key < end; ++key) visit(key, first_distance + (listed[key] - listed[0]), per_head);
        return;
      }
      Int<V> distance = first_distance + begin;
      for (int key = begin; key < end; ++key, distance += 1) visit(key, distance, per_head);
    };
    run(program, *step.params, {step.scores + row, kPanelRows<V>}, count, target, positions);
  }

  /// In place, for the decode kernel. Its blocks are short, so the rows of all its heads go through together.
  [[gnu::noinline]] static void across_keys(const PresetProgram& program, const Step& step, int count) {
    const DecodeHeads& heads = *step.heads;
    const int rows = step.panel->rows, in_row = static_cast<int>(score_stride<V>(count)) / V::kLanes;
    const auto positions = [&heads, rows, in_row, keys = heads.key_indices](int begin, int end, const auto& visit) {
      for (int head = 0, first = 0; first < end; ++head) {
        const Panel& panel = *heads.panels[head];
        for (int row = 0; row < rows; ++row, first += in_row) {
          const Int<V> position = Int<V>{} + panel.position[row];
          const Float<V> per_head = V::splat(panel.per_head[row]);
          for (int i = max<V>(begin - first, 0), stop = min<V>(end - first, in_row); i < stop; ++i)
            visit(first + i, load<V>(keys + i * V::kLanes) - position, per_head);
        }
      }
    };
    const Tile scores = {step.scores, V::kLanes};
    run(program, *step.params, scores, heads.count * rows * in_row, scores, positions);
  }

 private:
  FOVEAL_INLINE static Float<V> real(Int<V> x) { return __builtin_convertvector(x, Float<V>); }

  /// positions(begin, end, visit) calls visit(vector, distance, per_head) for those vectors.
  template <class Positions>
  FOVEAL_INLINE static void run(const PresetProgram& program, const ScoreParams& params, Tile products, int count,
                                Tile target, const Positions& positions) {
    if (program.count > 0) run_instructions(program, params, products, count, target, positions);
    if (!program.subtracts_distance) return;
    const Tile source = program.count > 0 ? target : products;
    const float factor = program.count > 0 ? 1 : params.preset_numbers[0];
    positions(0, count, [=](int i, Int<V> distance, Float<V> per_head) {
      store<V>(target.at(i), V::fma(-per_head, magnitude<V>(real(distance)), load<V>(source.at(i)) * factor));
    });
  }

  template <class Positions>
  FOVEAL_INLINE static void run_instructions(const PresetProgram& program, const ScoreParams& params, Tile products,
                                             int count, Tile target, const Positions& positions) {
    alignas(64) float uniforms[kPresetUniforms][V::kLanes], pool[kPresetPool * V::kLanes];
    const auto scratch = [&](int index) { return Tile{pool + index * program.chunk * V::kLanes, V::kLanes}; };
    Vectors slots[kPresetSlots];
    for (int i = 0; i < program.uniform_count; ++i) {
      const auto [slot, number, constant] = program.uniforms[i];
      store<V>(uniforms[i], V::splat(number < 0 ? constant : params.preset_numbers[number]));
      slots[slot] = Tile{uniforms[i], 0}.from(0);
    }
    for (int begin = 0; begin < count; begin += program.chunk) {
      const int end = min<V>(begin + program.chunk, count);
      slots[kProductSlot] = products.from(begin);
      if (program.is_positional) {
        const Tile distances = scratch(program.count - 1), of_heads = scratch(program.count);
        positions(begin, end, [=](int i, Int<V> distance, Float<V> per_head) {
          store<V>(distances.at(i - begin), real(distance));
          store<V>(of_heads.at(i - begin), per_head);
        });
        slots[kDistanceSlot] = distances.from(0);
        slots[kPerHeadSlot] = of_heads.from(0);
      }
      for (int index = 0; index < program.count; ++index) {
        const Instruction& instruction = program.instructions[index];
        const Tile result = index + 1 < program.count ? scratch(index) : Tile{target.at(begin), target.stride};
        Instructions<V> operands(instruction);
        operands.result = reinterpret_cast<std::byte*>(result.first);
        operands.result_gap = (result.stride - V::kLanes) * 4;
        operands.vectors = end - begin;
        for (int i = 0; i < instruction.operand_count; ++i) operands.sources[i] = slots[instruction.operands[i].offset];
        operands.run();
        slots[instruction.result.offset] = result.from(0);
      }
    }
  }
};

}  // namespace foveal::cpu
