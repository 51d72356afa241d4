#include "program.h"

namespace kvbaton {
namespace {

// Checks the entries of a block table that a span needs, and appends where each of its tokens' KV goes.
void add_slots(const CacheGroup& kv, const Span& span, const BlockTable& table, std::vector<Size>& slots) {
  const Size tokens = Size(span.tokens.size()), room = Size(table.size()) * kv.tokens_per_block;
  require(span.start >= 0 && span.start <= room - tokens, "a span's positions lie outside its blocks");
  for (Size i = kv.first_block(span.start); i < ceil_div(span.start + tokens, kv.tokens_per_block); ++i) {
    require_below(table[i], kv.blocks, "block id");
  }
  for (Size position = span.start; position < span.start + tokens; ++position) {
    const Size block = table[position / kv.tokens_per_block];
    slots.push_back(block * kv.block_stride + position % kv.tokens_per_block * kv.head_dim);
  }
}

// A state's table has a block, or -1, for before the span and for after each of its tokens.
void check_state_table(const CacheGroup& states, const Span& span, const BlockTable& table) {
  require(span.start >= 0 && table.size() == span.tokens.size() + 1, "a span's states do not fit its tokens");
  if (span.start > 0) require_below(table[0], states.blocks, "block id");
  for (size_t i = 1; i < table.size(); ++i) {
    if (table[i] != -1) require_below(table[i], states.blocks, "block id");
  }
}

}  // namespace

Program::Program(std::shared_ptr<Pool> pool, std::vector<CacheGroup> cache_groups, Size max_tokens)
    : pool_(pool), kernels_(pool->kernels), cache_groups_(std::move(cache_groups)), max_tokens_(max_tokens) {
  for (const CacheGroup& kv : cache_groups_) {
    require(kv.heads > 0 && kv.tokens_per_block > 0, "the KV cache has no heads, or no tokens in a block");
    require(kv.vectors == 1 || kv.vectors == 2, "a head keeps one vector or two");
    require(kv.head_dim > 0 && kv.head_dim % kSumLanes == 0, "head_dim must be a multiple of 16");
    require(kv.window > 0, "a window must hold at least one token");
    require(Size(kv.scales.size()) == (kv.in_fp8() ? kv.vectors * kv.layers : 0),
            "an FP8 cache alone has scales, one for each vector of a layer");
  }
}

const CacheGroup& Program::cache_group(Size group, Size layer) const {
  require_below(group, Size(cache_groups_.size()), "cache group");
  require_below(layer, cache_groups_[group].layers, "KV layer");
  return cache_groups_[group];
}

void Program::check(const Buffer& buffer, bool rounded, bool selected, Size rows_per_token) const {
  require(buffer.rows_per_token == rows_per_token, "an op mixes tokens' rows with experts' rows");
  require(buffer.capacity >= max_tokens_ * rows_per_token, "a buffer has fewer rows than max_tokens");
  require(buffer.rounded == rounded, "a buffer has the wrong type for its op");
  require(buffer.selected == selected, "an op mixes all rows with selected rows");
}

void Program::check_residual(const BufferPtr& residual, const Buffer& out) const {
  if (!residual) return;
  check(*residual, false, out.selected);
  require(residual->width == out.width, "the residual does not match the output");
}

void Program::lay_out(Pass& pass) const {
  pass.slots.resize(cache_groups_.size());
  for (const Span& span : pass.spans) {
    const Size tokens = Size(span.tokens.size());
    require(tokens > 0, "a span has no tokens");
    require(Size(pass.rows.size()) + tokens <= max_tokens_, "the spans have more tokens than max_tokens");
    require(span.tables.size() == cache_groups_.size(), "a span needs one block table for each cache group");
    require_below(span.logit_rows, tokens + 1, "logit_rows");
    for (size_t group = 0; group < cache_groups_.size(); ++group) {
      const CacheGroup& kv = cache_groups_[group];
      if (kv.layers == 0) continue;
      const BlockTable& table = span.tables[group];
      kv.is_state() ? check_state_table(kv, span, table) : add_slots(kv, span, table, pass.slots[group]);
    }
    pass.first_rows.push_back(Size(pass.rows.size()));
    for (Size i = 0; i < tokens; ++i) {
      require_below(span.tokens[i], vocab_size_, "token id");
      if (i >= tokens - span.logit_rows) pass.selected.push_back(Size(pass.rows.size()));
      pass.rows.push_back({Size(span.tokens[i]), Size(span.start) + i});
    }
  }
}

void Program::run(const std::vector<Span>& spans) {
  Pool::Turn turn(*pool_);
  Pass pass{turn, spans, {}, {}, {}, {}};
  lay_out(pass);
  for (const auto& op : ops_) op(pass);
}

}  // namespace kvbaton
