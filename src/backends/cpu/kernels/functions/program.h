// Score and mask functions in the form that the interpreter runs. Like kernels/interface.h, it holds only plain data.
#pragma once

#include <cstddef>
#include <cstdint>

#include "foveal/tensor.h"
#include "variant/constants.h"
#include "variant/node.h"

namespace foveal::cpu {

/// The most vectors that an instruction takes at a time. Fewer would spend more of the time on dispatch, and with more
/// a few registers would no longer fit the first-level cache beside the scores.
constexpr int kRegisterVectors = 64;

/// The most entries in a table of keys or diagonals.
constexpr int kTableSize = 2048;
/// With more heads packed in the rows, a tile has nearly as many diagonals as scores.
constexpr int kMaxDiagonalGroup = 8;

/// For what a value is computed once. Only programs with rows in the lanes have tables, which serve many tiles.
enum class Stage : uint8_t {
  call,      ///< One vector, the same in every lane
  row,       ///< One vector for a tile
  key,       ///< A table with an entry for each key
  diagonal,  ///< A table for what depends on the query and the key only by their distance
  pair,      ///< With keys in the lanes: a lane for each pair of a query and a key, which all the heads share
  score,     ///< A lane for each score
};
constexpr int kStages = 6;

/// Vectors in an evaluator's memory. A boolean takes 32 bits, all set or all clear.
struct Register {
  int32_t offset;  ///< In bytes, or kTileScores
  Stage stage;
  variant::Type type;
};

/// Stands for the tile's own scores, which are read where they are.
constexpr int32_t kTileScores = -1;

struct Instruction {
  variant::Op op;
  bool broadcasts;  ///< If set, `op` is unused: each lane of an operand at Stage::key becomes a vector.
  uint8_t operand_count;
  Register result, operands[variant::kMaxOperands];
  int64_t bits;        ///< Of a constant or a number, as a lane holds it
  const void* tensor;  ///< This and the next: what is read
  DType dtype;
};

struct Program {
  const Instruction* stages[kStages + 1];  ///< Where the instructions of each begin, and where the last end
  const Register* results;                 ///< None is at Stage::key.
  int result_count;
  int group;           ///< The heads that are packed together in rows
  bool rows_in_lanes;  ///< Whether a vector has several rows and one key, and not one row and several keys
  bool listed;  ///< Whether those rows and keys come from lists, and so need not be consecutive. There are then no
                ///< tables.
};

/// In a PresetProgram, a register's offset is the number of a slot. The first few are the inputs.
constexpr int kProductSlot = 0, kDistanceSlot = 1, kPerHeadSlot = 2, kInputSlots = 3;
constexpr int kPresetSlots = 48, kPresetUniforms = 16;
/// The vectors of scratch that the inputs and the instructions' results share.
constexpr int kPresetPool = 3 * kRegisterVectors;

/// One result of the presets, which is that of the last instruction, or q . k times its gain if there is none.
struct PresetProgram {
  struct Uniform {
    int32_t slot;
    int32_t number;  ///< Its place among the call's numbers, or -1 for the constant
    float constant;
  };

  const Instruction* instructions;
  int count, uniform_count;
  Uniform uniforms[kPresetUniforms];
  int chunk;           ///< The most vectors that go through the instructions at a time
  bool is_positional;  ///< Whether they read kDistanceSlot or kPerHeadSlot
  /// A fused last step, which needs neither input in memory: the result, less per_head * |distance|.
  bool subtracts_distance;
};

struct PresetPrograms {
  const PresetProgram *score, *slope;  ///< The results kBeforeBias and kPresetSlope; either may be null
};

/// The keys or the diagonals whose values a stage's registers hold.
struct Table {
  int64_t first;
  int size;
};

/// The vectors whose values the registers of Stage::pair hold.
struct Pairs {
  int32_t batch, query, first_key, key_count, first_vector;
};

/// A program with one thread's registers.
struct Evaluator {
  const Program* program;  ///< Null if there is no such function
  std::byte* registers;
  bool has_constants;         ///< Whether Stage::call has been run
  int32_t batch, first_head;  ///< Those that the tables are for
  Table keys, diagonals;
  Pairs pairs;
};

/// Row r after this one is query `query + (member + r) / group` of head `first_head + (member + r) % group`.
struct RowOrigin {
  int32_t batch, first_head, query, member;
};

/// Where the rows of a vector are, one by one.
struct ListedLanes {
  const int32_t *batch, *head, *query;
};

/// The positions at which a function is evaluated: some vectors of scores that all have the same rows.
struct FunctionTile {
  RowOrigin origin;
  int vectors;
  int first_key;  ///< With rows in the lanes, each vector has the next key.
  /// Otherwise: the key of each lane of each vector. For one query, `first_key` and `key_count` tell such lists apart.
  const int32_t* keys;
  int key_count;
  float* scores;
  int64_t stride;            ///< From one vector of scores to the next
  int32_t last_query;        ///< This and the next: only for Variant::bounds
  const int32_t* last_keys;  ///< Like `keys`
  /// Only for a listed program, in place of `origin`. If there are `keys`, vector i has key first_key + keys[i] -
  /// keys[0].
  ListedLanes lanes;
};

class CapturedGradients;

/// Adds each term to the element at its offset, for the read with that index in Variant::differentiated.
void add_terms(CapturedGradients& gradients, int read, const int32_t* offsets, const float* terms, int count);
void add_terms(CapturedGradients& gradients, int read, const int64_t* offsets, const float* terms, int count);

/// dS for a tile with rows in the lanes.
struct ScoreGradients {
  float* grad_scores;
  int64_t stride;
  int rows;  ///< The lanes from here on are padding.
  CapturedGradients* captured;
};

/// The uses of a program, compiled for one instruction set.
struct FunctionKernels {
  /// Sets the scores that a mask function hides to -inf.
  void (*mask)(Evaluator& evaluator, const FunctionTile& tile);
  /// Replaces each score that is not -inf by a score function's result.
  void (*modify)(Evaluator& evaluator, const FunctionTile& tile);
  /// Takes dS back through a score function, and adds to the gradients of the tensors that it reads. The program is
  /// Variant::score_gradients without its first result, and the tile has the scores that the function was given.
  void (*backpropagate)(Evaluator& evaluator, const FunctionTile& tile, const ScoreGradients& gradients);
  /// Writes boolean results as [result][vector], with a bit for each lane.
  void (*test)(Evaluator& evaluator, const FunctionTile& tile, uint16_t* lanes);
};

struct MaskAndScore {
  Evaluator mask, score;
};

/// A call's functions, as one thread's attention kernels take them.
struct ScoreFunctions {
  const FunctionKernels* kernels;
  MaskAndScore across_rows, across_keys;  ///< By what the lanes are
  Evaluator listed_score;                 ///< Takes the place of across_rows.score in a panel of listed rows
  Evaluator listed_mask;                  ///< Takes the place of across_rows.mask for chosen keys

  // Only in the backward pass
  Evaluator gradients, listed_gradients;
  float* old_scores;  ///< Scratch for a vector a key; null if `gradients` does not use the score
  CapturedGradients* captured;
};

}  // namespace foveal::cpu
