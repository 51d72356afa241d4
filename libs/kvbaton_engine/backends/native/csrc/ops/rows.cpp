// The ops that make each row from its own token, position or input row.
#include "rows.h"

#include "../program.h"

namespace kvbaton {

void Program::embed(Matrix table, Size vocab_size, BufferPtr out) {
  check(*out, false, false);
  require(table.first.format != WeightFormat::kFp8 && !table.order, "the embedding must be bf16, or codes in order");
  require(table.panels == ceil_div(vocab_size, kPanel) && table.takes(out->width), "the embedding has the wrong shape");
  vocab_size_ = std::min(vocab_size_, vocab_size);
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      float* to = out->row<float>(row);
      table.read_row(pass.rows[row].token, out->width, to);
      std::fill(to + out->width, to + padded(out->width), 0.f);
    });
  });
}

void Program::angles(std::vector<double> frequencies, float magnitude, BufferPtr out) {
  check(*out, false, false);
  const Size half = Size(frequencies.size());
  require(out->width == 2 * half, "the angles have the wrong width");
  for (double f : frequencies) require(f >= 0 && f < 1e6, "a rope frequency is out of range");
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      float* to = out->row<float>(row);
      const double position = double(pass.rows[row].position);
      for (Size i = 0; i < half; ++i) cosine_and_sine(position * frequencies[i], to[i], to[half + i]);
      write_scaled(to, magnitude, nullptr, *out, row);
    });
  });
}

void Program::rms_norm(BufferPtr x, Vector weight, float eps, BufferPtr out) {
  check(*x, false, out->selected);
  check(*out, true, x->selected);
  require(out->width == x->width && weight.size == padded(x->width), "the norm has the wrong width");
  ops_.push_back([=, this](const Pass& pass) {
    pass.each_row(*x, [&](Size row) {
      kernels_.rms_norm(x->row<float>(row), weight.data, eps, x->width, padded(x->width), out->row<bf16>(row));
    });
  });
}

void Program::copy(BufferPtr x, Size column, BufferPtr out) {
  const bool selects = out->selected && !x->selected;
  check(*x, x->rounded, x->selected && out->selected, selects ? 1 : out->rows_per_token);
  check(*out, out->rounded, out->selected, x->rows_per_token);
  require(column >= 0 && column <= out->width - x->width, "the copy does not fit its output");
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      with_row(*out, row, [&](auto* to) {
        with_row(*x, selects ? pass.selected[row] : row, [&](auto* from) { convert(from, x->width, to + column); });
        std::fill(to + column + x->width, to + padded(out->width), 0);
      });
    });
  });
}

void Program::scale_add(BufferPtr x, Size column, float factor, BufferPtr residual, BufferPtr out) {
  check(*x, false, out->selected);
  check(*out, false, x->selected);
  check_residual(residual, *out);
  require(column >= 0 && column <= x->width - out->width, "the columns lie outside their tensor");
  ops_.push_back([=](const Pass& pass) {
    pass.each_row(*out,
                  [&](Size row) { write_scaled(x->row<float>(row) + column, factor, residual.get(), *out, row); });
  });
}

}  // namespace kvbaton
