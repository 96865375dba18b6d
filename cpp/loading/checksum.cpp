#include "loading/checksum.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>

#include "base/sizes.h"

namespace intelgemm {
namespace {

constexpr uint32_t kPolynomial = 0xEDB88320;  // with the highest power in the lowest bit

constexpr uint32_t times_x(uint32_t remainder) { return remainder >> 1 ^ (remainder & 1 ? kPolynomial : 0); }

// Table k has the remainder of each byte that k more bytes follow.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables = {};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = times_x(remainder);
      table[byte] = remainder;
    }
  }
  return tables;
}();

uint32_t by_tables(uint32_t remainder, const uint8_t* data, int64_t bytes) {
  for (; bytes >= 8; data += 8, bytes -= 8) {
    const uint64_t word = load<uint64_t>(data) ^ remainder;
    remainder = 0;
    for (int i = 0; i < 8; ++i) remainder ^= kTables[7 - i][word >> 8 * i & 255];
  }
  for (int i = 0; i < bytes; ++i) remainder = remainder >> 8 ^ kTables[0][(remainder ^ data[i]) & 255];
  return remainder;
}

#ifdef __x86_64__
constexpr int kLanes = 8;
constexpr int kStepBytes = kLanes * sizeof(__m128i);

// The remainder of x to this power, placed for a product of reflected numbers.
constexpr int64_t folding_factor(int power) {
  uint32_t remainder = 0x80000000;
  for (int i = 0; i < power; ++i) remainder = times_x(remainder);
  return int64_t(remainder) << 1;
}

constexpr int64_t kForLowHalf = folding_factor(8 * kStepBytes + 32);
constexpr int64_t kForHighHalf = folding_factor(8 * kStepBytes - 32);

// Moves a step's bytes onto the next step's, which leaves the remainder as it is. The last step is left.
[[gnu::target("pclmul")]] uint32_t by_folding(uint32_t remainder, const uint8_t* data, int64_t steps) {
  const __m128i factors = _mm_set_epi64x(kForHighHalf, kForLowHalf);
  __m128i lanes[kLanes];
  __builtin_memcpy(lanes, data, kStepBytes);
  lanes[0] ^= _mm_cvtsi32_si128(int(remainder));
  for (int64_t step = 1; step < steps; ++step) {
    const auto* const next = reinterpret_cast<const __m128i*>(data + step * kStepBytes);
    for (int lane = 0; lane < kLanes; ++lane) {
      const __m128i low = _mm_clmulepi64_si128(lanes[lane], factors, 0x00);
      const __m128i high = _mm_clmulepi64_si128(lanes[lane], factors, 0x11);
      lanes[lane] = low ^ high ^ _mm_loadu_si128(next + lane);
    }
  }
  return by_tables(0, reinterpret_cast<const uint8_t*>(lanes), kStepBytes);
}

// The same with two lanes in a register.
[[gnu::target("avx2,vpclmulqdq")]] uint32_t by_wide_folding(uint32_t remainder, const uint8_t* data,
                                                            int64_t steps) {
  const __m256i factors = _mm256_set_epi64x(kForHighHalf, kForLowHalf, kForHighHalf, kForLowHalf);
  __m256i pairs[kLanes / 2];
  __builtin_memcpy(pairs, data, kStepBytes);
  pairs[0] ^= _mm256_set_epi64x(0, 0, 0, remainder);
  for (int64_t step = 1; step < steps; ++step) {
    const auto* const next = reinterpret_cast<const __m256i*>(data + step * kStepBytes);
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const __m256i low = _mm256_clmulepi64_epi128(pairs[pair], factors, 0x00);
      const __m256i high = _mm256_clmulepi64_epi128(pairs[pair], factors, 0x11);
      pairs[pair] = low ^ high ^ _mm256_loadu_si256(next + pair);
    }
  }
  return by_tables(0, reinterpret_cast<const uint8_t*>(pairs), kStepBytes);
}
#endif

}  // namespace

uint32_t crc32(uint32_t before, const uint8_t* data, int64_t bytes) {
  uint32_t remainder = ~before;
  int64_t done = 0;
#ifdef __x86_64__
  if (bytes >= kStepBytes && __builtin_cpu_supports("pclmul")) {
    const bool is_wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
    remainder = (is_wide ? by_wide_folding : by_folding)(remainder, data, bytes / kStepBytes);
    done = bytes / kStepBytes * kStepBytes;
  }
#endif
  return ~by_tables(remainder, data + done, bytes - done);
}

}  // namespace intelgemm
