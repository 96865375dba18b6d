#include "formats/int8.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>

namespace intelgemm {
namespace {

constexpr uint32_t kPlus128 = 0x80808080;
constexpr int kQuadsAtOnce = 64;  // which stay in L1 while each channel visits them

// Calls visit(offset in the plain weights, offset in the panel, inputs) for each channel of each quad.
template <class Visit>
void for_each_quad(int channels, int64_t first_quad, int64_t ic, Visit&& visit) {
  const int64_t whole_quads = ic / kQuadInputs;
  for (int64_t block = first_quad; block <= whole_quads; block += kQuadsAtOnce) {
    for (int channel = 0; channel < channels; ++channel) {
      auto visit_quad = [&](int64_t quad, int64_t inputs) {
        visit(channel * ic + quad * kQuadInputs, quad * kInt8QuadBytes + channel * kQuadInputs, inputs);
      };
      const int64_t end = std::min(whole_quads, block + kQuadsAtOnce);
      for (int64_t quad = block; quad < end; ++quad) visit_quad(quad, kQuadInputs);
      if (whole_quads < block + kQuadsAtOnce && ic % kQuadInputs != 0)
        visit_quad(whole_quads, ic % kQuadInputs);
    }
  }
}

// Packs a whole panel's quads four at a time, and returns how many inputs that was.
int64_t pack_by_fours([[maybe_unused]] const Plain& rows, [[maybe_unused]] int64_t ic,
                      [[maybe_unused]] uint8_t* panel) {
  int64_t input = 0;
#ifdef __SSE2__
  const int8_t* const weights = rows.weights;
  const __m128i plus_128 = _mm_set1_epi32(rows.has_codes ? 0 : int(kPlus128));
  for (; input + 4 * kQuadInputs <= ic; input += 4 * kQuadInputs) {
    for (int channel = 0; channel < kPanelWidth; channel += 4) {
      __m128 quads[4];
      for (int i = 0; i < 4; ++i) quads[i] = load<__m128>(weights + (channel + i) * ic + input);
      _MM_TRANSPOSE4_PS(quads[0], quads[1], quads[2], quads[3]);
      uint8_t* const to = panel + input * kPanelWidth + channel * kQuadInputs;
      for (int i = 0; i < 4; ++i) store(to + i * kInt8QuadBytes, _mm_castps_si128(quads[i]) ^ plus_128);
    }
  }
#endif
  return input;
}

void pack(const Format&, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  const int64_t done = channels == kPanelWidth ? pack_by_fours(rows, ic, panel) : 0;
  for_each_quad(channels, done / kQuadInputs, ic, [=](int64_t plain, int64_t packed, size_t inputs) {
    uint32_t values = rows.has_codes ? kPlus128 : 0;
    std::memcpy(&values, rows.weights + plain, inputs);
    store(panel + packed, rows.has_codes ? values : values ^ kPlus128);
  });
}

void unpack(const Format&, const uint8_t* panel, int channels, int64_t ic, const Plain& rows) {
  for_each_quad(channels, /*first_quad=*/0, ic, [=](int64_t plain, int64_t packed, size_t inputs) {
    const uint32_t values = load<uint32_t>(panel + packed) ^ kPlus128;
    std::memcpy(rows.weights + plain, &values, inputs);
  });
}

}  // namespace

constexpr Format kInt8 = {.id = kInt8Id,
                          .arithmetic = Arithmetic::int8,
                          .cut_quads = kInt8CutQuads,
                          .read_quads = kInt8CutQuads,
                          .sum_words = 1,
                          .unit_shift = 0,
                          .unit_bytes = kInt8QuadBytes,
                          .header_shift = 0,
                          .header_bytes = 0,
                          .group_size = 0,
                          .has_offsets = false,
                          .pack = pack,
                          .unpack = unpack};

}  // namespace intelgemm
