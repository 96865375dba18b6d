/* A caller that knows only intelgemm.h. The tests load it with ctypes. */
#include <intelgemm.h>

int start(void) { return ig_import(); }
const char* why(void) { return ig_error(); }

/* With `ids` it calls an MoE. It stops at the first error. */
int repeat(int times, uint64_t handle, const ig_rows* x, const int32_t* ids, const float* weights, int top_k,
           const ig_rows* out) {
  int status = IG_OK;
  while (times-- > 0 && status == IG_OK)
    status = ids ? ig_call_moe(handle, *x, ids, weights, top_k, *out) : ig_call(handle, *x, *out);
  return status;
}
