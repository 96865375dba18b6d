/* Calls intelgemm's layers from C11 or C++. Python builds a layer, and C calls it by its `handle`.
 *
 * There is nothing to link: ig_import finds the functions in the Python process. The folder of this file is
 * intelgemm.get_include(), and docs/c.md is the manual.
 */
#ifndef INTELGEMM_H
#define INTELGEMM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A later version only adds to the table, so a compiled caller keeps working. */
#define IG_VERSION 1

enum { IG_FLOAT32, IG_BFLOAT16, IG_FLOAT16, IG_INT8 };
enum { IG_OK, IG_STALE_HANDLE, IG_WRONG_IC, IG_WRONG_OC, IG_OUT_OF_MEMORY, IG_FAILED, IG_BAD_ARGUMENT };

/* A matrix in the caller's memory. `stride` counts elements from row to row. Only x may be IG_INT8, and then
 * `scales` has one for each row: the row's values are its integers times that. */
typedef struct {
  void* data;
  int dtype;
  int64_t rows, columns, stride;
  const float* scales;
} ig_rows;

typedef struct {
  int (*call)(uint64_t handle, const ig_rows* x, const ig_rows* out);
  int (*call_moe)(uint64_t handle, const ig_rows* x, const int32_t* ids, const float* weights, int top_k,
                  const ig_rows* out);
  const char* (*error)(void);
} ig_table;

/* Weak, so that all the files of one library share it. */
__attribute__((weak, visibility("hidden"))) const ig_table* ig_imported_table = 0;

#ifndef Py_CAPSULE_H
__attribute__((visibility("default"))) void* PyCapsule_Import(const char* name, int no_block);
#endif

/* Call it once, holding the GIL. Returns 0, or -1 with a Python exception set. The rest need no GIL. */
static inline int ig_import(void) {
  typedef const ig_table* (*table_of_version)(int);
  const table_of_version* find = (const table_of_version*)PyCapsule_Import("intelgemm._core.C_API", 0);
  const ig_table* table = find ? (*find)(IG_VERSION) : 0;
  if (table) ig_imported_table = table;
  return table ? 0 : -1;
}

/* Runs a Linear, a GatedMLP or a MultiLinear, whose outputs lie side by side. Returns IG_OK or an error. */
static inline int ig_call(uint64_t handle, ig_rows x, ig_rows out) {
  return ig_imported_table ? ig_imported_table->call(handle, &x, &out) : IG_FAILED;
}

/* Runs an MoE. `ids` and `weights` are [rows, top_k], and an id of -1 is no expert. */
static inline int ig_call_moe(uint64_t handle, ig_rows x, const int32_t* ids, const float* weights, int top_k,
                              ig_rows out) {
  return ig_imported_table ? ig_imported_table->call_moe(handle, &x, ids, weights, top_k, &out) : IG_FAILED;
}

/* Why this thread's last call did not return IG_OK. The text lasts until its next failure. */
static inline const char* ig_error(void) {
  return ig_imported_table ? ig_imported_table->error() : "ig_import has not been called, or has failed";
}

#ifdef __cplusplus
}
#endif

#endif
