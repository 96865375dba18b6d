#include "formats/int8.h"

#include <algorithm>
#include <cstring>

namespace intelgemm {
namespace {

constexpr uint32_t kPlus128 = 0x80808080;
constexpr int kQuadsAtOnce = 64;  // which stay in L1 while each channel visits them

// Calls visit(offset in the plain weights, offset in the panel, inputs) for each channel of each quad.
template <class Visit>
void for_each_quad(int channels, int64_t ic, Visit&& visit) {
  const int64_t whole_quads = ic / kQuadInputs;
  for (int64_t block = 0; block <= whole_quads; block += kQuadsAtOnce) {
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

void pack(const Format&, const Plain& rows, int channels, int64_t ic, uint8_t* panel) {
  for_each_quad(channels, ic, [=](int64_t plain, int64_t packed, size_t inputs) {
    uint32_t values = 0;
    std::memcpy(&values, rows.weights + plain, inputs);
    store(panel + packed, values ^ kPlus128);
  });
}

void unpack(const Format&, const uint8_t* panel, int channels, int64_t ic, const Plain& rows) {
  for_each_quad(channels, ic, [=](int64_t plain, int64_t packed, size_t inputs) {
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
