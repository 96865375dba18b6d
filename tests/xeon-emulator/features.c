// Makes CPUID and arch_prctl report the emulated features as Linux does on Sapphire Rapids.
#include "xeon_emulator.h"

#include <cpuid.h>
#include <errno.h>
#include <immintrin.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

// The numbers are those of <asm/prctl.h>, which lacks the last three before Linux 5.16.
enum { SET_CPUID = 0x1012, GET_XCOMP_SUPP = 0x1021, GET_XCOMP_PERM, REQ_XCOMP_PERM };
enum { XTILECFG = 17, XTILEDATA = 18, LAST_AMX_LEAF = 0x1E };
enum { BIT_AVX_VNNI = 1 << 4, BIT_AVX512_BF16 = 1 << 5 };  // In EAX of CPUID leaf 7, subleaf 1.

static _Atomic bool permitted;  // As in Linux: for all threads, kept by fork, dropped by exec.

static bool native[FEATURES];
static uint32_t last_real_leaf, last_real_subleaf_of_7;

bool is_emulated(enum op op) { return !native[encodings[op].feature]; }
bool tile_data_permitted(void) { return permitted; }

// A real system call. Like emulate_arch_prctl, it fails by returning -errno.
static long kernel(long number, const long a[6]) {
  register long r10 __asm__("r10") = a[3], r8 __asm__("r8") = a[4], r9 __asm__("r9") = a[5];
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}

static long emulate_arch_prctl(int code, long argument) {
  if (code == GET_XCOMP_SUPP || code == GET_XCOMP_PERM) {
    if (!argument) return -EFAULT;
    *(uint64_t*)argument = _xgetbv(0) | 1 << XTILECFG | (code == GET_XCOMP_SUPP || permitted) << XTILEDATA;
    return 0;
  }
  if (code == REQ_XCOMP_PERM && argument == XTILEDATA) {
    const char* deny = getenv("XEON_EMULATOR_DENY_AMX");
    if (deny && !strcmp(deny, "1")) return -EPERM;
    permitted = true;
    return 0;
  }
  return kernel(SYS_arch_prctl, (long[6]){code, argument});
}

INTERPOSE long syscall(long number, ...) {
  long a[6];  // As libc does, take six arguments however many were passed.
  va_list list;
  va_start(list, number);
  for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
  va_end(list);
  long result = number == SYS_arch_prctl ? emulate_arch_prctl(a[0], a[1]) : kernel(number, a);
  return result < 0 && result > -4096 ? (errno = -result, -1) : result;
}

INTERPOSE int arch_prctl(int code, long argument) { return syscall(SYS_arch_prctl, code, argument); }

// While enabled, CPUID raises SIGSEGV in this thread and in the threads and forks it starts.
// Where the CPU or the kernel cannot do that, the call fails and CPUID keeps telling the truth.
static void trap_cpuid(bool enable) { kernel(SYS_arch_prctl, (long[6]){SET_CPUID, !enable}); }

// Notes what the host really has, then starts trapping.
void take_over_cpuid(void) {
  uint32_t a = 0, b, c, d;
  last_real_leaf = __get_cpuid_max(0, NULL);
  __cpuid_count(7, 0, last_real_subleaf_of_7, b, c, d);
  native[AVX512_VBMI] = c & bit_AVX512VBMI, native[AVX512_VNNI] = c & bit_AVX512VNNI;
  if (last_real_subleaf_of_7 >= 1) __cpuid_count(7, 1, a, b, c, d);
  native[AVX_VNNI] = a & BIT_AVX_VNNI, native[AVX512_BF16] = a & BIT_AVX512_BF16;
  trap_cpuid(true);
}

// If the instruction at RIP is CPUID, runs it, adds the features to the answer and steps over it.
bool emulate_cpuid(greg_t* registers) {
  const uint8_t* code = (const uint8_t*)registers[REG_RIP];
  if (code[0] != 0x0F || code[1] != 0xA2) return false;

  uint32_t leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  trap_cpuid(false);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  trap_cpuid(true);

  if (leaf > last_real_leaf && leaf <= LAST_AMX_LEAF) a = b = c = d = 0;
  if (leaf == 0 && a < LAST_AMX_LEAF) a = LAST_AMX_LEAF;
  if (leaf == 7 && subleaf > last_real_subleaf_of_7) a = b = c = d = 0;
  if (leaf == 7 && subleaf == 1) a |= BIT_AVX_VNNI | BIT_AVX512_BF16;
  if (leaf == 7 && subleaf == 0) a = a ? a : 1, c |= bit_AVX512VBMI | bit_AVX512VNNI;
  if (leaf == 7 && subleaf == 0) d |= 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE, AMX-INT8
  // XSAVE: the components and their total size; then the size, offset and flags of each.
  if (leaf == 0xD && subleaf == 0) a |= 1 << XTILECFG | 1 << XTILEDATA, c = 2816 + 8192;
  if (leaf == 0xD && subleaf == XTILECFG) a = 64, b = 2752, c = 2;
  if (leaf == 0xD && subleaf == XTILEDATA) a = 8192, b = 2816, c = 6;
  // One palette, of 8 tiles with 16 rows of 64 bytes; and the multiplier's largest N and K.
  if (leaf == 0x1D && subleaf == 0) a = 1;
  if (leaf == 0x1D && subleaf == 1) a = 1024 << 16 | 8192, b = 8 << 16 | 64, c = 16;
  if (leaf == 0x1E && subleaf == 0) b = 64 << 8 | 16;

  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
  return true;
}
