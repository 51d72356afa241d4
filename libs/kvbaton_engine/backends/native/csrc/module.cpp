// The border with Python; _native.pyi describes it. Calls that compute release the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "sampler.h"
#include "scalar.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvbaton;

namespace {

template <class T, class Shape = nb::ndim<1>>
using Array = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;
using Plane = nb::ndarray<nb::ro, nb::shape<-1, -1, kPanel, -1>, nb::c_contig, nb::device::cpu>;
using KvArray = nb::ndarray<nb::ndim<6>, nb::device::cpu>;

template <class T>
Owner owner_of(T array) {
  return std::make_shared<T>(std::move(array));
}

using OptionalVector = std::optional<Array<const float>>;
Vector to_vector(const OptionalVector& array) {
  return array ? Vector{array->data(), Size(array->size()), owner_of(*array)} : Vector{};
}

// Whether the plane is [panel][group of inputs][kPanel][`group`] of T.
template <class T>
bool holds(const Plane& plane, size_t group) {
  return plane.dtype() == nb::dtype<T>() && plane.shape(3) == group;
}

// `block` inputs share a scale. See packing.py.
Matrix packed_matrix(const std::string& format, const std::vector<Plane>& planes, Size block, int bits,
                     std::vector<int32_t> order) {
  require(!planes.empty(), "a matrix needs a plane of values");
  const Size panels = Size(planes[0].shape(0)), groups = Size(planes[0].shape(1));
  Panel first{WeightFormat::kBf16, planes[0].data(), groups, nullptr, false, ceil_div(block, 2), nullptr};
  if (format == "bf16") {
    require(planes.size() == 1 && holds<bf16>(planes[0], 2), "a bf16 matrix is one plane of pairs of uint16");
  } else if (format == "fp8") {
    require(planes.size() == 2 && holds<fp8>(planes[0], 2), "an FP8 matrix is a plane of pairs of uint8, and scales");
    require(block > 0 && (block % 2 == 0 || block + 1 >= 2 * groups), "a block of scales must not split a pair");
    first.format = WeightFormat::kFp8;
  } else if (format == "mxfp4") {
    require(planes.size() == 2 && holds<uint8_t>(planes[0], 4) && block == kMxfp4Block && 8 * groups % block == 0,
            "an MXFP4 matrix is a plane of fours of uint8 in whole blocks, and scales");
    first.format = WeightFormat::kMxfp4;
    first.pairs = 4 * groups;
  } else {
    require(format == "integer" && (bits == 4 || bits == 8), "the kernels know no such weight format");
    require((planes.size() == 2 || planes.size() == 3) && holds<uint8_t>(planes[0], 4),
            "an integer matrix is a plane of fours of uint8, scales, and perhaps zero points");
    first.format = bits == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8;
    first.pairs = groups * 16 / bits;
    first.bf16_scales = holds<bf16>(planes[1], 1);
    require(2 * first.pairs % kRun == 0 && block > 0 && block <= kLargestBlock && block % kRun == 0,
            "rows and blocks of codes must be whole runs");
  }
  for (size_t i = 1; i < planes.size(); ++i) {
    require((i == 2 || format == "mxfp4" ? holds<uint8_t>(planes[i], 1)
                                         : first.bf16_scales || holds<float>(planes[i], 1)) &&
                Size(planes[i].shape(0)) == panels &&
                Size(planes[i].shape(1)) == ceil_div(first.pairs, first.block_pairs),
            "the scales do not fit the matrix");
  }
  if (planes.size() > 1) first.scales = planes[1].data();
  if (planes.size() > 2) first.zeros = static_cast<const uint8_t*>(planes[2].data());
  if (!order.empty()) {
    require(format == "integer" && padded(Size(order.size())) == 2 * first.pairs, "the order does not fit the matrix");
    for (int32_t input : order) require_below(input, Size(order.size()), "an input");
    while (order.size() % kRun) order.push_back(int32_t(order.size()));
  }
  const auto owner = std::make_shared<std::pair<std::vector<Plane>, std::vector<int32_t>>>(planes, std::move(order));
  return {first, panels, owner->second.empty() ? nullptr : owner->second.data(), owner};
}

const Kernels& kernels_of(const std::string& isa) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == isa) return *set.kernels;
  }
  throw std::invalid_argument("this processor lacks that instruction set");
}

template <class T>
using Table = Array<T, nb::ndim<2>>;

