#include "formats/levels.h"

#include "formats/int8.h"

namespace intelgemm {
namespace {

constexpr Format layout_of(int id) {
  return {.id = FormatId(id),
          .arithmetic = Arithmetic::levels,
          .cut_quads = kInt8CutQuads,
          .read_quads = kInt8CutQuads,
          .sum_words = 1,
          .unit_shift = __builtin_ctz(kUnitQuads),
          .unit_bytes = kTraits[id].bits * kLine,
          .header_shift = 0,
          .header_bytes = 0,
          .group_size = 0,
          .has_offsets = false,
          .pack = pack_units,
          .unpack = unpack_units};
}

constexpr Format kFormats[] = {layout_of(kFirstLevelsId), layout_of(kFirstLevelsId + 1),
                               layout_of(kFirstLevelsId + 2)};

}  // namespace

const Format& levels_format(FormatId id) { return kFormats[id - kFirstLevelsId]; }

}  // namespace intelgemm
