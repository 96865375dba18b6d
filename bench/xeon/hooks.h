// Comes before each of the product's files, and sends to the model what the sanitizer's calls do not see.
#pragma once

#include <immintrin.h>

extern "C" {
void xeon_pause();
void xeon_prefetch(const void* address, bool writes);
}

#define __builtin_ia32_pause xeon_pause
#define __builtin_prefetch(address, ...) xeon_prefetch(address, false)
