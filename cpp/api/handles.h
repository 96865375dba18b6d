// Layers by number, for callers that have no Python: C and Numba. A number is never reused,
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

// Null if no layer has that number.
std::shared_ptr<Layer> find_layer(int64_t number);

}  // namespace intelgemm
