#include "loading/stored_matrix.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "formats/multipliers.h"
#include "loading/fields.h"

namespace intelgemm {
namespace {

constexpr int kWordBytes = 4;

// The stored rows [first, end) that hold these channels.
std::pair<int64_t, int64_t> stored_range(const StoredMatrix& matrix, int64_t first, int64_t end) {
  int64_t lowest = matrix.stored_row(first);
  int64_t highest = matrix.stored_row(end - 1);
  for (int64_t channel = first; matrix.head_size && channel < end; ++channel) {
    lowest = std::min(lowest, matrix.stored_row(channel));
    highest = std::max(highest, matrix.stored_row(channel));
  }
  return {lowest, highest + 1};
}

// Where a channel's field lies among those of an AWQ row.
int64_t awq_field(int64_t channel) { return channel / 8 * 8 + channel % 2 * 4 + channel % 8 / 2; }

void add_planes(const uint8_t* stored, int bits, int ic, uint8_t* codes) {
  const int plane = int(ceil_div(ic, 8));  // the bytes that hold one bit of each code
  const int two = bits & 4;                // the lowest bit of the field of two bits
  const int one = bits & 6;
  if (bits & 4) add_fields<4>(stored, 4 * plane, /*run=*/4 * plane, /*shift=*/0, codes);
  if (bits & 2) add_fields<2>(stored + two * plane, 2 * plane, /*run=*/2 * plane, /*shift=*/two, codes);
  if (bits & 1) add_fields<1>(stored + one * plane, plane, /*run=*/plane, /*shift=*/one, codes);
}

void subtract(const uint8_t* __restrict codes, int count, int centre, int8_t* __restrict integers) {
  for (int i = 0; i < count; ++i) integers[i] = int8_t(codes[i] - centre);
}

template <class Value>
void grow(std::vector<Value>& values, int64_t size) {
  values.resize(std::max(values.size(), size_t(size)));
}

}  // namespace

int64_t StoredMatrix::stored_row(int64_t channel) const {
  if (!head_size) return first_row + channel * row_step;
  const int64_t place = channel % head_size;
  return channel - place + place % (head_size / 2) * 2 + place / (head_size / 2);
}

void StoredMatrix::advise(int64_t first, int64_t end, int advice) const {
  if (is_transposed()) return values->advise(0, first == 0 ? values->row_count() : 0, advice);
  const auto [first_stored, end_stored] = stored_range(*this, first, end);
  values->advise(first_stored, end_stored, advice);
}

void RowReader::Window::fetch(const StoredTensor* of, bool is_transposed, int64_t first, int64_t end) {
  tensor = of;
  if (!tensor) return;
  first_row = is_transposed ? 0 : first;
  data = is_transposed ? tensor->whole() : tensor->rows(first, end, scratch);
}

void RowReader::fetch(const StoredMatrix& matrix, int64_t first, int64_t end) {
  matrix_ = &matrix;
  const bool is_transposed = matrix.is_transposed();
  const auto [first_row, end_row] = stored_range(matrix, first, end);
  values_.fetch(matrix.values.get(), is_transposed, first_row, end_row);

  const int64_t first_block = first_row / matrix.height;
  const int64_t end_block = ceil_div(end_row, matrix.height);
  stored_scales_.fetch(matrix.scales.get(), is_transposed, first_block, end_block);
  const int sharing = matrix.zero_point_form == ZeroPoints::plain ? 1 : 32 / matrix.traits->bits;
  stored_zero_points_.fetch(matrix.zero_points.get(), is_transposed, first_block / sharing,
                            ceil_div(end_block, sharing));
  stored_offsets_.fetch(matrix.offsets.get(), is_transposed, first_block, end_block);

  for (auto* factors : {&scales_, &zero_points_, &offsets_}) grow(*factors, matrix.groups());
  const int64_t padded = round_up(matrix.ic, 8);  // codes come in whole bytes
  grow(floats_, padded);
  grow(integers_, padded);
  grow(codes_, padded);
  grow(gathered_, padded * int64_t(sizeof(double)));
}

const uint8_t* RowReader::stored(int64_t channel) const { return values_.row(matrix_->stored_row(channel)); }

float RowReader::scale(int64_t channel) {
  read_factors(matrix_->stored_row(channel));
  return scales_[0];
}

void RowReader::widen_row(const Window& window, int64_t row, int count, float* to) {
  const StoredType type = window.tensor->type();
  if (!matrix_->is_transposed()) return widen(kernels_, type, window.row(row), count, to);
  const int bytes = value_bytes(type);
  for (int i = 0; i < count; ++i) {
    const uint8_t* const value = window.row(i) + row * bytes;
    for (int byte = 0; byte < bytes; ++byte) gathered_[size_t(i * bytes + byte)] = value[byte];
  }
  widen(kernels_, type, gathered_.data(), count, to);
}

// Adds to codes that are zero. GGUF's blocks give their scales and offsets too.
void RowReader::read_codes(int64_t row, uint8_t* codes) {
  const int ic = matrix_->ic;
  const int bits = matrix_->traits->bits;
  switch (matrix_->layout) {
    case Layout::planes:
      return add_planes(values_.row(row), bits, ic, codes);
    case Layout::blocks: {
      const BlockType& type = *matrix_->block_type;
      const int groups = type.weights / type.group_size;
      const uint8_t* const blocks = values_.row(row);
      for (int block = 0; block < ic / type.weights; ++block) {
        type.decode(blocks + block * type.bytes, {.codes = codes + block * type.weights,
                                                  .scales = scales_.data() + block * groups,
                                                  .minimums = offsets_.data() + block * groups});
      }
      const float centre = float(1 << (bits - 1));
      for (int group = 0; type.has_minimums && group < ic / type.group_size; ++group)
        offsets_[size_t(group)] += centre * scales_[size_t(group)];
      return;
    }
    case Layout::gptq: {
      uint8_t* const bytes = bits == 8 ? codes : gathered_.data();
      for (int word = 0; word < ic * bits / 32; ++word)
        std::memcpy(bytes + word * kWordBytes, values_.row(word) + row * kWordBytes, kWordBytes);
      if (bits == 4) add_fields<4>(bytes, ic / 2, /*run=*/1, /*shift=*/0, codes);
      return;
    }
    case Layout::awq: {
      const int64_t field = awq_field(row);
      const uint8_t* const column = values_.row(0) + field / 2;
      const int64_t stride = values_.tensor->row_bytes();
      for (int i = 0; i < ic; ++i) codes[i] = column[i * stride] >> field % 2 * 4 & 15;
      return;
    }
    default:
      return add_fields<4>(values_.row(row), int(ceil_div(ic, 2)), /*run=*/1, /*shift=*/0, codes);
  }
}

void RowReader::read_integers(int64_t row, int8_t* to) {
  const int ic = matrix_->ic;
  const int centre = 1 << (matrix_->traits->bits - 1);
  if (matrix_->layout == Layout::rows) {
    std::memcpy(to, values_.row(row), size_t(ic));
  } else if (matrix_->layout <= Layout::planes && centre == 128) {
    subtract(values_.row(row), ic, centre, to);
  } else {
    std::memset(codes_.data(), 0, size_t(round_up(ic, 8)));
    read_codes(row, codes_.data());
    subtract(codes_.data(), ic, centre, to);
  }
}

void RowReader::unpack_zero_points(int64_t row) {
  const StoredMatrix& matrix = *matrix_;
  const int bits = matrix.traits->bits;
  const uint32_t mask = (1u << bits) - 1;
  const uint32_t ones = matrix.zero_point_form == ZeroPoints::packed ? 0 : ~0u / mask;
  const int64_t first_bit = (matrix.layout == Layout::awq ? awq_field(row) : row) * bits;
  const int64_t word = first_bit / 32;
  const int shift = int(first_bit % 32);
  for (int group = 0; group < matrix.groups(); ++group) {
    const auto stored =
        load<uint32_t>(matrix.is_transposed() ? stored_zero_points_.row(group) + word * kWordBytes
                                              : stored_zero_points_.row(word) + group * kWordBytes);
    if (matrix.zero_point_form == ZeroPoints::less_one_unclear && (stored >> shift & mask) == mask)
      throw ReadError{.cause = ReadError::kAmbiguousZero, .tensor = matrix.zero_points.get()};
    zero_points_[size_t(group)] = float(int((stored + ones) >> shift & mask) - (1 << (bits - 1)));
  }
}

// Reads what the tensors beside the values have for this row.
void RowReader::read_factors(int64_t row) {
  const StoredMatrix& matrix = *matrix_;
  const int count = matrix.groups();
  const int64_t block = row / matrix.height;
  if (matrix.scales) widen_row(stored_scales_, block, count, scales_.data());
  if (matrix.scale_factor != 1 || matrix.scale_divisor != 1) {
    for (int group = 0; group < count; ++group)
      scales_[size_t(group)] = float(scales_[size_t(group)] * matrix.scale_factor / matrix.scale_divisor);
  }
  if (matrix.offsets) widen_row(stored_offsets_, block, count, offsets_.data());
  if (!matrix.zero_points) return;
  if (matrix.zero_point_form != ZeroPoints::plain) return unpack_zero_points(block);
  widen_row(stored_zero_points_, block, count, zero_points_.data());
}

void RowReader::apply_factors(float* values) const {
  const StoredMatrix& matrix = *matrix_;
  const bool adds_offsets = matrix.has_offsets() && !matrix.zero_points;
  auto apply = [&](int group, int first, int end) {
    const float zero_point = matrix.zero_points ? zero_points_[size_t(group)] : 0;
    const float scale = scales_[size_t(group)];
    const float offset = adds_offsets ? offsets_[size_t(group)] : -0.0f;  // which changes no zero's sign
    for (int i = first; i < end; ++i) values[i] = (values[i] - zero_point) * scale + offset;
  };
  if (matrix.column_groups) {
    for (int i = 0; i < matrix.ic; ++i) apply(matrix.column_groups[i], i, i + 1);
    return;
  }
  for (int group = 0, first = 0; first < matrix.ic; ++group, first += matrix.width)
    apply(group, first, std::min(first + matrix.width, matrix.ic));
}

void RowReader::floats(int64_t channel, float* to) {
  const StoredMatrix& matrix = *matrix_;
  const int ic = matrix.ic;
  const int64_t row = matrix.stored_row(channel);
  const BlockType* const type = matrix.block_type;
  if (type && type->to_floats) {
    for (int block = 0; block < ic / type->weights; ++block)
      type->to_floats(values_.row(row) + block * type->bytes, matrix.block_grid, to + block * type->weights);
    return;
  }

  const bool is_sorted = matrix.order && !matrix.column_groups;
  float* const values = is_sorted ? floats_.data() : to;
  if (matrix.traits) {
    const Traits& traits = *matrix.traits;
    int8_t* const integers = integers_.data();
    read_integers(row, integers);
    integers_to_values(traits, ic, integers);
    widen(kernels_, StoredType::int8, reinterpret_cast<uint8_t*>(integers), ic, values);
  } else {
    widen_row(values_, row, ic, values);
  }
  read_factors(row);
  if (matrix.scales || type) apply_factors(values);
  for (int i = 0; is_sorted && i < ic; ++i) to[matrix.order[i]] = values[i];
}

void RowReader::groups(int64_t channel, int8_t* integers, float* scales, float* offsets) {
  const StoredMatrix& matrix = *matrix_;
  const int64_t row = matrix.stored_row(channel);
  const bool sorts = matrix.order && matrix.column_groups;
  read_integers(row, sorts ? integers_.data() : integers);
  for (int i = 0; sorts && i < matrix.ic; ++i) integers[i] = integers_[size_t(matrix.order[i])];

  const int centre = 1 << (matrix.traits->bits - 1);
  auto fits = [centre](int8_t integer) { return -centre <= integer && integer < centre; };
  if (matrix.layout == Layout::rows && centre < 128 && !std::all_of(integers, integers + matrix.ic, fits))
    throw ReadError{.cause = ReadError::kTooManyBits, .tensor = matrix.values.get()};

  read_factors(row);
  const int count = matrix.groups();
  std::copy_n(scales_.data(), count, scales);
  if (matrix.zero_points) {
    for (int group = 0; group < count; ++group) offsets[group] = -zero_points_[size_t(group)] * scales[group];
  } else if (matrix.has_offsets()) {
    std::copy_n(offsets_.data(), count, offsets);
  }
}

}  // namespace intelgemm
