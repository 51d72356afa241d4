#include "program.h"

#include <algorithm>
#include <cstring>

#include "scalar.h"

namespace kvbaton {
namespace {

// A task multiplies a panel by as many rows as stay in the L2 cache for the next panel, in whole tiles.
constexpr Size kRowBlockBytes = 384 << 10, kRowBlockUnit = 12;
// Query rows that share one repacking of the keys and values.
constexpr Size kAttentionRows = 48;
// Less than this many elements is not worth handing to another thread.
constexpr Size kTaskElements = 8192;

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
Size row_stride(Size capacity, Size width, bool rounded) {
  require(capacity > 0 && capacity <= 1 << 24 && width > 0 && width <= 1 << 23, "a buffer's size is out of range");
  const Size line = rounded ? 32 : 16;
  return (padded(width) / line | 1) * line;
}

struct alignas(64) Line {
  char bytes[64];
};

// This thread's memory for the task at hand, which grows to the most that any has needed.
Line* scratch_lines(Size count) {
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), count));
  return lines.data();
}

bf16* bf16_scratch(Size count) { return reinterpret_cast<bf16*>(scratch_lines(ceil_div(2 * count, sizeof(Line)))); }

AttentionScratch attention_scratch(Size rows, Size head_dim) {
  const Size width = padded(head_dim);
  const Size bytes[] = {
      2 * rows * width,     2 * kRun * width, 4 * rows * kStretch, 2 * rows * kStretch, 4 * rows * width,
      4 * rows * kSumLanes, 4 * rows};
  Size starts[std::size(bytes) + 1] = {};
  for (size_t i = 0; i < std::size(bytes); ++i) starts[i + 1] = starts[i] + ceil_div(bytes[i], sizeof(Line));
  Line* lines = scratch_lines(starts[std::size(bytes)]);
  auto halves = [&](int i) { return reinterpret_cast<bf16*>(&lines[starts[i]]); };
  auto floats = [&](int i) { return reinterpret_cast<float*>(&lines[starts[i]]); };
  return {halves(0), halves(1), floats(2), halves(3), floats(4), floats(5), floats(6)};
}

template <class From, class To>
void convert(const From* from, Size count, To* to, To* end) {
  if constexpr (std::is_same_v<From, To>) {
    std::copy_n(from, count, to);
  } else if constexpr (std::is_same_v<To, bf16>) {
    std::transform(from, from + count, to, to_bf16);
  } else {
    std::transform(from, from + count, to, to_float);
  }
  std::fill(to + count, end, To{});
}

const float* or_null(Vector vector, Size offset = 0) { return vector.empty() ? nullptr : vector.data() + offset; }

}  // namespace

Buffer::Buffer(Size capacity, Size width, bool rounded, bool selected)
    : capacity(capacity),
      width(width),
      stride(row_stride(capacity, width, rounded)),
      rounded(rounded),
      selected(selected),
      memory(capacity * stride * (rounded ? sizeof(bf16) : sizeof(float))) {}

template <class Task>
void Program::Pass::each_row(const Buffer& buffer, const Task& task) const {
  const Size total = count(buffer), step = ceil_div(kTaskElements, buffer.width);
  turn.run(ceil_div(total, step), [&](Size index) {
    for (Size row = index * step; row < std::min(total, (index + 1) * step); ++row) task(row);
  });
}

Program::Program(std::shared_ptr<Pool> pool, KvCache kv, Size max_tokens)
    : pool_(pool), kernels_(pool->kernels), kv_(kv), max_tokens_(max_tokens) {
  require(kv.heads > 0 && kv.tokens_per_block > 0, "the KV cache has no heads, or no tokens in a block");
  require(kv.head_dim > 0 && kv.head_dim % kSumLanes == 0, "head_dim must be a multiple of 16");
  require(Size(kv.scales.size()) == (kv.in_fp8 ? 2 * kv.layers : 0), "an FP8 cache alone has scales, two for a layer");
}

void Program::check(const Buffer& buffer, bool rounded, bool selected) const {
  require(buffer.capacity >= max_tokens_, "a buffer has fewer rows than max_tokens");
  require(buffer.rounded == rounded, "a buffer has the wrong type for its op");
  require(buffer.selected == selected, "an op mixes all rows with selected rows");
}

Size Program::group_size(const Buffer& queries, Size layer) const {
  check(queries, true, false);
  require_below(layer, kv_.layers, "KV layer");
  require(queries.width % (kv_.heads * kv_.head_dim) == 0, "the queries do not divide among the KV heads");
  return queries.width / (kv_.heads * kv_.head_dim);
}

