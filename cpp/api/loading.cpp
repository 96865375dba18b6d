// Stored matrices, and their way into packed ones.

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "loading/checksum.h"
#include "loading/filling.h"
#include "loading/first_touch.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

using namespace py::literals;

using Int32s = py::array_t<int32_t, py::array::c_style>;
using TensorPtr = std::shared_ptr<StoredTensor>;

// An object of the core, with the Python objects that own what it points to.
template <class Core>
struct Holding : Core {
  using Core::Core;
  py::object owners;
};

template <class Array>
auto data_or_null(const std::optional<Array>& array) {
  return array ? array->data() : nullptr;
}

void add_block_types(py::module_& m) {
  py::class_<BlockType>(m, "BlockType")
      .def_readonly("number", &BlockType::number)
      .def_readonly("weights", &BlockType::weights)
      .def_readonly("bytes", &BlockType::bytes)
      .def_readonly("format", &BlockType::format)
      .def_readonly("group_size", &BlockType::group_size)
      .def_readonly("has_minimums", &BlockType::has_minimums)
      .def_readonly("grid_size", &BlockType::grid_size);
  py::dict types;
  for (const BlockType& type : block_types()) types[type.name] = &type;
  m.attr("BLOCK_TYPES") = types;
}

TensorPtr tensor_in_file(int file, int64_t offset, int type, int64_t rows, int64_t row_bytes,
                         TensorPtr checksums, uint32_t checksum_seed) {
  const StoredTensor::Place place{.file = file, .offset = offset};
  return std::make_shared<StoredTensor>(place, StoredType(type), rows, row_bytes, checksums, checksum_seed);
}

TensorPtr tensor_in_memory(const py::array& matrix, int type) {
  if (matrix.ndim() != 2 || !(matrix.flags() & py::array::c_style))
    throw std::invalid_argument("the array must be a contiguous matrix");
  const StoredTensor::Place place{.memory = static_cast<const uint8_t*>(matrix.data())};
  const int64_t row_bytes = matrix.shape(1) * matrix.itemsize();
  return std::make_shared<StoredTensor>(place, StoredType(type), matrix.shape(0), row_bytes, nullptr, 0);
}

// One for each kCheckedRows rows of bytes.
py::array_t<uint32_t> checksums_of(const py::array_t<uint8_t, py::array::c_style>& rows, uint32_t seed) {
  const int64_t step = StoredTensor::kCheckedRows * rows.shape(1);
  py::array_t<uint32_t> sums(ceil_div(rows.shape(0), StoredTensor::kCheckedRows));
  uint32_t* const to = sums.mutable_data();
  const int64_t count = sums.size();
  const int64_t bytes = rows.size();
  without_gil([&] {
    for (int64_t i = 0; i < count; ++i)
      to[i] = crc32(seed, rows.data() + i * step, std::min(step, bytes - i * step));
  });
  return sums;
}

// The Python object that was made for a tensor is the one that comes back.
py::object error_in_python(const ReadError& error) {
  return error.cause ? py::object(py::make_tuple(error.cause, error.tensor)) : py::none();
}

// Calls `visit(reader, channel, row)` for `count` channels. Returns None, or the error.
template <class Visit>
py::object read_channels(const StoredMatrix& matrix, const std::string& family, int64_t first, int64_t count,
                         Visit&& visit) {
  ReadError error;
  RowReader reader(kernels_named(family));
  without_gil([&] {
    const DefaultFloatMode mode;
    try {
      for (int64_t row = 0; row < count; ++row) {
        if (row % kPanelWidth == 0)
          reader.fetch(matrix, first + row, first + std::min(row + kPanelWidth, count));
        visit(reader, first + row, row);
      }
    } catch (const ReadError& thrown) {
      error = thrown;
    }
  });
  return error_in_python(error);
}

using HeldMatrix = Holding<StoredMatrix>;

py::object read_floats(const HeldMatrix& matrix, const std::string& family, int64_t first, Floats out) {
  float* const floats = out.mutable_data();
  return read_channels(matrix, family, first, out.shape(0),
                       [&](RowReader& reader, int64_t channel, int64_t row) {
                         reader.floats(channel, floats + row * matrix.ic);
                       });
}

