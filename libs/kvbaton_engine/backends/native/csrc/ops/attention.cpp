// Writing the KV cache, and cutting attention over it into tiles for the threads.
#include "../program.h"
#include "scratch.h"

namespace kvbaton {
namespace {

// Query rows that share one repacking of the keys and values.
constexpr Size kAttentionRows = 48;

AttentionScratch attention_scratch(Size rows, Size head_dim, Size operand_bytes) {
  const Size width = padded(head_dim);
  const Size bytes[] = {operand_bytes * rows * width,
                        2 * kValueRun * width,
                        4 * rows * kSoftmaxBlock,
                        operand_bytes * rows * kSoftmaxBlock,
                        4 * rows * width,
                        4 * rows * kSumLanes,
                        4 * rows};
  Size starts[std::size(bytes) + 1] = {};
  for (size_t i = 0; i < std::size(bytes); ++i) starts[i + 1] = starts[i] + ceil_div(bytes[i], sizeof(CacheLine));
  CacheLine* lines = scratch<CacheLine>(starts[std::size(bytes)]);
  auto halves = [&](int i) { return reinterpret_cast<bf16*>(&lines[starts[i]]); };
  auto floats = [&](int i) { return reinterpret_cast<float*>(&lines[starts[i]]); };
  return {floats(0), halves(1), floats(2), floats(3), floats(4), floats(5), floats(6)};
}

}  // namespace

const CacheGroup& Program::cache_for(const Buffer* queries, Size group, Size layer) const {
  require_below(group, Size(cache_groups_.size()), "cache group");
  const CacheGroup& kv = cache_groups_[group];
  require_below(layer, kv.layers, "KV layer");
  if (queries) {
    check(*queries, true, false);
    require(queries->width % (kv.heads * kv.head_dim) == 0, "the queries do not divide among the KV heads");
  }
  return kv;
}

void Program::store_kv(BufferPtr qkv, Vector q_norm, Vector k_norm, float eps, BufferPtr angles, Size group, Size layer,
                       BufferPtr queries) {
  const CacheGroup& kv = cache_for(queries.get(), group, layer);
  const Size size = kv.head_dim, heads = queries ? queries->width / size : 0, rotary = angles ? angles->width : 0;
  check(*qkv, false, false);
  if (angles) check(*angles, false, false);
  require(qkv->width == (heads + 2 * kv.heads) * size, "the heads do not fit the KV cache");
  require(rotary <= size && rotary % 2 == 0, "the angles do not fit a head");
  for (const Vector& norm : {q_norm, k_norm}) {
    require(norm.empty() || norm.size == padded(size), "a head's norm has the wrong width");
  }
  ops_.push_back([=, this, &kv](const Pass& pass) {
    pass.each_row(*qkv, [&](Size row) {
      const float *from = qkv->row<float>(row), *turn = angles ? angles->row<float>(row) : nullptr;
      for (Size head = 0; head < heads; ++head, from += size) {
        kernels_.prepare_head(from, q_norm.from(0), eps, turn, rotary, size, queries->row<bf16>(row) + head * size);
      }
      bf16* rounded = kv.in_fp8 ? scratch<bf16>(size) : nullptr;
      for (bool values : {false, true}) {
        for (Size head = 0; head < kv.heads; ++head, from += size) {
          void* to = kv.head(layer, values, head, pass.slots[group][row]);
          kernels_.prepare_head(from, values ? nullptr : k_norm.from(0), eps, turn, values ? 0 : rotary, size,
                                rounded ? rounded : static_cast<bf16*>(to));
          if (rounded) kernels_.narrow(rounded, kv.scale(layer, values), size, static_cast<fp8*>(to));
        }
      }
    });
  });
}

void Program::attend(BufferPtr queries, Size group, Size layer, double scale, bool causal, BufferPtr out) {
  const CacheGroup& kv = cache_for(queries.get(), group, layer);
  const Size sharing = queries->width / (kv.heads * kv.head_dim);  // query heads for each KV head
  const Size tile_tokens = std::max<Size>(1, kAttentionRows / sharing);
  check(*out, true, false);
  require(out->width == queries->width, "attention's output has the wrong width");
  require(scale > 1e-30 && scale < 1e30, "attention's scale is out of range");
  ops_.push_back([=, this, &kv](const Pass& pass) {
    // A head's tiles are neighbours, so that a thread finds the keys and values of the last one in its cache.
    std::vector<AttentionTile> tiles;
    Size row = 0;
    for (const Span& span : pass.spans) {
      const Size tokens = Size(span.tokens.size());
      for (Size head = 0; head < kv.heads; ++head) {
        const Size column = head * sharing * kv.head_dim;
        for (Size first = 0; first < tokens; first += tile_tokens) {
          tiles.push_back({.queries = queries->row<bf16>(row + first) + column,
                           .out = out->row<bf16>(row + first) + column,
                           .stride = out->stride,
                           .position = Size(span.start) + first,
                           .tokens = std::min(tile_tokens, tokens - first),
                           .group = sharing,
                           .head_dim = kv.head_dim,
                           .window = kv.window,
                           .ahead_end = causal ? 0 : Size(span.start) + tokens,
                           .score_divisor = float(1 / scale),
                           .keys = kv.head(layer, false, head),
                           .values = kv.head(layer, true, head),
                           .in_fp8 = kv.in_fp8,
                           .key_scale = kv.scale(layer, false),
                           .value_scale = kv.scale(layer, true),
                           .blocks = span.tables[group].data(),
                           .block_stride = kv.block_stride,
                           .tokens_per_block = kv.tokens_per_block,
                           .next = nullptr});
        }
      }
      row += tokens;
    }
    for (size_t i = 1; i < tiles.size(); ++i) tiles[i - 1].next = &tiles[i];
    pass.turn.run(Size(tiles.size()), [&](Size index) {
      kernels_.attend(tiles[index],
                      attention_scratch(tiles[index].tokens * sharing, kv.head_dim, kernels_.operand_bytes));
    });
  });
}

}  // namespace kvbaton
