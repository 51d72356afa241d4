// The ops that make each row from its own token, position or input row.
#include "rows.h"

#include "../program.h"
#include "scratch.h"

namespace kvbaton {

void Program::embed(Matrix table, Size vocab_size, BufferPtr out) {
  check(*out, false, false);
  require(!table.needs_widening() && !table.order, "the embedding must be bf16, or codes in order");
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

void Program::rms_norm(BufferPtr x, Vector weight, float eps, Size head_dim, BufferPtr out) {
  check(*x, false, out->selected);
  check(*out, true, x->selected);
  const bool whole = head_dim == x->width;
  require(whole || (head_dim > 0 && head_dim % kSumLanes == 0 && x->width % head_dim == 0),
          "a norm's heads must be multiples of 16, and fill the row");
  if (weight.empty()) weight = Vector::ones(padded(head_dim));
  require(out->width == x->width && weight.size == padded(head_dim), "the norm has the wrong width");
  const Size size = whole ? padded(head_dim) : head_dim;
  ops_.push_back([=, this](const Pass& pass) {
    pass.pad(*out);
    pass.each_row(*x, [&](Size row) {
      for (Size at = 0; at < x->width; at += head_dim) {
        kernels_.rms_norm(x->row<float>(row) + at, weight.data, eps, head_dim, size, out->row<bf16>(row) + at);
      }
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

void Program::gate(BufferPtr x, BufferPtr gates, Activation activation, BufferPtr out) {
  for (const BufferPtr& buffer : {x, gates, out}) check(*buffer, false, out->selected);
  require(out->width == x->width && (gates->width == x->width || gates->width == 1), "the gate has the wrong width");
  const Size size = padded(x->width);
  ops_.push_back([=, this](const Pass& pass) {
    pass.each_row(*out, [&](Size row) {
      float *each = gates->row<float>(row), *to = out->row<float>(row);
      if (gates->width < x->width) {
        const float only = each[0];
        each = scratch<float>(size);
        std::fill_n(each, size, only);
      }
      kernels_.gate(activation, each, x->row<float>(row), size, to);
      std::fill(to + out->width, to + size, 0.f);
    });
  });
}

void Program::soft_cap(BufferPtr x, float cap, BufferPtr out) {
  check(*x, false, out->selected);
  check(*out, false, x->selected);
  require(out->width == x->width, "the soft cap's output has the wrong width");
  require(cap > 1e-30 && cap < 1e30, "the soft cap is out of range");
  ops_.push_back([=, this](const Pass& pass) {
    pass.each_row(
        *out, [&](Size row) { kernels_.soft_cap(x->row<float>(row), cap, padded(x->width), out->row<float>(row)); });
  });
}

}  // namespace kvbaton
