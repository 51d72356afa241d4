// What the ops know of the batch that they are running on.
#pragma once

#include <algorithm>
#include <vector>

#include "buffer.h"
#include "pool.h"

namespace kvbaton {

using BlockTable = std::vector<int64_t>;

// Consecutive tokens of one sequence.
struct Span {
  std::vector<int64_t> tokens;
  int64_t start;
  std::vector<BlockTable> tables;  // one for each cache group
  int64_t logit_rows;
};

struct Pass {
  struct Row {
    Size token, position;
  };

  Pool::Turn& turn;
  const std::vector<Span>& spans;
  std::vector<Row> rows;
  std::vector<Size> first_rows;  // of each span
  std::vector<Size> selected;    // the rows that want logits
  // [cache group][row]: where the row's KV goes, relative to a head's place in block 0.
  std::vector<std::vector<Size>> slots;

  // How many of the buffer's rows are in use.
  Size count(const Buffer& buffer) const {
    return Size(buffer.selected ? selected.size() : rows.size()) * buffer.rows_per_token;
  }

  // Calls task(index) for each index below `total`, where one call handles about `elements` values.
  template <class Task>
  void each(Size total, Size elements, const Task& task) const {
    constexpr Size kTaskElements = 8192;  // fewer are not worth handing to another thread
    const Size step = ceil_div(kTaskElements, elements);
    turn.run(ceil_div(total, step), [&](Size index) {
      for (Size i = index * step; i < std::min(total, (index + 1) * step); ++i) task(i);
    });
  }

  template <class Task>
  void each_row(const Buffer& buffer, const Task& task) const {
    each(count(buffer), buffer.width, task);
  }

  // Writes the zeros that end each row, for an op that works by heads.
  void pad(const Buffer& buffer) const {
    if (buffer.width == padded(buffer.width)) return;
    for (Size row = 0; row < count(buffer); ++row) {
      auto zero = [&](auto* values) { std::fill(values + buffer.width, values + padded(buffer.width), 0); };
      buffer.rounded ? zero(buffer.row<bf16>(row)) : zero(buffer.row<float>(row));
    }
  }
};

}  // namespace kvbaton
