// Weights on their way into and out of a packed matrix.

#include "api/arrays.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "formats/groups.h"
#include "formats/int8.h"
#include "formats/search.h"
#include "ops/reading.h"

namespace intelgemm {
namespace {

using namespace py::literals;
using Int16s = py::array_t<int16_t, py::array::c_style>;

const Format* format_of(const Traits& traits, int64_t group_size, bool has_offsets) {
  const auto id = FormatId(&traits - kTraits);
  const Format* format = id == kInt8Id ? &kInt8 : grouped_format(id, group_size, has_offsets);
  return format ? format : throw std::invalid_argument("no format has groups of that size");
}

void add_formats(py::module_& m) {
  auto table = [](const Traits& traits) { return traits.has_table ? as_python(traits.table) : py::tuple(); };
  py::class_<Traits>(m, "Traits")
      .def_readonly("name", &Traits::name)
      .def_readonly("bits", &Traits::bits)
      .def_readonly("smallest_group", &Traits::smallest_group)
      .def_readonly("centre", &Traits::centre)
      .def_property_readonly("table", table)
      .def("format", format_of, py::return_value_policy::reference);
  py::dict formats;
  for (const Traits& traits : kTraits) formats[traits.name] = &traits;
  m.attr("FORMATS") = formats;
  py::class_<Format>(m, "Format")
      .def_readonly("group_size", &Format::group_size)
      .def_readonly("has_offsets", &Format::has_offsets)
      .def_property_readonly("traits", [](const Format& format) { return &kTraits[format.id]; })
      .def_property_readonly("cut_inputs",
                             [](const Format& format) { return format.cut_quads * kQuadInputs; })
      .def_property_readonly("bytes_per_weight", [](const Format& format) {
        return double(format.bytes_of(format.cut_quads)) / (format.cut_quads * kQuadInputs * kPanelWidth);
      });
  m.attr("STORED_TYPES") = as_python(kStoredTypeNames);
}

void add_quantizers(py::module_& m) {
  m.def("address", [](const py::array& array) { return uintptr_t(array.data()); });
  m.def("quantize_rows", [](const std::string& family, const py::array& x, int dtype, bool rotates, Int8s q,
                            Floats scales) {
    const Kernels& kernels = kernels_named(family);
    const int64_t rows = q.shape(0), ic = q.shape(1);
    without_gil([&, to = q.mutable_data(), each = scales.mutable_data()] {
      std::vector<float> rotated(rotates ? size_t(ic) : 0);
      quantize_rows(kernels, x.data(), Dtype(dtype), rows, ic, to, each, rotates ? rotated.data() : nullptr);
    });
  });
  m.def("quantize_groups", [](const Floats& weights, int bits, int64_t size, Int8s q, Floats scales) {
    const int64_t rows = q.shape(0), ic = q.shape(1);
    without_gil([&, to = q.mutable_data(), scale = scales.mutable_data()]() mutable {
      const DefaultFloatMode mode;
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t at = row * ic, end = at + ic; at < end; at += size)
          *scale++ = quantize_group(weights.data() + at, int(std::min(size, end - at)), bits, to + at);
      }
    });
  });
}

std::shared_ptr<Matrix> make_matrix(Executor& executor, const Format& format, int64_t oc, int64_t ic,
                                    const std::optional<Floats>& bias, std::vector<int32_t> order,
                                    int only_node, bool is_rotated) {
  std::shared_ptr<Matrix> matrix;
  const Placement place{executor.config().node_ends, executor.homes(), executor.number_matrix(), only_node};
  without_gil([&] {
    matrix = std::make_shared<Matrix>(format, oc, ic, bias ? bias->data() : nullptr, place, std::move(order),
                                      is_rotated);
  });
  return matrix;
}

void pack(Matrix& matrix, const Int8s& weights, const Floats& scale, const std::optional<Int16s>& multipliers,
          const std::optional<Int16s>& offsets, int64_t first) {
  auto writable = [](const std::optional<Int16s>& values) {
    return values ? const_cast<int16_t*>(values->data()) : nullptr;
  };
  const Plain rows{const_cast<int8_t*>(weights.data()), writable(multipliers), writable(offsets)};
  without_gil([&] { matrix.pack(rows, scale.data(), first, first + scale.size()); });
}

int read(Matrix& matrix, Executor& executor, const std::string& family, int file, int64_t offset, int type,
         const std::optional<Floats>& scales, int height, int width, const std::optional<Floats>& factors) {
  auto data = [](const std::optional<Floats>& floats) { return floats ? floats->data() : nullptr; };
  const StoredRows from{file, offset, StoredType(type), data(scales), height, width, data(factors)};
  int error = 0;
  without_gil([&] { error = read_matrix(executor, kernels_named(family), from, matrix); });
  return error;
}

py::tuple unpack(const Matrix& matrix) {
  const int64_t oc = matrix.oc(), groups = matrix.format().groups(matrix.ic());
  Int8s weights({matrix.oc(), matrix.ic()});
  Int16s multipliers({oc, groups}), offsets({oc, matrix.format().has_offsets ? groups : 0});
  const Plain rows{weights.mutable_data(), multipliers.mutable_data(), offsets.mutable_data()};
  without_gil([&] { matrix.unpack(&rows, nullptr, nullptr); });
  return py::make_tuple(weights, multipliers, offsets);
}

py::object by_channel(const Matrix& matrix, bool bias) {
  Floats values(matrix.oc());
  matrix.unpack(nullptr, bias ? nullptr : values.mutable_data(), bias ? values.mutable_data() : nullptr);
  return values;
}

py::list ranges(const Matrix& matrix) {
  py::list all;
  for (const Allocation& it : matrix.memory()) all.append(py::make_tuple(uintptr_t(it.data()), it.size()));
  return all;
}

}  // namespace

void add_matrix(py::module_& m) {
  add_formats(m);
  add_quantizers(m);
  Shared<Matrix>(m, "Matrix")
      .def(py::init(&make_matrix), "executor"_a, "format"_a, "oc"_a, "ic"_a, "bias"_a, "order"_a,
           "only_node"_a = -1, "is_rotated"_a = false)
      .def("pack", pack, "weights"_a, "scale"_a, "multipliers"_a = py::none(), "offsets"_a = py::none(),
           "first"_a = 0)
      .def("read", read)
      .def("unpack", unpack)
      .def_property_readonly("ic", &Matrix::ic)
      .def_property_readonly("oc", &Matrix::oc)
      .def_property_readonly("format", &Matrix::format, py::return_value_policy::reference)
      .def("order", &Matrix::order)
      .def("ranges", ranges)
      .def("placement", [](const Matrix& matrix) { return placement_of(matrix.memory()); })
      .def("scales", [](const Matrix& matrix) { return by_channel(matrix, false); })
      .def("bias", [](const Matrix& it) { return it.has_bias() ? by_channel(it, true) : py::none(); });
}

}  // namespace intelgemm
