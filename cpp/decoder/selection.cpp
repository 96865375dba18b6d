#include "decoder/selection.h"

#include <cmath>
#include <functional>

#include "runtime/lines.h"

namespace intelgemm {
namespace {

// Calls visit(rank) for those in [first, end) that reach the cut.
template <class Visit>
void for_each_from(uint64_t cut, const uint64_t* first, const uint64_t* end, Visit&& visit) {
  for (; first != end; ++first)
    if (*first >= cut) visit(*first);
}

// Lists the positions of the highest candidates, or returns false if they are too few. for_each(visit) goes
// through them in the order of their positions.
template <class ForEach>
bool list_highest(ForEach&& for_each, int wanted, uint64_t* scratch, int32_t* out) {
  uint64_t* end = scratch;
  for_each([&](uint64_t rank) { *end++ = rank; });
  if (end - scratch < wanted) return false;
  std::nth_element(scratch, scratch + wanted - 1, end, std::greater());
  const uint64_t lowest = scratch[wanted - 1];
  for_each([&](uint64_t rank) {
    if (rank >= lowest) *out++ = int32_t(~rank);
  });
  return true;
}

}  // namespace

std::pair<int, int> Selection::range_of(int part) const {
  const int64_t blocks = ceil_div(count, kBlockKeys);
  auto start_of = [&](int index) { return std::min(int(blocks * index / parts) * kBlockKeys, count); };
  return {start_of(part), start_of(part + 1)};
}

// From a sample, with three standard deviations to spare. If it is still too high, all become candidates.
uint64_t Selection::estimated_cut() const {
  constexpr int kSample = 512;
  if (count < std::max(2 * wanted, kSample)) return 0;
  uint64_t sample[kSample];
  for (int64_t i = 0; i < kSample; ++i) sample[i] = ranks[i * count / kSample];
  const float expected = float(wanted) * kSample / float(count);
  const int place = int(expected + 3 * std::sqrt(expected)) + 2;
  std::nth_element(sample, sample + place, sample + kSample, std::greater());
  return sample[place];
}

void Selection::select_from(uint64_t cut, uint64_t* scratch, int32_t* out) const {
  auto for_each = [&](auto&& visit) { for_each_from(cut, ranks, ranks + count, visit); };
  if (!list_highest(for_each, wanted, scratch, out)) select_from(/*cut=*/0, scratch, out);
}

// A zero follows the candidates if there is room.
void Selection::sift(int part, uint64_t* sifted) const {
  const auto [first, end] = range_of(part);
  int at = first;
  for_each_from(estimated_cut(), ranks + first, ranks + end, [&](uint64_t rank) { sifted[at++] = rank; });
  if (at < end) sifted[at] = 0;
}

void Selection::select_sifted(const uint64_t* sifted, uint64_t* scratch, int32_t* out) const {
  for (int part = 0; part < parts; ++part) prefetch_range(sifted + range_of(part).first, 2 * kLine);
  auto for_each = [&](auto&& visit) {
    for (int part = 0; part < parts; ++part) {
      const auto [first, end] = range_of(part);
      for (int at = first; at < end && sifted[at] != 0; ++at) visit(sifted[at]);
    }
  };
  if (!list_highest(for_each, wanted, scratch, out)) select_from(/*cut=*/0, scratch, out);
}

}  // namespace intelgemm
