// Blocks are classified by the functions' bounds, and where those cannot tell, by visiting the positions.
#include "backends/cpu/masks/classify.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/functions/compile.h"
#include "backends/cpu/masks/mask_tensor.h"
#include "backends/cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

struct ListPrograms {
  CompiledFunction bounds, mask, fault;
};

/// One thread's work on rows of blocks.
class Classifier {
 public:
  Classifier(const AttentionProblem& problem, const Kernels& kernels, const ListPrograms& programs)
      : problem_(problem), kernels_(kernels), scratch_([&](Arena& arena) {
          bounds_ = programs.bounds.evaluator(arena);
          mask_ = programs.mask.evaluator(arena);
          fault_ = programs.fault.evaluator(arena);
        }) {}

  void classify(BlockRow& row) {
    row_ = &row;
    keys_ = keys_by_position(problem_, row.sequence, row.queries);
    if (keys_.empty()) return;
    const int64_t first = keys_.begin / kBlockSide, end = ceil_div(keys_.end, kBlockSide);
    append(first, {});
    for (int64_t block = first; block < end && !row.fault; block += kBatch) {
      std::array<Cells, kBatch> storage{};
      const std::span cells = std::span(storage).first(std::min(kBatch, end - block));
      for (head_ = row.heads.begin; head_ < row.heads.end; ++head_) add_head(block, cells);
      for (int64_t i = 0; i < std::ssize(cells); ++i) append(block + i + 1, cells[i]);
    }
  }

 private:
  /// The blocks whose bounds are computed together.
  static constexpr int64_t kBatch = 256;

  void append(int64_t end_block, const Cells& cells) {
    std::vector<BlockRun>& runs = row_->runs;
    if (runs.empty() || runs.back().cells != cells) runs.push_back({.cells = cells});
    runs.back().end_key = end_block * kBlockSide;
  }

  Range keys_of(int64_t block) const {
    return {std::max(keys_.begin, block * kBlockSide), std::min(keys_.end, (block + 1) * kBlockSide)};
  }

  MaskTensor mask_tensor() const { return {problem_.mask, kernels_, row_->sequence.batch, head_}; }

  RowOrigin origin(int64_t query) const {
    return {static_cast<int32_t>(row_->sequence.batch), static_cast<int32_t>(head_), static_cast<int32_t>(query), 0};
  }

  void add_head(int64_t first_block, std::span<Cells> blocks) {
    std::array<Cells, kBatch> storage;
    const std::span own = std::span(storage).first(blocks.size());
    std::ranges::fill(own, Cells{.visible = ~uint64_t{0}});
    if (bounds_.program != nullptr) apply_functions(first_block, own);
    if (lists_mask_tensor(problem_)) {
      const Range keys{first_block * kBlockSide, keys_of(first_block + std::ssize(own) - 1).end};
      mask_tensor().apply(row_->queries, keys, own);
    }
    for (size_t i = 0; i < own.size(); ++i) blocks[i].visible |= own[i].visible, blocks[i].masked |= own[i].masked;
  }

  struct Bounds {
    bool any_visible, all_visible, any_fault;
  };

  /// Calls visit(index, bounds) for up to kBatch ranges of keys, none of them empty.
  template <class KeysAt, class Visit>
  void for_each_bounds(Range queries, int count, const KeysAt& keys_at, const Visit& visit) {
    const int lanes = kernels_.lanes, vectors = ceil_div(count, lanes);
    int32_t first_keys[kBatch], last_keys[kBatch];
    for (int i = 0; i < vectors * lanes; ++i) {
      // Bounds take only blocks that the call has, so the padding repeats the last.
      const Range keys = keys_at(std::min(i, count - 1));
      first_keys[i] = static_cast<int32_t>(keys.begin);
      last_keys[i] = static_cast<int32_t>(keys.end - 1);
    }
    uint16_t results[3 * kBatch];
    bounds_.pairs = {};  // It would take these ranges for others that begin alike.
    kernels_.functions.test(bounds_,
                            {.origin = origin(queries.begin),
                             .vectors = vectors,
                             .first_key = first_keys[0],
                             .keys = first_keys,
                             .key_count = count,
                             .last_query = static_cast<int32_t>(queries.end - 1),
                             .last_keys = last_keys},
                            results);
    for (int i = 0; i < count; ++i) {
      const auto holds = [&](int result) { return (results[result * vectors + i / lanes] >> i % lanes & 1) != 0; };
      visit(i, Bounds{holds(0), holds(1), holds(2)});
    }
  }

