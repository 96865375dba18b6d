// Weights on their way into and out of a packed matrix.

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "api/arrays.h"
#include "api/gil.h"
#include "api/knobs.h"
#include "api/parts.h"
#include "formats/groups.h"
#include "formats/int8.h"
#include "formats/levels.h"
#include "formats/rounder.h"
#include "formats/search.h"
#include "ops/matrix.h"
#include "ops/rows.h"
#include "program/executor.h"
#include "runtime/cpu.h"
#include "runtime/float_mode.h"

namespace intelgemm {
namespace {

using namespace py::literals;

const Format* format_of(const Traits& traits, int64_t group_size, bool has_offsets, bool is_exact) {
  const auto id = FormatId(&traits - kTraits);
  if (id == kInt8Id) return &kInt8;
  if (id >= kFirstLevelsId) return &levels_format(id);
  const Format* format = grouped_format(id, group_size, has_offsets, is_exact);
  if (!format) throw std::invalid_argument("no format has groups of that size");
  return format;
}

// The code for each value of the stored bits, or nothing if they are the same.
py::tuple table_of(const Traits& traits) {
  py::list codes;
  for (int stored = 0; traits.has_table && stored < 1 << traits.bits; ++stored)
    codes.append(code_of(traits, stored));
  return py::tuple(codes);
}

void add_formats(py::module_& m) {
  py::class_<Traits>(m, "Traits")
      .def_readonly("name", &Traits::name)
      .def_readonly("bits", &Traits::bits)
      .def_readonly("smallest_group", &Traits::smallest_group)
      .def_readonly("is_chained", &Traits::is_chained)
      .def_readonly("centre", &Traits::centre)
      .def_property_readonly("table", table_of)
      .def("format", format_of, "group_size"_a, "has_offsets"_a, "is_exact"_a,
           py::return_value_policy::reference);
  py::dict formats;
  for (const Traits& traits : kTraits) formats[traits.name] = &traits;
  m.attr("FORMATS") = formats;
  m.attr("LARGEST_EXACT_WEIGHT") = kLargestExactWeight;
  py::class_<Format>(m, "Format")
      .def_readonly("group_size", &Format::group_size)
      .def_readonly("has_offsets", &Format::has_offsets)
      .def_property_readonly(
          "is_exact", [](const Format& format) { return format.arithmetic == Arithmetic::exact_groups; })
      .def_property_readonly("traits", [](const Format& format) { return &kTraits[format.id]; })
      .def_property_readonly("cut_inputs",
                             [](const Format& format) { return format.cut_quads * kQuadInputs; })
      .def_property_readonly("bytes_per_weight", [](const Format& format) {
        return double(format.bytes_of(format.cut_quads)) / (format.cut_quads * kQuadInputs * kPanelWidth);
      });
}

// Fills `q`, and a scale for each row.
void quantize_by_row(const std::string& family, const py::array& x, int dtype, bool rotates, Int8s q,
                     Floats scales) {
  const Kernels& kernels = kernels_named(family);
  const int64_t rows = q.shape(0);
  const int64_t ic = q.shape(1);
  int8_t* const integers = q.mutable_data();
  float* const row_scales = scales.mutable_data();
  without_gil([&] {
    std::vector<float> rotated(rotates ? size_t(ic) : 0);
    quantize_rows(kernels, x.data(), Dtype(dtype), rows, ic, integers, row_scales,
                  rotates ? rotated.data() : nullptr);
  });
}

// Fills `q`, and a scale for each `size` weights of each row.
void quantize_by_group(const Floats& weights, int bits, int64_t size, Int8s q, Floats scales) {
  const int64_t rows = q.shape(0);
  const int64_t ic = q.shape(1);
  int8_t* const integers = q.mutable_data();
  float* scale = scales.mutable_data();
  without_gil([&] {
    const DefaultFloatMode mode;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t end = (row + 1) * ic;
      for (int64_t at = row * ic; at < end; at += size, ++scale)
        *scale = quantize_group(weights.data() + at, int(std::min(size, end - at)), bits, integers + at);
    }
  });
}

// In place.
void rotate_rows(const std::string& family, Floats rows, bool back) {
  const Kernels& kernels = kernels_named(family);
  float* const values = rows.mutable_data();
  const int64_t count = rows.shape(0);
  const int64_t ic = rows.shape(1);
  without_gil([&] {
    const DefaultFloatMode mode;
    for (int64_t row = 0; row < count; ++row)
      (back ? kernels.rotate_back : kernels.rotate)(values + row * ic, int(ic));
  });
}

// out = activation(gate) * up, for rows that are whole lines.
void gate_rows(const std::string& family, const Floats& gate, const Floats& up, int activation,
               float steepness, float limit, Floats out) {
  const Kernels& kernels = kernels_named(family);
  const Gating gating{.activation = Activation(activation), .steepness = steepness, .limit = limit};
  const DefaultFloatMode mode;
  for (int64_t row = 0; row < out.shape(0); ++row)
    kernels.gate(gate.data(row), up.data(row), int(out.shape(1)), gating, out.mutable_data(row));
}

std::shared_ptr<Rounder> make_rounder(const Format& format, const Floats& variances,
                                      const Floats& directions) {
  if (directions.ndim() != 2 || directions.shape(1) != variances.size() ||
      directions.shape(0) > Rounder::kMaxRank)
    throw std::invalid_argument("bad directions");
  std::shared_ptr<Rounder> rounder;
  without_gil([&] {
    const DefaultFloatMode mode;
    rounder = std::make_shared<Rounder>(format.id, int(variances.size()), variances.data(),
                                        int(directions.shape(0)), directions.data());
  });
  return rounder;
}

// Fills `q`, and a scale for each row.
void round_to_levels(const Rounder& rounder, const Floats& rotated, Int8s q, Floats scales) {
  const int64_t rows = q.shape(0);
  const int64_t ic = q.shape(1);
  int8_t* const integers = q.mutable_data();
  float* const row_scales = scales.mutable_data();
  without_gil([&] {
    const DefaultFloatMode mode;
    for (int64_t row = 0; row < rows; row += kPanelWidth) {
      const int channels = int(std::min<int64_t>(kPanelWidth, rows - row));
      rounder.round_panel(rotated.data() + row * ic, ic, channels, integers + row * ic, row_scales + row);
    }
  });
}

void add_quantizers(py::module_& m) {
  Shared<Rounder>(m, "Rounder")
      .def(py::init(&make_rounder), "format"_a, "variances"_a, "directions"_a)
      .def("round", round_to_levels, "rotated"_a, "q"_a, "scales"_a);
  m.def("rotate_rows", rotate_rows, "isa"_a, "rows"_a.noconvert(), "back"_a);
  m.def("gate_rows", gate_rows, "isa"_a, "gate"_a, "up"_a, "activation"_a, "steepness"_a, "limit"_a, "out"_a);
  m.def("quantize_rows", quantize_by_row, "isa"_a, "x"_a, "dtype"_a, "rotates"_a, "q"_a, "scales"_a);
  m.def("quantize_groups", quantize_by_group, "weights"_a, "bits"_a, "size"_a, "q"_a, "scales"_a);
}

std::shared_ptr<Matrix> make_matrix(Executor& executor, const Format& format, int64_t oc, int64_t ic,
                                    const std::optional<Floats>& bias, std::vector<int32_t> order,
                                    int only_node, bool is_rotated, std::shared_ptr<InputFactors> factors,
                                    bool is_for_fill) {
  std::shared_ptr<Matrix> matrix;
  const Placement place{.node_ends = executor.config().node_ends,
                        .homes = executor.homes(),
                        .number = executor.number_matrix(),
                        .only_node = only_node,
                        .is_touched_later = is_for_fill};
  auto allocate = [&] {
    matrix = std::make_shared<Matrix>(format, oc, ic, bias ? bias->data() : nullptr, place, std::move(order),
                                      is_rotated, std::move(factors));
  };
  if (is_for_fill) {
    allocate();  // which touches nothing, and so is quick
  } else {
    without_gil(allocate);
  }
  return matrix;
}

void pack_rows(Matrix& matrix, const Int8s& weights, const Floats& scale,
               const std::optional<Int16s>& multipliers, const std::optional<Int16s>& offsets) {
  auto writable = [](const std::optional<Int16s>& values) {
    return values ? const_cast<int16_t*>(values->data()) : nullptr;
  };
  const Plain rows{.weights = const_cast<int8_t*>(weights.data()),
                   .multipliers = writable(multipliers),
                   .offsets = writable(offsets)};
  without_gil([&] { matrix.pack(rows, scale.data()); });
}

py::tuple unpack_rows(const Matrix& matrix) {
  const int64_t oc = matrix.oc();
  const int64_t groups = matrix.format().groups(matrix.ic());
  Int8s weights({matrix.oc(), matrix.ic()});
  Int16s multipliers({oc, groups});
  Int16s offsets({oc, matrix.format().has_offsets ? groups : 0});
  const Plain rows{.weights = weights.mutable_data(),
                   .multipliers = multipliers.mutable_data(),
                   .offsets = offsets.mutable_data()};
  without_gil([&] { matrix.unpack(&rows, nullptr, nullptr); });
  return py::make_tuple(weights, multipliers, offsets);
}

Floats unpack_scales(const Matrix& matrix) {
  Floats scales(matrix.oc());
  matrix.unpack(nullptr, scales.mutable_data(), nullptr);
  return scales;
}

py::object unpack_bias(const Matrix& matrix) {
  if (!matrix.has_bias()) return py::none();
  Floats bias(matrix.oc());
  matrix.unpack(nullptr, nullptr, bias.mutable_data());
  return bias;
}

// Each slab's node, by its index within the team.
std::vector<int> slab_nodes(const Matrix& matrix) {
  std::vector<int> nodes;
  for (const Slab& slab : matrix.slabs()) nodes.push_back(slab.node);
  return nodes;
}

// The address and the size of each slab's memory.
py::list address_ranges(const Matrix& matrix) {
  py::list ranges;
  for (const Allocation& block : matrix.memory())
    ranges.append(py::make_tuple(uintptr_t(block.data()), block.size()));
  return ranges;
}

}  // namespace

