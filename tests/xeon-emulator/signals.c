// Owns SIGILL (missing instructions) and SIGSEGV (CPUID) for the life of the process. The handlers
// the program asks for are only recorded, and are called for every fault that is really its own.
#include "xeon_emulator.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

// The definition of `name` that this library hides.
#define NEXT(name)                             \
  ({                                           \
    static __typeof__(name)* next;             \
    if (!next) next = dlsym(RTLD_NEXT, #name); \
    next;                                      \
  })

static struct sigaction program_actions[NSIG];  // Used for SIGILL and SIGSEGV only.
static pid_t owner;                             // The process that program_actions belongs to.
static int original_stderr;                     // pytest redirects 2, and loses it in a crash.
static __thread struct instruction current;     // `start` is null between instructions.

static bool is_ours(int sig) { return sig == SIGILL || sig == SIGSEGV; }

// The kernel kills a thread that faults with the signal blocked, so no mask may hold these two.
static sigset_t without_ours(sigset_t set) {
  sigdelset(&set, SIGILL);
  sigdelset(&set, SIGSEGV);
  return set;
}

// Prints one line, locating the instruction in a form that addr2line takes.
void report(const struct instruction* in, const char* format, ...) {
  char problem[160];
  va_list list;
  va_start(list, format);
  vsnprintf(problem, sizeof problem, format, list);
  va_end(list);
  Dl_info object;
  if (!dladdr(in->start, &object)) object = (Dl_info){.dli_fname = "generated code"};
  dprintf(original_stderr, "xeon-emulator: %s: %s, at %s+%#lx\n",
          in->op < OPS ? encodings[in->op].name : "SIGILL", problem, object.dli_fname,
          (uintptr_t)in->start - (uintptr_t)object.dli_fbase);
}

// Does with a signal what the kernel would have done without this library.
static void deliver(siginfo_t* info, void* context) {
  int sig = info->si_signo;
  struct sigaction action = program_actions[sig];
  if (action.sa_handler == SIG_IGN && info->si_code <= 0) return;  // A fault cannot be ignored.
  if (action.sa_handler == SIG_IGN || action.sa_handler == SIG_DFL) {
    NEXT(sigaction)(sig, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    raise(sig);
    return;
  }
  if (action.sa_flags & SA_RESETHAND) program_actions[sig].sa_handler = SIG_DFL;
  pthread_sigmask(SIG_BLOCK, &action.sa_mask, NULL);  // Undone on return from the signal.
  if (action.sa_flags & SA_SIGINFO)
    action.sa_sigaction(sig, info, context);
  else
    action.sa_handler(sig);
}

// Emulates the instruction at RIP and, because traps are slow, any that directly follow it.
static void on_sigill(int sig, siginfo_t* info, void* context) {
  if (info->si_code <= 0) return deliver(info, context);  // From kill(), not from a fault.
  greg_t *registers = ((ucontext_t*)context)->uc_mcontext.gregs, first = registers[REG_RIP];
  struct instruction in;
  enum outcome outcome = EXECUTED;
  while (decode(&in, registers) && is_emulated(in.op)) {
    current = in;
    outcome = encodings[in.op].feature == AMX ? execute_tile(&in) : execute_vector(&in, context);
    current.start = NULL;
    if (outcome != EXECUTED) break;
    count(in.op);
    registers[REG_RIP] = (greg_t)in.end;
  }
  if (outcome == EXECUTED && registers[REG_RIP] != first) return;

  if (outcome == EXECUTED && (*in.start == 0x62 || *in.start == 0xC4))
    in.op = OPS, report(&in, "this VEX or EVEX instruction is malformed or not emulated");
  if (outcome == FAULT_GP)
    *info = (siginfo_t){.si_signo = SIGSEGV, .si_code = SI_KERNEL};
  else
    info->si_code = outcome == FAULT_NM ? ILL_ILLOPC : ILL_ILLOPN, info->si_addr = (void*)registers[REG_RIP];
  deliver(info, context);
}

static void on_sigsegv(int sig, siginfo_t* info, void* context) {
  if (info->si_code == SI_KERNEL && emulate_cpuid(((ucontext_t*)context)->uc_mcontext.gregs)) return;
  if (info->si_code > 0 && current.start) {
    if (encodings[current.op].operands != TILE_AND_MEMORY)
      report(&current, "cannot access %p", info->si_addr);
    else
      report(&current, "cannot access %p (base %p, stride %ld)", info->si_addr, address(&current, 0),
             (long)current.index);
    current.start = NULL;  // The program's handler may never return.
  }
  deliver(info, context);
}

// Linux gives a forked child the tile configuration but not the tile data.
static void after_fork(void) {
  owner = getpid();
  clear_tile_data();
  clear_counts();
}

// Runs before other libraries' constructors (-z initfirst), since those may already ask CPUID.
__attribute__((constructor)) static void start(void) {
  if (owner) return;
  owner = getpid();
  original_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 200);
  if (original_stderr < 0) original_stderr = STDERR_FILENO;
  pthread_atfork(NULL, NULL, after_fork);

  // SA_ONSTACK lets the program's SIGSEGV handler survive a stack overflow.
  struct sigaction ill = {.sa_sigaction = on_sigill, .sa_flags = SA_SIGINFO | SA_NODEFER};
  struct sigaction segv = {.sa_sigaction = on_sigsegv, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
  NEXT(sigaction)(SIGILL, &ill, &program_actions[SIGILL]);
  NEXT(sigaction)(SIGSEGV, &segv, &program_actions[SIGSEGV]);
  sigset_t inherited;
  pthread_sigmask(SIG_SETMASK, NULL, &inherited);
  pthread_sigmask(SIG_SETMASK, &inherited, NULL);  // Unblocks ours.
  locate_registers();
  take_over_cpuid();
}

INTERPOSE int sigaction(int sig, const struct sigaction* action, struct sigaction* old) {
  start();  // A sanitizer's runtime gets here before any constructor.
  struct sigaction next;
  if (action) next = *action, next.sa_mask = without_ours(next.sa_mask);
  // A vfork child (Python's subprocess) resets its handlers while sharing its parent's memory.
  if (!is_ours(sig) || getpid() != owner) return NEXT(sigaction)(sig, action ? &next : NULL, old);
  if (old) *old = program_actions[sig];
  if (action) program_actions[sig] = next;
  return 0;
}

INTERPOSE sighandler_t signal(int sig, sighandler_t handler) {
  if (!is_ours(sig)) return NEXT(signal)(sig, handler);
  struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART}, old;
  return sigaction(sig, &action, &old) ? SIG_ERR : old.sa_handler;
}

INTERPOSE int pthread_sigmask(int how, const sigset_t* set, sigset_t* old) {
  sigset_t allowed;
  if (set) allowed = without_ours(*set);
  return NEXT(pthread_sigmask)(how, set ? &allowed : NULL, old);
}

INTERPOSE int sigprocmask(int how, const sigset_t* set, sigset_t* old) {
  int error = pthread_sigmask(how, set, old);
  return error ? (errno = error, -1) : 0;
}
