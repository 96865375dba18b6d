#include "runtime/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <list>
#include <mutex>
#include <string>
#include <system_error>
#include <utility>

#include "base/sizes.h"
#include "runtime/pages.h"
#include "runtime/per_process.h"
#include "runtime/thread.h"

namespace intelgemm {

struct Arena {
  Pages pages;
  int node = -1;
  int bind_error = 0;
  std::map<size_t, size_t> gaps = {};  // start -> end, never adjacent
};

namespace {

constexpr size_t kArenaBytes = 256 << 20;

struct Pool {
  std::mutex mutex;
  std::list<Arena> arenas;  // newest first: it is the likeliest to have room
};

Pool& pool() { return fork_safe_global<Pool>(); }

// Takes the start of the first gap that is large enough. Returns null if there is none.
uint8_t* take(Arena& arena, size_t bytes) {
  for (auto gap = arena.gaps.begin(); gap != arena.gaps.end(); ++gap) {
    const auto [start, end] = *gap;
    if (end - start < bytes) continue;
    if (start + bytes < end) arena.gaps.emplace(start + bytes, end);
    arena.gaps.erase(gap);
    return arena.pages.data() + start;
  }
  return nullptr;
}

// Joins the range to the gaps beside it, and returns to Linux the huge pages that have now become empty.
void give_back(Arena& arena, size_t freed_start, size_t freed_end) {
  size_t gap_start = freed_start;
  size_t gap_end = freed_end;
  const auto after = arena.gaps.find(freed_end);
  if (after != arena.gaps.end()) {
    gap_end = after->second;
    arena.gaps.erase(after);
  }
  const auto next = arena.gaps.lower_bound(freed_start);
  if (next != arena.gaps.begin() && std::prev(next)->second == freed_start)
    gap_start = std::prev(next)->first;
  arena.gaps[gap_start] = gap_end;

  auto round_down = [](size_t at) { return at / kHugePage * kHugePage; };
  auto round_up = [&](size_t at) { return round_down(at + kHugePage - 1); };
  const size_t empty_start = std::max(round_up(gap_start), round_down(freed_start));
  const size_t empty_end = std::min(round_down(gap_end), round_up(freed_end));
  if (empty_start < empty_end)
    madvise(arena.pages.data() + empty_start, empty_end - empty_start, MADV_DONTNEED);
}

bool is_empty(const Arena& arena) {
  const auto [start, end] = *arena.gaps.begin();
  return end - start == arena.pages.size();
}

bool is_resident(uint8_t* data, size_t bytes) {
  const size_t before = uintptr_t(data) % kPage;
  std::vector<unsigned char> pages((before + bytes + kPage - 1) / kPage);
  return mincore(data - before, before + bytes, pages.data()) == 0 &&
         std::all_of(pages.begin(), pages.end(), [](unsigned char page) { return page & 1; });
}

// Touches the block's part of every `count`th huge page.
void touch_in_turn(const Allocation& block, size_t turn, size_t count) {
  const uintptr_t end = uintptr_t(block.data()) + block.size();
  for (uintptr_t at = uintptr_t(block.data()); at < end; at += kPage - at % kPage) {
    if (at / kHugePage % count == turn) *reinterpret_cast<volatile uint8_t*>(at) = 0;
  }
}

}  // namespace

Allocation::Allocation(size_t bytes, int node) : size_(size_t(round_up(int64_t(bytes), kLine))) {
  std::lock_guard lock(pool().mutex);
  for (Arena& arena : pool().arenas) {
    if (arena.node != node) continue;
    data_ = take(arena, size_);
    if (data_) {
      arena_ = &arena;
      return;
    }
  }
  Arena fresh{.pages = Pages(std::max(size_, kArenaBytes), /*huge=*/true), .node = node};
  if (node >= 0) fresh.bind_error = fresh.pages.bind(node);
  fresh.gaps[0] = fresh.pages.size();
  data_ = take(fresh, size_);
  arena_ = &pool().arenas.emplace_front(std::move(fresh));
}

Allocation::Allocation(size_t bytes, const Home& home, bool is_touched_later) : Allocation(bytes, home.node) {
  if (is_bound()) return;
  if (home.cpus.empty()) {
    throw std::system_error(
        arena_->bind_error, std::generic_category(),
        "node " + std::to_string(home.node) + " has no CPU for first touch, and mbind failed");
  }
  // Most of a cache's small blocks lie on a huge page that is there already, and need no thread to touch it.
  if (!is_touched_later && !is_resident(data_, size_)) touch_at_home({{this}}, {home});
}

bool Allocation::is_bound() const { return arena_->bind_error == 0; }

Allocation::Allocation(Allocation&& other) noexcept
    : arena_(std::exchange(other.arena_, nullptr)), data_(other.data_), size_(other.size_) {}

Allocation::~Allocation() {
  if (!arena_) return;
  std::lock_guard lock(pool().mutex);
  const size_t start = size_t(data_ - arena_->pages.data());
  give_back(*arena_, start, start + size_);
  if (is_empty(*arena_)) pool().arenas.remove_if([this](const Arena& arena) { return &arena == arena_; });
}

void touch_at_home(const std::vector<std::vector<const Allocation*>>& blocks,
                   const std::vector<Home>& homes) {
  constexpr size_t kBytesForAThread = 16 << 20;
  std::deque<PinnedThread> threads;
  for (size_t home = 0; home < homes.size(); ++home) {
    size_t bytes = 0;
    for (const Allocation* block : blocks[home]) bytes += block->is_bound() ? 0 : block->size();
    const size_t count = std::min((bytes + kBytesForAThread - 1) / kBytesForAThread, homes[home].cpus.size());
    for (size_t turn = 0; turn < count; ++turn) {
      threads.emplace_back(homes[home].cpus, [&mine = blocks[home], turn, count] {
        for (const Allocation* block : mine) touch_in_turn(*block, turn, count);
      });
    }
  }
}

std::map<int, int64_t> placement_of(const std::vector<Allocation>& memory) {
  std::map<int, int64_t> totals;
  for (const Allocation& block : memory) count_by_node(block.data(), block.size(), totals);
  return totals;
}

}  // namespace intelgemm
