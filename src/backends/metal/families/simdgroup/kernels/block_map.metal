// Fills the block map, and reports the functions' faults. It takes only the macros of functions.h, so that one compiled
// kernel serves both passes and every tile.
//
// A threadgroup is one SIMD group, and fills one word of the map. Each lane first bounds the functions over one block.
// The lanes then visit together the positions of each block that the bounds have not settled. With a mask tensor, that
// is every block which they do not hide.
#include "backends/metal/common/kernels/functions.h"
#include "block_map.h"
#include "faults.h"
#include "prefix_lists.h"

// A work tile, and the query head that streams past it if it is transposed.
struct Scope {
  WorkTile tile;
  uint member;
  const device int* prefix_lists;  // if it is a shared tile
};

FV_INLINE ScoreIndex index_at(constant AttentionParams& p, Scope scope, Row row, int column) {
  if (p.lookup == kSharedTiles) {
    const PrefixMember member = member_at(p, scope.prefix_lists, row);
    return ScoreIndex{member.sequence, row.head, member.query, column};
  }
  const int own = row.position - scope.tile.sequence.offset;
  if (p.transposed == 0) return ScoreIndex{row.batch, row.head, own, column};
  return ScoreIndex{row.batch, row.head * p.heads_per_kv + scope.member, column, own};
}

// Over all the heads that share the tile. Its first rows have one each. The rows of a shared tile are of many
// sequences, and are bounded one by one.
FV_INLINE BlockBounds bound_block(constant MapParams& m, const thread Functions& functions, Scope scope, Range block) {
  constant AttentionParams& p = m.attention;
  const bool alone = p.lookup == kSharedTiles;
  BlockBounds all = BlockBounds{false, true, false};
  for (int i = 0; i < min(m.bounded_heads, scope.tile.rows); ++i) {
    const Row top = row_at(p, scope.tile, alone ? i : 0), bottom = row_at(p, scope.tile, alone ? i : m.tile_rows - 1);
    ScoreIndex first = index_at(p, scope, top, block.first);
    first.head = index_at(p, scope, row_at(p, scope.tile, i), 0).head;
    const BlockBounds one = bounds_function(functions, first, index_at(p, scope, bottom, block.end - 1));
    all = BlockBounds{all.may_see_any || one.may_see_any, all.sees_all && one.sees_all, all.may_fault || one.may_fault};
  }
  return all;
}

// The mask tensor's entry, as a bias.
FV_INLINE float bias_at(constant AttentionParams& p, const device uchar* mask, Row row, ScoreIndex at, int column) {
  if (!present(p.mask)) return 0.0f;
  const long entry = offset_of(p.mask, row.batch, row.token, at.head) + column * p.mask.column_stride;
  if (p.mask.dtype != kBoolean) return load_floating(mask, p.mask, entry);
  return mask[entry] != 0 ? 0.0f : as_type<float>(kMinusInfinityBits);
}

// Whether the masks show any of the block's positions that the window leaves visible, and whether they alter any.
FV_INLINE bool2 visit_block(constant MapParams& m, const thread Functions& functions, Scope scope, Range block,
                            bool may_fault, const device uchar* mask, device Fault* faults, uint lane) {
  constant AttentionParams& p = m.attention;
  const bool by_column = m.lines_are_columns != 0, tensor_counts = p.mask.dtype == kBoolean || !kHasMaskFunction;
  const int rows = min(m.tile_rows, scope.tile.rows), columns = block.end - block.first;
  const int lines = m.lines_are_equal != 0 ? 1 : by_column ? columns : rows;
  bool shows = false, alters = false, reports = may_fault;
  for (int line = 0; line < lines; ++line) {
    for (int along = int(lane); along < (by_column ? rows : columns); along += kLanes) {
      const Row row = row_at(p, scope.tile, by_column ? along : line);
      const int column = block.first + (by_column ? line : along);
      const Range own = within(p, block, row.position, row.position);
      if (m.lines_are_equal == 0 && (column < own.first || column >= own.end)) continue;
      const ScoreIndex at = index_at(p, scope, row, column);
      const float bias = bias_at(p, mask, row, at, column);
      const bool by_function = !mask_function(functions, at), by_tensor = is_minus_infinity(bias);
      shows = shows || !(by_function || by_tensor);
      alters = alters || by_function || (tensor_counts && !is_zero(bias));
      if (reports && !by_tensor && fault_function(functions, at)) {
        report_function_fault(faults, p.fault_tag, at.query, at.key);
        reports = false;
      }
    }
    // Under a bias or a fine pattern, the first line usually settles the block.
    if (line == 0 && !may_fault && simd_any(shows) && simd_any(alters)) break;
  }
  const bool any_shown = simd_any(shows), any_altered = simd_any(alters);
  return bool2(any_shown, any_altered);
}

