// Runs the C++ core without Python, for CPUs that only an emulator has and for the sanitizers.
//
//   check CASES [FAMILY...]   prints digests of each family's results on the same random cases:
//                             for int8 layers, for layers with groups, for rows with outliers, for
//                             decoders, and for layers with the formats that only decoders have
//
// The cases depend on integer arithmetic alone, and the plans differ from family to family. So all
// digests must be equal on every CPU, and equal to the portable family's, which NumPy vouches for.
// If FOREIGN_FLOAT_MODES is set, the cases run in other floating-point modes than the default.
#include <termios.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "cases.h"
#include "network_case.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"

namespace {

using namespace intelgemm;

// Flushes denormals or rounds another way, as a library in the same process might have chosen.
void set_foreign_float_mode([[maybe_unused]] int number) {
#if defined(__x86_64__)
  constexpr unsigned kModes[] = {0x9FC0, 0x7F80, 0x3F80};
  if (std::getenv("FOREIGN_FLOAT_MODES")) _mm_setcsr(kModes[number % 3]);
#endif
}

// Prints one digest for each kind of case.
void check_family(const std::string& family, uint64_t cases, const ExecutorPtr& executor,
                  test::Random& plans) {
  const Kernels& kernels = kernels_named(family);
  auto add = [](unsigned long long& digest, uint64_t result) { digest = digest * 31 + result; };
  auto run_layer = [&](uint64_t seed) { return test::Case(seed, executor, kernels, plans).run(); };
  unsigned long long int8 = 0;
  unsigned long long grouped = 0;
  unsigned long long outliers = 0;
  unsigned long long decoded = 0;
  unsigned long long low_bit = 0;
  for (uint64_t seed = 0; seed < cases; ++seed) {
    set_foreign_float_mode(int(seed));
    add(int8, run_layer(seed));
    if (seed % 3 == 0) add(grouped, run_layer(test::kFirstGroupedSeed + seed));
    if (seed % 3 == 1) add(outliers, run_layer(test::kFirstOutlierSeed + seed));
    if (seed % 2 == 1) add(low_bit, run_layer(test::kFirstDecoderFormatSeed + seed / 2));
    if (seed % 19 == 0) add(decoded, test::NetworkCase(seed, executor, kernels, plans).run(plans));
  }
  std::printf("%s %016llx %016llx %016llx %016llx %016llx\n", family.c_str(), int8, grouped, outliers,
              decoded, low_bit);
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fputs("usage: check CASES [FAMILY...]\n", stderr);
    return 2;
  }
  if (std::getenv("XEON_EMULATOR_ACTIVE")) assume_emulated_xeon();
  std::vector<std::string> chosen(argv + 2, argv + argc);
  for (const Family& family : families()) {
    if (argc == 2 && refusal(family.name).empty()) chosen.push_back(family.name);
  }
  set_foreign_float_mode(0);  // the workers inherit it
  const auto executor = test::make_executor(3);
  test::Random plans(1);
  for (const std::string& family : chosen)
    check_family(family, uint64_t(std::atoi(argv[1])), executor, plans);
  tcdrain(1);  // as a guest's first process, we end the machine by returning
}
