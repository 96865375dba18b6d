// The floating-point mode belongs to the thread, and other libraries change it.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

#include "base/sizes.h"

namespace intelgemm {

// While it lives: round to nearest even, keep denormals, trap nothing.
class DefaultFloatMode : Uncopyable {
 public:
#if defined(__x86_64__)
  // Writing MXCSR stalls the pipeline, so it is skipped where it would change nothing.
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if ((saved_ & ~kStickyFlags) != kDefault) _mm_setcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (_mm_getcsr() != saved_) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kDefault = 0x1F80;
  static constexpr unsigned kStickyFlags = 0x3F;
  unsigned saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace intelgemm
