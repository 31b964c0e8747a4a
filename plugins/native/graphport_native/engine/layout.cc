#include "layout.h"

#include "team.h"

namespace {

// Smaller maps stay in the L2 cache anyway.
constexpr size_t kWorthStreaming = size_t{400} << 10;
constexpr size_t kMostMemory = size_t{16} << 30;
// Vectors read up to this far past a map's last pixel.
constexpr size_t kSlack = 2 * kCacheLine;

struct Size {
  int height, width;

  bool operator==(const Size& other) const {
    return height == other.height && width == other.width;
  }
};

int windows_in(int length, const Window& window, bool ceil_mode) {
  int room = length + window.before + window.after - window.span();
  if (room < 0) return 0;
  int count = (room + (ceil_mode ? window.stride - 1 : 0)) / window.stride + 1;
  return ceil_mode && window.start(count - 1) >= length ? count - 1 : count;
}

Size output_size(const Layer& layer, Size source) {
  switch (layer.kind) {
    case Kind::kMean:
      return {1, 1};
    case Kind::kUpsample:
      return {source.height * layer.rows.stride, source.width * layer.columns.stride};
    case Kind::kInput:
    case Kind::kCopy:
    case Kind::kAttention:
      return source;
    default:
      return {windows_in(source.height, layer.rows, layer.ceil_mode),
              windows_in(source.width, layer.columns, layer.ceil_mode)};
  }
}

bool reads_padding(const Layer& layer) {
  return layer.kind == Kind::kConvolution || layer.kind == Kind::kDepthwise;
}

template <typename Visit>
void for_each_map(const Level& level, Visit visit) {
  const View* maps[] = {&level.gate,    &level.scores,    &level.boxes,
                        &level.factors, &level.keypoints, &level.keypoint_scores};
  for (const View* map : maps) {
    if (map->exists()) visit(*map);
  }
}

}  // namespace

Status Layout::arrange(const Table& table, const Kernels& kernels, int members, int height,
                       int width) {
  if (least(height, width) < 1 || most(height, width) > kLongestSide) return kBadSize;
  if (height == height_ && width == width_) return kOk;
  height_ = width_ = 0;
  size_t layers = table.layers.size();
  if (!maps_.allocate(2 * layers) || !planes_.reserve(2 * layers * members) ||
      !streamed_.reserve(layers)) {
    return kNoMemory;
  }
  find_readers(table);
  if (Status status = measure(table, height, width)) return status;
  choose_streams(table);
  if (Status status = place(table, kernels, members)) return status;
  height_ = height;
  width_ = width;
  return kOk;
}

void Layout::find_readers(const Table& table) {
  auto note = [&](const View& view, int reader) {
    Map& map = maps_[view.plane()];
    map.reads += 1;
    map.last_reader = most(map.last_reader, reader);
  };
  int count = table.layers.size();
  for (int index = 0; index < count; ++index) {
    const Layer& layer = table.layers[index];
    for (int n = 0; n < layer.source_count; ++n) {
      note(layer.sources[n], index);
      int& margin = maps_[layer.sources[n].plane()].margin;
      if (reads_padding(layer))
        margin = most(margin, most(layer.columns.before, layer.columns.after));
    }
    if (layer.residual.exists()) note(layer.residual, index);
  }
  for (const View& output : table.outputs) note(output, count);
  for (const Level& level : table.levels)
    for_each_map(level, [&](const View& map) { note(map, count); });
  if (table.head.task == Task::kClassification) note(table.head.logits, count);
}

// Maps that meet in a layer must have one size. At some sizes of input they do not.
Status Layout::measure(const Table& table, int height, int width) {
  auto size_of = [&](const View& view) { return Size{plane(view).height, plane(view).width}; };
  for (int index = 0; index < table.layers.size(); ++index) {
    const Layer& layer = table.layers[index];
    Size source = layer.source_count ? size_of(layer.sources[0]) : Size{height, width};
    for (int n = 1; n < layer.source_count; ++n) {
      bool is_gate = layer.kind == Kind::kCopy && size_of(layer.sources[n]) == Size{1, 1};
      if (!is_gate && !(size_of(layer.sources[n]) == source)) return kBadSize;
    }
    Size size = output_size(layer, source);
    if (layer.kind == Kind::kUpsample && layer.residual.exists()) {
      // A map of an odd size was halved, and this one is brought back to it.
      size.height -= layer.rows.stride == 2 && size.height == size_of(layer.residual).height + 1;
      size.width -= layer.columns.stride == 2 && size.width == size_of(layer.residual).width + 1;
    }
    if (least(size.height, size.width) < 1 || most(size.height, size.width) > kLongestSide)
      return kBadSize;
    if (layer.residual.exists() && !(size_of(layer.residual) == size)) return kBadSize;
    for (int bytes = 0; bytes < 2; ++bytes) {
      ptrdiff_t pixel = (bytes ? layer.has_bytes : layer.has_floats) ? layer.pixel_bytes(bytes) : 0;
      ptrdiff_t pitch = round_up<ptrdiff_t>(
          pixel * (size.width + 2 * maps_[2 * index + bytes].margin), kCacheLine);
      planes_[2 * index + bytes] = {nullptr,     nullptr, size.height, size.width,
                                    size.height, pixel,   pitch,       0};
    }
  }
  bool fit = true;
  for (const Level& level : table.levels) {
    for_each_map(level, [&](const View& map) { fit = fit && size_of(map) == size_of(level.gate); });
  }
  for (int index = 0; index < table.layers.size(); ++index) {
    int level = table.layers[index].level;
    fit = fit && (level < 0 || size_of({index, 0, 0, 0}) == size_of(table.levels[level].gate));
  }
  return fit ? kOk : kBadSize;
}

