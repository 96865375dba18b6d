// Several callers on shared teams, with layers and teams made and freed all the while.
//
//   soak CALLS   exits with 1 at a wrong bit. Prints the resident megabytes early on and at the end.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "network_case.h"
#include "runtime/cpu.h"

namespace {

using namespace intelgemm;

constexpr int kCallers = 3, kSeeds = 400, kLayersAtOnce = 4, kRounds = 12, kNetworks = 6;

long resident_megabytes() {
  long size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident >> 8;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return std::fputs("usage: soak CALLS\n", stderr), 2;
  const long total = std::atol(argv[1]);
  const char* best = std::find_if(families().begin(), families().end(), [](const Family& family) {
                       return refusal(family.name).empty();
                     })->name;
  std::vector<uint64_t> wanted;
  const auto alone = test::make_executor(1), shared = test::make_executor(2);
  test::Random first_plans(0);
  auto seed_of = [](size_t index) { return index + index % 3 * test::kFirstGroupedSeed; };
  for (size_t index = 0; index < kSeeds; ++index)
    wanted.push_back(test::Case(seed_of(index), alone, kPortable, first_plans).run());
  for (uint64_t seed = 0; seed < kNetworks; ++seed)
    wanted.push_back(test::NetworkCase(seed, alone, kPortable, first_plans).run(first_plans));

  std::atomic<long> calls{0}, early{0};
  auto caller = [&](uint64_t number) {
    test::Random random(number + 1000);
    while (calls < total) {
      const auto executor = random.below(8) == 0 ? test::make_executor(1 + random.below(5)) : shared;
      std::vector<std::pair<size_t, test::Case>> cases;
      for (int i = 0; i < kLayersAtOnce; ++i) {
        const size_t seed = size_t(random.below(kSeeds));
        cases.emplace_back(seed, test::Case(seed_of(seed), executor, kernels_named(best), random));
      }
      for (int round = 0; round < kRounds; ++round) {
        for (const auto& [seed, one] : cases) {
          if (random.below(16) == 0) one.layer->prefetch();
          if (one.run() != wanted[seed])
            std::printf("wrong result for case %zu\n", seed), std::fflush(stdout), std::_Exit(1);
        }
      }
      if (const size_t seed = size_t(random.below(4 * kNetworks));
          seed < kNetworks &&
          test::NetworkCase(seed, executor, kernels_named(best), random).run(random) != wanted[kSeeds + seed])
        std::printf("wrong logits for network %zu\n", seed), std::fflush(stdout), std::_Exit(1);
      if ((calls += kLayersAtOnce * kRounds) > total / 10 && early == 0) early = resident_megabytes();
    }
  };
  std::vector<std::thread> callers;
  for (uint64_t number = 0; number < kCallers; ++number) callers.emplace_back(caller, number);
  for (std::thread& thread : callers) thread.join();
  std::printf("%ld calls, %ld MB after a tenth, %ld MB at the end\n", calls.load(), early.load(),
              resident_megabytes());
}
