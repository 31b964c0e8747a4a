#include "table.h"

namespace {

constexpr uint32_t kMagic = 0x564e5047;  // "GPNV"
constexpr int kVersion = 1;
constexpr int kMostRecords = 1 << 14, kMostChannels = 1 << 16, kLongestWindow = 255;
// More products could overflow a sum of 32 bits.
constexpr int64_t kMostInt8Products = 30000, kMostProducts = 1 << 24;

struct Header {
  uint32_t magic;
  int32_t version;
  uint32_t sums[2];
  int32_t input_channels, layers, levels, outputs;
};

class Reader {
 public:
  Reader(const void* data, size_t size) : next_(static_cast<const char*>(data)), left_(size) {}

  // Null if the data end too soon.
  template <typename T>
  const T* take(size_t count = 1) {
    size_t size = round_up<size_t>(count * sizeof(T), 4);
    if (size > left_) return nullptr;
    next_ += size;
    left_ -= size;
    return reinterpret_cast<const T*>(next_ - size);
  }

  template <typename T>
  bool read(T& record) {
    const T* found = take<T>();
    if (found) record = *found;
    return found;
  }

  bool is_done() const { return !left_; }

 private:
  const char* next_;
  size_t left_;
};

template <typename T>
bool within(T value, T low, T high) {
  return low <= value && value <= high;
}

bool is_flag(int32_t value) { return within(value, 0, 1); }

// Fletcher's checksum, of the words that follow it.
bool is_whole(const Header& header, size_t size) {
  const auto* words = reinterpret_cast<const uint32_t*>(&header);
  uint32_t plain = 0, running = 0;
  for (size_t place = offsetof(Header, input_channels) / 4; place < size / 4; ++place) {
    plain += words[place];
    running += plain;
  }
  return plain == header.sums[0] && running == header.sums[1];
}

bool is_valid(const Window& window) {
  return within(window.size, 1, kLongestWindow) && within(window.stride, 1, kLongestWindow) &&
         within(window.dilation, 1, kLongestWindow) && within(window.before, 0, kLongestWindow) &&
         within(window.after, 0, kLongestWindow);
}

// Whether one of the first `count` layers has those channels.
bool is_valid(const View& view, const Table& table, int count) {
  if (!within(view.layer, 0, count - 1) || !is_flag(view.bytes)) return false;
  const Layer& layer = table.layers[view.layer];
  return (view.bytes ? layer.has_bytes : layer.has_floats) &&
         within(view.channels, 1, layer.channels) &&
         within(view.first, 0, layer.channels - view.channels);
}

bool has_floats(const View& view, const Table& table, int count, int64_t channels) {
  return is_valid(view, table, count) && !view.bytes && view.channels == channels;
}

bool is_valid(const LayerRecord& layer, const Table& table, int index) {
  return within(layer.kind, Kind::kInput, Kind::kAttention) &&
         within(layer.channels, 1, kMostChannels) && is_valid(layer.rows) &&
         is_valid(layer.columns) && is_flag(layer.ceil_mode) && is_flag(layer.counts_padding) &&
         within(layer.activation, Activation::kClip, Activation::kHardSwish) &&
         (layer.residual.layer == -1 || has_floats(layer.residual, table, index, layer.channels)) &&
         is_flag(layer.has_floats) && is_flag(layer.has_bytes) &&
         (layer.has_floats || layer.has_bytes) &&
         within(layer.level, -1, table.levels.size() - 1) &&
         within(layer.radius, 0, kLongestWindow - 1) && within(layer.source_count, 0, kMostRecords);
}

bool has_valid_sources(const Layer& layer, const Table& table, int index) {
  const View* sources = layer.sources;
  int count = layer.source_count;
  for (int n = 0; n < count; ++n) {
    if (!is_valid(sources[n], table, index) || sources[n].bytes != layer.is_int8()) return false;
  }
  // Each window of a pool must hold a part of the map.
  auto overlaps = [](const Window& each) {
    return each.dilation == 1 && most(each.before, each.after) < each.size;
  };
  if (layer.is_pool() && !(overlaps(layer.rows) && overlaps(layer.columns))) return false;
  auto fits = [&](int n) { return sources[n].channels == layer.channels; };
  switch (layer.kind) {
    case Kind::kInput:
      return count == 0 && layer.channels == table.input_channels;
    case Kind::kConvolution:
      return count > 0;
    case Kind::kCopy:
      return within(count, 1, 2) && fits(0) && fits(count - 1);
    case Kind::kAttention:
      return count == 3 && sources[0].channels == sources[1].channels && fits(2);
    default:
      return count == 1 && fits(0) && (!layer.ceil_mode || layer.kind != Kind::kDepthwise);
  }
}

Status read_channels(Reader& reader, int channels, Array<float>& values) {
  const float* stored = reader.take<float>(channels);
  if (!stored) return kDamaged;
  if (!values.allocate(round_up(channels, kMostLanes))) return kNoMemory;
  memcpy(values.begin(), stored, channels * sizeof(float));
  return kOk;
}

bool read_weights(Reader& reader, Layer& layer) {
  if (layer.kind != Kind::kConvolution && layer.kind != Kind::kDepthwise) return true;
  int64_t inputs = 0;
  for (int n = 0; n < layer.source_count; ++n) inputs += layer.sources[n].channels;
  int64_t products =
      (layer.kind == Kind::kDepthwise ? 1 : inputs) * layer.rows.size * layer.columns.size;
  if (layer.ceil_mode || products > (layer.is_int8() ? kMostInt8Products : kMostProducts))
    return false;
  layer.stored_weights = reader.take<char>(products * layer.channels * (layer.is_int8() ? 1 : 4));
  return layer.stored_weights;
}

Status read_layer(Reader& reader, Table& table, int index) {
  Layer& layer = table.layers[index];
  if (!reader.read<LayerRecord>(layer) || !is_valid(layer, table, index)) return kDamaged;
  layer.sources = reader.take<View>(layer.source_count);
  if (!layer.sources || !has_valid_sources(layer, table, index)) return kDamaged;
  Array<float>* arrays[] = {&layer.scale, &layer.bias, &layer.factor, &layer.zero};
  for (Array<float>* values : arrays) {
    if (Status status = read_channels(reader, layer.channels, *values)) return status;
  }
  for (float zero : layer.zero) {
    if (!within(zero, 0.f, 255.f)) return kDamaged;
  }
  return read_weights(reader, layer) ? kOk : kDamaged;
}

bool is_valid(const Resizing& rule, int channels) {
  if (rule.filter == Filter::kNone) return true;
  auto is_side = [](int length) { return within(length, 1, kLongestSide); };
  return channels == 3 && within(rule.filter, Filter::kOpenCvBilinear, Filter::kPillowBicubic) &&
         within(rule.fit, Fit::kEven, Fit::kStretch) &&
         within(rule.placement, Placement::kTopLeft, Placement::kCenterDown) &&
         is_side(rule.height) && is_side(rule.width) && is_side(rule.goal_height) &&
         is_side(rule.goal_width) && within(rule.multiple, 0, kLongestSide) &&
         within(rule.least_height, 1, rule.height) && within(rule.least_width, 1, rule.width);
}

bool is_valid(const Head& head, const Table& table) {
  // Callers make room by these, whatever the task is.
  if (!within(head.classes, 0, kMostChannels) || !within(head.keypoints, 0, kMostRecords) ||
      !is_flag(head.has_keypoint_scores) || !within(head.max_detections, 0, 1 << 20)) {
    return false;
  }
  if (head.task == Task::kTensors) return !table.levels.size();
  if (head.task == Task::kClassification) {
    return !table.levels.size() && within(head.scoring, Scoring::kNone, Scoring::kSoftmax) &&
           has_floats(head.logits, table, table.layers.size(), head.classes);
  }
  return head.task == Task::kDetection && table.levels.size() && head.classes &&
         head.max_detections && within(head.scoring, Scoring::kNone, Scoring::kSigmoid) &&
         within(head.coder, Coder::kDistance, Coder::kYolov5) &&
         within(head.bins, 1, kMostRecords) && within(head.clip_margin, -1, kLongestSide) &&
         head.limit >= 0 && head.max_candidates >= 0;
}

bool read_level(Reader& reader, const Table& table, Level& level) {
  if (!reader.read<LevelRecord>(level) || !within(level.prior_count, 1, kMostRecords)) return false;
  level.priors = reader.take<Prior>(level.prior_count);
  const Head& head = table.head;
  auto holds = [&](const View& map, int values) {
    if (!values) return map.layer == -1;
    return has_floats(map, table, table.layers.size(), int64_t{values} * level.prior_count);
  };
  return level.priors && within(level.stride, 1, kLongestSide) &&
         has_floats(level.gate, table, table.layers.size(), level.gate.channels) &&
         holds(level.scores, head.classes) && holds(level.boxes, 4 * head.bins) &&
         holds(level.factors, level.factors.exists()) &&
         holds(level.keypoints, 2 * head.keypoints) &&
         holds(level.keypoint_scores, head.keypoints * head.has_keypoint_scores);
}

}  // namespace

Status read_table(const void* data, size_t size, Table& table) {
  Reader reader(data, size);
  const Header* header = reader.take<Header>();
  if (!header || header->magic != kMagic || header->version != kVersion ||
      !is_whole(*header, size) || !within(header->layers, 1, kMostRecords) ||
      !within(header->levels, 0, kMostRecords) || !within(header->outputs, 0, kMostRecords)) {
    return kDamaged;
  }
  table.input_channels = header->input_channels;
  if (!table.layers.allocate(header->layers) || !table.levels.allocate(header->levels) ||
      !table.outputs.allocate(header->outputs)) {
    return kNoMemory;
  }
  for (int index = 0; index < header->layers; ++index) {
    if (Status status = read_layer(reader, table, index)) return status;
  }
  if (!reader.read(table.resizing) || !is_valid(table.resizing, table.input_channels) ||
      !reader.read(table.head) || !is_valid(table.head, table)) {
    return kDamaged;
  }
  for (Level& level : table.levels) {
    if (!read_level(reader, table, level)) return kDamaged;
  }
  for (View& output : table.outputs) {
    if (!reader.read(output) || !has_floats(output, table, header->layers, output.channels)) {
      return kDamaged;
    }
  }
  return reader.is_done() ? kOk : kDamaged;
}
