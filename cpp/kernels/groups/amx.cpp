// The multiply of weights with groups on AMX's tiles.
#include "kernels/amx.h"

#include "kernels/groups/dot.h"
#include "kernels/multiplies.h"

namespace intelgemm {
namespace {

// A group fills half a tile of weights, or a quarter. The rest stays zero, and cancels whatever follows the
// group's activations. The tiles take all the rows first, so that no vector instruction waits for one.
template <FormatId Id, bool Offsets>
class TileUnit {
 public:
  static constexpr int kMaxPanels = 2;

  template <int Panels>
  void multiply(const UnitWork& work) {
    unroll<groups_in_unit(Id)>([&](auto group) IG_LAMBDA {
      Factors<Zmm, Offsets> factors[Panels];
      unroll<Panels>([&](auto panel) IG_LAMBDA {
        factors[panel].read(work.header + panel * work.panel_step, group);
        unroll<kQuads>([&](int quad) IG_LAMBDA {
          codes_[panel][quad] =
              codes_of<Zmm, Id>(work.codes + panel * work.panel_step, group * kQuads + quad);
        });
        load_tile<kWeightTile + panel.value>(codes_[panel], kLine);
      });
      for (int first = 0; first < work.rows; first += 2 * kAmxRows) {
        unroll<2>([&](auto half) IG_LAMBDA {
          const int row = first + half * kAmxRows;
          if (row >= work.rows) return;
          load_tile<kXTile + half.value>(work.row(row).q + group * kQuads * kQuadInputs, work.x_stride);
          unroll<Panels>([&](auto panel) IG_LAMBDA {
            constexpr int kSums = 2 * half.value + panel.value;
            zero_tile<kSums>();
            multiply_tiles<kSums, kXTile + half.value, kWeightTile + panel.value>();
            store_tile<kSums>(sums_ + row * Panels + panel, Panels * kLine);
          });
        });
      }
      for (int row = 0; row < work.rows; ++row) {
        const EncodedUnit& x = work.row(row);
        unroll<Panels>([&](auto panel) IG_LAMBDA {
          const int at = row * Panels + panel;
          factors[panel].add(sums_[at] + uint32_t(x.start[group]), x.start_as_float[group],
                             work.running + at * kPanelWidth);
        });
      }
    });
  }

 private:
  static constexpr int kQuads = kUnitQuads / groups_in_unit(Id);
  Zmm::Words codes_[kMaxPanels][kTileQuads] = {};
  Zmm::Words sums_[kRunningLines];
};

}  // namespace

void amx_groups(const Dot& d) { dot_groups<Amx, TileUnit>(d); }

}  // namespace intelgemm