void add_matrix(py::module_& m) {
  add_formats(m);
  add_quantizers(m);
  auto make_factors = [](const Floats& values) {
    return std::make_shared<InputFactors>(InputFactors{{values.data(), values.data() + values.size()}});
  };
  Shared<InputFactors>(m, "InputFactors").def(py::init(make_factors), "values"_a);
  Shared<Matrix>(m, "Matrix")
      .def(py::init(&make_matrix), "executor"_a, "format"_a, "oc"_a, "ic"_a, "bias"_a, "order"_a,
           "only_node"_a = -1, "is_rotated"_a = false, "factors"_a = py::none(), "is_for_fill"_a = false)
      .def("pack", pack_rows, "weights"_a, "scale"_a, "multipliers"_a = py::none(), "offsets"_a = py::none())
      .def(
          "divide_scales",
          [](Matrix& matrix, const Floats& divisors) { matrix.divide_scales(divisors.data()); }, "divisors"_a)
      .def("unpack", unpack_rows)
      .def_property_readonly("ic", &Matrix::ic)
      .def_property_readonly("oc", &Matrix::oc)
      .def_property_readonly("format", &Matrix::format, py::return_value_policy::reference)
      .def("order", &Matrix::order)
      .def("nodes", slab_nodes)
      .def("ranges", address_ranges)
      .def("placement", [](const Matrix& matrix) { return placement_of(matrix.memory()); })
      .def("scales", unpack_scales)
      .def("bias", unpack_bias);
}

}  // namespace intelgemm
