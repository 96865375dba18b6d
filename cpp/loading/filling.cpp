#include "loading/filling.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <new>

#include "formats/multipliers.h"
#include "formats/search.h"
#include "ops/encoding.h"
#include "runtime/float_mode.h"
#include "schedule/nodes.h"

namespace intelgemm {
namespace {

// Some panels of one slab, which one thread does.
struct Run {
  Filling* filling;
  const Slab* slab;
  int first_panel;
  int end_panel;

  void advise(int advice) const {
    const int64_t first = slab->first_channel(first_panel);
    const int64_t end = std::min<int64_t>(slab->first_channel(end_panel), slab->oc);
    filling->stored->advise(filling->first_channel + first, filling->first_channel + end, advice);
  }
};

bool are_finite(const float* values, int count) {
  return std::all_of(values, values + count, [](float value) { return std::isfinite(value); });
}

// Whether it keeps int8 whose stored rows lie end to end.
bool needs_no_decoding(const Filling& filling) {
  const StoredMatrix& stored = *filling.stored;
  const bool has_plain_rows = stored.layout <= Layout::planes && stored.values->row_bytes() == stored.ic;
  const bool is_in_order = stored.row_step == 1 && !stored.head_size && !stored.order;
  return filling.keeps_integers && filling.matrix->format().id == kInt8Id && has_plain_rows && is_in_order;
}

// One thread's memory for a panel, and the steps from the file to the slab.
class PanelFiller {
 public:
  explicit PanelFiller(const Kernels& kernels) : kernels_(kernels), reader_(kernels) {}

  void fill(const Run& run) {
    try {
      make_room(*run.filling);
      for (int panel = run.first_panel; panel < run.end_panel; ++panel)
        fill_panel(*run.filling, *run.slab, panel);
    } catch (const ReadError& error) {
      note(*run.filling, {.error = error});
    } catch (const std::bad_alloc&) {
      note(*run.filling, {.error = {.cause = ENOMEM, .tensor = run.filling->stored->values.get()}});
    }
  }

 private:
  static void note(Filling& filling, const Outcome& found) {
    const std::lock_guard lock(filling.mutex);
    Outcome& outcome = filling.outcome;
    if (found.error.cause) outcome.error = found.error;
    if (found.bad_row >= 0 && (outcome.bad_row < 0 || found.bad_row < outcome.bad_row))
      outcome.bad_row = found.bad_row;
    outcome.is_far_apart |= found.is_far_apart;
  }

  void make_room(const Filling& filling) {
    const auto padded = size_t(round_up(filling.matrix->ic(), kLine));
    if (padded <= padded_ic_) return;
    floats_.resize(kPanelWidth * padded);
    integers_.resize(kPanelWidth * padded);
    group_scales_.resize(padded);
    group_offsets_.resize(padded);
    multipliers_.resize(padded);  // no format has fewer than a panel's width of inputs in a group
    offset_multipliers_.resize(padded);
    padded_ic_ = padded;
  }

  void fill_panel(Filling& filling, const Slab& slab, int panel) {
    const int ic = filling.matrix->ic();
    const int64_t first = slab.first_channel(panel);
    const int rows = slab.channels(panel);
    reader_.fetch(*filling.stored, filling.first_channel + first, filling.first_channel + first + rows);

    if (needs_no_decoding(filling)) return copy_panel(filling, slab, panel);

    const Plain plain{.weights = integers_.data(),
                      .multipliers = multipliers_.data(),
                      .offsets = offset_multipliers_.data()};
    float scales[kPanelWidth];
    for (int row = 0; row < rows; ++row) {
      const Plain to = slab.format->rows_from(plain, row, ic);
      if (slab.format->group_size) {
        scales[row] = to_groups(filling, first + row, to);
      } else if (filling.keeps_integers) {
        reader_.groups(filling.first_channel + first + row, to.weights, &scales[row], nullptr);
      } else if (filling.rounder) {
        float* const floats = floats_.data() + size_t(row) * padded_ic_;
        read_floats(filling, first + row, floats);
        kernels_.rotate(floats, ic);
      } else {
        scales[row] = to_int8(filling, first + row, slab.is_rotated, to.weights);
      }
    }
    if (filling.rounder)
      filling.rounder->round_panel(floats_.data(), int64_t(padded_ic_), rows, plain.weights, scales);

    pack(filling, slab, panel, plain, scales);
  }