void quantize(const std::string& isa, const Table<const bf16>& weights, int bits, const Table<uint8_t>& codes,
              const Table<float>& scales) {
  require(bits == 4 || bits == 8, "the kernels know no such weight format");
  const Size outputs = Size(weights.shape(0)), inputs = Size(weights.shape(1)), runs = ceil_div(inputs, kRun);
  require(codes.size() == weights.size() && Size(scales.size()) == outputs * runs,
          "the results do not fit the weights");
  const Kernels& kernels = kernels_of(isa);
  const FloatMode mode;
  for (Size row = 0; row < outputs; ++row) {
    kernels.quantize_weights(weights.data() + row * inputs, inputs, bits, codes.data() + row * inputs,
                             scales.data() + row * runs);
  }
}

CacheGroup cache_group(const KvArray& kv, std::optional<Size> window, std::vector<float> scales) {
  if (kv.dtype() != nb::dtype<fp8>() && kv.dtype() != nb::dtype<bf16>() && kv.dtype() != nb::dtype<float>()) {
    throw nb::type_error("a cache must hold uint8, uint16 or float32");
  }
  auto extent = [&](int axis) { return Size(kv.shape(axis)); };
  auto stride = [&](int axis) { return Size(kv.stride(axis)); };
  // A pipeline stage may have no layer of a group.
  require(kv.size() == 0 || (stride(5) == 1 && (extent(4) == 1 || stride(4) == extent(5))),
          "each head's part of a block must be contiguous");
  return {.data = kv.data(),
          .owner = owner_of(kv),
          .element_bytes = Size(kv.itemsize()),
          .blocks = extent(0),
          .layers = extent(1),
          .vectors = extent(2),
          .heads = extent(3),
          .tokens_per_block = extent(4),
          .head_dim = extent(5),
          .block_stride = stride(0),
          .layer_stride = stride(1),
          .vector_stride = stride(2),
          .head_stride = stride(3),
          .window = std::min(window.value_or(CacheGroup::kNoWindow), CacheGroup::kNoWindow),
          .scales = std::move(scales)};
}

void bind_pool(nb::module_& m) {
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  nb::class_<Pool>(m, "Pool")
      .def(
          "__init__",
          [](Pool* self, const std::string& isa, int threads, int cores, std::optional<int> board) {
            require(threads > 0, "threads must be at least 1");
            new (self) Pool(kernels_of(isa), threads, cores, board);
          },
          "isa"_a, "threads"_a, "cores"_a, "board"_a.none())
      .def_prop_ro("share", &Pool::share)
      .def_prop_ro("progress", &Pool::progress);
}

void bind_operands(nb::module_& m) {
  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<Size, Size, bool, bool, Size>(), "tokens"_a, "width"_a, "rounded"_a, "selected"_a,
           "rows_per_token"_a = 1)
      .def(
          "array",
          [](const Buffer& self) {
            require(!self.rounded, "only an fp32 buffer can be viewed");
            return nb::ndarray<nb::numpy, float>(self.row<float>(0), {size_t(self.capacity), size_t(self.width)},
                                                 nb::handle(), {int64_t(self.stride), 1});
          },
          nb::rv_policy::reference_internal);
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const std::string& format, const std::vector<Plane>& planes, Size block, int bits,
             std::vector<int32_t> order) {
            new (self) Matrix(packed_matrix(format, planes, block, bits, std::move(order)));
          },
          "format"_a, "planes"_a, "block"_a, "bits"_a = 0, "order"_a = std::vector<int32_t>());
  m.def("quantize", &quantize, "isa"_a, "weights"_a, "bits"_a, "codes"_a.noconvert(), "scales"_a.noconvert(),
        nb::call_guard<nb::gil_scoped_release>());
  nb::class_<CacheGroup>(m, "CacheGroup")
      .def(
          "__init__",
          [](CacheGroup* self, KvArray kv, std::optional<Size> window, std::vector<float> scales) {
            new (self) CacheGroup(cache_group(kv, window, std::move(scales)));
          },
          "kv"_a.noconvert(), "window"_a.none(), "scales"_a);
  nb::class_<Routing>(m, "Routing")
      .def(nb::init<Size, Size, bool, Size, Size>(), "experts"_a, "top_k"_a, "renormalise"_a, "first_own"_a, "own"_a)
      .def("load", &Routing::load);
  nb::enum_<Activation::Kind>(m, "ActivationKind")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<Activation::Kind, float, float>(), "kind"_a, "alpha"_a = 0.f, "limit"_a = 0.f);
  nb::class_<DeltaShape>(m, "DeltaShape")
      .def(nb::init<Size, Size, Size, Size>(), "key_dim"_a, "value_dim"_a, "values_per_key"_a, "taps"_a);
}

