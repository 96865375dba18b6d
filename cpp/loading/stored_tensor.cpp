#include "loading/stored_tensor.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <utility>

#include "loading/checksum.h"

namespace intelgemm {
namespace {

constexpr int kAtOnce = 512;

// E5M2 is the top of a float16.
void e5m2_to_halves(const uint8_t* __restrict bytes, int count, uint16_t* __restrict halves) {
  for (int i = 0; i < count; ++i) halves[i] = uint16_t(bytes[i] << 8);
}

// E4M3's exponent has one bit fewer than float16's, so each result is too small by this factor.
constexpr float kE4m3Factor = 256;

void e4m3_to_halves(const uint8_t* __restrict bytes, int count, uint16_t* __restrict halves) {
  constexpr int kTopExponentBit = 0x4000;
  for (int i = 0; i < count; ++i) {
    const auto half = uint16_t(int16_t(bytes[i] << 8) >> 1 & ~kTopExponentBit);
    // NaN has all seven bits set, so it alone carries into the top bit, which makes it float16's NaN.
    halves[i] = uint16_t(half | ((half + 0x80) & kTopExponentBit));
  }
}

void widen_fp8(const Kernels& kernels, bool is_e4m3, const uint8_t* bytes, int count, float* floats) {
  uint16_t halves[kAtOnce];
  for (int first = 0; first < count; first += kAtOnce) {
    const int size = std::min(count - first, kAtOnce);
    (is_e4m3 ? e4m3_to_halves : e5m2_to_halves)(bytes + first, size, halves);
    kernels.widen(halves, Dtype::float16, size, floats + first);
    if (!is_e4m3) continue;
    for (int i = first; i < first + size; ++i) floats[i] *= kE4m3Factor;
  }
}

}  // namespace

int value_bytes(StoredType type) {
  if (type == StoredType::float64) return sizeof(double);
  return type < StoredType::float64 ? size_of(Dtype(type)) : 1;
}

void widen(const Kernels& kernels, StoredType type, const uint8_t* values, int count, float* floats) {
  switch (type) {
    case StoredType::float64:
      for (int i = 0; i < count; ++i) floats[i] = float(load<double>(values + i * sizeof(double)));
      return;
    case StoredType::e4m3:
    case StoredType::e5m2:
      return widen_fp8(kernels, type == StoredType::e4m3, values, count, floats);
    case StoredType::e8m0:
      for (int i = 0; i < count; ++i) floats[i] = values[i] == 255 ? NAN : std::ldexp(1.0f, values[i] - 127);
      return;
    case StoredType::int8:
      for (int i = 0; i < count; ++i) floats[i] = int8_t(values[i]);
      return;
    default:
      return kernels.widen(values, Dtype(type), count, floats);
  }
}

StoredTensor::StoredTensor(Place place, StoredType type, int64_t rows, int64_t row_bytes,
                           std::shared_ptr<const StoredTensor> checksums, uint32_t checksum_seed)
    : place_(place),
      type_(type),
      rows_(rows),
      row_bytes_(row_bytes),
      checksums_(std::move(checksums)),
      checksum_seed_(checksum_seed) {}

const uint8_t* StoredTensor::rows(int64_t first, int64_t end, Bytes& scratch) const {
  constexpr int64_t kSmall = 64 << 10;  // one read of this costs less than one for each panel
  if (place_.memory || rows_ * row_bytes_ <= kSmall) return whole() + first * row_bytes_;
  const int64_t read_first = checksums_ ? first / kCheckedRows * kCheckedRows : first;
  const int64_t read_end = checksums_ ? std::min(round_up(end, kCheckedRows), rows_) : end;
  scratch.resize(std::max(scratch.size(), size_t((read_end - read_first) * row_bytes_)));
  read(read_first, read_end, scratch.data());
  return scratch.data() + (first - read_first) * row_bytes_;
}

const uint8_t* StoredTensor::whole() const {
  if (place_.memory) return place_.memory;
  const std::lock_guard lock(mutex_);
  if (!whole_) {
    std::unique_ptr<uint8_t[]> bytes(new uint8_t[size_t(rows_ * row_bytes_)]);
    read(0, rows_, bytes.get());
    whole_ = std::move(bytes);
  }
  return whole_.get();
}

void StoredTensor::advise(int64_t first, int64_t end, int advice) const {
  if (place_.memory || first >= end) return;
  posix_fadvise(place_.file, place_.offset + first * row_bytes_, (end - first) * row_bytes_, advice);
}

void StoredTensor::read(int64_t first, int64_t end, uint8_t* to) const {
  const int64_t bytes = (end - first) * row_bytes_;
  for (int64_t done = 0; done < bytes;) {
    const int64_t offset = place_.offset + first * row_bytes_ + done;
    const ssize_t count = pread(place_.file, to + done, size_t(bytes - done), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw ReadError{.cause = count < 0 ? errno : ReadError::kCutShort, .tensor = this};
    done += count;
  }
  if (!checksums_) return;
  const uint8_t* const sums = checksums_->whole();
  for (int64_t row = first; row < end; row += kCheckedRows) {
    const int64_t count = std::min<int64_t>(kCheckedRows, end - row);
    const uint32_t sum = crc32(checksum_seed_, to + (row - first) * row_bytes_, count * row_bytes_);
    if (sum != load<uint32_t>(sums + row / kCheckedRows * sizeof sum))
      throw ReadError{.cause = ReadError::kDamaged, .tensor = this};
  }
}

}  // namespace intelgemm
