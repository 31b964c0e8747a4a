// The table of layers, as the planner writes it. _table.py has the same records.
#pragma once

#include "base.h"

enum class Kind : int32_t {
  kInput,
  kConvolution,
  kDepthwise,
  kMaxPool,
  kAveragePool,
  kMean,       // over the whole map
  kUpsample,   // nearest, by the windows' strides
  kCopy,       // times a second source, if there is one; that may be a single pixel
  kAttention,  // one head; the sources are the queries, the keys and the values
};

enum class Activation : int32_t { kClip, kLeaky, kSigmoid, kSilu, kHardSwish };

// Some channels of a layer's output. Each layer has up to two planes: FP32, and quantized bytes.
struct View {
  int32_t layer;  // -1 for none
  int32_t bytes;
  int32_t first;
  int32_t channels;

  INLINE bool exists() const { return layer >= 0; }
  INLINE int plane() const { return 2 * layer + bytes; }
};

// Along one axis.
struct Window {
  int32_t size;
  int32_t stride;
  int32_t dilation;
  int32_t before;
  int32_t after;

  INLINE int span() const { return (size - 1) * dilation + 1; }
  INLINE int start(int place) const { return place * stride - before; }
};

// A layer computes activation(kernel * scale + bias), and adds any residual before or after the
// activation. Its bytes are that times `factor`, plus `zero`.
struct LayerRecord {
  Kind kind;
  int32_t channels;
  Window rows;
  Window columns;
  int32_t ceil_mode;
  int32_t counts_padding;
  Activation activation;
  float low;  // of kClip, or the slope of kLeaky
  float high;
  View residual;
  int32_t residual_is_last;
  int32_t has_floats;
  int32_t has_bytes;
  // If not -1, it is needed only within `radius` cells of that level's candidates.
  int32_t level;
  int32_t radius;
  int32_t source_count;
};

// A run of a convolution's input that lies in one piece.
struct Run {
  int plane;
  int row;
  int bytes;
  ptrdiff_t offset;
};

// Output channels that a convolution computes together. In each step, a lane of a vector takes
// four bytes of input. If the block is `split`, two lanes share a channel and eight bytes, so that
// 8 or 24 channels fill whole vectors.
struct Block {
  int channel, vectors;
  bool split;
  size_t first_weight;
};

struct Layer : LayerRecord {
  const View* sources;
  // Padded to whole vectors.
  Array<float> scale, bias, factor, zero;
  // [output][row][source][column][channel] of a convolution, or [row][column][channel].
  const void* stored_weights;

  // Those below are made by `pack`.
  Array<uint8_t> weights;
  Array<Run> runs;
  Array<Block> blocks;
  // What the sums of an INT8 convolution start from. It takes the zero points out.
  Array<int32_t> first_sums;

  INLINE bool is_pool() const { return kind == Kind::kMaxPool || kind == Kind::kAveragePool; }
  INLINE bool is_int8() const { return kind == Kind::kConvolution && sources[0].bytes; }

  // Bytes are packed, so that a window's row is one run. Vectors write FP32 pixels whole.
  INLINE int pixel_bytes(bool bytes) const {
    if (bytes) return channels;
    return 4 * (kind == Kind::kInput ? channels : round_up(channels, kMostLanes));
  }
};

enum class Fit : int32_t { kEven, kHalfUp, kDown, kScaled, kTruncated, kCover, kStretch };
enum class Placement : int32_t { kTopLeft, kCenter, kCenterUp, kCenterHalf, kCenterDown };
// kOpenCvArea only shrinks. It enlarges as kOpenCvBilinear does.
enum class Filter : int32_t {
  kNone,
  kOpenCvBilinear,
  kOpenCvArea,
  kPillowBilinear,
  kPillowBicubic
};

// From an image to the network's input. graphport's `Preprocess` explains the rules.
struct Resizing {
  Filter filter;  // kNone if the model takes no images
  Fit fit;
  Placement placement;
  int32_t enlarges;
  int32_t height, width;
  int32_t goal_height, goal_width;
  // If not 0, the input is only as large as the image needs, in multiples of this.
  int32_t multiple;
  int32_t least_height, least_width;
  int32_t padding[3];
};

enum class Task : int32_t { kTensors, kClassification, kDetection };
enum class Scoring : int32_t { kNone, kSigmoid, kSoftmax };
enum class Coder : int32_t { kDistance, kLogDistance, kSize, kLogSize, kYolov3, kYolov5 };

// From the last maps to results. graphport's `Decoding` and `Selection` explain the rules.
struct Head {
  Task task;
  Scoring scoring;
  View logits;  // of a classifier
  int32_t classes;
  int32_t keypoints;
  int32_t has_keypoint_scores;
  Coder coder;
  int32_t bins;
  float means[4], stds[4];
  float log_limit;
  int32_t clip_margin;  // -1 for none
  // A cell holds a candidate only if a value of its level's gate is above this.
  float least_gate;
  float score_threshold;
  float factor_threshold;
  int32_t best_class_only;
  int32_t before_factor;
  int32_t limit;  // 0 for none, as is max_candidates
  int32_t limit_per_level;
  int32_t drop_empty_boxes;
  int32_t max_candidates;
  float iou_threshold;
  int32_t across_classes;
  int32_t extent_offset;
  int32_t max_detections;
  int32_t clip_to_image;
  int32_t clip_keypoints;

  // The words of a detection: its box, score and label, and then its keypoints.
  INLINE int row_words() const { return 6 + keypoints * (2 + has_keypoint_scores); }
};

struct Prior {
  float x, y, width, height;
};

struct LevelRecord {
  int32_t stride;
  int32_t prior_count;
  View gate, scores, boxes, factors, keypoints, keypoint_scores;
};

struct Level : LevelRecord {
  const Prior* priors;
};

struct Table {
  int32_t input_channels;
  Resizing resizing;
  Head head;
  Array<Layer> layers;
  Array<Level> levels;
  Array<View> outputs;
};

constexpr int kLongestSide = 1 << 14;

// Checks every number. `data` is aligned to four bytes, and must outlive the table.
Status read_table(const void* data, size_t size, Table& table);
