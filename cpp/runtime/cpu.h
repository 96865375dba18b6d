// Which kernel families this CPU and this Linux will run, and why not the others.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace intelgemm {

struct Family {
  const char* name;
  Limits limits;
  const Kernels* kernels;  // null where it is not compiled in
};

// Best first.
const std::vector<Family>& families();

// Empty if the family can run. Asking about AMX asks Linux for the permission, once.
std::string refusal(const std::string& family);

// Throws std::invalid_argument with the refusal, if there is one.
const Kernels& kernels_named(const std::string& family);

// Null if a waiting thread can rest in UMWAIT.
const char* umwait_refusal();

// For an emulator that runs VNNI and AMX on this host, but cannot make CPUID say so.
void assume_emulated_xeon();

}  // namespace intelgemm
