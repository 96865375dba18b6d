#include "loading/gguf_blocks.h"

#include <cmath>

#include "base/sizes.h"
#include "loading/fields.h"

namespace intelgemm {
namespace {

float from_half(uint16_t half) {
  const int exponent = half >> 10 & 31;
  const uint32_t fraction = half & 1023;
  const uint32_t bits = uint32_t(exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float size = exponent == 0 ? float(fraction) * 0x1p-24f : load<float>(&bits);
  return half >> 15 ? -size : size;
}

float half_at(const uint8_t* at) { return from_half(load<uint16_t>(at)); }

// A scale, perhaps a minimum, perhaps the fifth bits, and the nibbles.
template <bool HasMinimum, bool HasFifthBits>
void one_group(const uint8_t* block, const BlockValues& to) {
  to.scales[0] = half_at(block);
  if (HasMinimum) to.minimums[0] = half_at(block + 2);
  const uint8_t* const codes = block + (HasMinimum ? 4 : 2);
  if (HasFifthBits) add_fields<1>(codes, 4, /*run=*/1, /*shift=*/4, to.codes);
  add_fields<4>(codes + (HasFifthBits ? 4 : 0), 16, /*run=*/16, /*shift=*/0, to.codes);
}

void q8_0(const uint8_t* __restrict block, const BlockValues& to) {
  to.scales[0] = half_at(block);
  uint8_t* __restrict const codes = to.codes;
  for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 128;
}

void mxfp4(const uint8_t* block, const BlockValues& to) {
  to.scales[0] = std::ldexp(1.0f, block[0] - 128);  // halved, since the integers are twice the values
  add_fields<4>(block + 1, 16, /*run=*/16, /*shift=*/0, to.codes);
}

template <bool HasFifthBits>
void q4_or_q5_k(const uint8_t* block, const BlockValues& to) {
  const float scale = half_at(block);
  const float minimum = -half_at(block + 2);
  for (int group = 0; group < 4; ++group) {
    const int scales = block[4 + group];
    const int minimums = block[8 + group];
    const int rest = block[12 + group];
    to.scales[group] = float(scales & 63) * scale;
    to.minimums[group] = float(minimums & 63) * minimum;
    to.scales[4 + group] = float((rest & 15) | scales >> 6 << 4) * scale;
    to.minimums[4 + group] = float(rest >> 4 | minimums >> 6 << 4) * minimum;
  }
  if (HasFifthBits) add_fields<1>(block + 16, 32, /*run=*/32, /*shift=*/4, to.codes);
  add_fields<4>(block + (HasFifthBits ? 48 : 16), 128, /*run=*/32, /*shift=*/0, to.codes);
}

void q6_k(const uint8_t* block, const BlockValues& to) {
  add_fields<4>(block, 128, /*run=*/64, /*shift=*/0, to.codes);
  add_fields<2>(block + 128, 64, /*run=*/32, /*shift=*/4, to.codes);
  const float scale = half_at(block + 208);
  for (int group = 0; group < 16; ++group) to.scales[group] = float(int8_t(block[192 + group])) * scale;
}

void q2_k(const uint8_t* block, const BlockValues& to) {
  add_fields<2>(block + 16, 64, /*run=*/32, /*shift=*/0, to.codes);
  const float scale = half_at(block + 80);
  const float minimum = -half_at(block + 82);
  for (int group = 0; group < 16; ++group) {
    to.scales[group] = float(block[group] & 15) * scale;
    to.minimums[group] = float(block[group] >> 4) * minimum;
  }
}

void q3_k(const uint8_t* block, const BlockValues& to) {
  add_fields<1>(block, 32, /*run=*/32, /*shift=*/2, to.codes);
  add_fields<2>(block + 32, 64, /*run=*/32, /*shift=*/0, to.codes);
  uint8_t factors[16] = {};
  add_fields<4>(block + 96, 8, /*run=*/8, /*shift=*/0, factors);
  add_fields<2>(block + 104, 4, /*run=*/4, /*shift=*/4, factors);
  const float scale = half_at(block + 108);
  for (int group = 0; group < 16; ++group) to.scales[group] = float(factors[group] - 32) * scale;
}

void iq4_xs(const uint8_t* block, const BlockValues& to) {
  uint8_t factors[8] = {};
  add_fields<2>(block + 2, 2, /*run=*/1, /*shift=*/4, factors);
  add_fields<4>(block + 4, 4, /*run=*/1, /*shift=*/0, factors);
  const float scale = half_at(block);
  for (int group = 0; group < 8; ++group) to.scales[group] = float(factors[group] - 32) * scale;
  add_fields<4>(block + 8, 128, /*run=*/16, /*shift=*/0, to.codes);
}

// The IQ types of under 4 bits store an *octet* of weights as one or two points of a grid, with signs.
constexpr int kOctets = 32;  // in a block

int nibble(const uint8_t* bytes, int index) { return bytes[index / 2] >> index % 2 * 4 & 15; }

// Seven signs are stored, and the eighth makes the negative ones even in number.
int with_parity(uint32_t signs) { return int(signs & 127) | __builtin_parity(signs & 127) << 7; }

template <int Count>
void write_signed(const float* point, float scale, int signs, float* to) {
  for (int i = 0; i < Count; ++i) to[i] = scale * point[i] * float(1 - 2 * (signs >> i & 1));
}

void iq2_xxs(const uint8_t* block, const float* grid, float* to) {
  for (int octet = 0; octet < kOctets; ++octet) {
    const uint8_t* const group = block + 2 + octet / 4 * 8;
    const auto word = load<uint32_t>(group + 4);
    const float scale = half_at(block) * (0.5f + float(word >> 28)) * 0.25f;
    write_signed<8>(grid + 8 * group[octet % 4], scale, with_parity(word >> octet % 4 * 7), to + 8 * octet);
  }
}

void iq2_xs(const uint8_t* block, const float* grid, float* to) {
  for (int octet = 0; octet < kOctets; ++octet) {
    const auto word = load<uint16_t>(block + 2 + 2 * octet);
    const float scale = half_at(block) * (0.5f + float(nibble(block + 66, octet / 2))) * 0.25f;
    write_signed<8>(grid + 8 * (word & 511), scale, with_parity(word >> 9), to + 8 * octet);
  }
}

void iq2_s(const uint8_t* block, const float* grid, float* to) {
  for (int octet = 0; octet < kOctets; ++octet) {
    const int point = block[2 + octet] | (block[66 + octet / 4] >> octet % 4 * 2 & 3) << 8;
    const float scale = half_at(block) * (0.5f + float(nibble(block + 74, octet / 2))) * 0.25f;
    write_signed<8>(grid + 8 * point, scale, block[34 + octet], to + 8 * octet);
  }
}

void iq3_xxs(const uint8_t* block, const float* grid, float* to) {
  for (int quad = 0; quad < 2 * kOctets; ++quad) {
    const auto word = load<uint32_t>(block + 66 + quad / 8 * 4);
    const float scale = half_at(block) * (0.5f + float(word >> 28)) * 0.5f;
    const int signs = with_parity(word >> quad / 2 % 4 * 7) >> quad % 2 * 4;
    write_signed<4>(grid + 4 * block[2 + quad], scale, signs, to + 4 * quad);
  }
}

void iq3_s(const uint8_t* block, const float* grid, float* to) {
  for (int quad = 0; quad < 2 * kOctets; ++quad) {
    const int point = block[2 + quad] | (block[66 + quad / 8] >> quad % 8 & 1) << 8;
    const float scale = half_at(block) * float(1 + 2 * nibble(block + 106, quad / 8));
    write_signed<4>(grid + 4 * point, scale, nibble(block + 74, quad), to + 4 * quad);
  }
}

// The IQ1 types move a point by an eighth, in place of signs.
void write_moved(const float* point, float scale, bool is_lowered, float* to) {
  for (int i = 0; i < 8; ++i) to[i] = scale * (point[i] + (is_lowered ? -0.125f : 0.125f));
}

void iq1_s(const uint8_t* block, const float* grid, float* to) {
  for (int octet = 0; octet < kOctets; ++octet) {
    const auto word = load<uint16_t>(block + 34 + octet / 4 * 2);
    const int point = block[2 + octet] | (word >> octet % 4 * 3 & 7) << 8;
    write_moved(grid + 8 * point, half_at(block) * float(2 * (word >> 12 & 7) + 1), word >> 15,
                to + 8 * octet);
  }
}

void iq1_m(const uint8_t* block, const float* grid, float* to) {
  uint16_t words[4];
  __builtin_memcpy(words, block + 48, sizeof words);
  int half = 0;  // each word ends with a nibble of the block's scale
  for (int i = 0; i < 4; ++i) half |= words[i] >> 12 << 4 * i;
  for (int octet = 0; octet < kOctets; ++octet) {
    const int high = nibble(block + 32, octet);
    const int factor = words[octet / 8] >> octet / 2 % 4 * 3 & 7;
    const float scale = from_half(uint16_t(half)) * float(2 * factor + 1);
    write_moved(grid + 8 * (block[octet] | (high & 7) << 8), scale, high >> 3, to + 8 * octet);
  }
}

// Each byte is a fraction of 256, whose first digits in base 3 are the codes. Returns the end of the weights.
float* write_ternary(const uint8_t* bytes, int count, int digits, float scale, float* to) {
  for (int power = 1; digits > 0; --digits, power *= 3, to += count) {
    for (int i = 0; i < count; ++i) to[i] = scale * float((uint8_t(bytes[i] * power) * 3 >> 8) - 1);
  }
  return to;
}

void tq1_0(const uint8_t* block, const float*, float* to) {
  const float scale = half_at(block + 52);
  to = write_ternary(block, 32, /*digits=*/5, scale, to);
  to = write_ternary(block + 32, 16, /*digits=*/5, scale, to);
  write_ternary(block + 48, 4, /*digits=*/4, scale, to);
}

void tq2_0(const uint8_t* block, const float*, float* to) {
  uint8_t codes[256] = {};
  add_fields<2>(block, 64, /*run=*/32, /*shift=*/0, codes);
  const float scale = half_at(block + 64);
  for (int i = 0; i < 256; ++i) to[i] = scale * float(codes[i] - 1);
}

void nvfp4(const uint8_t* block, const float*, float* to) {
  constexpr float kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  uint8_t codes[64] = {};
  add_fields<4>(block + 4, 32, /*run=*/8, /*shift=*/0, codes);
  for (int group = 0; group < 4; ++group) {
    // The scale is E4M3 with no sign, whose NaN stands for 0.
    const float scale = block[group] == 127 ? 0 : 256 * from_half(uint16_t((block[group] & 127) << 7));
    for (int i = 16 * group; i < 16 * (group + 1); ++i) to[i] = scale * kValues[codes[i]];
  }
}

}  // namespace

const std::vector<BlockType>& block_types() {
  // clang-format off
  static const std::vector<BlockType> types = {
      {.name = "Q4_0", .number = 2, .weights = 32, .bytes = 18,
       .format = "4-bit", .group_size = 32, .decode = one_group<false, false>},
      {.name = "Q4_1", .number = 3, .weights = 32, .bytes = 20,
       .format = "4-bit", .group_size = 32, .has_minimums = true, .decode = one_group<true, false>},
      {.name = "Q5_0", .number = 6, .weights = 32, .bytes = 22,
       .format = "5-bit", .group_size = 32, .decode = one_group<false, true>},
      {.name = "Q5_1", .number = 7, .weights = 32, .bytes = 24,
       .format = "5-bit", .group_size = 32, .has_minimums = true, .decode = one_group<true, true>},
      {.name = "Q8_0", .number = 8, .weights = 32, .bytes = 34,
       .format = "8-bit", .group_size = 32, .decode = q8_0},
      {.name = "Q2_K", .number = 10, .weights = 256, .bytes = 84,
       .format = "2-bit", .group_size = 16, .has_minimums = true, .decode = q2_k},
      {.name = "Q3_K", .number = 11, .weights = 256, .bytes = 110,
       .format = "3-bit", .group_size = 16, .decode = q3_k},
      {.name = "Q4_K", .number = 12, .weights = 256, .bytes = 144,
       .format = "4-bit", .group_size = 32, .has_minimums = true, .decode = q4_or_q5_k<false>},
      {.name = "Q5_K", .number = 13, .weights = 256, .bytes = 176,
       .format = "5-bit", .group_size = 32, .has_minimums = true, .decode = q4_or_q5_k<true>},
      {.name = "Q6_K", .number = 14, .weights = 256, .bytes = 210,
       .format = "6-bit", .group_size = 16, .decode = q6_k},
      {.name = "IQ4_NL", .number = 20, .weights = 32, .bytes = 18,
       .format = "iq4", .group_size = 32, .decode = one_group<false, false>},
      {.name = "IQ4_XS", .number = 23, .weights = 256, .bytes = 136,
       .format = "iq4", .group_size = 32, .decode = iq4_xs},
      {.name = "MXFP4", .number = 39, .weights = 32, .bytes = 17,
       .format = "fp4", .group_size = 32, .decode = mxfp4},
      {.name = "IQ2_XXS", .number = 16, .weights = 256, .bytes = 66, .to_floats = iq2_xxs, .grid_size = 256 * 8},
      {.name = "IQ2_XS", .number = 17, .weights = 256, .bytes = 74, .to_floats = iq2_xs, .grid_size = 512 * 8},
      {.name = "IQ3_XXS", .number = 18, .weights = 256, .bytes = 98, .to_floats = iq3_xxs, .grid_size = 256 * 4},
      {.name = "IQ1_S", .number = 19, .weights = 256, .bytes = 50, .to_floats = iq1_s, .grid_size = 2048 * 8},
      {.name = "IQ3_S", .number = 21, .weights = 256, .bytes = 110, .to_floats = iq3_s, .grid_size = 512 * 4},
      {.name = "IQ2_S", .number = 22, .weights = 256, .bytes = 82, .to_floats = iq2_s, .grid_size = 1024 * 8},
      {.name = "IQ1_M", .number = 29, .weights = 256, .bytes = 56, .to_floats = iq1_m, .grid_size = 2048 * 8},
      {.name = "TQ1_0", .number = 34, .weights = 256, .bytes = 54, .to_floats = tq1_0},
      {.name = "TQ2_0", .number = 35, .weights = 256, .bytes = 66, .to_floats = tq2_0},
      {.name = "NVFP4", .number = 40, .weights = 64, .bytes = 36, .to_floats = nvfp4},
  };
  // clang-format on
  return types;
}

}  // namespace intelgemm
