// A forward pass, recorded once as a list of ops and then run in one call. Shapes are checked as ops are recorded, and
// a batch before any op runs, so that the kernels need check nothing.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "pool.h"

namespace kvbaton {

// Activations: a row for each token of the pass or, if `selected`, for each token that wants logits.
// Whatever writes a row also writes the zeros that pad it, so nothing passes from one pass to the next.
struct Buffer {
  Buffer(Size capacity, Size width, bool rounded, bool selected);

  template <class T>
  T* row(Size index) const {
    return memory.as<T>() + index * stride;
  }

  const Size capacity, width, stride;
  const bool rounded;  // bf16, not fp32
  const bool selected;
  const Mapping memory;
};
using BufferPtr = std::shared_ptr<Buffer>;

// Weights, which must outlive the program.
using Vector = std::span<const float>;  // padded as a row is; empty where there is none
struct Matrix {
  const void* data;  // [panel][pair][kPanel][2], as fp8 if there are `scales`, or else as bf16
  Size panels, pairs;
  Vector scales = {};  // [panel][block][kPanel]
  Size block_pairs = 0;
};

// [block][layer][K or V][head][token][head_dim]
struct KvCache {
  void* data;
  bool in_fp8;  // or else in bf16
  Size blocks, block_stride, layers, heads, tokens_per_block, head_dim;
  std::vector<float> scales;  // [layer][K or V], for fp8

  void* head(Size layer, bool values, Size index, Size slot = 0) const {
    const Size at = ((layer * 2 + values) * heads + index) * tokens_per_block * head_dim + slot;
    return static_cast<char*>(data) + at * (in_fp8 ? sizeof(fp8) : sizeof(bf16));
  }
  float scale(Size layer, bool values) const { return in_fp8 ? scales[layer * 2 + values] : 1.f; }
};

struct Span {
  std::vector<int64_t> tokens;
  int64_t start;
  std::vector<int64_t> blocks;
  int64_t logit_rows;
};

class Program {
 public:
  Program(std::shared_ptr<Pool> pool, KvCache kv, Size max_tokens);

  void embed(Matrix table, Size vocab_size, BufferPtr out);
  // Each row's [cosines, sines], for frequencies in turns per position.
  void angles(std::vector<double> frequencies, BufferPtr out);
  void rms_norm(BufferPtr x, Vector weight, float eps, BufferPtr out);
  // A rounded `out` makes it gated: each panel holds gates, and then what they gate. `residual` may be null.
  void linear(BufferPtr x, Matrix matrix, Vector bias, BufferPtr residual, BufferPtr out);
  // Normalises and rotates the queries and keys, and writes the keys and values to the cache.
  void store_kv(BufferPtr qkv, BufferPtr angles, Vector q_norm, Vector k_norm, float eps, Size layer,
                BufferPtr queries);
  void attend(BufferPtr queries, Size layer, BufferPtr out);
  // Writes `x` from `column` on, and zeros after it. Converts the type, and selects rows, as the two buffers differ.
  void copy(BufferPtr x, Size column, BufferPtr out);

  void run(const std::vector<Span>& spans);

 private:
  struct Row {
    Size token, position;
    Size slot;  // of its KV, relative to a head's place in block 0
  };
  struct Pass {
    Pool::Turn& turn;
    const std::vector<Span>& spans;
    std::vector<Row> rows;
    std::vector<Size> selected;

    Size count(const Buffer& buffer) const { return Size(buffer.selected ? selected.size() : rows.size()); }
    template <class Task>
    void each_row(const Buffer& buffer, const Task& task) const;
  };

  void lay_out(Pass& pass) const;
  void check(const Buffer& buffer, bool rounded, bool selected) const;
  Size group_size(const Buffer& queries, Size layer) const;

  const std::shared_ptr<Pool> pool_;
  const Kernels& kernels_;
  const KvCache kv_;
  const Size max_tokens_;
  Size vocab_size_ = std::numeric_limits<Size>::max();
  std::vector<std::function<void(const Pass&)>> ops_;
};

}  // namespace kvbaton
