// A matrix as a checkpoint stores it, and the one decoder of all such encodings. Python checks that the
// tensors have the sizes which the description calls for.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "formats/format.h"
#include "kernels/kernels.h"
#include "loading/gguf_blocks.h"
#include "loading/stored_tensor.h"

namespace intelgemm {

enum class Layout : uint8_t {
  rows,     // of the tensor's type
  fields,   // integers with half their range added, where neighbours share a byte
  planes,   // the same as a prepared model has them; see docs/low-bit.md
  blocks,   // GGUF's
  columns,  // of the tensor's type. From here on a matrix is [ic, oc], and so are its scales and zero points
  gptq,     // a word has fields for consecutive inputs
  awq,      // a word has fields for eight channels, in an order of its own. So do the zero points
};
constexpr const char* kLayoutNames[] = {"rows", "fields", "planes", "blocks", "columns", "gptq", "awq"};

enum class ZeroPoints : uint8_t {
  plain,             // of their tensor's type
  packed,            // as the values are, but a word has fields for consecutive channels
  less_one,          // the same after GPTQ version 1 has taken 1 from each, which may borrow from the next
  less_one_unclear,  // the same from a writer for which it is not known what that made of 0
};
constexpr const char* kZeroPointNames[] = {"plain", "packed", "less one", "less one, unclear"};

// weight = (value - zero point) * scale + offset. Whatever is missing changes nothing.
struct StoredMatrix {
  Layout layout = Layout::rows;
  std::shared_ptr<const StoredTensor> values;
  int ic = 0;
  const Traits* traits = nullptr;  // if the values are integers
  const BlockType* block_type = nullptr;
  const float* block_grid = nullptr;

  // Channel c lies in the stored row first_row + c * row_step. With a head size, the halves of each head of
  // so many channels are interleaved instead.
  int64_t first_row = 0;
  int row_step = 1;
  int head_size = 0;

  // These have an entry for each block of height x width weights. GGUF's blocks hold their own.
  std::shared_ptr<const StoredTensor> scales;
  std::shared_ptr<const StoredTensor> zero_points;
  std::shared_ptr<const StoredTensor> offsets;
  ZeroPoints zero_point_form = ZeroPoints::plain;
  int height = 1;
  int width = 0;
  double scale_factor = 1;
  double scale_divisor = 1;

  // Both may be null. `order` lists the columns group by group. Without `column_groups`, which has each
  // column's group, they are stored in that order.
  const int32_t* order = nullptr;
  const int32_t* column_groups = nullptr;

  int groups() const { return int(ceil_div(ic, width)); }
  bool has_offsets() const { return zero_points || offsets || (block_type && block_type->has_minimums); }
  bool is_transposed() const { return layout >= Layout::columns; }
  int64_t stored_row(int64_t channel) const;
  // Gives Linux advice about the page cache, for the values of the channels [first, end).
  void advise(int64_t first, int64_t end, int advice) const;
};

// Decodes stored matrices on one thread, up to a panel's channels at a time. It throws ReadError.
class RowReader {
 public:
  explicit RowReader(const Kernels& kernels) : kernels_(kernels) {}

  // The other functions take one of the channels [first, end) that were fetched last.
  void fetch(const StoredMatrix& matrix, int64_t first, int64_t end);

  // Its bytes, unless the matrix is transposed.
  const uint8_t* stored(int64_t channel) const;
  // Where it has only one, in a tensor of scales.
  float scale(int64_t channel);
  void floats(int64_t channel, float* to);
  // As the class Groups in Python has them. `offsets` is written only if the matrix has any.
  void groups(int64_t channel, int8_t* integers, float* scales, float* offsets);

 private:
  // The rows of one tensor that the fetched channels need.
  struct Window {
    void fetch(const StoredTensor* of, bool is_transposed, int64_t first, int64_t end);
    const uint8_t* row(int64_t index) const { return data + (index - first_row) * tensor->row_bytes(); }

    const StoredTensor* tensor = nullptr;
    const uint8_t* data = nullptr;
    int64_t first_row = 0;
    Bytes scratch;
  };

  // Writes `count` values of a row of the tensor, or of a column if the matrix is transposed.
  void widen_row(const Window& window, int64_t row, int count, float* to);
  void read_integers(int64_t row, int8_t* to);
  void read_codes(int64_t row, uint8_t* codes);
  void unpack_zero_points(int64_t row);
  void read_factors(int64_t row);
  void apply_factors(float* values) const;

  const Kernels& kernels_;
  const StoredMatrix* matrix_ = nullptr;
  Window values_, stored_scales_, stored_zero_points_, stored_offsets_;
  // These are for one row.
  std::vector<float> scales_, zero_points_, offsets_, floats_;
  std::vector<int8_t> integers_;
  Bytes codes_, gathered_;
};

}  // namespace intelgemm