void Program::embed(Matrix table, Size vocab_size, BufferPtr out) {
  check(*out, false, false);
  require(table.panels == ceil_div(vocab_size, kPanel) && table.pairs == ceil_div(out->width, 2),
          "the embedding has the wrong shape");
  vocab_size_ = std::min(vocab_size_, vocab_size);
  const bf16* weights = static_cast<const bf16*>(table.data);
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      const Size token = pass.rows[row].token;
      const bf16* column = weights + (token / kPanel * table.pairs * kPanel + token % kPanel) * 2;
      float* to = out->row<float>(row);
      for (Size i = 0; i < out->width; ++i) to[i] = to_float(column[i / 2 * 2 * kPanel + i % 2]);
      std::fill(to + out->width, to + padded(out->width), 0.f);
    });
  });
}

void Program::angles(std::vector<double> frequencies, BufferPtr out) {
  check(*out, false, false);
  const Size half = Size(frequencies.size());
  require(out->width == 2 * half, "the angles have the wrong width");
  for (double f : frequencies) require(f >= 0 && f < 1e6, "a rope frequency is out of range");
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      float* to = out->row<float>(row);
      const double position = double(pass.rows[row].position);
      for (Size i = 0; i < half; ++i) cosine_and_sine(position * frequencies[i], to[i], to[half + i]);
      std::fill(to + out->width, to + padded(out->width), 0.f);
    });
  });
}

void Program::rms_norm(BufferPtr x, Vector weight, float eps, BufferPtr out) {
  check(*x, false, out->selected);
  check(*out, true, x->selected);
  require(out->width == x->width && Size(weight.size()) == padded(x->width), "the norm has the wrong width");
  ops_.push_back([=, this](const Pass& pass) {
    pass.each_row(*x, [&](Size row) {
      kernels_.rms_norm(x->row<float>(row), weight.data(), eps, x->width, padded(x->width), out->row<bf16>(row));
    });
  });
}

void Program::linear(BufferPtr x, Matrix matrix, Vector bias, BufferPtr residual, BufferPtr out) {
  const bool gated = out->rounded;
  const Size columns = gated ? kPanel / 2 : kPanel;
  check(*x, true, out->selected);
  check(*out, gated, x->selected);
  require(matrix.pairs == ceil_div(x->width, 2) && matrix.panels * columns == padded(out->width),
          "the matrix has the wrong shape");
  require(bias.empty() || Size(bias.size()) == matrix.panels * kPanel, "the bias has the wrong width");
  if (residual) {
    check(*residual, false, x->selected);
    require(!gated && residual->width == out->width, "the residual does not match the output");
  }
  const bool in_fp8 = matrix.block_pairs > 0;
  const Size panel_size = matrix.pairs * 2 * kPanel, panel_bytes = panel_size * (in_fp8 ? sizeof(fp8) : sizeof(bf16));
  const Size panel_scales = in_fp8 ? ceil_div(matrix.pairs, matrix.block_pairs) * kPanel : 0;
  require(Size(matrix.scales.size()) == matrix.panels * panel_scales, "the scales do not fit the matrix");
  const Size most_rows = std::max<Size>(4, kRowBlockBytes / (2 * x->stride) / kRowBlockUnit) * kRowBlockUnit;
  ops_.push_back([=, this](const Pass& pass) {
    const Size rows = pass.count(*x);
    if (rows == 0) return;
    const Size block = ceil_div(ceil_div(rows, ceil_div(rows, most_rows)), kRowBlockUnit) * kRowBlockUnit;
    pass.turn.run(ceil_div(rows, block) * matrix.panels, [&](Size index) {
      const Size row = index / matrix.panels * block, panel = index % matrix.panels, column = panel * columns;
      kernels_.multiply({.x = x->row<bf16>(row),
                         .x_stride = x->stride,
                         .rows = std::min(block, rows - row),
                         .panel = static_cast<const char*>(matrix.data) + panel * panel_bytes,
                         .pairs = matrix.pairs,
                         .scales = or_null(matrix.scales, panel * panel_scales),
                         .block_pairs = matrix.block_pairs,
                         .widened = in_fp8 ? bf16_scratch(panel_size) : nullptr,
                         .bias = or_null(bias, panel * kPanel),
                         .residual = residual ? residual->row<float>(row) + column : nullptr,
                         .out = gated ? nullptr : out->row<float>(row) + column,
                         .gated = gated ? out->row<bf16>(row) + column : nullptr,
                         .out_stride = out->stride});
    });
  });
}

