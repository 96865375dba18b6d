// Checks AMX against plain C. Real hardware should pass too: what only the emulator has
// (messages, counts, denial) is checked only when XEON_EMULATOR_ACTIVE is set.
#include "check.h"

#include <errno.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define AMX(text, ...) __asm__ volatile(text : : __VA_ARGS__ : "memory")
#define CONFIGURE(c) AMX("ldtilecfg (%0)", "r"(c))
#define LOAD(t, p, stride) AMX("tileloadd (%0,%1), %%tmm" #t, "r"(p), "r"((long)(stride)))
#define STORE(t, p, stride) AMX("tilestored %%tmm" #t ", (%0,%1)", "r"(p), "r"((long)(stride)))
#define MULTIPLY(name) AMX(name " %%tmm2, %%tmm1, %%tmm0")

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t colsb[16];
  uint8_t rows[16];
} config;
typedef union {
  uint8_t u8[16][64];
  uint16_t bf16[16][32];
  uint32_t u32[16][16];
  float f32[16][16];
} tile;

// For tmm0 += tmm1 * tmm2, with n and k counted in 4-byte groups.
static config shape(int m, int n, int k) {
  return (config){1, .rows = {m, m, k}, .colsb = {4 * n, 4 * k, 4 * n}};
}
static long request(void) { return syscall(SYS_arch_prctl, 0x1023, 18); }
static uint64_t tile_features(int code) {
  uint64_t f = 0;
  syscall(SYS_arch_prctl, code, &f);
  return f >> 17 & 3;
}

static tile random_tile(void) {
  static _Atomic unsigned tiles_made;
  unsigned seed = tiles_made++;
  tile t;
  for (int i = 0; i < 1024; i++) t.u8[i / 64][i % 64] = rand_r(&seed);
  return t;
}

static void test_detection(void) {
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (cpuid_is_complete()) {
    CHECK(__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 13) == 13);
    CHECK(__get_cpuid_count(0xD, 0, &a, &b, &c, &d) && (a >> 17 & 3) == 3);
    CHECK(__get_cpuid_count(0x1D, 1, &a, &b, &c, &d) && a == 0x4002000 && b == 0x80040 && c == 16);
    CHECK(__get_cpuid_count(0x1E, 0, &a, &b, &c, &d) && b == 0x4010);
  }
  CHECK(tile_features(0x1021) == 3 && tile_features(0x1022) == 1);
  CHECK(request() == 0 && tile_features(0x1022) == 3);
}

// One instruction of kind 0-3 (int8; bit 1: A is signed, bit 0: B is) or 4 (bfloat16).
static tile multiply(int kind, config cfg, tile c, const tile* a, const tile* b) {
  CONFIGURE(&cfg);
  LOAD(0, &c, 64);
  LOAD(1, a, 64);
  LOAD(2, b, 64);
  if (kind == 0) MULTIPLY("tdpbuud");
  if (kind == 1) MULTIPLY("tdpbusd");
  if (kind == 2) MULTIPLY("tdpbsud");
  if (kind == 3) MULTIPLY("tdpbssd");
  if (kind == 4) MULTIPLY("tdpbf16ps");
  STORE(0, &c, 64);
  return c;
}

static bool product_is_exact(int kind, int M, int N, int K) {
  tile a = random_tile(), b = random_tile(), c = random_tile();
  for (int i = 0; kind == 4 && i < 3 * 256; i++) {  // Keep floats between 2^-7 and 2.
    uint32_t* x = &(i < 256 ? &a : i < 512 ? &b : &c)->u32[i / 16 % 16][i % 16];
    *x = (*x & 0x83FF83FF) | 0x3C003C00;
  }
  tile got = multiply(kind, shape(M, N, K), c, &a, &b);
  for (int m = 0; m < M; m++)
    for (int n = 0; n < N; n++) {
      float sum[2] = {0, 0};
      for (int k = 0; kind == 4 && k < 2 * K; k++)
        sum[k % 2] = fmaf(widen(a.bf16[m][k]), widen(b.bf16[k / 2][2 * n + k % 2]), sum[k % 2]);
      if (kind == 4) c.f32[m][n] += sum[0] + sum[1];
      for (int k = 0; kind < 4 && k < 4 * K; k++) {
        uint8_t x = a.u8[m][k], y = b.u8[k / 4][4 * n + k % 4];
        c.u32[m][n] += (kind & 2 ? (int8_t)x : x) * (kind & 1 ? (int8_t)y : y);
      }
    }
  return !memcmp(&got, &c, sizeof c);
}

