#include "runtime/cpu.h"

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
  bool avx2 = false, avx512 = false, vnni = false, amx = false, avx_vnni = false, umwait = false;
  bool saves_ymm = false, saves_zmm = false;
};

Features read_features() {
  Features has;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d)) return has;
  const bool f16c_and_fma = (c & bit_F16C) && (c & bit_FMA);
  if (c & bit_OSXSAVE) {
    asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    has.saves_ymm = (a & 0x06) == 0x06;
    has.saves_zmm = (a & 0xE6) == 0xE6;
  }
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return has;
  constexpr unsigned kAvx512Bits = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  constexpr unsigned kVnniBit = 1u << 11, kAmxTileAndInt8 = 3u << 24, kWaitpkg = 1u << 5, kVexVnni = 1u << 4;
  has.avx2 = (b & bit_AVX2) && f16c_and_fma;
  has.avx512 = (b & kAvx512Bits) == kAvx512Bits;
  has.vnni = c & kVnniBit;
  has.amx = (d & kAmxTileAndInt8) == kAmxTileAndInt8;
  has.umwait = c & kWaitpkg;
  has.avx_vnni = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & kVexVnni);
  return has;
}

// Success implies the tile bits of XCR0, so they are not tested.
std::string request_tiles() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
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
  for (const Family& known : families())
    if (why.empty() && family == known.name) return *known.kernels;
  throw std::invalid_argument("cannot run " + family + ": " + (why.empty() ? "no such family" : why));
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
