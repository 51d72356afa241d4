// The kernels of one instruction set. Each runs on one thread, checks nothing, and gives the same bits in every set.
//
// This header is compiled with each set's flags, so it defines no function: the linker could otherwise keep the
// AVX-512 copy for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvbaton {

using bf16 = uint16_t;
using fp8 = uint8_t;  // e4m3: no infinities, and 448 at most
using Size = std::ptrdiff_t;

// Matrices are packed in panels of this many outputs, as [input pair][output][2]. Rows of activations are padded with
// zeros to a multiple of it, so no kernel has a ragged end.
constexpr Size kPanel = 32;
// Sums along a row keep this many partial sums, whatever the width of the processor's vectors.
constexpr Size kSumLanes = 16;
// Softmax advances in blocks of this many positions, counted from the start of the sequence.
constexpr Size kSoftmaxBlock = 256;
// Positions whose values are packed at a time. Unlike the two above, it changes no bit.
constexpr Size kValueRun = 64;
// Integer kernels take this many inputs at a time. The inputs that share a scale are whole runs, up to kLargestBlock.
constexpr Size kRun = 32, kLargestBlock = 128;
// MXFP4 inputs that share a scale.
constexpr Size kMxfp4Block = 32;
// A DeltaNet state is kept in strips of this many columns. The most tokens that pass over one strip before the next
// changes no bit.
constexpr Size kStrip = 16, kDeltaRun = 16;

enum class WeightFormat {
  kBf16,
  kFp8,  // with a scale for each output and each block of inputs
  // Codes, with the same scales. A panel is [word][output]: a word holds 4 inputs, or 8 with the first 4 in its low
  // nibbles.
  kInt8,
  kInt4,
  // [word][output] too, but a word's 8 inputs are in the order of its nibbles. A scale is a byte: a power of two's
  // exponent.
  kMxfp4,
};

struct Panel {
  WeightFormat format;
  const void* values;
  Size pairs;          // of inputs; with codes, padded to whole runs
  const void* scales;  // [block][kPanel], for blocks of `block_pairs`; null for kBf16
  bool bf16_scales;    // or else fp32, as they always are for kFp8
  Size block_pairs;
  const uint8_t* zeros;  // the code that stands for 0, laid out as `scales`; null if it is always the middle one
};

// What is applied to a gate. models/ops.py defines each.
struct Activation {
  enum Kind { kSilu, kGeluTanh, kSigmoid, kClampedSwiglu };
  Kind kind = kSilu;
  float alpha = 0, limit = 0;  // of kClampedSwiglu
};

// Rows of bf16 activations, for a kernel to lay out as its products read them.
struct Rows {
  const bf16* x;
  Size stride, count, pairs;
};

// What `Kernels::prepare_rows` gives: bf16 values, which most instruction sets hold as fp32.
struct Operands {
  const void* x;
  Size stride, count;
};

// One block of a row of int8 activations.
struct BlockScale {
  float step;
  int32_t sum;
};

// What `Kernels::quantize_rows` gives. A tile finds its rows side by side.
struct IntegerRows {
  const int8_t* x;           // [run][row][kRun], with `stride` between runs
  const BlockScale* scales;  // [block][row]
  Size stride, count;
};

// Some rows times one panel. Strides are in elements; `bias`, `residual` and the outputs begin at the panel's column.
struct PanelProduct {
  Operands rows;             // for all but integer codes
  IntegerRows integer_rows;  // for those
  Panel panel;
  bf16* widened;  // for kFp8 and kMxfp4: this thread's room for the panel as bf16

  const float* bias;  // may be null
  // Either out = (product + bias) * factor + residual,
  float* out;
  float factor;
  const float* residual;  // may be null; strided as `out`
  // or gated = activation(first half of the panel's outputs) * second half,
  bf16* gated;
  Activation activation;
  // or rounded = the panel's outputs from `first_column` to `end_column`.
  bf16* rounded;
  Size first_column, end_column;
  Size out_stride;
};

