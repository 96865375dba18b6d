// zlib's CRC-32, at the speed of a copy where the CPU can multiply without carries.
#pragma once

#include <cstdint>

namespace intelgemm {

// `before` is the checksum of what came earlier.
uint32_t crc32(uint32_t before, const uint8_t* data, int64_t bytes);

}  // namespace intelgemm
