// Matrix products. Threads take whole panels of outputs, so no sum is ever divided among them.
#include "../program.h"
#include "scratch.h"

namespace kvbaton {
namespace {

// A task multiplies a panel by as many rows as stay in the caches for the next panel, in whole tiles.
constexpr Size kRowBlockBytes = 384 << 10, kRowBlockUnit = 12;
// The same for a product by heads, whose rows are short.
constexpr Size kHeadRows = 8 * kRowBlockUnit;

// All of a product but its matrix and bias. A rounded `out` makes it gated.
struct Product {
  BufferPtr x, out;
  float factor = 1;
  BufferPtr residual = {};
  Activation activation = {};

  Size panel_columns() const { return out->rounded ? kPanel / 2 : kPanel; }

  void check_fits(const Matrix& matrix, const Vector& bias) const {
    require(matrix.takes(x->width) && matrix.panels * panel_columns() == padded(out->width),
            "the matrix has the wrong shape");
    require(bias.empty() || bias.size == matrix.panels * kPanel, "the bias has the wrong width");
  }
};

// Rows that are multiplied by one matrix.
struct RowBlock {
  const Matrix* matrix;
  const Vector* bias;
  Size first, rows;
};

// Cuts the rows from `first` to `stop` into blocks of about equal size.
void add_row_blocks(const Buffer& x, const Matrix& matrix, const Vector& bias, Size first, Size stop,
                    std::vector<RowBlock>& blocks) {
  if (first == stop) return;
  const Size most = std::max<Size>(4, kRowBlockBytes / (2 * x.stride) / kRowBlockUnit) * kRowBlockUnit;
  const Size each = ceil_div(ceil_div(stop - first, ceil_div(stop - first, most)), kRowBlockUnit) * kRowBlockUnit;
  for (Size row = first; row < stop; row += each) blocks.push_back({&matrix, &bias, row, std::min(each, stop - row)});
}

// Names a block of rows in one run of one product.
using BlockId = uint64_t;

BlockId new_block_ids(Size count) {
  static std::atomic<BlockId> next{1};
  return next.fetch_add(count, std::memory_order_relaxed);
}

// A block of rows in the form that its matrix multiplies.
struct Prepared {
  BlockId id = 0;
  Operands floats = {};
  IntegerRows integers = {};
  Scratch room;
};

// A thread's tasks are mostly neighbours, so it prepares a block of rows once for all its panels.
const Prepared& prepare(const Kernels& kernels, const Buffer& x, const RowBlock& block, BlockId id, Size column = 0) {
  thread_local Prepared last;
  if (last.id == id) return last;
  const Matrix& matrix = *block.matrix;
  const Rows rows{x.row<bf16>(block.first) + column, x.stride, block.rows, matrix.first.pairs};
  if (matrix.integer()) {
    bf16* room = last.room.get<bf16>((block.rows + 4) * x.stride);
    last.integers = kernels.quantize_rows(rows, 2 * matrix.first.block_pairs, matrix.order, room);
  } else {
    char* room = last.room.get<char>(block.rows * (x.stride + kPanel) * kernels.operand_bytes);
    last.floats = kernels.prepare_rows(rows, room);
  }
  last.id = id;
  return last;
}

void multiply(const Pass& pass, const Kernels& kernels, const Product& p, const std::vector<RowBlock>& blocks) {
  if (blocks.empty()) return;
  const bool gated = p.out->rounded;
  const Size panels = padded(p.out->width) / p.panel_columns();
  const Size step = blocks[0].matrix->first.format == WeightFormat::kMxfp4 ? 2 : 1, tasks = ceil_div(panels, step);
  const BlockId first_id = new_block_ids(Size(blocks.size()));
  pass.turn.run(Size(blocks.size()) * tasks, [&](Size index) {
    const RowBlock& block = blocks[index / tasks];
    const Matrix* matrix = block.matrix;
    const Prepared& rows = prepare(kernels, *p.x, block, first_id + index / tasks);
    auto product = [&](Size panel) -> PanelProduct {
      const Size row = block.first, column = panel * p.panel_columns();
      return {.rows = rows.floats,
              .integer_rows = rows.integers,
              .panel = matrix->panel(panel),
              .widened = matrix->needs_widening() ? scratch<bf16>(matrix->panel_elements()) : nullptr,
              .bias = block.bias->from(panel * kPanel),
              .out = gated ? nullptr : p.out->row<float>(row) + column,
              .factor = p.factor,
              .residual = p.residual ? p.residual->row<float>(row) + column : nullptr,
              .gated = gated ? p.out->row<bf16>(row) + column : nullptr,
              .activation = p.activation,
              .rounded = nullptr,
              .first_column = 0,
              .end_column = kPanel,
              .out_stride = p.out->stride};
    };
    const Size first = index % tasks * step;
    if (step == 2 && first + 1 < panels) return kernels.multiply_two(product(first), product(first + 1));
    kernels.multiply(product(first));
  });
}

auto dense_op(const Kernels& kernels, Product product, Matrix matrix, Vector bias) {
  product.check_fits(matrix, bias);
  return [=, &kernels](const Pass& pass) {
    std::vector<RowBlock> blocks;
    add_row_blocks(*product.x, matrix, bias, 0, pass.count(*product.x), blocks);
    multiply(pass, kernels, product, blocks);
  };
}

}  // namespace

void Program::linear(BufferPtr x, Matrix matrix, Vector bias, float factor, BufferPtr residual, BufferPtr out) {
  check(*x, true, out->selected);
  check(*out, false, x->selected);
  check_residual(residual, *out);
  ops_.push_back(dense_op(kernels_, {.x = x, .out = out, .factor = factor, .residual = residual}, matrix, bias));
}

void Program::glu(BufferPtr x, Matrix matrix, Vector bias, Activation activation, BufferPtr out) {
  check(*x, true, out->selected);
  check(*out, true, x->selected);
  ops_.push_back(dense_op(kernels_, {.x = x, .out = out, .activation = activation}, matrix, bias));
}

// The panels of all the experts that have rows are one list of tasks, so the threads meet only at its end.
void Program::expert_linear(BufferPtr x, RoutingPtr routing, std::vector<Matrix> matrices, std::vector<Vector> biases,
                            Activation activation, BufferPtr out) {
  check(*x, true, out->selected, routing->top_k);
  check(*out, out->rounded, x->selected, routing->top_k);
  require(Size(matrices.size()) == routing->own, "each of a rank's experts needs a matrix");
  require(biases.empty() || biases.size() == matrices.size(), "each of a rank's experts needs a bias, or none does");
  biases.resize(matrices.size());
  const Product product{.x = x, .out = out, .activation = activation};
  for (Size i = 0; i < routing->own; ++i) product.check_fits(matrices[i], biases[i]);
  ops_.push_back([=, this](const Pass& pass) {
    routing->check_covers(pass.count(*x));
    std::vector<RowBlock> blocks;
    const Size* starts = &routing->starts[routing->first_own];
    for (Size i = 0; i < routing->own; ++i) {
      add_row_blocks(*x, matrices[i], biases[i], starts[i], starts[i + 1], blocks);
    }
    multiply(pass, kernels_, product, blocks);
  });
}

// A task is one head of a block of rows. A panel that two heads share is multiplied for each, which keeps its own half.
void Program::head_linear(BufferPtr x, Matrix matrix, Size heads, Size kept, BufferPtr out) {
  check(*x, true, out->selected);
  check(*out, true, x->selected);
  require(heads > 0 && x->width % heads == 0 && out->width % heads == 0, "the heads do not fill the row");
  const Size inputs = x->width / heads - kept, outputs = out->width / heads - kept;
  require(kept >= 0 && inputs > 0 && outputs > 0 && (kept | inputs | outputs) % kSumLanes == 0,
          "the sizes of a product by heads must be multiples of 16");
  require(matrix.first.format == WeightFormat::kBf16 && matrix.takes(inputs) &&
              matrix.panels == ceil_div(heads * outputs, kPanel),
          "the heads' matrix has the wrong shape, or is not bf16");
  ops_.push_back([=, this](const Pass& pass) {
    const Size count = pass.count(*x), blocks = ceil_div(count, kHeadRows);
    const BlockId first_id = new_block_ids(heads * blocks);
    pass.pad(*out);
    pass.turn.run(heads * blocks, [&](Size task) {
      const Size head = task / blocks, first = task % blocks * kHeadRows, column = head * (kept + inputs);
      const RowBlock block{&matrix, nullptr, first, std::min(kHeadRows, count - first)};
      bf16* const to = out->row<bf16>(first) + head * (kept + outputs);
      for (Size r = 0; r < block.rows; ++r) std::copy_n(x->row<bf16>(first + r) + column, kept, to + r * out->stride);

      PanelProduct product{};
      product.rows = prepare(kernels_, *x, block, first_id + task, column + kept).floats;
      product.out_stride = out->stride;
      for (Size done = 0; done < outputs; done += product.end_column - product.first_column) {
        product.panel = matrix.panel((head * outputs + done) / kPanel);
        product.rounded = to + kept + done;
        product.first_column = (head * outputs + done) % kPanel;
        product.end_column = std::min(kPanel, product.first_column + outputs - done);
        kernels_.multiply(product);
      }
    });
  });
}

}  // namespace kvbaton
