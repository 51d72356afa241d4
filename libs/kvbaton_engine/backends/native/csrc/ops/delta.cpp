// Gated DeltaNet layers. A task takes one span through one key head, so the threads meet only at the end.
#include "../program.h"
#include "scratch.h"

namespace kvbaton {
namespace {

// Where one key head's query, key and values lie in a row of qkv.
struct HeadColumns {
  Size query, key, values;

  HeadColumns(const DeltaShape& shape, Size heads, Size head)
      : query(head * shape.key_dim),
        key(query + heads * shape.key_dim),
        values(2 * heads * shape.key_dim + head * shape.values()) {}
};

// From [column of qkv][tap] to [key head][tap][its query, key and values].
std::vector<float> taps_by_head(const Vector& convolution, const DeltaShape& shape, Size heads) {
  std::vector<float> taps;
  for (Size head = 0; head < heads; ++head) {
    const HeadColumns at(shape, heads, head);
    for (Size tap = 0; tap < shape.taps; ++tap) {
      for (auto [first, count] :
           {std::pair{at.query, shape.key_dim}, {at.key, shape.key_dim}, {at.values, shape.values()}}) {
        for (Size i = first; i < first + count; ++i) taps.push_back(convolution.data[i * shape.taps + tap]);
      }
    }
  }
  return taps;
}

}  // namespace

void Program::gated_delta(BufferPtr qkv, BufferPtr ba, DeltaShape shape, Vector convolution, Vector a_log,
                          Vector dt_bias, Size group, Size layer, BufferPtr out) {
  const CacheGroup& states = cache_group(group, layer);
  require(states.is_state(), "the delta rule needs a layer that keeps a state");
  require(shape.key_dim > 0 && shape.key_dim % kSumLanes == 0 && shape.value_dim > 0 && shape.value_dim % kStrip == 0,
          "the heads of linear attention must be multiples of 16");
  require(shape.values_per_key > 0 && shape.taps > 0 && states.head_dim == shape.state_size(),
          "the delta rule's heads do not fit the state");
  const Size heads = states.heads, value_heads = heads * shape.values_per_key, channels = shape.channels();
  for (const BufferPtr& buffer : {qkv, ba, out}) check(*buffer, false, false);
  require(qkv->width == heads * channels && ba->width == 2 * value_heads && out->width == heads * shape.values(),
          "the delta rule's inputs do not fit its heads");
  require(convolution.size == padded(qkv->width * shape.taps) && a_log.size == padded(value_heads) &&
              dt_bias.size == a_log.size,
          "the delta rule's weights do not fit its heads");

  ops_.push_back([=, this, &states, taps = taps_by_head(convolution, shape, heads)](const Pass& pass) {
    pass.pad(*out);
    pass.turn.run(Size(pass.spans.size()) * heads, [&](Size task) {
      const Span& span = pass.spans[task / heads];
      const BlockTable& blocks = span.tables[group];
      const Size head = task % heads, first_value_head = head * shape.values_per_key, tokens = Size(span.tokens.size());
      const HeadColumns at(shape, heads, head);
      auto stored = [&](Size block) {
        return static_cast<float*>(states.head(layer, 0, head, block * states.block_stride));
      };

      // A state that no block wants stays in this thread's own memory.
      float* const passing = scratch<float>(states.head_dim + (2 * kDeltaRun + shape.taps) * channels);
      if (span.start == 0) std::fill_n(passing, states.head_dim, 0.f);
      const float* before = span.start == 0 ? passing : stored(blocks[0]);
      for (Size first = 0, end; first < tokens; first = end) {
        end = first + 1;
        while (end < std::min(tokens, first + kDeltaRun) && blocks[end] < 0) ++end;
        float* const after = blocks[end] < 0 ? passing : stored(blocks[end]);
        const Size row = pass.first_rows[task / heads] + first;
        const float *x = qkv->row<float>(row), *b = ba->row<float>(row) + first_value_head;
        kernels_.gated_delta({.tokens = end - first,
                              .key_dim = shape.key_dim,
                              .value_dim = shape.value_dim,
                              .value_heads = shape.values_per_key,
                              .taps = shape.taps,
                              .query = x + at.query,
                              .key = x + at.key,
                              .values = x + at.values,
                              .qkv_stride = qkv->stride,
                              .b = b,
                              .a = b + value_heads,
                              .ba_stride = ba->stride,
                              .convolution = &taps[head * shape.taps * channels],
                              .a_log = a_log.from(first_value_head),
                              .dt_bias = dt_bias.from(first_value_head),
                              .before = before,
                              .after = after,
                              .out = out->row<float>(row) + head * shape.values(),
                              .out_stride = out->stride},
                             passing + states.head_dim);
        before = after;
      }
    });
  });
}

}  // namespace kvbaton
