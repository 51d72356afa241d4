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
using MatrixArray = Array<const bf16, nb::shape<-1, -1, kPanel, 2>>;
using Fp8Array = Array<const fp8, nb::shape<-1, -1, kPanel, 2>>;
using VectorArray = Array<const float>;
using KvArray = nb::ndarray<nb::shape<-1, -1, 2, -1, -1, -1>, nb::device::cpu>;

// A program that keeps alive the arrays that its ops point into.
struct BoundProgram : Program {
  BoundProgram(std::shared_ptr<Pool> pool, KvArray kv, Size max_tokens, std::vector<float> kv_scales)
      : Program(pool, cache(kv, kv_scales), max_tokens), kv(kv) {}

  static KvCache cache(const KvArray& kv, const std::vector<float>& scales) {
    const bool in_fp8 = kv.dtype() == nb::dtype<fp8>();
    if (!in_fp8 && kv.dtype() != nb::dtype<bf16>()) throw nb::type_error("the KV cache must hold uint16 or uint8");
    Size size = 1;
    for (int axis = 5; axis > 0; size *= kv.shape(axis--)) {
      require(kv.shape(axis) == 1 || kv.stride(axis) == size, "each block of the KV cache must be contiguous");
    }
    require(kv.shape(0) == 1 || kv.stride(0) >= size, "the blocks of the KV cache overlap");
    auto extent = [&](int axis) { return Size(kv.shape(axis)); };
    return {kv.data(), in_fp8, extent(0), Size(kv.stride(0)), extent(1), extent(3), extent(4), extent(5), scales};
  }

  Matrix keep(const MatrixArray& array) {
    matrices.push_back(array);
    return {array.data(), Size(array.shape(0)), Size(array.shape(1))};
  }

  // `block` inputs share a scale.
  Matrix keep(const Fp8Array& array, const VectorArray& scales, Size block) {
    const Size pairs = Size(array.shape(1));
    require(block > 0 && (block % 2 == 0 || block + 1 >= 2 * pairs), "a block of scales must not split a pair");
    fp8_matrices.push_back(array);
    return {array.data(), Size(array.shape(0)), pairs, keep(std::optional(scales)), ceil_div(block, 2)};
  }

  Vector keep(const std::optional<VectorArray>& array) {
    if (!array) return {};
    vectors.push_back(*array);
    return {array->data(), array->size()};
  }

  KvArray kv;
  std::vector<MatrixArray> matrices;
  std::vector<Fp8Array> fp8_matrices;
  std::vector<VectorArray> vectors;
};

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
            const auto sets = instruction_sets();
            const auto set = std::find_if(sets.begin(), sets.end(), [&](const auto& s) { return s.name == isa; });
            require(set != sets.end(), "this processor lacks that instruction set");
            require(threads > 0, "threads must be at least 1");
            new (self) Pool(*set->kernels, threads, cores, board);
          },
          "isa"_a, "threads"_a, "cores"_a, "board"_a.none())
      .def_prop_ro("share", &Pool::share)
      .def_prop_ro("progress", &Pool::progress);
}

void bind_program(nb::module_& m) {
  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<Size, Size, bool, bool>(), "capacity"_a, "width"_a, "rounded"_a, "selected"_a)
      .def(
          "array",
          [](const Buffer& self) {
            require(!self.rounded, "only an fp32 buffer can be viewed");
            return nb::ndarray<nb::numpy, float>(self.row<float>(0), {size_t(self.capacity), size_t(self.width)},
                                                 nb::handle(), {int64_t(self.stride), 1});
          },
          nb::rv_policy::reference_internal);

  using Optional = std::optional<VectorArray>;
  using SpanTuple = std::tuple<std::vector<int64_t>, int64_t, std::vector<int64_t>, int64_t>;
  nb::class_<BoundProgram>(m, "Program")
      .def(nb::init<std::shared_ptr<Pool>, KvArray, Size, std::vector<float>>(), "pool"_a, "kv"_a.noconvert(),
           "max_tokens"_a, "kv_scales"_a = std::vector<float>())
      .def("embed", [](BoundProgram& self, MatrixArray table, Size vocab_size,
                       BufferPtr out) { self.embed(self.keep(table), vocab_size, out); })
      .def("angles", &Program::angles)
      .def("rms_norm", [](BoundProgram& self, BufferPtr x, VectorArray weight, float eps,
                          BufferPtr out) { self.rms_norm(x, self.keep(Optional(weight)), eps, out); })
      .def(
          "linear",
          [](BoundProgram& self, BufferPtr x, MatrixArray matrix, Optional bias, BufferPtr residual, BufferPtr out) {
            self.linear(x, self.keep(matrix), self.keep(bias), residual, out);
          },
          "x"_a, "matrix"_a, "bias"_a.none(), "residual"_a.none(), "out"_a)
      .def(
          "linear_fp8",
          [](BoundProgram& self, BufferPtr x, Fp8Array matrix, VectorArray scales, Size block, Optional bias,
             BufferPtr residual,
             BufferPtr out) { self.linear(x, self.keep(matrix, scales, block), self.keep(bias), residual, out); },
          "x"_a, "matrix"_a.noconvert(), "scales"_a, "block"_a, "bias"_a.none(), "residual"_a.none(), "out"_a)
      .def(
          "store_kv",
          [](BoundProgram& self, BufferPtr qkv, BufferPtr angles, Optional q_norm, Optional k_norm, float eps,
             Size layer, BufferPtr queries) {
            self.store_kv(qkv, angles, self.keep(q_norm), self.keep(k_norm), eps, layer, queries);
          },
          "qkv"_a, "angles"_a, "q_norm"_a.none(), "k_norm"_a.none(), "eps"_a, "layer"_a, "queries"_a)
      .def("attend", &Program::attend)
      .def("copy", &Program::copy)
      .def(
          "run",
          [](BoundProgram& self, std::vector<SpanTuple> tuples) {
            std::vector<Span> spans;
            for (auto& [tokens, start, blocks, logit_rows] : tuples) {
              spans.push_back({std::move(tokens), start, std::move(blocks), logit_rows});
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
          [](const Sampler& self, const std::vector<std::tuple<int64_t, int64_t, int64_t>>& tuples) {
            std::vector<Question> questions;
            for (auto [row, token, top] : tuples) questions.push_back({row, token, top});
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
  bind_program(m);
  bind_sampler(m);
}
