#include "cpu/isa.h"

#include <cctype>
#include <cstdlib>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include "mil/error.h"

namespace coreml_ep::cpu {
namespace {

// Each level includes those before it.
#if defined(__x86_64__)
constexpr Features kLevels[] = {{Isa::baseline, false, false, "baseline"},
                                {Isa::avx2, false, false, "avx2"},
                                {Isa::avx512, false, false, "avx512"},
                                {Isa::avx512, true, false, "avx512_vnni"},
                                {Isa::avx512, true, true, "avx512_bf16"}};

size_t best_level() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
    return 0;
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq"))
    return 1;
  if (!__builtin_cpu_supports("avx512vnni")) return 2;
  return __builtin_cpu_supports("avx512bf16") ? 4 : 3;
}
#else
constexpr Features kLevels[] = {{Isa::baseline, false, false, "neon"},
                                {Isa::baseline, true, false, "neon_dot"}};

size_t best_level() {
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
  static const Features& chosen = kLevels[std::min(best_level(), highest_allowed_level())];
  return chosen;
}

}  // namespace coreml_ep::cpu