py::object read_groups(const HeldMatrix& matrix, const std::string& family, int64_t first, Int8s integers,
                       Floats scales, Floats offsets) {
  int8_t* const to_integers = integers.mutable_data();
  float* const to_scales = scales.mutable_data();
  float* const to_offsets = offsets.mutable_data();
  auto read_row = [&](RowReader& reader, int64_t channel, int64_t row) {
    const int64_t at = row * matrix.groups();
    reader.groups(channel, to_integers + row * matrix.ic, to_scales + at, to_offsets + at);
  };
  return read_channels(matrix, family, first, integers.shape(0), read_row);
}

void add_stored_matrix(py::module_& m) {
  m.attr("STORED_TYPES") = as_python(kStoredTypeNames);
  m.attr("LAYOUTS") = as_python(kLayoutNames);
  m.attr("CHECKED_ROWS") = StoredTensor::kCheckedRows;
  m.def("checksums", checksums_of, "rows"_a, "seed"_a);
  m.attr("ZERO_POINT_FORMS") = as_python(kZeroPointNames);
  m.attr("AMBIGUOUS_ZERO") = int(ReadError::kAmbiguousZero);
  m.attr("CUT_SHORT") = int(ReadError::kCutShort);
  m.attr("DAMAGED") = int(ReadError::kDamaged);
  m.attr("TOO_MANY_BITS") = int(ReadError::kTooManyBits);
  Shared<StoredTensor>(m, "StoredTensor")
      .def(py::init(&tensor_in_file), "file"_a, "offset"_a, "type"_a, "rows"_a, "row_bytes"_a, "checksums"_a,
           "checksum_seed"_a)
      .def(py::init(&tensor_in_memory), "matrix"_a, "type"_a, py::keep_alive<1, 2>());

  // What is not the usual is set afterwards, since a call with many arguments is slow.
  auto make = [](int layout, const py::object& values, int ic) {
    auto matrix = std::make_shared<HeldMatrix>();
    matrix->layout = Layout(layout);
    matrix->values = values.cast<TensorPtr>();
    matrix->ic = ic;
    matrix->width = ic;
    matrix->owners = py::list(py::make_tuple(values));
    return matrix;
  };
  auto hold = [](HeldMatrix& matrix, const py::tuple& objects) { py::list(matrix.owners).append(objects); };
  auto set_integers = [](HeldMatrix& matrix, const Traits* traits) { matrix.traits = traits; };
  auto set_blocks = [hold](HeldMatrix& matrix, const BlockType& type, const Floats& grid) {
    if (grid.size() != type.grid_size) throw std::invalid_argument("the gguf package has another grid");
    matrix.block_type = &type;
    matrix.block_grid = grid.data();
    if (type.group_size) matrix.width = type.group_size;
    hold(matrix, py::make_tuple(grid));
  };
  auto set_rows = [](HeldMatrix& matrix, int64_t first, int step, int head_size) {
    matrix.first_row = first;
    matrix.row_step = step;
    matrix.head_size = head_size;
  };
  auto set_scales = [hold](HeldMatrix& matrix, const TensorPtr& scales, int height, int width, double factor,
                           double divisor) {
    matrix.scales = scales;
    matrix.height = height;
    matrix.width = width;
    matrix.scale_factor = factor;
    matrix.scale_divisor = divisor;
    hold(matrix, py::make_tuple(scales));
  };
  auto set_zero_points = [hold](HeldMatrix& matrix, const TensorPtr& zero_points, int form) {
    matrix.zero_points = zero_points;
    matrix.zero_point_form = ZeroPoints(form);
    hold(matrix, py::make_tuple(zero_points));
  };
  auto set_offsets = [hold](HeldMatrix& matrix, const TensorPtr& offsets) {
    matrix.offsets = offsets;
    hold(matrix, py::make_tuple(offsets));
  };
  auto set_columns = [hold](HeldMatrix& matrix, const std::optional<Int32s>& order,
                            const std::optional<Int32s>& groups) {
    matrix.order = data_or_null(order);
    matrix.column_groups = data_or_null(groups);
    hold(matrix, py::make_tuple(order, groups));
  };
  Shared<HeldMatrix>(m, "StoredMatrix")
      .def(py::init(make), "layout"_a, "values"_a, "ic"_a)
      .def("set_integers", set_integers, "traits"_a)
      .def("set_blocks", set_blocks, "type"_a, "grid"_a)
      .def("set_rows", set_rows, "first"_a, "step"_a, "head_size"_a)
      .def("set_scales", set_scales, "scales"_a, "height"_a, "width"_a, "factor"_a, "divisor"_a)
      .def("set_zero_points", set_zero_points, "zero_points"_a, "form"_a)
      .def("set_offsets", set_offsets, "offsets"_a)
      .def("set_columns", set_columns, "order"_a, "groups"_a)
      .def("read_floats", read_floats, "isa"_a, "first"_a, "out"_a.noconvert())
      .def("read_groups", read_groups, "isa"_a, "first"_a, "integers"_a.noconvert(), "scales"_a.noconvert(),
           "offsets"_a.noconvert());
}

