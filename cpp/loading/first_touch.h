// Ways to get pages on a node where Linux refuses to bind them. intelgemm/_machine/first_touch.py uses them.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/pages.h"

namespace intelgemm {

// Memory that has been touched from these CPUs.
Pages ballast(size_t bytes, const std::vector<int>& cpus);

// Gives each huge page that the ranges cover back to Linux, and writes its contents again from these CPUs.
// A range is an address and a size. No other thread may be using them.
void touch_again(std::vector<std::pair<uintptr_t, size_t>> ranges, const std::vector<int>& cpus);

}  // namespace intelgemm
