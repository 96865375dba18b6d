// Values of a few bits that share bytes.
#pragma once

#include <cstdint>

namespace intelgemm {

// Adds values of `Bits` bits to `codes`, from bit `shift` on. Within each `run` of the bytes, the lowest bits
// of all come first, then the next, and so on. So with a run of 1, neighbours share a byte.
template <int Bits>
[[gnu::always_inline]] inline void add_fields(const uint8_t* __restrict data, int bytes, int run, int shift,
                                              uint8_t* __restrict codes) {
  constexpr int kFields = 8 / Bits;
  for (int start = 0; start < bytes; start += run) {
    for (int field = 0; field < kFields; ++field) {
      uint8_t* const to = codes + start * kFields + field * run;
      for (int i = 0; i < run; ++i)
        to[i] |= uint8_t((data[start + i] >> field * Bits & ((1 << Bits) - 1)) << shift);
    }
  }
}

}  // namespace intelgemm
