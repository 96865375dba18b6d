// The two places from which the multiply of exact groups reads a unit: the packed panel, or an expanded
// block.
#pragma once

#include "formats/groups.h"
#include "kernels/codes.h"
#include "kernels/exact_groups/encode.h"
#include "kernels/vectors.h"

namespace intelgemm {
namespace {

// All that the multiply needs to know of a format. Formats of the same shape share its code.
//
// Without VNNI, products are added as int16 for as long as they fit, which is a *run* of quads. With VNNI, a
// group's sum is *narrow* if it fits an int16.
template <int Groups, int Run, bool Spills, bool IsNarrow, bool HasStart>
struct Shape {
  static constexpr int kGroups = Groups, kRun = Run;
  static constexpr int kQuads = kUnitQuads / Groups;  // in a group
  static constexpr bool kSpills = Spills, kIsNarrow = IsNarrow, kHasStart = HasStart;
  static constexpr bool kHasBase = true;
};

template <class M>
constexpr int run_of(FormatId id) {
  if (M::kHasVnni || spills_for<M>(id)) return 1;
  return smaller(64 / kTraits[id].centre, kUnitQuads / groups_in_unit(id));
}

template <class M, FormatId Id>
using ShapeOf = Shape<groups_in_unit(Id), run_of<M>(Id), spills_for<M>(Id),
                      (M::kHasVnni && kTraits[Id].centre <= 8), narrows_for<M>(Id)>;

// One group's factors, for a vector of channels.
template <class V>
struct Factors {
  // Without VNNI, in both halves of a word. With VNNI it fills the word, or for a narrow sum the lower half.
  typename V::Words multiplier;
  typename V::Words with_base;  // the multiplier, and above it the base
};

// Finds the units of a panel. A Dot starts at a header.
class UnitPlaces {
 public:
  explicit UnitPlaces(const Format& format)
      : shift_(format.header_shift), header_bytes_(format.header_bytes), unit_bytes_(format.unit_bytes) {}

  int64_t header(int unit) const { return (unit >> shift_) * (header_bytes_ + (unit_bytes_ << shift_)); }
  int64_t codes(int unit) const { return unit * unit_bytes_ + ((unit >> shift_) + 1) * header_bytes_; }

 private:
  const int shift_;
  const int64_t header_bytes_, unit_bytes_;
};

// A `part` is one vector of the panel's channels.
template <class M, FormatId Id>
struct PackedUnit {
  using V = typename M::V;
  using Words = typename V::Words;
  using S = ShapeOf<M, Id>;
  static constexpr int kParts = kLine / V::kBytes;
  static constexpr int kFetchedLines = kTraits[Id].bits + S::kGroups;  // with its headers

  const uint8_t *header, *stored;
  int index;        // within its panel
  int shared_mask;  // of the bits of `index` in which units with the same header differ
  int header_bytes;
  bool has_offsets;

  IG_INLINE void advance() {
    stored += kTraits[Id].bits * kLine;
    ++index;
    if ((index & shared_mask) != 0) return;
    header = stored;
    stored += header_bytes;
  }

  IG_INLINE Words codes(unsigned quad, int part) const {
    return codes_of<V, Id>(stored + part * V::kBytes, quad);
  }

  IG_INLINE Factors<V> factors(int group, int part) const {
    Factors<V> found;
    if (!kTraits[Id].has_table && has_offsets) {
      found.with_base = load<Words>(header + group * 2 * kMultipliersBytes + part * V::kBytes);
      found.multiplier = V::lower_twice(found.with_base);
    } else {
      const auto to_base = typename V::Shorts(Words{} + (uint32_t(-kTraits[Id].centre) << 16 | 1));
      found.multiplier = V::in_both_halves(header + group * kMultipliersBytes + part * V::kBytes / 2);
      found.with_base = Words(typename V::Shorts(found.multiplier) * to_base);
    }
    if constexpr (S::kIsNarrow) {
      found.multiplier = found.with_base & 0xFFFF;
    } else if constexpr (M::kHasVnni) {
      found.multiplier = Words(typename V::Ints(found.multiplier) >> 16);
    }
    return found;
  }
};

// A packed unit of 4 bits without offsets, as one that needs no multiply for its base. A code c becomes
// 15 - c. Less kNarrowingCode that is 8 - c, or minus its integer, so the multiplier changes its sign too.
template <class Packed>
struct MirroredUnit {
  using V = typename Packed::V;
  struct S : Packed::S {
    static constexpr bool kHasBase = false;
  };
  static_assert(S::kHasStart && kNarrowingCode == 15 - 8);

  Packed packed;

  IG_INLINE typename V::Words codes(unsigned quad, int part) const {
    return packed.codes(quad, part) ^ 0x0F0F0F0Fu;
  }
  IG_INLINE Factors<V> factors(int group, int part) const {
    Factors<V> found{};
    found.multiplier = -packed.factors(group, part).multiplier & 0xFFFF;
    return found;
  }
};

// One unit of one panel, unpacked.
template <class V, class Shape>
struct Expanded {
  using Words = typename V::Words;
  static constexpr int kParts = kLine / V::kBytes;

  Words codes[kUnitQuads][kParts];
  Factors<V> factors[Shape::kGroups][kParts];

  template <class Packed>
  IG_INLINE void fill(const Packed packed) {
#pragma GCC unroll 1
    for (int part = 0; part < kParts; ++part) {
      Words unpacked[kUnitQuads];
      unroll<kUnitQuads>([&](int quad) IG_LAMBDA { unpacked[quad] = packed.codes(unsigned(quad), part); });
      unroll<kUnitQuads>([&](int quad) IG_LAMBDA { codes[quad][part] = unpacked[quad]; });
      unroll<Shape::kGroups>([&](int group)
                                 IG_LAMBDA { factors[group][part] = packed.factors(group, part); });
    }
  }
};

// The same unit of some neighbouring panels, in a block that has room for a segment of each.
template <class V, class Shape, int Panels>
struct ExpandedUnit {
  using S = Shape;
  static constexpr int kFetchedLines = 0;
  static constexpr int kPanelParts = Expanded<V, Shape>::kParts;
  static constexpr int kParts = Panels * kPanelParts;

  const Expanded<V, Shape>* first;

  IG_INLINE void advance() { ++first; }
  IG_INLINE typename V::Words codes(unsigned quad, int part) const {
    return first[part / kPanelParts * kSegmentUnits].codes[quad][part % kPanelParts];
  }
  // GCC would make a copy in halves of vectors, on the stack, and loading it again stalls.
  IG_INLINE const Factors<V>& factors(int group, int part) const {
    return first[part / kPanelParts * kSegmentUnits].factors[group][part % kPanelParts];
  }
};

}  // namespace
}  // namespace intelgemm
