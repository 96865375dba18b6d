// Several callers on shared teams, with layers and teams made and freed all the while.
//
//   soak CALLS   exits with 1 at a wrong bit. Prints the resident megabytes early on and at the end.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <utility>
#include <vector>

#include "cases.h"
#include "network_case.h"
#include "runtime/cpu.h"

namespace {

using namespace intelgemm;

constexpr int kCallers = 3;
constexpr int kLayers = 400;
constexpr int kNetworks = 6;
constexpr int kLayersAtOnce = 4;
constexpr int kRounds = 12;  // in which those are called, before they are freed

// The digests of the portable kernels on one thread.
struct Wanted {
  std::vector<uint64_t> layers;
  std::vector<uint64_t> networks;
};

// The layers take the three kinds of seeds in turn.
uint64_t seed_of(size_t layer) { return layer + layer % 3 * test::kFirstGroupedSeed; }

Wanted compute_wanted() {
  const auto executor = test::make_executor(1);
  test::Random plans(0);
  Wanted wanted;
  for (size_t layer = 0; layer < kLayers; ++layer)
    wanted.layers.push_back(test::Case(seed_of(layer), executor, kPortable, plans).run());
  for (uint64_t seed = 0; seed < kNetworks; ++seed)
    wanted.networks.push_back(test::NetworkCase(seed, executor, kPortable, plans).run(plans));
  return wanted;
}

const Kernels& best_kernels() {
  for (const Family& family : families()) {
    if (refusal(family.name).empty()) return kernels_named(family.name);
  }
  return kPortable;
}

long resident_megabytes() {
  long pages = 0;
  long resident_pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident_pages;
  return resident_pages >> 8;
}

[[noreturn]] void fail(const char* what, size_t number) {
  std::printf("wrong %s %zu\n", what, number);
  std::fflush(stdout);
  std::_Exit(1);
}

using NumberedCases = std::vector<std::pair<size_t, test::Case>>;

NumberedCases make_layers(const ExecutorPtr& executor, test::Random& random) {
  NumberedCases cases;
  for (int i = 0; i < kLayersAtOnce; ++i) {
    const size_t layer = size_t(random.below(kLayers));
    cases.emplace_back(layer, test::Case(seed_of(layer), executor, best_kernels(), random));
  }
  return cases;
}

void call_layers(const NumberedCases& cases, const Wanted& wanted, test::Random& random) {
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& [layer, one] : cases) {
      if (random.below(16) == 0) one.layer->prefetch();
      if (one.run() != wanted.layers[layer]) fail("result for case", layer);
    }
  }
}

void run_a_network(const ExecutorPtr& executor, const Wanted& wanted, test::Random& random) {
  const size_t seed = size_t(random.below(kNetworks));
  const uint64_t digest = test::NetworkCase(seed, executor, best_kernels(), random).run(random);
  if (digest != wanted.networks[seed]) fail("logits for network", seed);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: soak CALLS\n", stderr);
    return 2;
  }
  const long total = std::atol(argv[1]);
  const Wanted wanted = compute_wanted();
  const auto shared = test::make_executor(2);

  std::atomic<long> calls{0};
  std::atomic<long> early_megabytes{0};
  auto caller = [&](uint64_t number) {
    test::Random random(number + 1000);
    while (calls < total) {
      const auto executor = random.below(8) == 0 ? test::make_executor(1 + random.below(5)) : shared;
      const NumberedCases cases = make_layers(executor, random);
      call_layers(cases, wanted, random);
      if (random.below(4) == 0) run_a_network(executor, wanted, random);
      calls += kLayersAtOnce * kRounds;
      if (calls > total / 10 && early_megabytes == 0) early_megabytes = resident_megabytes();
    }
  };
  std::vector<std::thread> callers;
  for (uint64_t number = 0; number < kCallers; ++number) callers.emplace_back(caller, number);
  for (std::thread& thread : callers) thread.join();
  std::printf("%ld calls, %ld MB after a tenth, %ld MB at the end\n", calls.load(), early_megabytes.load(),
              resident_megabytes());
}
