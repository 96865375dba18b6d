// A latent cache holds each value only as the start of its key, so the values are turned out of a block of
// keys.
#pragma once

#include <cstring>

#include "kernels/kernels.h"

namespace intelgemm {

// From keys as [size and more][kBlockKeys] to values as [kBlockKeys][padded_size].
inline void values_of(const uint16_t* keys, int size, int padded_size, uint16_t* values) {
  constexpr int kSide = 8;
  typedef uint16_t Row __attribute__((vector_size(2 * kSide)));
  for (int first = 0; first < padded_size; first += kSide) {
    for (int key = 0; key < kBlockKeys; key += kSide) {
      Row rows[kSide] = {};
      for (int i = 0; i < kSide; ++i) {
        if (first + i < size) std::memcpy(rows + i, keys + (first + i) * kBlockKeys + key, sizeof(Row));
      }
      for (int round = 0; round < 3; ++round) {  // three perfect shuffles transpose 8 x 8
        Row mixed[kSide];
        for (int i = 0; i < kSide / 2; ++i) {
          const Row a = rows[i], b = rows[i + kSide / 2];
#if defined(__clang__)
          mixed[2 * i] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
          mixed[2 * i + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
#else
          mixed[2 * i] = __builtin_shuffle(a, b, Row{0, 8, 1, 9, 2, 10, 3, 11});
          mixed[2 * i + 1] = __builtin_shuffle(a, b, Row{4, 12, 5, 13, 6, 14, 7, 15});
#endif
        }
        for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
      }
      for (int i = 0; i < kSide; ++i)
        std::memcpy(values + (key + i) * padded_size + first, rows + i, sizeof(Row));
    }
  }
}

}  // namespace intelgemm
