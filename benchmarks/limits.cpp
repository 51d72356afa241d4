// What this machine can do at best, on all its cores: read memory, and multiply. It needs Linux and AVX2.
//
//   c++ -O3 -march=native -pthread benchmarks/limits.cpp -o build/limits && build/limits
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

constexpr long kBytes = 1L << 30, kRounds = 20'000'000;
const int kThreads = std::thread::hardware_concurrency();

// The sums are independent, and enough of them to hide the instruction's latency.
#if defined(__AVX512BF16__)
using Vector = __m512;
constexpr int kSums = 24, kFlops = 64;
#define MULTIPLY "vdpbf16ps"
#elif defined(__AVX512F__)
using Vector = __m512;
constexpr int kSums = 24, kFlops = 32;
#define MULTIPLY "vfmadd231ps"
#else
using Vector = __m256;
constexpr int kSums = 12, kFlops = 16;
#define MULTIPLY "vfmadd231ps"
#endif

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < kThreads; ++i) threads.emplace_back(work, i);
    for (std::thread& thread : threads) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return best;
}

int main() {
  char* memory = static_cast<char*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 0x3c, kBytes);

  const double reading = best_seconds([&](int thread) {
    const long share = kBytes / kThreads / 64 * 64;
    for (const char *line = memory + thread * share, *end = line + share; line < end; line += 64) {
      __builtin_prefetch(line + 4096, 0, 2);
      asm volatile("" : : "v"(*reinterpret_cast<const Vector*>(line)));
    }
  });
  const double multiplying = best_seconds([&](int) {
    const Vector factor = *reinterpret_cast<const Vector*>(memory);
    Vector sums[kSums] = {};
    for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll kSums
      for (Vector& sum : sums) asm volatile(MULTIPLY " %1, %1, %0" : "+v"(sum) : "v"(factor));
    }
  });
  std::printf("%d threads read %.1f GB/s, and multiply at %.0f GFLOP/s\n", kThreads, kBytes / reading / 1e9,
              1.0 * kFlops * kSums * kRounds * kThreads / multiplying / 1e9);
}