  /// A block that the bounds leave open.
  struct OpenBlock {
    Range keys;
    Cells* cells;
  };

  void apply_functions(int64_t first_block, std::span<Cells> blocks) {
    open_.clear();
    const auto keys_at = [&](int i) { return keys_of(first_block + i); };
    for_each_bounds(row_->queries, static_cast<int>(blocks.size()), keys_at, [&](int i, Bounds bounds) {
      if (fault_.program != nullptr && bounds.any_fault && !row_->fault) find_fault(keys_at(i));
      if (!bounds.any_visible) {
        blocks[i] = {.masked = ~uint64_t{0}};
      } else if (!bounds.all_visible && mask_.program != nullptr) {
        open_.push_back({keys_at(i), &blocks[i]});
      }
    });
    // The bounds of a read would search as much of its tensor as a visit does.
    const bool by_bounds = std::ranges::none_of(functions_of(problem_).bounds.nodes, [](const variant::Node& node) {
      return node.op == variant::Op::least || node.op == variant::Op::greatest;
    });
    for (size_t first = 0; by_bounds && first < open_.size(); first += kBatch / kBlockCells) {
      bound_cells(std::span(open_).subspan(first, std::min<size_t>(kBatch / kBlockCells, open_.size() - first)));
    }
    for (const OpenBlock& block : open_) {
      if (!by_bounds || !seems_tight(block)) *block.cells = visit_cells(row_->queries, block.keys);
    }
  }

  /// The queries of a row of cells, and the keys of a column. Either may be empty.
  Range queries_of_cell(int64_t row) const {
    const int64_t first = row_->queries.begin + row * kCellSide;
    return row_->queries.within({first, first + kCellSide});
  }
  static Range keys_of_cell(const OpenBlock& block, int64_t column) {
    const int64_t first = block.keys.begin / kBlockSide * kBlockSide + column * kCellSide;
    return block.keys.within({first, first + kCellSide});
  }

  /// A cell that its own bounds leave open counts as both visible and masked.
  void bound_cells(std::span<const OpenBlock> blocks) {
    for (const OpenBlock& block : blocks) *block.cells = {};
    const auto own_keys = [&](int i) { return keys_of_cell(blocks[i / kBlockCells], i % kBlockCells); };
    const auto keys_at = [&](int i) { return own_keys(i).empty() ? blocks[i / kBlockCells].keys : own_keys(i); };
    for (int64_t row = 0; !queries_of_cell(row).empty(); ++row) {
      for_each_bounds(queries_of_cell(row), static_cast<int>(blocks.size() * kBlockCells), keys_at,
                      [&](int i, Bounds bounds) {
                        if (own_keys(i).empty()) return;
                        Cells& cells = *blocks[i / kBlockCells].cells;
                        const int64_t bit = row * kBlockCells + i % kBlockCells;
                        cells.visible |= uint64_t{bounds.any_visible} << bit;
                        cells.masked |= uint64_t{!bounds.any_visible || !bounds.all_visible} << bit;
                      });
    }
  }

  /// Visits the first and the last of a block's open cells. If both are truly partial, the others are taken to be.
  bool seems_tight(const OpenBlock& block) {
    const uint64_t open = block.cells->visible & block.cells->masked;
    const auto is_partial = [&](int bit) {
      const Cells found = visit_cells(queries_of_cell(bit / kBlockCells), keys_of_cell(block, bit % kBlockCells));
      return found.visible != 0 && found.masked != 0;
    };
    return open == 0 || (is_partial(std::countr_zero(open)) && is_partial(63 - std::countl_zero(open)));
  }

