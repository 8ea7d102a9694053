// The boundary between the code that is compiled once and the kernels, which are compiled for each instruction set.
// docs/internals/cpu.md defines the words: row, panel, query tile, key block, work tile.
//
// This file holds only plain data. An inline function here would be compiled with every set's flags, and the linker
// could keep a copy that the processor cannot run.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/functions/program.h"
#include "foveal/tensor.h"

namespace foveal::cpu {

/// The widest vector, in floats. A "padded row" is a row of floats in scratch whose length is a multiple of this.
constexpr int kMaxLanes = 16;
constexpr int kPanelVectors = 3;
constexpr int kMaxPanelRows = kPanelVectors * kMaxLanes;
/// Products work in whole register tiles, so they may run past the last key of a block, by fewer keys than this.
constexpr int kOverrun = 8;
/// The most KV heads that a decode kernel takes in one step, the most rows of each, and the most rows of all.
constexpr int kMaxDecodeHeads = 32, kMaxDecodeRows = 32, kMaxDecodeTileRows = 256;
/// The most keys in a block of a decode kernel, and the most columns.
constexpr int kMaxDecodeKeys = 512, kMaxHeadColumns = 576;
/// The scratch that the integer decode kernel needs for each 128 columns of a row, for its query and again for P V.
constexpr int kIntegerSectionFloats = 176;
/// The most panels whose terms of dK and dV the backward kernel sums in registers.
constexpr int kGroupPanels = 4;
/// Two matrices of such a group's rows, in pairs. It is an odd number of cache lines.
constexpr int64_t kRowPairsStride = kGroupPanels * kMaxPanelRows + kMaxLanes;

constexpr int kCacheLine = 64;
/// The locality with which __builtin_prefetch loads into the second-level cache.
constexpr int kIntoL2 = 2;

/// Rows of one of the caller's tensors. Element c of row r is base[offsets[r] + c * column_stride].
struct Rows {
  void* base;
  const int64_t* offsets;
  int64_t column_stride;
  int count, columns;
  DType dtype;
  /// kInt8Rows or kInt4Rows for the rows of such a cache, and else 0. Then the offsets count bytes, and the columns are
  /// whole groups. Only the decode kernels and IntegerKernels take these.
  uint8_t integers = 0;
};

/// In a paged cache, column c of a row lies at c / size * stride + c % size * column_stride.
struct ColumnGroups {
  int64_t size, stride;
};

/// What turns a dot product into a score. common/score_params.h says how the softmax scale is divided up.
struct ScoreParams {
  float query_scale;       ///< The part of the scale that is multiplied into the packed queries
  float score_scale;       ///< The rest of it; applied only if `transform` is set
  bool transform;          ///< Whether the scores need a pass for score_scale
  PresetPrograms presets;  ///< A program for the score takes the place of that pass.
  float preset_numbers[variant::kMaxPresetNumbers];
  float exp_scale;             ///< A stored score times this is the true score. At least 1; folded into the exp.
  uint32_t dropout_threshold;  ///< Zero if there is no dropout
  float keep_scale;            ///< Dropout's 1 / (1 - p)
  float shrink;                ///< Multiplies P before P V. It is 1 unless an accumulator has overflowed.
};

/// Query rows that go through a kernel together, with the state of their online softmax. Lanes past the last row are
/// computed and dropped.
struct alignas(64) Panel {
  float row_max[kMaxPanelRows], row_sum[kMaxPanelRows];
  float per_head[kMaxPanelRows];    ///< An input of the presets
  int32_t position[kMaxPanelRows];  ///< The key that the query sits on
  /// The keys that the causal rule, the window and the key range leave visible. Neither decreases from row to row, but
  /// in the gathered kernel.
  int32_t first_key[kMaxPanelRows], end_key[kMaxPanelRows];
  int32_t batch[kMaxPanelRows], head[kMaxPanelRows], query[kMaxPanelRows];  ///< Only with functions
  int32_t row_bit[kMaxPanelRows];  ///< In ListedKeys::seen_by: that of its lane if gathered, and of its query if chosen
  uint32_t dropout_counter[kMaxPanelRows], dropout_twist[kMaxPanelRows];  ///< The state of the hash at key 0
  float* queries;                                                         ///< From AttentionKernel::pack_queries
  float* acc;  ///< The accumulator: P V in the kernel's own layout, or dQ as padded rows in the backward pass
  int rows;
  float key_factor;  ///< Multiplies q . k first of all. It is what the queries could not take of an fp8 cache's scale.
  RowOrigin origin;  ///< Of its first row
  bool listed;       ///< Whether the rows have the order of a list, so that the functions need their indices one by one
};

struct Calibration;

/// Keys in ascending order, of which only the distances count, and the bits of the rows that see each. Both arrays have
/// room for kMaxLanes more.
struct ListedKeys {
  int32_t* keys;
  int32_t* seen_by;  ///< See Panel::row_bit. Null if all the rows see all the keys.
};

/// A block of one head's keys, with their values. They are consecutive in the sequence, or in a list of chosen keys.
struct KvBlock {
  Rows keys, values;
  float *packed_keys, *packed_values;  ///< Scratch for packing, each with room for kMaxLanes more rows
  int first_key;
  int place;          ///< Of the first key, in the list if there is one, and else in the sequence
  ListedKeys listed;  ///< Null without a list
  /// A sequence's blocks lie on a fixed grid. A work tile that starts within one skips this many of its keys, which is
  /// an even number in the forward pass.
  int skipped;
  const Calibration* calibration;  ///< Only for the 8-bit kernel
};

/// Rows that are still to be prefetched; at least one.
struct PrefetchRows {
  const char* base;
  const int64_t *next, *end;  ///< Their offsets
  int64_t element_bytes, row_bytes;
};

/// What the products prefetch while they compute, from the top down.
struct PrefetchStack {
  PrefetchRows *bottom, *top;
  int64_t interval;  ///< Iterations of a product's inner loop from one row's prefetch to the next
};

/// Neighbouring KV heads that the decode kernel takes in one step, each with one panel. With a mask there is only one.
struct DecodeHeads {
  int count;
  bool interleave;      ///< Whether to reorder the keys as decode/streams.h says. Not with a mask.
  bool values_in_keys;  ///< Whether the values are a view of the keys, as in MLA, and so in cache once those are read
  Panel* panels[kMaxDecodeHeads];
  int64_t key_stride, value_stride;  ///< From one head to the next
  Rows next_keys;                    ///< To prefetch: the first head's keys in the next step; perhaps none
  Rows next_values;                  ///< Likewise; given only if this step's block is a copy, and so in cache already
  float* pv;                         ///< Scratch for P V of all the panels
  int32_t* key_indices;              ///< Scratch for the index of each key of a block
};

/// Evenly spaced keys that the same rows of a vector see.
struct KeyRun {
  int32_t first_key;
  uint16_t lanes;  ///< A bit for each of those rows
  uint8_t count, step;
};

struct KeyRuns {
  const KeyRun *first, *end;
};

/// One step of the online softmax: a panel against keys begin <= j < end of a block, counted from the block's start.
/// `begin` is even.
struct Step {
  const ScoreParams* params;
  Panel* panel;
  const KvBlock* block;
  int begin, end;
  Rows mask;  ///< From key `begin`. It has no rows, one for all queries, or one for each.
  PrefetchStack* prefetch;
  float* scores;  ///< Scratch for S and then P: a panel by a block
  float* bias;    ///< Scratch of the same size, for the mask as floats
  /// Only for the decode kernel. `panel` and `block` are then the first head's, and `scores` has room for all heads.
  const DecodeHeads* heads;
  ScoreFunctions* functions;  ///< Null if the call has neither a score function nor a mask function
  int masked_begin,
      masked_end;  ///< The mask function hides no key outside these, which count from the sequence's start.
  /// Only for the gathered kernel, whose `begin` and `end` take the whole block or none of it: the runs of each vector
  /// of rows that reach into the block.
  KeyRuns runs[kPanelVectors];
  /// The block's own list, with which `begin` is 0. For the gathered kernel it is scratch, in which each vector of rows
  /// lists its keys, counted from the block's start.
  ListedKeys listed;
};

/// The operands of S = Q K^T for one panel. The backward pass computes dP = dO V^T in the same way.
struct QkProduct {
  const float* queries;  ///< From AttentionKernel::pack_queries
  int rows;
  const Rows* keys;
  const float* packed_keys;  ///< From AttentionKernel::pack_keys
  int begin;
  int counts[kPanelVectors];  ///< How many keys from `begin` on each vector of rows needs. They never decrease.
  PrefetchStack* prefetch;
  float* scores;   ///< The result, as [key - begin][row of a whole panel]
  float* staging;  ///< Scratch for a panel by a block
};

struct BackwardGroup;

/// One kernel family, compiled for one instruction set.
struct AttentionKernel {
  /// Multiplies a panel's queries by `scale`, and lays them out for Q K^T. `staging` has room for the panel's rows.
  void (*pack_queries)(const Rows& queries, float scale, float* staging, float* packed);
  /// Packs K and V, once for all the panels of a query tile. Null if the kernel reads them where they are. They may
  /// be fp8, and e4m3 reads kE4m3Factor times too small.
  void (*pack_block)(const KvBlock& block);
  /// S = Q K^T, the online softmax, and acc = acc * rescale + P V.
  void (*attend)(const Step& step);
  /// Gives the panel's accumulator as padded rows, in place or in `staging`.
  float* (*unpack_acc)(const Panel& panel, int columns, float* staging);
  /// Optional: unpack_acc, all_finite and write_rows in one pass, for contiguous rows of whole vectors. It returns
  /// whether the accumulator was finite, and writes either way.
  bool (*write_acc)(const Panel& panel, const float* factors, const Rows& target);
  /// The multiply-adds that one iteration of a product does for each row. It sets the interval of prefetching.
  int work_per_iteration;

