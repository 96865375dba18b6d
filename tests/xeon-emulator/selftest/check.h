// What the two self-test programs share.
#pragma once
#define _GNU_SOURCE
#include <cpuid.h>
#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic int checks, failures;
static void check(bool ok, const char* what, int line) {
  checks++;
  if (!ok && ++failures <= 20) fprintf(stderr, "FAILED: %s, line %d\n", what, line);
}
#define CHECK(ok) check(ok, __FILE__, __LINE__)

static int summary(const char* name) {
  printf("%s: %d checks, %d failed\n", name, checks, failures);
  return failures != 0;
}

// With `leave` as the handler, checks that the code raises the signal, or none if that is 0.
static sigjmp_buf escape;
static void leave(int sig) { siglongjmp(escape, sig); }
#define CAUGHT(sig, code)              \
  ({                                   \
    int caught = sigsetjmp(escape, 1); \
    if (!caught) {                     \
      code;                            \
    }                                  \
    CHECK(caught == sig);              \
  })

// A page between two inaccessible ones.
static uint8_t* guarded_page(void) {
  uint8_t* page = (uint8_t*)mmap(NULL, 3 * 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
  mprotect(page, 4096, PROT_READ | PROT_WRITE);
  return page;
}

// CPUID is either trapped (ARCH_GET_CPUID gives 0) or that of a real Xeon.
static bool cpuid_is_complete(void) {
  return syscall(SYS_arch_prctl, 0x1011, 0) == 0 || !getenv("XEON_EMULATOR_ACTIVE");
}

static float widen(uint16_t bf16) {
  return (union {
           uint32_t u;
           float f;
         }){(uint32_t)bf16 << 16}
      .f;
}