static void test_products(void) {
  for (int i = 0; i < 5 * 4096; i++)
    CHECK(product_is_exact(i >> 12, (i >> 8 & 15) + 1, (i >> 4 & 15) + 1, (i & 15) + 1));
  config one = shape(1, 1, 1);
  tile lowest = {.u32 = {{0x80808080}}}, denormal = {.bf16 = {{1}}}, huge = {.bf16 = {{0x7F00}}},
       tiny = {.bf16 = {{0x1F00}}};
  CHECK(multiply(3, one, (tile){.u32 = {{INT32_MAX}}}, &lowest, &lowest).u32[0][0] == INT32_MAX + 65536u);
  CHECK(multiply(4, one, (tile){0}, &denormal, &huge).u32[0][0] == 0);
  CHECK(multiply(4, one, (tile){0}, &tiny, &tiny).u32[0][0] == 0);
  CHECK(__builtin_ia32_stmxcsr() >> 6 == 0x1F80 >> 6);
}

static bool config_is(config want) {
  config got;
  AMX("sttilecfg (%0)", "r"(&got));
  return !memcmp(&got, &want, sizeof got);
}

static bool tmm0_is(const tile* want) {
  tile got;
  STORE(0, &got, 64);
  return !memcmp(&got, want, sizeof got);
}

config global_config;
__thread config thread_config;

static void test_addressing(void) {
  config cfg = global_config = thread_config = shape(16, 16, 16);
  tile t = random_tile(), flipped, repeated,
       *low = mmap(NULL, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
  for (int r = 0; r < 16; r++) memcpy(flipped.u8[r], t.u8[15 - r], 64), memcpy(repeated.u8[r], t.u8[0], 64);
  *low = t;
  // Runs `text` with `value` in rax, then tests `ok`.
#define FORM(text, value, ok)                                                   \
  ({                                                                            \
    long rax = (long)(value);                                                   \
    __asm__ volatile(text : "+a"(rax) : : "rcx", "r9", "r12", "r13", "memory"); \
    CHECK(ok);                                                                  \
  })
#define CONFIG_FORM(text, value) FORM("tilerelease;" text, value, config_is(cfg))
#define LOAD_FORM(text, value, want) FORM("tilezero %%tmm0;" text ", %%tmm0", value, tmm0_is(want))
  CONFIG_FORM("ldtilecfg global_config(%%rip)", 0);
  CONFIG_FORM("ldtilecfg %%fs:thread_config@tpoff", 0);
  CONFIG_FORM("ds ldtilecfg -8(%%rax)", (long)&cfg + 8);
  CONFIG_FORM("mov %%rax, %%r12; ldtilecfg (%%r12)", &cfg);
  CONFIG_FORM("mov %%rax, %%r13; ldtilecfg 4096(%%r13)", (long)&cfg - 4096);
  CONFIG_FORM("sub %%rsp, %%rax; ldtilecfg (%%rsp,%%rax)", &cfg);
  CONFIG_FORM("ldtilecfg (,%%rax,2)", (long)&cfg / 2);
  LOAD_FORM("mov $8, %%r12; tileloaddt1 (%%rax,%%r12,8)", &t, &t);
  LOAD_FORM("mov %%rax, %%r13; mov $16, %%r9; tileloadd -128(%%r13,%%r9,4)", (long)&t + 128, &t);
  LOAD_FORM("mov $-32, %%rcx; tileloadd 960(%%rax,%%rcx,2)", &t, &flipped);
  LOAD_FORM("tileloadd (%%rax)", &t, &repeated);
  LOAD_FORM("mov $64, %%rcx; tileloadd (%%eax,%%ecx)", (long)low | 1L << 40, &t);
}

static void test_state(void) {
  config cfg = shape(16, 16, 16), resumed = cfg;
  tile t = random_tile();
  CONFIGURE(&cfg);
  LOAD(0, &t, 64);
  CONFIGURE(&cfg);
  CHECK(tmm0_is(&(tile){0}));
  resumed.start_row = 3;
  CONFIGURE(&resumed);
  LOAD(0, &t, 64);
  memset(&t, 0, 3 * 64);
  CHECK(config_is(cfg) && tmm0_is(&t));
  cfg.palette = 0;
  CONFIGURE(&cfg);
  CHECK(config_is((config){0}));
  uint8_t* page = guarded_page();
  for (int i = 0; i < 256; i++) {  // Every shape, flush against each guard.
    cfg = shape(i / 16 + 1, i % 16 + 1, 1);
    int colsb = cfg.colsb[0], size = cfg.rows[0] * colsb;
    t = random_tile();
    memcpy(page + 4096 - size, &t, size);
    CONFIGURE(&cfg);
    LOAD(0, page + 4096 - size, colsb);
    STORE(0, page, colsb);
    STORE(0, page + 4096 - size, colsb);
    CHECK(!memcmp(page, &t, size) && !page[1024]);
  }
}

static void* work(void* unused) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, NULL);
  CHECK(__get_cpuid_max(0, NULL) >= 0xD);
  for (int i = 0; i < 500; i++) CHECK(product_is_exact(i % 5, i % 16 + 1, i % 13 + 1, i % 11 + 1));
  return NULL;
}