  /// Calls visit(first query, rows, lanes) for each vector of queries. `rows` has a bit for each of them, and so does
  /// `lanes` for each key, with the function's result.
  template <class Visit>
  void evaluate(Evaluator& function, Range queries, Range keys, const Visit& visit) {
    uint16_t lanes[kBlockSide];
    const auto count = static_cast<int>(keys.end - keys.begin);
    for (int64_t query = queries.begin; query < queries.end; query += kernels_.lanes) {
      kernels_.functions.test(
          function, {.origin = origin(query), .vectors = count, .first_key = static_cast<int>(keys.begin)}, lanes);
      const int64_t rows = std::min<int64_t>(kernels_.lanes, queries.end - query);
      visit(query, static_cast<uint16_t>((1U << rows) - 1), std::span<const uint16_t>(lanes, count));
    }
  }

  Cells visit_cells(Range queries, Range keys) {
    Cells cells;
    evaluate(mask_, queries, keys, [&](int64_t query, uint16_t rows, std::span<const uint16_t> lanes) {
      for (int64_t cell = keys.begin / kCellSide; cell * kCellSide < keys.end; ++cell) {
        const int64_t begin = std::max(cell * kCellSide, keys.begin), end = std::min((cell + 1) * kCellSide, keys.end);
        uint16_t any = 0, all = rows;
        for (const uint16_t visible : lanes.subspan(begin - keys.begin, end - begin)) any |= visible, all &= visible;
        const uint64_t bit = uint64_t{1} << (query / kCellSide % kBlockCells * kBlockCells + cell % kBlockCells);
        if ((any & rows) != 0) cells.visible |= bit;
        if (all != rows) cells.masked |= bit;
      }
    });
    return cells;
  }

  void find_fault(Range keys) {
    evaluate(fault_, row_->queries, keys, [&](int64_t first_query, uint16_t rows, std::span<const uint16_t> lanes) {
      uint16_t any = 0;
      for (const uint16_t faults : lanes) any |= faults;
      for (int lane = 0; (any & rows) >> lane != 0 && !row_->fault; ++lane) {
        const int64_t query = first_query + lane, end = std::min(keys.end, row_->sequence.end_key(problem_, query));
        for (int64_t key = std::max(keys.begin, row_->sequence.first_key(problem_, query)); key < end; ++key) {
          if ((lanes[key - keys.begin] >> lane & 1) == 0 || mask_tensor().hides(query, key)) continue;
          row_->fault = {query, key};
          break;
        }
      }
    });
  }

  const AttentionProblem& problem_;
  const Kernels& kernels_;
  Evaluator bounds_{}, mask_{}, fault_{};
  Scratch scratch_;

  BlockRow* row_ = nullptr;
  Range keys_{};  // What position leaves visible to any of the row's queries
  int64_t head_ = 0;
  std::vector<OpenBlock> open_;
};

}  // namespace

void classify(const AttentionProblem& problem, const Kernels& kernels, int threads, std::span<BlockRow> rows) {
  const variant::Variant& functions = functions_of(problem);
  const ListPrograms programs{.bounds{functions, functions.bounds, {kernels.lanes, 1, false}},
                              .mask{functions, functions.mask, {kernels.lanes, 1, true}},
                              .fault{functions, functions.fault, {kernels.lanes, 1, true}}};
  constexpr int64_t kMinParallelKeys = 2048;
  int64_t keys = 0;
  for (const BlockRow& row : rows) keys += row.sequence.key_end - row.sequence.key_start;
  in_parallel({std::ssize(rows), keys < kMinParallelKeys ? 1 : threads}, [&](TaskQueue& queue) {
    Classifier classifier(problem, kernels, programs);
    queue.drain([&](int64_t index) { classifier.classify(rows[index]); });
  });
}

}  // namespace foveal::cpu
