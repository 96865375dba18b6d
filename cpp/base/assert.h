// Checks of the core's own invariants. Only the test builds, which define INTELGEMM_ASSERTS, run them.
#pragma once

#include <cstdio>
#include <cstdlib>

#if defined(INTELGEMM_ASSERTS)
#define INTELGEMM_ASSERT(condition) \
  ((condition) ? void()             \
               : (std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition), std::abort()))
#else
#define INTELGEMM_ASSERT(condition) void(sizeof(condition))
#endif
