#include "runtime/pages.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>
#include <vector>

namespace intelgemm {

Pages::Pages(size_t bytes, bool huge) : size_((bytes + kHugePage - 1) / kHugePage * kHugePage) {
  // Linux aligns only to small pages, so this maps a huge page more, and trims both ends.
  void* const mapped =
      mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    throw OutOfMemory("cannot map " + std::to_string(size_ >> 20) + " MB: " + std::strerror(errno));
  const size_t lead = -uintptr_t(mapped) % kHugePage;
  data_ = static_cast<uint8_t*>(mapped) + lead;
  if (lead != 0) munmap(mapped, lead);
  munmap(data_ + size_, kHugePage - lead);
  madvise(data_, size_, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);  // `intelgemm info` reports the outcome
}

Pages::Pages(Pages&& other) noexcept { *this = std::move(other); }

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

void Pages::grow(size_t bytes, bool huge) {
  *this = Pages(bytes + bytes / 2, huge && bytes >= kHugePage / 2);
}

int Pages::bind(int node) const {
  constexpr long kBindPolicy = 2;
  // Linux ignores the mask's last bit, hence the spare word.
  std::vector<uint64_t> mask(size_t(node) / 64 + 2);
  mask[size_t(node) / 64] = uint64_t{1} << node % 64;
  const long result = syscall(SYS_mbind, data_, size_, kBindPolicy, mask.data(), mask.size() * 64, 0L);
  return result == 0 ? 0 : errno;
}

void count_by_node(const uint8_t* data, size_t bytes, std::map<int, int64_t>& totals) {
  const uintptr_t begin = uintptr_t(data);
  const uintptr_t end = begin + bytes;
  const uintptr_t page_bytes = uintptr_t(sysconf(_SC_PAGESIZE));
  std::vector<uintptr_t> pages;
  for (uintptr_t page = begin / page_bytes * page_bytes; page < end; page += page_bytes)
    pages.push_back(page);

  // Without nodes to move them to, this only says where the pages are.
  std::vector<int> nodes(pages.size());
  if (syscall(SYS_move_pages, 0L, pages.size(), pages.data(), nullptr, nodes.data(), 0L) != 0)
    throw std::system_error(errno, std::generic_category(), "move_pages");
  for (size_t i = 0; i < pages.size(); ++i) {
    if (nodes[i] >= 0) totals[nodes[i]] += std::min(end, pages[i] + page_bytes) - std::max(begin, pages[i]);
  }
}

}  // namespace intelgemm
