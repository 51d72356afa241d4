#include "platform.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <new>
#include <stdexcept>
#include <system_error>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvbaton {

#if defined(__x86_64__)

// Most releases of Clang cannot ask for it by name.
static bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512_bf16", &avx512_bf16_kernels});
      sets.push_back({"avx512_vnni", &avx512_vnni_kernels});
    }
    sets.push_back({"avx512", &avx512_kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni()) sets.push_back({"avx_vnni", &avx_vnni_kernels});
    sets.push_back({"avx2", &avx2_kernels});
  }
  sets.push_back({"portable", &portable_kernels});
  return sets;
}

void relax() { _mm_pause(); }

FloatMode::FloatMode() : saved_(_mm_getcsr()) {
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}
FloatMode::~FloatMode() { _mm_setcsr(uint32_t(saved_)); }

#elif defined(__aarch64__)

std::vector<InstructionSet> instruction_sets() {
#if defined(__linux__)  // every Arm processor that runs macOS has it
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return {{"portable", &portable_kernels}};
#endif
  return {{"neon_dot", &neon_dot_kernels}, {"portable", &portable_kernels}};
}

void relax() { asm volatile("yield"); }

FloatMode::FloatMode() {
  constexpr uint64_t kFlushToZero = 1 << 24;
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(kFlushToZero));
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }

#else
#error "kvbaton's kernels need x86-64 or 64-bit Arm"
#endif

Mapping::Mapping(size_t bytes) : bytes_(bytes) {
  data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Mapping::Mapping(int descriptor, size_t bytes) : bytes_(bytes) {
  struct stat status;
  if (fstat(descriptor, &status) != 0 || size_t(status.st_size) < bytes) {
    throw std::invalid_argument("descriptor " + std::to_string(descriptor) + " is not a file of " +
                                std::to_string(bytes) + " bytes");
  }
  data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data_ == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
}

Mapping::~Mapping() { munmap(data_, bytes_); }

}  // namespace kvbaton