static void test_threads_and_fork(void) {
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, work, NULL);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  config cfg = shape(16, 16, 16);
  tile t = random_tile();
  CONFIGURE(&cfg);
  LOAD(0, &t, 64);
  if (!fork()) _exit(!(tmm0_is(&(tile){0}) && product_is_exact(3, 5, 6, 7)));
  int status;
  CHECK(wait(&status) > 0 && status == 0 && tmm0_is(&t));
}

static void test_program_handlers(void) {
  struct sigaction old;
  CHECK(signal(SIGILL, leave) == SIG_DFL);
  CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = leave}, &old) && old.sa_handler == SIG_DFL);
  if (!vfork()) signal(SIGILL, SIG_DFL), _exit(0);
  wait(NULL);
  CAUGHT(0, CHECK(__get_cpuid_max(0, NULL) >= 0xD && product_is_exact(3, 16, 16, 16)));
  CAUGHT(SIGILL, AMX("ud2"));
  CAUGHT(SIGILL, raise(SIGILL));
  CAUGHT(SIGSEGV, *(volatile uint8_t*)(guarded_page() - 1) = 0);
  CHECK(signal(SIGILL, SIG_DFL) == leave && signal(SIGSEGV, SIG_DFL) == leave);
}

enum { MULTIPLY_TWICE = 1 };  // The first scenario.

// Runs this program again, for scenario `number` only; returns its wait status and its output.
static int spawn(const char* environment, int number, char output[static 512]) {
  char command[128];
  snprintf(command, sizeof command, "exec env %s /proc/%d/exe %d 2>&1", environment, getpid(), number);
  FILE* child = popen(command, "r");
  output[fread(output, 1, 511, child)] = 0;
  return pclose(child);
}