FV_INLINE Range block_at(Range columns, uint block, int block_rows) {
  const int first = columns.first + int(block) * block_rows;
  return Range{first, min(first + block_rows, columns.end)};
}

// What a word of the map is for. These undo rows_of.
struct WordOwner {
  uint list, launched;  // its tile
  uint member, first_block;
  bool exists;
};

FV_INLINE WordOwner owner_of(constant AttentionParams& p, uint word) {
  constant BlockMap& map = p.map;
  const uint row = map.first_tile + word / map.words / map.members;
  return WordOwner{row / p.tiles_per_head, row % p.tiles_per_head, word / map.words % map.members,
                   word % map.words * kLanes, true};
}

// A ragged map has words to spare, after those of the last sequence.
FV_INLINE WordOwner ragged_owner_of(constant AttentionParams& p, const device Sequence* sequences, uint word) {
  const uint members = p.map.members, list = word / (p.map.ragged_words * members);
  word %= p.map.ragged_words * members;
  const Sequence sequence = sequences[find_sequence(sequences, p.listed, kMapWord, word / members)];
  if (sequence.words == 0) return WordOwner{0, 0, 0, 0, false};
  word -= sequence.first_word * members;
  const uint row = word / sequence.words;
  return WordOwner{list, reorder(p, sequence.first_tile + row / members), row % members, word % sequence.words * kLanes,
                   true};
}

[[kernel]] void map_blocks(constant MapParams& m [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
                           device uint2* words [[buffer(2)]], device Fault* faults [[buffer(3)]],
                           const device uchar* mask [[buffer(4)]],
                           FV_FUNCTION_PARAMS uint3 group [[threadgroup_position_in_grid]],
                           uint lane [[thread_index_in_simdgroup]]) {
  constant AttentionParams& p = m.attention;
  constant BlockMap& map = p.map;
  const Functions functions = FV_FUNCTIONS;

  const uint word = m.first_word + group.x;
  const WordOwner owner = map.ragged_words == 0 ? owner_of(p, word) : ragged_owner_of(p, sequences, word);
  if (!owner.exists) return;
  // Of the tiles that share a row, this is the first.
  const uint first_list = owner.list / map.head_groups * p.head_groups + owner.list % map.head_groups;
  const uint index = first_list * p.tiles_per_head + owner.launched, first_block = owner.first_block;
  const device int* lists = reinterpret_cast<const device int*>(sequences);
  const WorkTile tile =
      p.lookup == kSharedTiles ? shared_tile_at(p, lists, index) : work_tile_at(p, sequences, index, uint(m.tile_rows));
  const Scope scope = Scope{tile, owner.member, lists};
  if (scope.tile.rows <= 0) return;
  const Range columns = columns_of(p, scope.tile, m.tile_rows);
  if (block_at(columns, first_block, m.block_rows).first >= columns.end) return;

  const Range own = block_at(columns, first_block + lane, m.block_rows);
  BlockBounds bounds = BlockBounds{false, false, false};
  if (own.first < own.end) bounds = bound_block(m, functions, scope, own);
  const bool is_full = bounds.sees_all && !present(p.mask);
  const uint open = lanes_where(bounds.may_see_any && !is_full);
  const uint faulty = lanes_where(bounds.may_fault && p.transposed == 0);
  uint seen = lanes_where(is_full), partial = 0;
  for (uint left = open | faulty; left != 0; left &= left - 1) {
    const Range block = block_at(columns, first_block + ctz(left), m.block_rows);
    const bool2 found = visit_block(m, functions, scope, block, (faulty >> ctz(left) & 1) != 0, mask, faults, lane);
    if (found[0]) seen |= 1u << ctz(left);
    if (found[1]) partial |= 1u << ctz(left);
  }
  if (lane == 0) words[word] = uint2(seen, partial);
}