void Layout::choose_streams(const Table& table) {
  streamed_[table.layers.size() - 1] = false;
  for (int index = 0; index + 1 < table.layers.size(); ++index) {
    const Layer &layer = table.layers[index], &next = table.layers[index + 1];
    int own = 2 * index + layer.has_bytes;
    bool in_order = reads_padding(next) || next.is_pool();
    streamed_[index] = in_order && layer.has_bytes != layer.has_floats && maps_[own].reads == 1 &&
                       next.sources[0].plane() == own && layer.level < 0 && next.level < 0 &&
                       layer.kind != Kind::kAttention && bytes_of(own) > kWorthStreaming;
    if (!streamed_[index]) continue;
    Plane& ring = planes_[own];
    ring.kept_rows = least(next.rows.span(), ring.height);
    ring.reciprocal = (int64_t{1} << 32) / ring.kept_rows + 1;
  }
}

// Maps take turns in slots. The slot that was freed last is the likeliest to be in the cache.
// They are lined up at the row where the team's second half starts, so that a place in memory stays
// with one core. Between cores that share no cache, moving it would cost all that a thread gains.
bool Layout::assign_slots(const Table& table, int members, size_t& size) {
  auto first_half = [&](int own) -> size_t {
    return Team::share(members / 2, members, planes_[own].height) * planes_[own].pitch;
  };
  Array<size_t> before, after;
  Array<int> free_slots, held;
  int count = maps_.size(), slots = 0, free_count = 0, held_count = 0;
  if (!before.allocate(count) || !after.allocate(count) || !free_slots.allocate(count) ||
      !held.allocate(count))
    return false;
  for (int index = 0; index < table.layers.size(); ++index) {
    if (streamed_[index]) continue;  // and what it reads stays until its stream ends
    for (int own = 2 * index; own < 2 * index + 2; ++own) {
      if (!bytes_of(own)) continue;
      int slot = maps_[own].slot = free_count ? free_slots[--free_count] : slots++;
      before[slot] = most(before[slot], first_half(own));
      after[slot] = most(after[slot], bytes_of(own) - first_half(own) + kSlack);
      held[held_count++] = own;
    }
    for (int n = held_count - 1; n >= 0; --n) {
      if (maps_[held[n]].last_reader > index) continue;
      free_slots[free_count++] = maps_[held[n]].slot;
      held[n] = held[--held_count];
    }
  }
  for (int slot = 0; slot < slots; ++slot) {
    before[slot] += size;
    size = before[slot] + after[slot];
  }
  for (int own = 0; own < count; ++own) {
    if (!streamed_[own / 2]) maps_[own].offset = before[maps_[own].slot] - first_half(own);
  }
  return true;
}

Status Layout::place(const Table& table, const Kernels& kernels, int members) {
  size_t size = 0, rings = kApart;
  if (!assign_slots(table, members, size)) return kNoMemory;
  scratch_size_ = 0;
  for (int own = 0; own < maps_.size(); ++own) {
    const Layer& layer = table.layers[own / 2];
    const Plane& each = planes_[own];
    maps_[own].padding_offset = size;
    size += each.pitch + kSlack;
    if (streamed_[own / 2]) {
      maps_[own].offset = rings;
      rings += bytes_of(own) + kSlack;
    }
    if (layer.is_pool()) {  // a row of vectors
      scratch_size_ = most(scratch_size_, size_t{kMostLanes} * plane(layer.sources[0]).width);
    }
    if (layer.kind == Kind::kAttention) {
      size_t cells = size_t{1} * each.height * each.width;
      scratch_size_ =
          most(scratch_size_, attention_scratch(cells, layer.sources[0].channels, layer.channels));
    }
  }
  size_t first_rings = size;  // each member has its own, one after another
  size += members * rings;
  scratch_size_ += kApart / sizeof(float);
  if (size + 4 * scratch_size_ * members > kMostMemory || !memory_.reserve(size) ||
      !scratch_.reserve(scratch_size_ * members)) {
    return kNoMemory;
  }
  for (int own = 0; own < maps_.size(); ++own) {
    const Layer& layer = table.layers[own / 2];
    const Map& map = maps_[own];
    Plane& first = planes_[own];
    uint8_t* padding = &memory_[map.padding_offset];
    if (own % 2 && layer.has_bytes) {
      for (int n = 0; n < layer.channels; ++n)
        padding[n] = static_cast<uint8_t>(layer.zero[n]) ^ kernels.flip;
      for (ptrdiff_t done = first.pixel; done < first.pitch; done *= 2) {
        memcpy(padding + done, padding, least(done, first.pitch - done));
      }
    } else {
      memset(padding, 0, first.pitch);
    }
    first.padding = padding + map.margin * first.pixel;
    first.data =
        &memory_[map.offset + (streamed_[own / 2] ? first_rings : 0)] + map.margin * first.pixel;
    for (int member = 1; member < members; ++member) {
      Plane& other = planes_[member * maps_.size() + own] = first;
      if (streamed_[own / 2]) other.data += member * rings;
    }
  }
  return kOk;
}

void Layout::pad_rows(const Plane* planes, int layer, int top, int bottom) const {
  for (int own = 2 * layer; own < 2 * layer + 2; ++own) {
    const Plane& each = planes[own];
    ptrdiff_t size = maps_[own].margin * each.pixel;
    for (int y = top; size && y < bottom; ++y) {
      memcpy(each.row(y) - size, each.padding, size);
      memcpy(each.row(y) + each.width * each.pixel, each.padding, size);
    }
  }
}