// Each scenario gets a process of its own. With `only` < 0, spawns them all and checks how they end.
static void test_scenarios(int only) {
  config c = shape(16, 16, 16);
  uint8_t* page = guarded_page();
  bool emulated = getenv("XEON_EMULATOR_ACTIVE");
  int number = 0;
  char output[512];
#define SCENARIO(environment, status, message, ...) \
  if (++number == only) {                           \
    __VA_ARGS__;                                    \
    exit(0);                                        \
  }                                                 \
  if (only < 0 && (emulated || !*environment))      \
  CHECK((spawn(environment, number, output) & ~WCOREFLAG) == status && (!emulated || strstr(output, message)))
#define BAD_CONFIG(message, change) SCENARIO("", SIGSEGV, message, change; CONFIGURE(&c))
#define BAD_USE(message, change, use) SCENARIO("", SIGILL, message, request(); change; CONFIGURE(&c); use)
  SCENARIO("", 0, "", request(); product_is_exact(3, 1, 1, 1);
           if (!fork()) _exit(!product_is_exact(3, 1, 1, 1)); wait(NULL));
  BAD_CONFIG("palette 2", c.palette = 2);
  BAD_CONFIG("byte 2 ", c.reserved[0] = 1);
  BAD_CONFIG("byte 32 ", c.colsb[8] = 1);
  BAD_CONFIG("byte 63 ", c.rows[15] = 1);
  BAD_CONFIG("17 rows", c.rows[0] = 17);
  BAD_CONFIG("65 bytes", c.colsb[0] = 65);
  BAD_CONFIG(" 0 rows", c.rows[0] = 0);
  BAD_CONFIG(" 0 bytes", c.colsb[0] = 0);
  BAD_USE("no tile configuration", , AMX("tilerelease; tilezero %%tmm0"));
  BAD_USE("tmm3 is not", , AMX("tilezero %%tmm3"));
  BAD_USE("tmm7 is not", , LOAD(7, page, 64));
  BAD_USE("tmm4 is not", , AMX("tdpbssd %%tmm4, %%tmm1, %%tmm0"));
  BAD_USE("tmm8 is not", , AMX(".byte 0xC4, 0x62, 0x7B, 0x49, 0xC0"));
  BAD_USE("multiple of 4", c.colsb[0] = 6, LOAD(0, page, 64));
  BAD_USE("multiple of 4", c.colsb[0] = 6, STORE(0, page, 64));
  BAD_USE("multiple of 4", c.colsb[0] = c.colsb[2] = 6, MULTIPLY("tdpbssd"));
  BAD_USE("start_row", c.start_row = 16, LOAD(0, page, 64));
  BAD_USE("shapes", c.rows[0] = 15, MULTIPLY("tdpbssd"));
  BAD_USE("shapes", c.colsb[0] = 60, MULTIPLY("tdpbusd"));
  BAD_USE("shapes", c.rows[2] = 15, MULTIPLY("tdpbf16ps"));
  BAD_USE("repeats", , AMX(".byte 0xC4, 0xE2, 0x73, 0x5E, 0xC1"));  // tmm0 += tmm1 * tmm1
  BAD_USE("repeats", , AMX(".byte 0xC4, 0xE2, 0x73, 0x5E, 0xC0"));  // tmm0 += tmm0 * tmm1
  BAD_USE("repeats", , AMX(".byte 0xC4, 0xE2, 0x7B, 0x5E, 0xC1"));  // tmm0 += tmm1 * tmm0
  BAD_USE("", signal(SIGILL, SIG_IGN), AMX("ud2"));
  SCENARIO("", SIGILL, "no permission", CONFIGURE(&c); AMX("tilezero %%tmm0"));
  SCENARIO("", SIGSEGV, "tileloadd: cannot access", request(); CONFIGURE(&c); LOAD(0, page + 3073, 64));
  SCENARIO("", SIGSEGV, "tilestored: cannot access", request(); CONFIGURE(&c); STORE(0, page - 1, 64));
  SCENARIO("", 0, "", request(); c.colsb[0] = 6; CONFIGURE(&c); AMX("tilezero %%tmm0"));
  SCENARIO("XEON_EMULATOR_DENY_AMX=1", 0, "",
           exit(!(request() == -1 && errno == EPERM && tile_features(0x1022) == 1)));
}

// The file adds up processes, and a fork does not repeat what its parent had counted.
static void test_counts(void) {
  char path[] = "/tmp/counts-XXXXXX", environment[64], text[1024] = "";
  int file = mkstemp(path);
  snprintf(environment, sizeof environment, "XEON_EMULATOR_COUNTS=%s", path);
  CHECK(spawn(environment, MULTIPLY_TWICE, text) == 0 && spawn(environment, MULTIPLY_TWICE, text) == 0);
  CHECK(read(file, text, sizeof text - 1) > 0 && strstr(text, "\ntilestored 4\ntdpbssd 4\ntdpbsud 0\n"));
  unlink(path);
}

int main(int argc, char** argv) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  test_scenarios(argc > 1 ? atoi(argv[1]) : -1);
  test_detection();
  test_products();
  test_addressing();
  test_state();
  test_threads_and_fork();
  test_program_handlers();
  if (getenv("XEON_EMULATOR_ACTIVE")) test_counts();
  return summary("tiles");
}
