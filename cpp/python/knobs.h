// From the planner's Knobs to a Plan.
#pragma once

#include "ops/matrix.h"
#include "ops/plan.h"
#include "python/arrays.h"
#include "runtime/board.h"
#include "runtime/cpu.h"

namespace intelgemm {

constexpr std::array<const char*, 4> kHintNames = {"none", "l1", "l2", "nta"};

inline Hint hint_named(const std::string& name) {
  const auto found = std::find(kHintNames.begin(), kHintNames.end(), name);
  if (found == kHintNames.end()) throw py::value_error("no prefetch hint is called " + name);
  return Hint(found - kHintNames.begin());
}

// The knobs may come from a tuning file, so their ranges are checked again.
inline Plan plan_from(py::handle source, int64_t max_mb, bool runnable) {
  auto number = [&](const char* name, int64_t low, int64_t high) {
    const auto value = source.attr(name).cast<int64_t>();
    if (value < low || value > high)
      throw py::value_error(std::string("the plan's ") + name + " is out of range");
    return int(value);
  };
  Plan plan;
  plan.kernels = runnable ? &kernels_named(source.attr("isa").cast<std::string>()) : nullptr;
  plan.max_mb = max_mb;
  plan.threads = number("threads", 1, kMaxThreads);
  plan.chunks = number("chunks", 1, kMaxChunks);
  plan.split_ic = number("split_ic", 0, 1);
  plan.share_rows = number("share_rows", 0, 1);
  plan.panels = number("panels", 1, kMaxStreams);
  const int fold = number("fold", 1, kMaxStreams);
  plan.fold = fold < 4 ? std::min(fold, 2) : fold / 4 * 4;
  plan.hint = hint_named(source.attr("hint").cast<std::string>());
  plan.distance = number("distance", 0, kMaxDistance);
  plan.block_quads = int(round_up(number("depth", 0, kMaxIc), kTileQuads * kQuad) / kQuad);
  plan.block_rows = number("block_rows", kMaxDecodeRows, kMaxBlockRows);
  plan.ridge_rows = number("ridge_rows", 1, kMaxBlockRows);
  plan.stream_bytes = source.attr("stream_bytes").cast<int64_t>();
  return plan;
}

}  // namespace intelgemm
