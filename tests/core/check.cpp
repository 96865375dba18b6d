// Runs the C++ core without Python, for CPUs that only an emulator has and for the sanitizers.
//
//   check CASES [FAMILY...]   prints digests of each family's results on the same random cases:
//                             for int8 layers, for layers with groups, for rows with outliers, and for
//                             decoders
//
// The cases depend on integer arithmetic alone, and the plans differ from family to family. So all
// digests must be equal on every CPU, and equal to the portable family's, which NumPy vouches for.
// If FOREIGN_FLOAT_MODES is set, the cases run in other floating-point modes than the default.
#include <termios.h>

#include <cstdio>
#include <cstdlib>

#include "network_case.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"

namespace {

// Flushes denormals or rounds another way, as a library in the same process might have chosen.
void set_foreign_float_mode([[maybe_unused]] int number) {
#if defined(__x86_64__)
  constexpr unsigned kModes[] = {0x9FC0, 0x7F80, 0x3F80};
  if (std::getenv("FOREIGN_FLOAT_MODES")) _mm_setcsr(kModes[number % 3]);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  using namespace intelgemm;
  if (argc < 2) return std::fputs("usage: check CASES [FAMILY...]\n", stderr), 2;
  if (std::getenv("XEON_EMULATOR_ACTIVE")) assume_emulated_xeon();
  std::vector<std::string> chosen(argv + 2, argv + argc);
  for (const Family& family : families()) {
    if (argc == 2 && refusal(family.name).empty()) chosen.push_back(family.name);
  }
  set_foreign_float_mode(0);  // the workers inherit it
  const auto executor = test::make_executor(3);
  test::Random plans(1);
  for (const std::string& family : chosen) {
    unsigned long long digest = 0;
    unsigned long long grouped = 0, outliers = 0, decoded = 0;
    const Kernels& kernels = kernels_named(family);
    for (uint64_t seed = 0; seed < uint64_t(std::atoi(argv[1])); ++seed) {
      set_foreign_float_mode(int(seed));
      digest = digest * 31 + test::Case(seed, executor, kernels, plans).run();
      if (seed % 3 == 0)
        grouped = grouped * 31 + test::Case(test::kFirstGroupedSeed + seed, executor, kernels, plans).run();
      if (seed % 3 == 1)
        outliers = outliers * 31 + test::Case(test::kFirstOutlierSeed + seed, executor, kernels, plans).run();
      if (seed % 19 == 0)
        decoded = decoded * 31 + test::NetworkCase(seed, executor, kernels, plans).run(plans);
    }
    std::printf("%s %016llx %016llx %016llx %016llx\n", family.c_str(), digest, grouped, outliers, decoded);
    std::fflush(stdout);
  }
  tcdrain(1);  // as a guest's first process, we end the machine by returning
}