void Program::store_kv(BufferPtr qkv, BufferPtr angles, Vector q_norm, Vector k_norm, float eps, Size layer,
                       BufferPtr queries) {
  const Size heads = group_size(*queries, layer) * kv_.heads, size = kv_.head_dim;
  check(*qkv, false, false);
  check(*angles, false, false);
  require(qkv->width == (heads + 2 * kv_.heads) * size && angles->width == size, "the heads do not fit the KV cache");
  for (Vector norm : {q_norm, k_norm}) {
    require(norm.empty() || Size(norm.size()) == padded(size), "a head's norm has the wrong width");
  }
  ops_.push_back([=, this](const Pass& pass) {
    pass.each_row(*qkv, [&](Size row) {
      const float *from = qkv->row<float>(row), *turn = angles->row<float>(row);
      const Size slot = pass.rows[row].slot;
      for (Size head = 0; head < heads; ++head, from += size) {
        kernels_.prepare_head(from, or_null(q_norm), eps, turn, size, queries->row<bf16>(row) + head * size);
      }
      bf16* rounded = kv_.in_fp8 ? bf16_scratch(size) : nullptr;
      for (bool values : {false, true}) {
        for (Size head = 0; head < kv_.heads; ++head, from += size) {
          void* to = kv_.head(layer, values, head, slot);
          kernels_.prepare_head(from, values ? nullptr : or_null(k_norm), eps, values ? nullptr : turn, size,
                                rounded ? rounded : static_cast<bf16*>(to));
          if (rounded) kernels_.narrow(rounded, kv_.scale(layer, values), size, static_cast<fp8*>(to));
        }
      }
    });
  });
}

void Program::attend(BufferPtr queries, Size layer, BufferPtr out) {
  const Size group = group_size(*queries, layer), tile_tokens = std::max<Size>(1, kAttentionRows / group);
  check(*out, true, false);
  require(out->width == queries->width, "attention's output has the wrong width");
  ops_.push_back([=, this](const Pass& pass) {
    // A head's tiles are neighbours, so that a thread finds the keys and values of the last one in its cache.
    std::vector<AttentionTile> tiles;
    Size row = 0;
    for (const Span& span : pass.spans) {
      const Size tokens = Size(span.tokens.size());
      for (Size head = 0; head < kv_.heads; ++head) {
        const Size column = head * group * kv_.head_dim;
        for (Size first = 0; first < tokens; first += tile_tokens) {
          tiles.push_back({.queries = queries->row<bf16>(row + first) + column,
                           .out = out->row<bf16>(row + first) + column,
                           .stride = out->stride,
                           .position = Size(span.start) + first,
                           .tokens = std::min(tile_tokens, tokens - first),
                           .group = group,
                           .head_dim = kv_.head_dim,
                           .keys = kv_.head(layer, false, head),
                           .values = kv_.head(layer, true, head),
                           .in_fp8 = kv_.in_fp8,
                           .key_scale = kv_.scale(layer, false),
                           .value_scale = kv_.scale(layer, true),
                           .blocks = span.blocks.data(),
                           .block_stride = kv_.block_stride,
                           .tokens_per_block = kv_.tokens_per_block,
                           .next = nullptr});
        }
      }
      row += tokens;
    }
    for (size_t i = 1; i < tiles.size(); ++i) tiles[i - 1].next = &tiles[i];
    pass.turn.run(Size(tiles.size()), [&](Size index) {
      kernels_.attend(tiles[index], attention_scratch(tiles[index].tokens * group, kv_.head_dim));
    });
  });
}

void Program::copy(BufferPtr x, Size column, BufferPtr out) {
  check(*x, x->rounded, x->selected && out->selected);
  check(*out, out->rounded, out->selected);
  require(column >= 0 && column <= out->width - x->width, "the copy does not fit its output");
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      const Size source = out->selected && !x->selected ? pass.selected[row] : row;
      auto into = [&](auto* to) {
        x->rounded ? convert(x->row<bf16>(source), x->width, to + column, to + padded(out->width))
                   : convert(x->row<float>(source), x->width, to + column, to + padded(out->width));
      };
      out->rounded ? into(out->row<bf16>(row)) : into(out->row<float>(row));
    });
  });
}

void Program::lay_out(Pass& pass) const {
  for (const Span& span : pass.spans) {
    const Size tokens = Size(span.tokens.size()), room = Size(span.blocks.size()) * kv_.tokens_per_block;
    require(tokens > 0, "a span has no tokens");
    require(Size(pass.rows.size()) + tokens <= max_tokens_, "the spans have more tokens than max_tokens");
    require(span.start >= 0 && span.start <= room - tokens, "a span's positions lie outside its blocks");
    require_below(span.logit_rows, tokens + 1, "logit_rows");
    for (int64_t block : span.blocks) require_below(block, kv_.blocks, "block id");
    for (Size i = 0; i < tokens; ++i) {
      require_below(span.tokens[i], vocab_size_, "token id");
      const Size position = span.start + i, block = span.blocks[position / kv_.tokens_per_block];
      if (i >= tokens - span.logit_rows) pass.selected.push_back(Size(pass.rows.size()));
      pass.rows.push_back(
          {Size(span.tokens[i]), position, block * kv_.block_stride + position % kv_.tokens_per_block * kv_.head_dim});
    }
  }
}

void Program::run(const std::vector<Span>& spans) {
  Pool::Turn turn(*pool_);
  Pass pass{turn, spans, {}, {}};
  lay_out(pass);
  for (const auto& op : ops_) op(pass);
}

}  // namespace kvbaton
