// Scalar helpers. The functions of a platform's libm may differ in their last bit; these use only + - * /, which do
// not.
#pragma once

#include <bit>
#include <cmath>
#include <numbers>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace kvbaton {

constexpr Size ceil_div(Size n, Size unit) { return (n + unit - 1) / unit; }
constexpr Size padded(Size width) { return ceil_div(width, kPanel) * kPanel; }

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

inline void require_below(int64_t value, int64_t limit, const char* what) {
  if (value >= 0 && value < limit) return;
  throw std::invalid_argument(what + (" " + std::to_string(value)) + " is not in [0, " + std::to_string(limit) + ")");
}

inline float to_float(bf16 x) { return std::bit_cast<float>(uint32_t(x) << 16); }

inline bf16 to_bf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x == x ? bf16((bits + 0x7fff + (bits >> 16 & 1)) >> 16) : bf16(0x7fc0);
}

// For positive, finite x.
inline double logarithm(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);  // exact
  if (mantissa < std::numbers::sqrt2 / 2) mantissa *= 2, --exponent;
  const double s = (mantissa - 1) / (mantissa + 1);  // ln m = 2 atanh s
  double series = 0;
  for (int n = 21; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series + exponent * std::numbers::ln2;
}

// For an angle of at least 0, in whole turns.
inline void cosine_and_sine(double turns, float& cosine, float& sine) {
  const double x = (turns - double(int64_t(turns + 0.5))) * (2 * std::numbers::pi);
  double even = 1, odd = 1;
#pragma GCC unroll 12
  for (int n = 24; n > 0; n -= 2) {
    even = 1 - even * (x * x * (1.0 / (n * (n - 1))));
    odd = 1 - odd * (x * x * (1.0 / (n * (n + 1))));
  }
  cosine = float(even);
  sine = float(x * odd);
}

}  // namespace kvbaton
