#include "loading/first_touch.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/sizes.h"
#include "runtime/thread.h"

namespace intelgemm {
namespace {

// Calls visit(thread, index) for each index below `count`, on up to as many threads as there are CPUs.
template <class Visit>
void on_cpus(const std::vector<int>& cpus, size_t count, const Visit& visit) {
  const size_t turns = std::min(count, cpus.size());
  std::deque<PinnedThread> threads;
  for (size_t turn = 0; turn < turns; ++turn) {
    threads.emplace_back(cpus, [&visit, turn, turns, count] {
      for (size_t index = turn; index < count; index += turns) visit(turn, index);
    });
  }
}

std::vector<uint8_t*> covered_huge_pages(std::vector<std::pair<uintptr_t, size_t>> ranges) {
  std::sort(ranges.begin(), ranges.end());
  std::vector<uint8_t*> pages;
  uintptr_t next = 0;  // the first huge page of the current run of ranges that is not listed
  uintptr_t end = 0;
  for (const auto& [address, size] : ranges) {
    if (address != end) next = uintptr_t(round_up(int64_t(address), kHugePage));
    end = address + size;
    for (; next + kHugePage <= end; next += kHugePage) pages.push_back(reinterpret_cast<uint8_t*>(next));
  }
  return pages;
}

}  // namespace

Pages ballast(size_t bytes, const std::vector<int>& cpus) {
  Pages pages(bytes, /*huge=*/true);
  on_cpus(cpus, pages.size() / kHugePage, [&](size_t /*thread*/, size_t index) {
    for (size_t at = 0; at < kHugePage; at += kPage) pages.data()[index * kHugePage + at] = 1;
  });
  return pages;
}

void touch_again(std::vector<std::pair<uintptr_t, size_t>> ranges, const std::vector<int>& cpus) {
  const std::vector<uint8_t*> pages = covered_huge_pages(std::move(ranges));
  const Pages copies((cpus.size() + 1) * kHugePage, /*huge=*/true);
  on_cpus(cpus, pages.size(), [&](size_t thread, size_t index) {
    uint8_t* const copy = copies.data() + thread * kHugePage;
    std::memcpy(copy, pages[index], kHugePage);
    madvise(pages[index], kHugePage, MADV_DONTNEED);
    std::memcpy(pages[index], copy, kHugePage);
  });
}

}  // namespace intelgemm
