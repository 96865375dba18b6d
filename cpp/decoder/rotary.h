// Rotary position embedding: pair i of a query or a key is turned by its position times frequency i.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace intelgemm {

struct Rotary {
  std::vector<float> frequencies;  // from 0 to 64
  float factor;                    // of every cosine and sine

  // Writes the cosines, and then the sines. They are our own, since C libraries differ in the last bit.
  void turns_at(int position, float* out) const {
    constexpr double kPi = 3.14159265358979323846;
    const size_t pairs = frequencies.size();
    for (size_t i = 0; i < pairs; ++i) {
      const double angle = double(position) * frequencies[i];
      const auto half_turns = int64_t(angle * (1 / kPi) + 0.5);
      const double rest = angle - double(half_turns) * kPi, square = rest * rest;
      double cosine = 1, sine = 1;
      for (int term = 7; term > 0; --term) {  // Taylor's series, good to 1e-10
        cosine = 1 - square * cosine * (1.0 / (2 * term * (2 * term - 1)));
        sine = 1 - square * sine * (1.0 / (2 * term * (2 * term + 1)));
      }
      const double size = half_turns % 2 ? -factor : factor;
      out[i] = float(size * cosine);
      out[pairs + i] = float(size * rest * sine);
    }
  }
};

}  // namespace intelgemm
