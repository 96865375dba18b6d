// Made-up keys and values, so that a benchmark of a long context needs no prompt.
#pragma once

#include "decoder/cache.h"

namespace intelgemm {

// Of an empty cache.
inline void fill_cache(Cache& cache, int positions) {
  constexpr int kAtOnce = 1024;  // so that windows free as they go
  for (int left = positions; left > 0; left -= kAtOnce) {
    cache.reserve(std::min(left, kAtOnce));
    cache.advance(std::min(left, kAtOnce));
  }
  uint32_t random = 1;
  cache.for_each_block([&](const Block& block) {
    for (const Allocation& part : block) {
      auto* const halves = reinterpret_cast<uint16_t*>(part.data());
      for (size_t i = 0; i < part.size() / 2; ++i) {
        random = random * 69069 + 1;
        halves[i] = uint16_t((random >> 16 & 0x87FF) | 0x3000);
      }
    }
  });
}

}  // namespace intelgemm
