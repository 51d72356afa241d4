// Writing the KV cache, and cutting attention over it into tiles for the threads.
#include "../program.h"
#include "scratch.h"

namespace kvbaton {
namespace {

// Query rows that share one repacking of the keys and values.
constexpr Size kAttentionRows = 48;
// The query heads of one KV head are dealt out to threads that would have no tile, but never fewer than this.
constexpr Size kFewestHeads = 4;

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
  const CacheGroup& kv = cache_group(group, layer);
  require(!kv.is_state(), "attention needs a layer that keeps KV");
  if (queries) {
    check(*queries, true, queries->selected);
    require(queries->width % (kv.heads * kv.head_dim) == 0, "the queries do not divide among the KV heads");
  }
  return kv;
}

void Program::store_kv(BufferPtr qkv, Vector q_norm, Vector k_norm, float eps, BufferPtr angles, Size group, Size layer,
                       BufferPtr queries) {
  const CacheGroup& kv = cache_for(queries.get(), group, layer);
  const Size size = kv.head_dim, heads = queries ? queries->width / size : 0, rotary = angles ? angles->width : 0;
  const Size vectors = qkv->width == heads * size ? 0 : kv.vectors;
  const bool selected = queries && queries->selected;
  check(*qkv, false, selected);
  if (angles) check(*angles, false, selected);
  require(!selected || vectors == 0, "the KV of every token must be stored");
  require(qkv->width == (heads + vectors * kv.heads) * size, "the heads do not fit the KV cache");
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
      bf16* rounded = kv.in_fp8() ? scratch<bf16>(size) : nullptr;
      for (Size vector = 0; vector < vectors; ++vector) {
        const bool keys = vector == 0;
        for (Size head = 0; head < kv.heads; ++head, from += size) {
          void* to = kv.head(layer, vector, head, pass.slots[group][row]);
          kernels_.prepare_head(from, keys ? k_norm.from(0) : nullptr, eps, turn, keys ? rotary : 0, size,
                                rounded ? rounded : static_cast<bf16*>(to));
          if (rounded) kernels_.narrow(rounded, kv.scale(layer, vector), size, static_cast<fp8*>(to));
        }
      }
    });
  });
}

void Program::attend(BufferPtr queries, Size group, Size layer, double scale, bool causal, Vector sinks,
                     BufferPtr out) {
  const CacheGroup& kv = cache_for(queries.get(), group, layer);
  const Size heads = queries->width / kv.head_dim, sharing = heads / kv.heads;  // query heads for each KV head
  const Size value_dim = out->width / heads, values = kv.vectors - 1;
  const Size tile_tokens = std::max<Size>(1, kAttentionRows / sharing);
  check(*out, true, queries->selected);
  require(out->width == heads * value_dim && value_dim % kSumLanes == 0 &&
              (kv.vectors == 1 ? value_dim <= kv.head_dim : value_dim == kv.head_dim),
          "attention's output has the wrong width");
  require(sinks.empty() || sinks.size == padded(heads), "each query head needs one sink");
  require(scale > 1e-30 && scale < 1e30, "attention's scale is out of range");
  ops_.push_back([=, this, &kv](const Pass& pass) {
    auto asking = [&](const Span& span) {
      return queries->selected ? Size(span.logit_rows) : Size(span.tokens.size());
    };
    Size whole_tiles = 0;
    for (const Span& span : pass.spans) whole_tiles += kv.heads * ceil_div(asking(span), tile_tokens);
    if (whole_tiles == 0) return;
    pass.pad(*out);
    const Size tile_heads = std::max(kFewestHeads, ceil_div(sharing, ceil_div(pool_->share(), whole_tiles)));

    // A head's tiles are neighbours, so that a thread finds the keys and values of the last one in its cache.
    std::vector<AttentionTile> tiles;
    Size row = 0;
    for (const Span& span : pass.spans) {
      const Size tokens = asking(span), end = Size(span.start + span.tokens.size());
      for (Size head = 0, count; head < heads; head += count) {
        const Size kv_head = head / sharing;
        count = std::min(tile_heads, (kv_head + 1) * sharing - head);
        for (Size first = 0; first < tokens; first += tile_tokens) {
          tiles.push_back({.queries = queries->row<bf16>(row + first) + head * kv.head_dim,
                           .out = out->row<bf16>(row + first) + head * value_dim,
                           .query_stride = queries->stride,
                           .out_stride = out->stride,
                           .position = end - tokens + first,
                           .tokens = std::min(tile_tokens, tokens - first),
                           .group = count,
                           .head_dim = kv.head_dim,
                           .value_dim = value_dim,
                           .sinks = sinks.from(head),
                           .window = kv.window,
                           .ahead_end = causal ? 0 : end,
                           .score_divisor = float(1 / scale),
                           .keys = kv.head(layer, 0, kv_head),
                           .values = kv.head(layer, values, kv_head, kv.head_dim - value_dim),
                           .in_fp8 = kv.in_fp8(),
                           .key_scale = kv.scale(layer, 0),
                           .value_scale = kv.scale(layer, values),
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
      const AttentionTile& tile = tiles[index];
      kernels_.attend(tile, attention_scratch(tile.tokens * tile.group, kv.head_dim, kernels_.operand_bytes));
    });
  });
}

}  // namespace kvbaton