  void copy_panel(Filling& filling, const Slab& slab, int panel) {
    const int64_t first = filling.first_channel + slab.first_channel(panel);
    float scales[kPanelWidth];
    for (int row = 0; row < slab.channels(panel); ++row) scales[row] = reader_.scale(first + row);
    const Plain stored{.weights = reinterpret_cast<int8_t*>(const_cast<uint8_t*>(reader_.stored(first))),
                       .has_codes = filling.stored->layout != Layout::rows};
    pack(filling, slab, panel, stored, scales);
  }

  static void pack(Filling& filling, const Slab& slab, int panel, const Plain& rows, const float* scales) {
    for (int row = 0; row < slab.channels(panel); ++row) {
      if (!std::isfinite(scales[row]))
        return note(filling, {.error = {}, .bad_row = slab.first_channel(panel) + row});
    }
    filling.matrix->pack_panel(slab, panel, rows, scales);
  }

  void read_floats(const Filling& filling, int64_t channel, float* floats) {
    const int ic = filling.matrix->ic();
    reader_.floats(filling.first_channel + channel, floats);
    if (filling.column_factors) {
      for (int i = 0; i < ic; ++i) floats[i] *= filling.column_factors[i];
    }
    if (filling.row_divisors) {
      const float divisor = filling.row_divisors[channel];
      for (int i = 0; i < ic; ++i) floats[i] /= divisor;
    }
  }

  // This and `to_groups` return the channel's scale, or NaN.
  float to_int8(const Filling& filling, int64_t channel, bool rotates, int8_t* to) {
    const StoredMatrix& stored = *filling.stored;
    const bool is_dtype = stored.layout == Layout::rows && stored.values->type() < StoredType::float64;
    const void* values = floats_.data();
    Dtype dtype = Dtype::float32;
    if (is_dtype && !filling.column_factors && !filling.row_divisors) {
      values = reader_.stored(filling.first_channel + channel);
      dtype = Dtype(stored.values->type());
    } else {
      read_floats(filling, channel, floats_.data());
    }
    float scale;
    float* const rotated = rotates ? floats_.data() : nullptr;
    quantize_rows(kernels_, values, dtype, /*count=*/1, filling.matrix->ic(), to, &scale, rotated);
    return scale;
  }

  float to_groups(Filling& filling, int64_t channel, const Plain& to) {
    const Format& format = filling.matrix->format();
    const int ic = filling.matrix->ic();
    const int size = filling.keeps_integers ? filling.stored->width : filling.group_size;
    const int count = int(ceil_div(ic, size));
    float* const scales = group_scales_.data();
    float* const offsets = format.has_offsets ? group_offsets_.data() : nullptr;
    if (filling.keeps_integers) {
      reader_.groups(filling.first_channel + channel, to.weights, scales, offsets);
    } else {
      read_floats(filling, channel, floats_.data());
      for (int at = 0; at < ic; at += size) {
        scales[at / size] = quantize_group(floats_.data() + at, std::min(size, ic - at),
                                           kTraits[format.id].bits, to.weights + at);
      }
    }
    if (!are_finite(scales, count) || (offsets && !are_finite(offsets, count))) return NAN;

    const GroupedRow row{
        .integers = to.weights, .scales = scales, .offsets = offsets, .ic = ic, .group_size = size};
    const ChannelScale scale = to_multipliers(format, row, to);
    if (scale.is_far_apart) note(filling, {.error = {}, .is_far_apart = true});
    return scale.value;
  }

