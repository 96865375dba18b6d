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
  const int64_t whole = ic / kQuadInputs;
  for (int64_t block = 0; block <= whole; block += kQuadsAtOnce) {
    for (int channel = 0; channel < channels; ++channel) {
      auto one = [&](int64_t quad, int64_t inputs) {
        visit(channel * ic + quad * kQuadInputs, quad * kInt8QuadBytes + channel * kQuadInputs,
              size_t(inputs));
      };
      const int64_t end = std::min(whole, block + kQuadsAtOnce);
      for (int64_t quad = block; quad < end; ++quad) one(quad, kQuadInputs);
      if (whole < block + kQuadsAtOnce && ic % kQuadInputs != 0) one(whole, ic % kQuadInputs);
    }
  }
}

void pack(const int8_t* weights, int channels, int64_t ic, uint8_t* panel) {
  for_each_quad(channels, ic, [=](int64_t plain, int64_t packed, size_t inputs) {
    uint32_t values = 0;
    std::memcpy(&values, weights + plain, inputs);
    values ^= kPlus128;
    std::memcpy(panel + packed, &values, kQuadInputs);
  });
}

void unpack(const uint8_t* panel, int channels, int64_t ic, int8_t* weights) {
  for_each_quad(channels, ic, [=](int64_t plain, int64_t packed, size_t inputs) {
    uint32_t values;
    std::memcpy(&values, panel + packed, kQuadInputs);
    values ^= kPlus128;
    std::memcpy(weights + plain, &values, inputs);
  });
}

}  // namespace

constexpr Format kInt8 = {kInt8Id, kInt8QuadBytes, kInt8CutQuads, pack, unpack};

}  // namespace intelgemm