  /// Q K^T by itself, rounded as in `attend`, for the backward pass. `packed` has room for kOverrun more rows.
  void (*pack_keys)(const Rows& keys, float* packed);
  void (*multiply_qk)(const QkProduct& product);
  /// multiply_qk may start at any row r of a panel that is a multiple of this, given `queries + r`.
  int row_alignment;
  /// Packs the right operand of dQ, dK or dV, as words in the order [column / kMaxLanes][row][column % kMaxLanes].
  void (*pack_columns)(const Rows& source, float* target);
  /// Adds a group's terms to the accumulators of dQ, dK and dV. The decode kernels lack these two.
  void (*accumulate_gradients)(const BackwardGroup& group);
};

/// What the backward pass knows about each row: P = exp((score - row_max) - log_sum), and dS = P (dP - delta). A row
/// with no score and no sink has a row_max of +inf, which makes all its P zero.
struct alignas(64) RowStats {
  float row_max[kMaxPanelRows], log_sum[kMaxPanelRows], delta[kMaxPanelRows];
};

/// A step of the backward pass. The block's values are packed as its keys are. `scores` and `grad_scores` have room for
/// kOverrun more keys at both ends.
struct BackwardStep : Step {
  const RowStats* stats;
  const float* grad_out;             ///< dO, packed as the queries are
  float* grad_scores;                ///< Scratch for dP and then dS
  float* grad_mask;                  ///< The mask's accumulator at the block's first key; null if it has no gradient
  const int64_t* grad_mask_offsets;  ///< Of each row in `grad_mask`
};

/// Consecutive panels against one key block. The gradients still lack the softmax scale and dropout's keep_scale.
struct BackwardGroup {
  const AttentionKernel* kernel;
  BackwardStep steps[kGroupPanels];
  int panels, rows;
  const float *queries, *grad_out, *keys;  ///< From pack_columns. The gathered kernel has no use for `keys`.
  float *grad_k, *grad_v;                  ///< Accumulators: padded rows, with room for kOverrun more
  /// The accumulators' row for each of the block's keys, and for kOverrun more. If null, they are the first rows.
  const int32_t* slots;
  float* staging;  ///< Scratch for a panel by a block
  /// Scratch for P and dS in bfloat16: kRowPairsStride words for each key, with kOverrun more keys before the block and
  /// kMaxLanes after it
  float* row_pairs;
};

/// Padded rows, with room for a vector more after the last.
struct FloatRows {
  float* first;
  int count, columns;
};

/// A rotary embedding: column c < count is rotated with column c + distance. A distance of 0 stands for interleaved
/// pairs, where both columns of a pair have an entry in the tables, and the second's `sin` is negated.
struct Angles {
  const float *cos, *sin;  ///< Padded rows
  int count, distance;
};

struct MaskKernels {
  /// Turns rows of booleans into rows of bits, which are `stride` words apart and end in zeros.
  void (*pack_flags)(const Rows& flags, uint64_t* words, int64_t stride);
  /// Counts the bits of a | b.
  int64_t (*count_either)(const uint64_t* a, const uint64_t* b, int64_t words);
};

/// For an int8 or int4 cache, whose keys and values are rotated. problem/integer_rows.h has the terms.
struct IntegerKernels {
  /// Into contiguous rows of float32 or bfloat16.
  void (*dequantize)(Rows source, const Rows& target);
  /// Multiplies by `factor` and rotates, into rows of whole groups of floats.
  void (*rotate_queries)(const Rows& queries, float factor, float* target);
  /// Undoes the rotation of such rows, perhaps in place.
  void (*restore_values)(const float* source, const FloatRows& target);
};

/// For writing to a quantised cache.
struct EncodeKernels {
  /// Divides each head by its scale. The codes lie as the floats do, padding included.
  using Fp8 = void (*)(const FloatRows& heads, const float* scales, uint8_t* codes);
  Fp8 e4m3, e5m2;
  /// Into rows of an int8 or int4 cache. The heads' padding must be zero.
  void (*integers)(const FloatRows& heads, const Rows& target);
};

/// Decode on the codes of an int8 or int4 cache, by the format of its keys.
struct IntegerDecodeKernels {
  AttentionKernel int8, int4;
};

/// What every instruction set provides.
struct Kernels {
  int lanes;
  AttentionKernel prefill, decode, gathered;
  /// Converts rows to padded rows of floats.
  void (*read_rows)(const Rows& source, float* target);
  /// Stores each padded row times its factor.
  void (*write_rows)(const float* source, const float* factors, const Rows& target);
  /// Copies rows of a paged cache as they are, one after another.
  void (*copy_rows)(const Rows& source, ColumnGroups groups, void* target);
  bool (*all_finite)(const float* padded_rows, int64_t floats);
  /// RMSNorm. `weight` is a padded row.
  void (*normalize_rows)(const FloatRows& rows, const float* weight, float eps);
  void (*rotate_rows)(const FloatRows& rows, const Angles& angles);
  FunctionKernels functions;
  MaskKernels masks;
  IntegerKernels integers;
  EncodeKernels encode;
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kNeonKernels;
extern const AttentionKernel kAvx512Bf16Prefill, kAvx512Bf16Decode, kAmxPrefill;
extern const IntegerDecodeKernels kAvx512Bf16IntegerDecode, kAvx512VnniIntegerDecode, kAvxVnniIntegerDecode,
    kAvx2IntegerDecode, kNeonIntegerDecode;

}  // namespace foveal::cpu
