// Counts emulated instructions. At exit, each process adds its own to the totals in the file.
#include "xeon_emulator.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic unsigned long counts[OPS];

void count(enum op op) { counts[op]++; }

void clear_counts(void) {
  for (enum op op = 0; op < OPS; op++) counts[op] = 0;
}

__attribute__((destructor)) static void save_counts(void) {
  const char* path = getenv("XEON_EMULATOR_COUNTS");
  if (!path || !*path) return;
  char before[40 * OPS] = "\n", after[40 * OPS], key[24];
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666), size = 0;
  bool ok = file >= 0 && !flock(file, LOCK_EX) && pread(file, before + 1, sizeof before - 2, 0) >= 0;
  for (enum op op = 0; ok && op < OPS; op++) {
    if (!is_emulated(op)) continue;
    int key_size = sprintf(key, "\n%s ", encodings[op].name);
    const char* line = strstr(before, key);
    unsigned long earlier = line ? strtoul(line + key_size, NULL, 10) : 0;
    size += sprintf(after + size, "%s%lu\n", key + 1, earlier + atomic_exchange(&counts[op], 0));
  }
  if (!ok || write(file, after, size) != size)
    dprintf(STDERR_FILENO, "xeon-emulator: cannot update %s: %m\n", path);
  if (file >= 0) flock(file, LOCK_UN), close(file);
}

// Forked workers, such as those of Python's multiprocessing, leave without running destructors.
INTERPOSE void _exit(int status) {
  save_counts();
  for (;;) syscall(SYS_exit_group, status);
}
