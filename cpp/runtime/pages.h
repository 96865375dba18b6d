// Anonymous memory, and where Linux puts it.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <new>
#include <string>
#include <system_error>
#include <vector>

namespace intelgemm {

constexpr size_t kPage = 4096;
constexpr size_t kHugePage = 2 << 20;

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// A zeroed, untouched mapping that starts on a huge page's boundary.
class Pages {
 public:
  Pages() = default;
  // Throws OutOfMemory.
  Pages(size_t bytes, bool huge);
  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  // Makes room for `bytes`, losing the contents if it has to grow.
  uint8_t* reserve(size_t bytes, bool huge) {
    if (bytes > size_) grow(bytes, huge);
    return data_;
  }

  // Ties pages not yet touched to a node. Returns 0 or an errno.
  int bind(int node) const;

 private:
  void grow(size_t bytes, bool huge);

  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Adds the range's resident bytes to their nodes' totals. Throws std::system_error if Linux will not say.
void count_by_node(const uint8_t* data, size_t bytes, std::map<int, int64_t>& totals);

}  // namespace intelgemm