void bind_program(nb::module_& m) {
  using SpanTuple = std::tuple<std::vector<int64_t>, int64_t, std::vector<BlockTable>, int64_t>;
  using PieceTuple = std::tuple<Size, Size, Size, Size, Size>;
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Pool>, std::vector<CacheGroup>, Size>(), "pool"_a, "cache_groups"_a, "max_tokens"_a)
      .def("embed", &Program::embed, "table"_a, "vocab_size"_a, "out"_a)
      .def("angles", &Program::angles, "frequencies"_a, "magnitude"_a, "out"_a)
      .def(
          "rms_norm",
          [](Program& self, BufferPtr x, OptionalVector weight, float offset, float eps, Size head_dim, BufferPtr out) {
            self.rms_norm(x, to_vector(weight).plus(offset), eps, head_dim, out);
          },
          "x"_a, "weight"_a.none(), "offset"_a, "eps"_a, "head_dim"_a, "out"_a)
      .def(
          "scale",
          [](Program& self, BufferPtr x, Array<const float> by, BufferPtr out) {
            require(by.size() == kPanel, "a factor is one value");
            self.scale_add(x, 0, by.data()[0], nullptr, out);
          },
          "x"_a, "by"_a, "out"_a)
      .def("gate", &Program::gate, "x"_a, "gates"_a, "activation"_a, "out"_a)
      .def("soft_cap", &Program::soft_cap, "x"_a, "cap"_a, "out"_a)
      .def("head_linear", &Program::head_linear, "x"_a, "matrix"_a, "heads"_a, "kept"_a, "out"_a)
      .def("copy", &Program::copy, "x"_a, "column"_a, "out"_a)
      .def("scale_add", &Program::scale_add, "x"_a, "column"_a, "factor"_a, "residual"_a.none(), "out"_a)
      .def(
          "linear",
          [](Program& self, BufferPtr x, Matrix matrix, OptionalVector bias, float factor, BufferPtr residual,
             BufferPtr out) { self.linear(x, matrix, to_vector(bias), factor, residual, out); },
          "x"_a, "matrix"_a, "bias"_a.none(), "factor"_a, "residual"_a.none(), "out"_a)
      .def(
          "glu",
          [](Program& self, BufferPtr x, Matrix matrix, OptionalVector bias, Activation activation, BufferPtr out) {
            self.glu(x, matrix, to_vector(bias), activation, out);
          },
          "x"_a, "matrix"_a, "bias"_a.none(), "activation"_a, "out"_a)
      .def(
          "store_kv",
          [](Program& self, BufferPtr qkv, OptionalVector q_norm, OptionalVector k_norm, float offset, float eps,
             BufferPtr angles, Size group, Size layer, BufferPtr out) {
            self.store_kv(qkv, to_vector(q_norm).plus(offset), to_vector(k_norm).plus(offset), eps, angles, group,
                          layer, out);
          },
          "qkv"_a, "q_norm"_a.none(), "k_norm"_a.none(), "offset"_a, "eps"_a, "angles"_a.none(), "group"_a, "layer"_a,
          "out"_a.none())
      .def(
          "attend",
          [](Program& self, BufferPtr queries, Size group, Size layer, double scale, bool causal, OptionalVector sinks,
             BufferPtr out) { self.attend(queries, group, layer, scale, causal, to_vector(sinks), out); },
          "queries"_a, "group"_a, "layer"_a, "scale"_a, "causal"_a, "sinks"_a.none(), "out"_a)
      .def(
          "gated_delta",
          [](Program& self, BufferPtr qkv, BufferPtr ba, DeltaShape shape, OptionalVector convolution,
             OptionalVector a_log, OptionalVector dt_bias, Size group, Size layer, BufferPtr out) {
            self.gated_delta(qkv, ba, shape, to_vector(convolution), to_vector(a_log), to_vector(dt_bias), group, layer,
                             out);
          },
          "qkv"_a, "ba"_a, "shape"_a, "convolution"_a, "a_log"_a, "dt_bias"_a, "group"_a, "layer"_a, "out"_a)
      .def(
          "dispatch",
          [](Program& self, BufferPtr x, BufferPtr logits, RoutingPtr routing, OptionalVector bias, Size groups,
             Size top_groups, OptionalVector scales, BufferPtr out) {
            self.dispatch(x, logits, routing, {to_vector(bias), groups, top_groups, to_vector(scales)}, out);
          },
          "x"_a, "logits"_a, "routing"_a, "bias"_a.none(), "groups"_a, "top_groups"_a, "scales"_a.none(), "out"_a)
      .def(
          "expert_linear",
          [](Program& self, BufferPtr x, RoutingPtr routing, std::vector<Matrix> matrices,
             const std::vector<OptionalVector>& arrays, Activation activation, BufferPtr out) {
            std::vector<Vector> biases;
            for (const OptionalVector& array : arrays) biases.push_back(to_vector(array));
            self.expert_linear(x, routing, matrices, biases, activation, out);
          },
          "x"_a, "routing"_a, "matrices"_a, "biases"_a, "activation"_a, "out"_a)
      .def(
          "assemble",
          [](Program& self, BufferPtr x, RoutingPtr routing, const std::vector<PieceTuple>& tuples, BufferPtr out) {
            std::vector<Piece> pieces;
            for (auto [first, stop, from, to, width] : tuples) pieces.push_back({first, stop, from, to, width});
            self.assemble(x, routing, pieces, out);
          },
          "x"_a, "routing"_a, "pieces"_a, "out"_a)
      .def("combine", &Program::combine, "x"_a, "routing"_a, "factor"_a, "residual"_a.none(), "out"_a)
      .def(
          "run",
          [](Program& self, std::vector<SpanTuple> tuples) {
            std::vector<Span> spans;
            for (auto& [tokens, start, tables, logit_rows] : tuples) {
              spans.push_back({std::move(tokens), start, std::move(tables), logit_rows});
            }
            self.run(spans);
          },
          nb::call_guard<nb::gil_scoped_release>());
}

