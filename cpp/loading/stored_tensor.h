// A tensor as rows of bytes, in a file or in memory. Any number of threads may read one.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/sizes.h"
#include "kernels/kernels.h"

namespace intelgemm {

// The first three are those of Dtype. e8m0 is an exponent of two.
enum class StoredType : uint8_t { float32, bfloat16, float16, float64, e4m3, e5m2, e8m0, int8 };
constexpr const char* kStoredTypeNames[] = {"F32",     "BF16",    "F16",     "F64",
                                            "F8_E4M3", "F8_E5M2", "F8_E8M0", "I8"};

int value_bytes(StoredType type);
void widen(const Kernels& kernels, StoredType type, const uint8_t* values, int count, float* floats);

class StoredTensor;

// Thrown where a tensor cannot give its values.
struct ReadError {
  enum Cause { kCutShort = -1, kDamaged = -2, kTooManyBits = -3, kAmbiguousZero = -4 };
  int cause = 0;  // or an errno
  const StoredTensor* tensor = nullptr;
};

using Bytes = std::vector<uint8_t>;

class StoredTensor : Uncopyable {
 public:
  static constexpr int kCheckedRows = 16;  // that share a checksum

  // Where its first row starts. Whoever gives a file or memory keeps it open or alive.
  struct Place {
    int file = -1;
    int64_t offset = 0;
    const uint8_t* memory = nullptr;
  };

  // `checksums` may be null. Each starts from `checksum_seed`.
  StoredTensor(Place place, StoredType type, int64_t rows, int64_t row_bytes,
               std::shared_ptr<const StoredTensor> checksums, uint32_t checksum_seed);

  StoredType type() const { return type_; }
  int64_t row_count() const { return rows_; }
  int64_t row_bytes() const { return row_bytes_; }

  // The rows [first, end), which may lie in `scratch`.
  const uint8_t* rows(int64_t first, int64_t end, Bytes& scratch) const;
  // All its rows. The first thread that asks reads them, and they stay until `forget`.
  const uint8_t* whole() const;
  // No thread may be reading.
  void forget() const { whole_.reset(); }
  // Gives Linux advice about the page cache, for the rows [first, end).
  void advise(int64_t first, int64_t end, int advice) const;

 private:
  // `first` is a multiple of kCheckedRows if there are checksums, and so is `end` unless it is the last.
  void read(int64_t first, int64_t end, uint8_t* to) const;

  const Place place_;
  const StoredType type_;
  const int64_t rows_;
  const int64_t row_bytes_;
  const std::shared_ptr<const StoredTensor> checksums_;
  const uint32_t checksum_seed_;

  mutable std::mutex mutex_;
  mutable std::unique_ptr<uint8_t[]> whole_;
};

}  // namespace intelgemm
