#include "runtime/cpu.h"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "runtime/waiting.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace intelgemm {
namespace {

std::atomic<bool> emulated{false};

#if defined(__x86_64__)

struct Features {
  bool avx2 = false;
  bool avx512 = false;
  bool vnni = false;
  bool amx = false;
  bool avx_vnni = false;
  bool umwait = false;
  // Whether the operating system saves these registers.
  bool saves_ymm = false;
  bool saves_zmm = false;
};

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

Features read_features() {
  constexpr unsigned kYmmState = 0x06;
  constexpr unsigned kZmmState = 0xE6;
  // Older compilers have no names for these.
  constexpr unsigned kVnniBit = 1u << 11;
  constexpr unsigned kAmxTileAndInt8Bits = 3u << 24;
  constexpr unsigned kWaitpkgBit = 1u << 5;
  constexpr unsigned kAvxVnniBit = 1u << 4;

  Features has;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return has;
  const bool has_f16c_and_fma = has_all(ecx, bit_F16C | bit_FMA);
  if (ecx & bit_OSXSAVE) {
    asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    has.saves_ymm = has_all(eax, kYmmState);
    has.saves_zmm = has_all(eax, kZmmState);
  }

  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return has;
  has.avx2 = (ebx & bit_AVX2) && has_f16c_and_fma;
  has.avx512 = has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.vnni = ecx & kVnniBit;
  has.amx = has_all(edx, kAmxTileAndInt8Bits);
  has.umwait = ecx & kWaitpkgBit;

  const unsigned last_subleaf = eax;
  if (last_subleaf < 1 || !__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx)) return has;
  has.avx_vnni = eax & kAvxVnniBit;
  return has;
}

// Asks Linux for the use of AMX's tiles, and returns why it refused, or nothing.
// Success implies the tile bits of XCR0, so they are not tested.
std::string request_tiles() {
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return "";
  const int error = errno;
  const char* advice = error == ENOSPC   ? "; a thread's alternate signal stack is too small for tiles"
                       : error == EINVAL ? "; AMX needs Linux 5.16"
                                         : "";
  return std::string("Linux refused permission to use tiles (") + std::strerror(error) + ")" + advice;
}

std::string x86_refusal(const std::string& family) {
  static const Features has = read_features();
  if (family == "avxvnni" && !has.avx_vnni && !emulated) return "the CPU lacks AVX-VNNI";
  if (family == "avx2" || family == "avxvnni") {
    if (!has.avx2) return "the CPU lacks AVX2, F16C or FMA";
    return has.saves_ymm ? "" : "the operating system has turned AVX off";
  }
  if (family == "amx" && !has.amx && !emulated) return "the CPU lacks AMX-INT8";
  if (family != "avx512" && !has.vnni && !emulated) return "the CPU lacks AVX-512 VNNI";
  if (!has.avx512) return "the CPU lacks AVX-512 (F, BW, DQ and VL)";
  if (!has.saves_zmm) return "the operating system has turned AVX-512 off";
  if (family != "amx") return "";
  static const std::string answer = request_tiles();
  return answer;
}

#endif

}  // namespace

#if defined(__x86_64__)
#define ON_X86(kernels) &kernels
#else
#define ON_X86(kernels) nullptr
#endif

const std::vector<Family>& families() {
  static const std::vector<Family> all = {{"amx", kAmxLimits, ON_X86(kAmx)},
                                          {"vnni", kAvx512Limits, ON_X86(kVnni)},
                                          {"avxvnni", kAvxVnniLimits, ON_X86(kAvxVnni)},
                                          {"avx512", kAvx512Limits, ON_X86(kAvx512)},
                                          {"avx2", kAvx2Limits, ON_X86(kAvx2)},
                                          {"portable", kPortableLimits, &kPortable}};
  return all;
}

std::string refusal(const std::string& family) {
  if (family == "portable") return "";
#if defined(__x86_64__)
  return x86_refusal(family);
#else
  return "the CPU is not x86-64";
#endif
}

const Kernels& kernels_named(const std::string& family) {
  const std::string why = refusal(family);
  if (!why.empty()) throw std::invalid_argument("cannot run " + family + ": " + why);
  for (const Family& known : families()) {
    if (family == known.name) return *known.kernels;
  }
  throw std::invalid_argument("cannot run " + family + ": no such family");
}

const char* umwait_refusal() {
#if defined(__x86_64__)
  static const char* const refusal = []() -> const char* {
    if (!read_features().umwait) return "the CPU lacks UMWAIT";
    alignas(kLine) const char unwritten[kLine] = {};
    const bool rests = really_rests([&] { rest_until_written(unwritten, [] { return false; }); });
    return rests ? nullptr : "UMWAIT does not rest here, as when UMONITOR is turned off";
  }();
  return refusal;
#else
  return "the CPU lacks UMWAIT";
#endif
}

void assume_emulated_xeon() { emulated = true; }

}  // namespace intelgemm