using HeldFilling = Holding<Filling>;

std::shared_ptr<HeldFilling> make_filling(std::shared_ptr<Matrix> matrix, std::shared_ptr<HeldMatrix> stored,
                                          int64_t first_channel, bool keeps_integers, int group_size,
                                          std::shared_ptr<Rounder> rounder,
                                          const std::optional<Floats>& column_factors,
                                          const std::optional<Floats>& row_divisors, bool leaves_page_cache) {
  auto filling = std::make_shared<HeldFilling>();
  filling->matrix = std::move(matrix);
  filling->stored = std::move(stored);
  filling->first_channel = first_channel;
  filling->keeps_integers = keeps_integers;
  filling->group_size = group_size;
  filling->rounder = std::move(rounder);
  filling->column_factors = data_or_null(column_factors);
  filling->row_divisors = data_or_null(row_divisors);
  filling->leaves_page_cache = leaves_page_cache;
  filling->owners = py::make_tuple(column_factors, row_divisors);
  return filling;
}

void add_filling(py::module_& m) {
  auto fill_range = [](HeldFilling& filling, const std::string& family, int64_t first, int64_t end) {
    without_gil([&] { fill_here(kernels_named(family), filling, first, end); });
  };
  auto outcome = [](const HeldFilling& filling) {
    const Outcome& found = filling.outcome;
    return py::make_tuple(error_in_python(found.error), found.bad_row, found.is_far_apart);
  };
  Shared<HeldFilling>(m, "Filling")
      .def(py::init(&make_filling), "matrix"_a, "stored"_a, "first_channel"_a = 0, "keeps_integers"_a = false,
           "group_size"_a = 0, "rounder"_a = py::none(), "column_factors"_a = py::none(),
           "row_divisors"_a = py::none(), "leaves_page_cache"_a = false)
      .def("fill_here", fill_range, "isa"_a, "first"_a, "end"_a)
      .def("outcome", outcome);
  auto fill_all = [](Executor& executor, const std::string& family, const std::vector<HeldFilling*>& held) {
    const std::vector<Filling*> fillings(held.begin(), held.end());
    without_gil([&] { fill(executor, kernels_named(family), fillings); });
  };
  m.def("fill", fill_all, "executor"_a, "isa"_a, "fillings"_a);
}

void add_first_touch(py::module_& m) {
  auto make_ballast = [](size_t bytes, const std::vector<int>& cpus) {
    Pages pages;
    without_gil([&] { pages = ballast(bytes, cpus); });
    return pages;
  };
  auto again = [](const std::vector<std::pair<uintptr_t, size_t>>& ranges, const std::vector<int>& cpus) {
    without_gil([&] { touch_again(ranges, cpus); });
  };
  py::class_<Pages>(m, "Ballast").def(py::init(make_ballast), "bytes"_a, "cpus"_a);
  m.def("touch_again", again, "ranges"_a, "cpus"_a);
  m.attr("HUGE_PAGE") = kHugePage;
}

}  // namespace

void add_loading(py::module_& m) {
  add_block_types(m);
  add_stored_matrix(m);
  add_filling(m);
  add_first_touch(m);
}

}  // namespace intelgemm
