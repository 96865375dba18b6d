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

constexpr size_t kPage = 4096, kHugePage = 2 << 20;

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
  Pages(size_t bytes, bool huge) : size_((bytes + kHugePage - 1) / kHugePage * kHugePage) {
    void* got = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (got == MAP_FAILED)
      throw OutOfMemory("cannot map " + std::to_string(size_ >> 20) + " MB: " + std::strerror(errno));
    const size_t lead = -uintptr_t(got) % kHugePage;
    data_ = static_cast<uint8_t*>(got) + lead;
    if (lead != 0) munmap(got, lead);
    munmap(data_ + size_, kHugePage - lead);
    madvise(data_, size_, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);  // `intelgemm info` reports the outcome
  }

  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }

  ~Pages() {
    if (data_) munmap(data_, size_);
  }

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  // Makes room for `bytes`, losing the contents if it has to grow.
  uint8_t* reserve(size_t bytes, bool huge) {
    if (bytes > size_) *this = Pages(bytes + bytes / 2, huge && bytes >= kHugePage / 2);
    return data_;
  }

  // Ties pages not yet touched to a node. Returns 0 or an errno.
  int bind(int node) const {
    constexpr long kBindPolicy = 2;
    // Linux ignores the mask's last bit, hence the spare word.
    std::vector<uint64_t> mask(size_t(node) / 64 + 2);
    mask[size_t(node) / 64] = uint64_t{1} << node % 64;
    return syscall(SYS_mbind, data_, size_, kBindPolicy, mask.data(), mask.size() * 64, 0L) == 0 ? 0 : errno;
  }

 private:
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Adds the range's resident bytes to their nodes' totals. Throws std::system_error if Linux will not say.
inline void count_by_node(const uint8_t* data, size_t bytes, std::map<int, int64_t>& totals) {
  const uintptr_t begin = uintptr_t(data), end = begin + bytes, page = uintptr_t(sysconf(_SC_PAGESIZE));
  std::vector<uintptr_t> pages;
  for (uintptr_t at = begin / page * page; at < end; at += page) pages.push_back(at);
  std::vector<int> nodes(pages.size());
  if (syscall(SYS_move_pages, 0L, pages.size(), pages.data(), nullptr, nodes.data(), 0L) != 0)
    throw std::system_error(errno, std::generic_category(), "move_pages");
  for (size_t i = 0; i < pages.size(); ++i) {
    if (nodes[i] >= 0) totals[nodes[i]] += std::min(end, pages[i] + page) - std::max(begin, pages[i]);
  }
}

}  // namespace intelgemm