void bind_sampler(nb::module_& m) {
  nb::class_<Draw>(m, "Draw").def(
      "__init__",
      [](Draw* self, int64_t row, uint64_t seed, uint64_t choice, uint64_t position, uint64_t noise, double temperature,
         int64_t top_k, double top_p, double min_p, double repetition, double presence, double frequency,
         std::optional<Array<const int32_t, nb::shape<-1, 2>>> seen, decltype(Draw::bias) bias,
         std::optional<Array<const int32_t>> allowed, std::vector<int64_t> banned) {
        new (self) Draw{row,   seed,       choice,   position,  noise, temperature,     top_k, top_p,
                        min_p, repetition, presence, frequency, {},    std::move(bias), {},    std::move(banned)};
        self->seen.resize(seen ? seen->shape(0) : 0);
        for (size_t i = 0; i < self->seen.size(); ++i) self->seen[i] = {seen->data()[2 * i], seen->data()[2 * i + 1]};
        if (allowed) self->allowed.emplace(allowed->data(), allowed->data() + allowed->size());
      },
      "row"_a, "seed"_a, "choice"_a, "position"_a, "noise"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a,
      "repetition_penalty"_a, "presence_penalty"_a, "frequency_penalty"_a, "seen"_a.none(), "bias"_a,
      "allowed"_a.none(), "banned"_a);

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Sampler>(m, "Sampler")
      .def(nb::init<std::shared_ptr<Pool>, BufferPtr, Size>())
      .def("sample", &Sampler::sample, unlocked)
      .def(
          "distribution",
          [](const Sampler& self, const Draw& draw, const Array<float>& out) {
            self.distribution(draw, {out.data(), out.size()});
          },
          "draw"_a, "out"_a.noconvert(), unlocked)
      .def(
          "score",
          [](const Sampler& self,
             const std::vector<std::tuple<int64_t, int64_t, int64_t, std::optional<Draw>>>& tuples) {
            std::vector<Question> questions;
            for (const auto& [row, token, top, draw] : tuples) questions.push_back({row, token, top, draw});
            return self.score(questions);
          },
          unlocked);
}

}  // namespace

NB_MODULE(_native, m) {
  // A worker's threads may still hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("PANEL") = kPanel;
  bind_pool(m);
  bind_operands(m);
  bind_program(m);
  bind_sampler(m);
}
