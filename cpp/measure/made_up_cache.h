// Made-up keys and values, so that a benchmark of a long context needs no prompt.
#pragma once

#include "decoder/cache.h"

namespace intelgemm {

inline void fill_cache(Cache& cache, int positions) {
  cache.reserve(positions);
  uint32_t state = 1;
  for (const Allocation& section : cache.memory()) {
    auto* const halves = reinterpret_cast<uint16_t*>(section.data());
    for (size_t i = 0; i < section.size() / 2; ++i)
      halves[i] = uint16_t(((state = state * 69069 + 1) >> 16 & 0x87FF) | 0x3000);
  }
}

}  // namespace intelgemm
