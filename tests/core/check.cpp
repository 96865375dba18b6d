// Runs the C++ core without Python, for CPUs that only an emulator has and for the sanitizers.
//
//   check CASES [FAMILY...]   prints a digest of each family's results on the same random cases
//
// The cases depend on integer arithmetic alone, and the plans differ from family to family. So all
// digests must be equal on every CPU, and equal to the portable family's, which NumPy vouches for.
#include <termios.h>

#include <cstdio>
#include <cstdlib>

#include "cases.h"
#include "runtime/cpu.h"

int main(int argc, char** argv) {
  using namespace intelgemm;
  if (argc < 2) return std::fputs("usage: check CASES [FAMILY...]\n", stderr), 2;
  if (std::getenv("XEON_EMULATOR_ACTIVE")) assume_emulated_xeon();
  std::vector<std::string> families(argv + 2, argv + argc);
  for (const std::string& family : family_names()) {
    if (argc == 2 && refusal(family).empty()) families.push_back(family);
  }
  const auto executor = test::make_executor(3);
  test::Random plans(1);
  for (const std::string& family : families) {
    uint64_t digest = 0;
    for (int seed = 0; seed < std::atoi(argv[1]); ++seed) {
      const test::Case one(uint64_t(seed), executor, kernels_named(family), plans);
      digest = digest * 31 + one.run();
    }
    std::printf("%s %016llx\n", family.c_str(), static_cast<unsigned long long>(digest));
    std::fflush(stdout);
  }
  tcdrain(1);  // as a guest's first process, we end the machine by returning
}
