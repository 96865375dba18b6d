#include "runtime/upcoming.h"

#include "runtime/board.h"

namespace intelgemm {

inline void Upcoming::Slot::put_span(int index, const Span& span) {
  put(kSpans + 2 * index, span.address);
  put(kSpans + 2 * index + 1, uint64_t(span.lines) << 32 | span.first_share << 16 | span.end_share);
}

inline Span Upcoming::Slot::get_span(int index) const {
  const uint64_t extent = get(kSpans + 2 * index + 1);
  return {.address = get(kSpans + 2 * index),
          .lines = uint32_t(extent >> 32),
          .first_share = uint16_t(extent >> 16),
          .end_share = uint16_t(extent)};
}

void Upcoming::Slot::write(uint64_t number, const Lookahead& weights) {
  put(kNumber, 0);
  for (int index = 0; index < weights.count; ++index) put_span(index, weights.spans[index]);
  put(kSizes, uint64_t(weights.unknown) << 32 | uint64_t(weights.shares << 16 | weights.count));
  put(kLayout, uint64_t(weights.grain) << 16 | uint64_t(weights.stripes << 8 | weights.streams));
  put(kNumber, number);
}

bool Upcoming::Slot::read(uint64_t number, int seat, int seats, Lookahead& weights, Span* spans) const {
  if (get(kNumber) != number) return false;
  const uint64_t sizes = get(kSizes);
  const uint64_t layout = get(kLayout);
  weights = {.shares = int(sizes >> 16 & 0xFFFF),
             .count = 0,
             .stripes = int(layout >> 8 & 0xFF),
             .streams = int(layout & 0xFF),
             .grain = int(layout >> 16),
             .spans = spans,
             .unknown = int(sizes >> 32)};
  const int count = owns_a_share(seat, seats, weights.shares) ? int(sizes & 0xFFFF) : 0;
  const int share = first_share_from(seat, seats, weights.shares);

  // The nodes have about equally many spans, so the search for the share's first one starts near it.
  int first = count * seat / seats;
  while (first > 0 && get_span(first - 1).end_share > share) --first;
  while (first < count && get_span(first).end_share <= share) ++first;

  for (int index = first; index < count; ++index) {
    const Span span = get_span(index);
    if (!span.is_of(share)) break;
    spans[weights.count] = span;
    ++weights.count;
  }
  return get(kNumber) == number;
}

}  // namespace intelgemm