  const Kernels& kernels_;
  RowReader reader_;
  size_t padded_ic_ = 0;
  std::vector<float> floats_, group_scales_, group_offsets_;
  std::vector<int8_t> integers_;
  std::vector<int16_t> multipliers_, offset_multipliers_;
};

// All the runs of some matrices, node by node.
class FillTask final : public Task {
 public:
  FillTask(const Kernels& kernels, const std::vector<int>& node_ends, const std::vector<Filling*>& fillings)
      : node_ends_(node_ends), fillers_(size_t(node_ends.back()), PanelFiller(kernels)) {
    constexpr int64_t kFewestWeightsInShare = 64 << 10;
    int64_t weights = 0;
    for (const Filling* filling : fillings) weights += int64_t(filling->matrix->oc()) * filling->matrix->ic();
    shares_ = int(std::clamp<int64_t>(weights / kFewestWeightsInShare, 1, node_ends.back()));

    // Large enough for a disk, unless that leaves too few for a share's chunks.
    const int64_t run_weights = std::min<int64_t>(512 << 10, weights / shares_ / kChunks);
    for (int node = 0; node < int(node_ends.size()); ++node) {
      node_starts_.push_back(int64_t(runs_.size()));
      for (Filling* filling : fillings) add_runs(*filling, node, run_weights);
    }
    node_starts_.push_back(int64_t(runs_.size()));
  }

  Stage stage() const { return {.task = this, .shares = shares_, .chunks = shares_ > 1 ? kChunks : 1}; }

  void run(int seat, Claim& claim) const override {
    const DefaultFloatMode mode;
    const auto [share_first, share_end] =
        cost_range(claim.share(), shares_, node_ends_, [&](int node) { return node_starts_[size_t(node)]; });
    do {
      const ChunkRange chunk = chunk_range(share_first, share_end, claim);
      for (int64_t index = chunk.first; index < chunk.end; ++index) {
        // The disk reads the next run while this one is packed.
        if (index + 1 < share_end) runs_[size_t(index + 1)].advise(POSIX_FADV_WILLNEED);
        fillers_[size_t(seat)].fill(runs_[size_t(index)]);
      }
    } while (claim.next());
  }

  const char* name() const override { return "fill"; }

 private:
  static constexpr int kChunks = 8;

  void add_runs(Filling& filling, int node, int64_t run_weights) {
    const int panels = int(std::max<int64_t>(run_weights / filling.matrix->ic() / kPanelWidth, 1));
    for (const Slab& slab : filling.matrix->slabs()) {
      for (int first = 0; slab.node == node && first < slab.panels; first += panels) {
        const int end = std::min(first + panels, slab.panels);
        runs_.push_back({.filling = &filling, .slab = &slab, .first_panel = first, .end_panel = end});
      }
    }
  }

  const std::vector<int>& node_ends_;
  std::vector<Run> runs_;
  std::vector<int64_t> node_starts_;
  int shares_;
  mutable std::vector<PanelFiller> fillers_;  // by seat
};

void free_what_was_read(const Filling& filling) {
  const StoredMatrix& stored = *filling.stored;
  for (const auto& tensor : {stored.values, stored.scales, stored.zero_points, stored.offsets}) {
    if (tensor) tensor->forget();
  }
  if (filling.leaves_page_cache)
    stored.advise(filling.first_channel, filling.first_channel + filling.matrix->oc(), POSIX_FADV_DONTNEED);
}

}  // namespace

void fill(Executor& executor, const Kernels& kernels, const std::vector<Filling*>& fillings) {
  std::vector<std::vector<const Allocation*>> by_node(executor.homes().size());
  for (const Filling* filling : fillings) {
    const Matrix& matrix = *filling->matrix;
    for (size_t slab = 0; slab < matrix.slabs().size(); ++slab)
      by_node[size_t(matrix.slabs()[slab].node)].push_back(&matrix.memory()[slab]);
  }
  touch_at_home(by_node, executor.homes());

  const FillTask task(kernels, executor.config().node_ends, fillings);
  Dispatch dispatch(executor);
  dispatch.program().append(task.stage());
  auto tidy = [&fillings](int /*seat*/, int index) { free_what_was_read(*fillings[size_t(index)]); };
  append_loop(dispatch.program(), "tidy", int(fillings.size()), task.stage().shares, tidy);
  dispatch.run();
}

void fill_here(const Kernels& kernels, Filling& filling, int64_t first, int64_t end) {
  const DefaultFloatMode mode;
  PanelFiller filler(kernels);
  for (const Slab& slab : filling.matrix->slabs()) {
    filler.fill({.filling = &filling,
                 .slab = &slab,
                 .first_panel = std::max(int(first / kPanelWidth) - slab.first_panel, 0),
                 .end_panel = std::min(int(ceil_div(end, kPanelWidth)) - slab.first_panel, slab.panels)});
  }
}

}  // namespace intelgemm
