// A row's *list* holds the few quads that the dense multiply leaves out, and which are multiplied one by one.
//
// An *outlier* is a value that does not fit a byte. With `int8+`, each value is low + 256 * high, where both
// are signed bytes. The low ones are the dense row, and each quad whose high ones are not all zero is listed.
// int8/spill.h lists quads of another kind too.
//
// A list follows its row. For a row of L lines, it is the number of entries before each line (within L
// lines), and then the entries (within 2L lines for each kind).
#pragma once

#include "kernels/vectors.h"

namespace intelgemm {
namespace {

constexpr int kQuadsInLine = kLine / kQuadInputs;  // of activations
constexpr int kHighShift = 8;
constexpr int kListSize = 3;  // for one kind, in bytes for each activation

struct Listed {
  uint16_t quad;
  int16_t note;  // each format has its own use for it
  uint32_t values;
};

// The entries for the quads [first, end), which start on a line.
class ListPart {
 public:
  ListPart(const uint8_t* list, int lines, int first, int end) {
    const auto* const before = reinterpret_cast<const uint32_t*>(list);
    const auto* const entries = reinterpret_cast<const Listed*>(list + lines * kLine);
    begin_ = entries + before[first / kQuadsInLine];
    end_ = entries + before[(end + kQuadsInLine - 1) / kQuadsInLine];
  }
  static void prefetch_counts(const uint8_t* list, int first, int end) {
    prefetch<Hint::l2>(uintptr_t(list) + sizeof(uint32_t) * size_t(first / kQuadsInLine));
    prefetch<Hint::l2>(uintptr_t(list) + sizeof(uint32_t) * size_t((end + kQuadsInLine - 1) / kQuadsInLine));
  }
  void prefetch_entries() const {
    for (uintptr_t at = uintptr_t(begin_) / kLine * kLine; at < uintptr_t(end_); at += kLine)
      prefetch<Hint::l2>(at);
  }
  const Listed* begin() const { return begin_; }
  const Listed* end() const { return end_; }
  bool is_empty() const { return begin_ == end_; }

 private:
  const Listed *begin_, *end_;
};

// Appends the nonzero quads of `count` activations, which are whole lines. values_at(kind, activation) gives
// a vector of quads, and note_of(kind, quad) a note. It takes 64 quads at once, to spare mispredicted loops.
template <class V, int Kinds, class ValuesAt, class NoteOf>
IG_INLINE void extend_list(uint8_t* list, int lines, int first, int count, ValuesAt&& values_at,
                           NoteOf&& note_of) {
  constexpr int kLinesAtOnce = 64 / kQuadsInLine / Kinds;
  uint32_t* const before = reinterpret_cast<uint32_t*>(list) + first / kLine;
  Listed* const entries = reinterpret_cast<Listed*>(list + lines * kLine);
  if (first == 0) before[0] = 0;
  uint32_t listed = before[0];
  for (int start = 0; start < count / kLine; start += kLinesAtOnce) {
    uint32_t quads[64];
    uint64_t nonzero = 0;
    for (int line = 0; line < smaller(kLinesAtOnce, count / kLine - start); ++line) {
      unroll<Kinds * kLine / V::kBytes>([&](auto i) IG_LAMBDA {
        constexpr int kKind = i.value * V::kBytes / kLine, kOffset = i.value * V::kBytes % kLine;
        const typename V::Words values = values_at(Constant<kKind>{}, (start + line) * kLine + kOffset);
        const int index = line * Kinds * kQuadsInLine + i * V::kLanes;
        store(quads + index, values);
        nonzero |= uint64_t(V::nonzero_words(values)) << index;
      });
      before[start + line + 1] = listed + uint32_t(__builtin_popcountll(nonzero));
    }
    const int origin = (first / kLine + start) * kQuadsInLine;
    for (; nonzero != 0; nonzero &= nonzero - 1) {
      const unsigned index = unsigned(__builtin_ctzll(nonzero));
      const unsigned run = index / kQuadsInLine;  // each line has a run of quads for each kind
      const auto quad = uint16_t(origin + run / Kinds * kQuadsInLine + index % kQuadsInLine);
      const auto note = int16_t(note_of(int(run % Kinds), quads[index]));
      entries[listed++] = {.quad = quad, .note = note, .values = quads[index]};
    }
  }
}

// Appends the quads whose high bytes are not all zero.
template <class V, class NoteOf>
IG_INLINE void list_outliers(const Encode& e, uint8_t* list, NoteOf&& note_of) {
  auto high_at = [high = e.high](int, int at) IG_LAMBDA { return load<typename V::Words>(high + at); };
  extend_list<V, 1>(list, e.lines, e.first, e.count, high_at, note_of);
}

}  // namespace
}  // namespace intelgemm