// Consecutive tokens of one sequence, for query heads that share one KV head.
struct AttentionTile {
  const bf16* queries;            // [token][group][head_dim]
  bf16* out;                      // [token][group][value_dim]
  Size query_stride, out_stride;  // between tokens
  Size position, tokens, group, head_dim, value_dim;
  const float* sinks;  // [group]; may be null
  Size window;         // a token sees itself and the window - 1 before it
  Size ahead_end;      // it also sees the positions after its own and before this one; 0 if attention is causal
  float score_divisor;
  const void *keys, *values;  // this layer's and head's [token][head_dim] in block 0
  bool in_fp8;
  float key_scale, value_scale;
  const int64_t* blocks;
  Size block_stride, tokens_per_block;
  const AttentionTile* next;  // the likely next on this thread, for prefetching; may be null
};

// A thread's working memory for one tile of `tokens * group` rows. `width` is head_dim, padded to whole panels.
struct AttentionScratch {
  void* queries;  // [row][width] operands
  bf16* panels;   // [kValueRun][width]: some keys, or some values, packed as a matrix is
  float* scores;  // [row][kSoftmaxBlock]
  void* weights;  // [row][kSoftmaxBlock] operands
  float* out;     // [row][width]
  float* totals;  // [row][kSumLanes]
  float* peaks;   // [row]
};

// At most kDeltaRun consecutive tokens of one sequence, through one key head of a gated DeltaNet layer.
//
// A head's channels are its query, its key and its value heads side by side. Its state is
// [strip of the value heads' columns][key_dim][kStrip], and then the convolution's last inputs as [taps - 1][channel].
struct DeltaRun {
  Size tokens, key_dim, value_dim, value_heads, taps;
  const float *query, *key, *values;
  Size qkv_stride;     // between tokens
  const float *b, *a;  // [token][value head]
  Size ba_stride;
  const float* convolution;      // [tap][channel]
  const float *a_log, *dt_bias;  // [value head]
  const float* before;           // the state
  float* after;                  // may be the same
  float* out;                    // [token][value head][value_dim]
  Size out_stride;
};

// Every `size` is a multiple of kSumLanes.
struct Kernels {
  Size operand_bytes;
  // `room` holds `count` rows of `stride + kPanel` operands.
  Operands (*prepare_rows)(const Rows&, void* room);
  // `room` holds `count + 4` rows of `stride` bf16. If `order` is set, column i is read from order[i].
  IntegerRows (*quantize_rows)(const Rows&, Size block, const int32_t* order, void* room);
  // One output's weights as a byte for each code, and a scale for each run that is a bf16 value.
  void (*quantize_weights)(const bf16* row, Size inputs, int bits, uint8_t* codes, float* scales);
  void (*multiply)(const PanelProduct&);
  // The same for the same rows and two panels, of which the second follows the first.
  void (*multiply_two)(const PanelProduct&, const PanelProduct&);
  void (*attend)(const AttentionTile&, const AttentionScratch&);
  // `room` holds 2 * kDeltaRun + taps rows of channels.
  void (*gated_delta)(const DeltaRun&, float* room);
  // The mean is over `count` elements; those from there to `size` are zeros.
  void (*rms_norm)(const float* x, const float* weight, float eps, Size count, Size size, bf16* out);
  // Normalises one head if `norm` is set, and then rotates its first `rotary` dimensions by `angles` ([cosines,
  // sines]).
  void (*prepare_head)(const float* x, const float* norm, float eps, const float* angles, Size rotary, Size size,
                       bf16* out);
  // out = x / scale, rounded to the nearest, ties to even, and saturated.
  void (*narrow)(const bf16* x, float scale, Size size, fp8* out);
  float (*peak)(const float* x, Size size);
  // out = exp((x - peak) * scale). Returns its sum.
  float (*exponentiate)(const float* x, float peak, float scale, Size size, float* out);
  // out = activation(gates) * x
  void (*gate)(Activation, const float* gates, const float* x, Size size, float* out);
  // out = cap * tanh(x / cap)
  void (*soft_cap)(const float* x, float cap, Size size, float* out);
};

extern const Kernels avx512_bf16_kernels, avx512_vnni_kernels, avx512_kernels, avx_vnni_kernels, avx2_kernels,
    neon_dot_kernels, portable_kernels;

}  // namespace kvbaton
