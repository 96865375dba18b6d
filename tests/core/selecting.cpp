// Checks the indexer's selection against a sort. It exits with 0 if they agree.
#include <algorithm>
#include <functional>
#include <vector>

#include "cases.h"
#include "decoder/selection.h"

namespace {

using namespace intelgemm;

void check(const std::vector<float>& scores, int wanted, int parts) {
  const int count = int(scores.size());
  std::vector<int32_t> expected(scores.size());
  std::vector<uint64_t> ranks;
  for (int position = 0; position < count; ++position) {
    expected[position] = position;
    ranks.push_back(rank_of(scores[position], position));
  }
  std::stable_sort(expected.begin(), expected.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  expected.resize(wanted);
  std::sort(expected.begin(), expected.end());

  const Selection selection{.ranks = ranks.data(), .count = count, .wanted = wanted, .parts = parts};
  std::vector<uint64_t> scratch(ranks.size());
  std::vector<uint64_t> sifted(ranks.size(), ~uint64_t(0));
  std::vector<int32_t> alone(wanted);
  std::vector<int32_t> shared(wanted);
  selection.select(scratch.data(), alone.data());
  for (int part = 0; part < parts; ++part) selection.sift(part, sifted.data());
  selection.select_sifted(sifted.data(), scratch.data(), shared.data());
  INTELGEMM_ASSERT(alone == expected && shared == expected);
}

}  // namespace

int main() {
  test::Random random(0);
  const std::function<float(int)> patterns[] = {
      [&](int) { return float(random.below(1 << 20) - 1000); }, [&](int) { return float(random.below(3)); },
      [](int position) { return float(position); },
      // Of 4096 positions, the sample sees only the high ones, and so sets its cut too high.
      [&](int position) { return float(random.below(99) + (position % 8 == 0 ? 100 : 0)); }};
  for (const auto& pattern : patterns) {
    for (const int count : {1, 511, 4096, 33000}) {
      std::vector<float> scores;
      for (int position = 0; position < count; ++position) scores.push_back(pattern(position));
      for (const int wanted : {1, 100, 2048}) {
        for (const int parts : {1, 3, 256}) check(scores, std::min(wanted, count), parts);
      }
    }
  }
}
