#include "cpu/machine/isa.h"

#include <cctype>
#include <cstdlib>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "mil/error.h"

namespace coreml_ep::cpu {
namespace {

// Each level includes those before it, except that the first CPUs with AVX-512 lack avx2_vnni.
#if defined(__x86_64__)
constexpr Features kLevels[] = {
    {.name = "baseline"},
    {.isa = Isa::avx2, .name = "avx2"},
    {.isa = Isa::avx2, .int8_dot = true, .name = "avx2_vnni"},
    {.isa = Isa::avx512, .name = "avx512"},
    {.isa = Isa::avx512, .int8_dot = true, .name = "avx512_vnni"},
    {.isa = Isa::avx512, .int8_dot = true, .bfloat16 = true, .name = "avx512_bf16"}};

// Clang 18 and older have no name for it.
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 4 & 1) != 0;
}

size_t best_level(size_t highest) {
  if (highest == 0 || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2"))
    return 0;
  if (highest < 3 || !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq"))
    return highest > 1 && has_avx_vnni() ? 2 : 1;
  if (highest == 3 || !__builtin_cpu_supports("avx512vnni")) return 3;
  return highest > 4 && __builtin_cpu_supports("avx512bf16") ? 5 : 4;
}
#else
constexpr Features kLevels[] = {{.name = "neon"}, {.int8_dot = true, .name = "neon_dot"}};

size_t best_level(size_t highest) {
  if (highest == 0) return 0;
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present ? 1 : 0;
#else
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 1 : 0;
#endif
}
#endif

size_t highest_allowed_level() {
  const char* setting = std::getenv("ORT_COREML_MAX_ISA");
  std::string wanted, valid;
  for (const char letter : std::string_view(setting ? setting : "")) {
    if (letter != ' ') wanted += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  if (wanted.empty()) return std::size(kLevels) - 1;
  if (wanted == "baseline") return 0;
  for (size_t level = 0; level < std::size(kLevels); ++level) {
    if (kLevels[level].name == wanted) return level;
    valid += mil::text(level > 0 ? ", " : "", kLevels[level].name);
  }
  mil::fail("Unknown value \"", wanted, "\" for ORT_COREML_MAX_ISA. Valid: ", valid, ".");
}

}  // namespace

const Features& features() {
  static const Features& chosen = kLevels[best_level(highest_allowed_level())];
  return chosen;
}

}  // namespace coreml_ep::cpu
