// The multiply of weights with exact groups on AMX's tiles. A weight is low + 256 * high, where both are
// signed bytes. So a panel expands to two panels of int8, whose sums are the Dot's low and high ones.
#include "kernels/amx.h"

#include "kernels/exact_groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

using Words = Zmm::Words;
typedef uint16_t Pairs __attribute__((vector_size(kLine)));  // each holds the codes of two inputs

constexpr int kPlaneBytes = kExpandedBytes / 2;

// Writes one unit's quads of both planes.
template <FormatId Id>
IG_INLINE void expand_unit(const PackedUnit<Amx, Id>& unit, uint8_t* lows) {
  using S = typename PackedUnit<Amx, Id>::S;
  constexpr uint16_t kStoredZero = 0x8080;  // int8 weights are stored 128 too large
  unroll<S::kGroups>([&](int group) IG_LAMBDA {
    const Words with_base = unit.factors(group, 0).with_base;
    const Pairs multiplier = Pairs(Zmm::lower_twice(with_base));
    const Pairs base = Pairs(Zmm::lower_twice(with_base >> 16)) + kStoredZero;
    unroll<S::kQuads>([&](int index) IG_LAMBDA {
      const int quad = group * S::kQuads + index;
      const Pairs codes = Pairs(unit.codes(unsigned(quad), 0));
      const Pairs even = (codes & 0xFF) * multiplier + base;
      const Pairs odd = (codes >> 8) * multiplier + base;
      store(lows + quad * kInt8QuadBytes, (even & 0xFF) | odd << 8);
      store(lows + kPlaneBytes + quad * kInt8QuadBytes, even >> 8 | (odd & 0xFF00));
    });
  });
}

template <FormatId Id>
void expand_panel(const Dot& block, int panel, uint8_t* planes) {
  const auto units = packed_units<Amx, Id>(block);
  const int count = int(round_up(block.quads, kTileQuads)) / kUnitQuads;
  for (int index = 0; index < count; ++index)
    expand_unit(units(panel, index), planes + index * kUnitQuads * kInt8QuadBytes);
}

void multiply_panel(const Dot& block, int panel, const uint8_t* planes) {
  const Format& format = *block.format;
  Dot d = on_expanded(block, planes, kPlaneBytes);
  d.panels = 2;
  d.sums = sums_of(block, panel, kExactWords);
  d.sums_stride = kExactStride;
  // Each plane prefetches half of this panel's next block.
  d.ahead += panel * block.panel_step;
  d.ahead_quad_bytes =
      int(ceil_div(format.unit_bytes + (format.header_bytes >> format.header_shift), 2 * kUnitQuads));
  d.ahead_step = block.quads * d.ahead_quad_bytes;
  if (panel + 1 < block.panels) d.rows_done = nullptr;
  amx_int8(d);
}

}  // namespace

void amx_exact_groups(const Dot& whole) {
  alignas(kLine) uint8_t planes[2 * kPlaneBytes];
  for_each_block(whole, kPlaneBytes / kInt8QuadBytes, [&](const Dot& block) IG_LAMBDA {
    for (int panel = 0; panel < block.panels; ++panel) {
      specialize_format<kFirstGroupedId, kFirstLevelsId>(
          block.format->id, [&](auto id) { expand_panel<id.value>(block, panel, planes); });
      multiply_panel(block, panel, planes);
    }
  });
}

}  // namespace intelgemm
