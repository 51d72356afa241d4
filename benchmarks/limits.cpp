// What this machine can do at best, on all its cores: read memory, and multiply in bf16. It needs Linux and AVX-512 BF16.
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
constexpr int kSums = 24;  // independent, and so enough to hide the instruction's latency
const int kThreads = std::thread::hardware_concurrency();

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
      asm volatile("" : : "v"(_mm512_load_si512(line)));
    }
  });
  const double multiplying = best_seconds([&](int) {
    const __m512bh pairs = (__m512bh)_mm512_load_si512(memory);
    __m512 sums[kSums] = {};
    for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll kSums
      for (__m512& sum : sums) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(pairs));
    }
  });
  std::printf("%d threads read %.1f GB/s, and multiply at %.0f GFLOP/s\n", kThreads, kBytes / reading / 1e9,
              64.0 * kSums * kRounds * kThreads / multiplying / 1e9);
}
