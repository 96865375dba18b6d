// Layers by number, for callers that have no Python: compiled Numba code. A number is never reused,
// so a stale one is an error and not a crash.
#pragma once

#include <cstdint>
#include <memory>

#include "ops/layer.h"

namespace intelgemm {

// Keeps the layer reachable by `number()` while it lives.
class Handle {
 public:
  explicit Handle(std::shared_ptr<Layer> layer);
  ~Handle();
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  int64_t number() const { return number_; }

 private:
  int64_t number_;
};

// intelgemm/numba.py turns these into errors. Numba's disk caches hold the numbers, so they never change.
enum class Status : int64_t { ok, stale_handle, wrong_ic, wrong_oc, out_of_memory, failed };
constexpr const char* kStatusNames[] = {"ok",       "stale_handle",  "wrong_ic",
                                        "wrong_oc", "out_of_memory", "failed"};

// x and out are contiguous, and may overlap. `widths` holds theirs, and gets the layer's.
Status call_by_handle(int64_t handle, const void* x, void* out, int64_t dtype, int64_t rows,
                      int64_t* widths) noexcept;

}  // namespace intelgemm
