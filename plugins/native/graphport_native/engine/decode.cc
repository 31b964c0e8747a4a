#include "decode.h"

namespace {

// expf would need libm.
float exponential(float power) {
  if (__builtin_isnan(power)) return power;
  constexpr double kLn2 = 0.6931471805599453;
  double x = clamp<double>(power, -104, 89);
  auto doublings = static_cast<int64_t>(x / kLn2);
  double rest = x - static_cast<double>(doublings) * kLn2, series = 1;
  _Pragma("GCC unroll 10") for (int term = 10; term > 0; --term) series =
      1 + series * rest * (1.0 / term);
  return static_cast<float>(series * __builtin_bit_cast(double, (doublings + 1023) << 52));
}

float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Calls visit(place, weight), and returns the sum of the weights.
template <typename Visit>
float softmax(const float* logits, int count, Visit visit) {
  float peak = logits[0];
  double sum = 0;
  for (int n = 1; n < count; ++n) peak = most(peak, logits[n]);
  for (int n = 0; n < count; ++n) {
    float weight = exponential(logits[n] - peak);
    visit(n, weight);
    sum += weight;
  }
  return static_cast<float>(sum);
}

float expected_bin(const float* logits, int bins) {
  float moment = 0;
  float sum = softmax(logits, bins,
                      [&](int bin, float weight) { moment += static_cast<float>(bin) * weight; });
  return moment / sum;
}

}  // namespace

const float* Decoder::values(const View& map, const Anchor& anchor) const {
  ptrdiff_t each = map.channels / level_of(anchor.level).prior_count;
  return network_.values(map, anchor.y, anchor.x) + anchor.prior * each;
}

Prior Decoder::prior_of(const Anchor& anchor) const {
  const Level& level = level_of(anchor.level);
  Prior prior = level.priors[anchor.prior];
  prior.x += static_cast<float>(anchor.x * level.stride);
  prior.y += static_cast<float>(anchor.y * level.stride);
  return prior;
}

const float* Decoder::class_values(const Anchor& anchor) const {
  return values(level_of(anchor.level).scores, anchor);
}

float Decoder::class_score(float value) const {
  return head_.scoring == Scoring::kSigmoid ? sigmoid(value) : value;
}

float Decoder::factor(const Anchor& anchor) const {
  const View& factors = level_of(anchor.level).factors;
  return factors.exists() ? sigmoid(*values(factors, anchor)) : 1;
}

void Decoder::box(const Anchor& anchor, float* corners) const {
  const float* stored = values(level_of(anchor.level).boxes, anchor);
  auto value = [&](ptrdiff_t n) {
    float raw = head_.bins > 1 ? expected_bin(stored + n * head_.bins, head_.bins) : stored[n];
    return raw * head_.stds[n] + head_.means[n];
  };
  auto from_log = [&](float x) { return exponential(clamp(x, -head_.log_limit, head_.log_limit)); };
  auto stride = static_cast<float>(level_of(anchor.level).stride);
  Prior prior = prior_of(anchor);
  for (int axis = 0; axis < 2; ++axis) {
    float centre = axis ? prior.y : prior.x, unit = axis ? prior.height : prior.width;
    float first = value(axis), second = value(axis + 2);
    auto from_sides = [&](float before, float after) {
      corners[axis] = centre - before * unit;
      corners[axis + 2] = centre + after * unit;
    };
    auto from_size = [&](float shift, float extent) {
      centre += shift;
      from_sides(extent / 2, extent / 2);
    };
    switch (head_.coder) {
      case Coder::kDistance:
        from_sides(first, second);
        break;
      case Coder::kLogDistance:
        from_sides(from_log(first), from_log(second));
        break;
      case Coder::kSize:
        from_size(first * unit, second);
        break;
      case Coder::kLogSize:
        from_size(first * unit, from_log(second));
        break;
      case Coder::kYolov3:
        from_size((sigmoid(first) - 0.5f) * stride, from_log(second));
        break;
      case Coder::kYolov5:
        from_size((sigmoid(first) - 0.5f) * 2 * stride, 4 * sigmoid(second) * sigmoid(second));
        break;
    }
  }
  for (int n = 0; head_.clip_margin >= 0 && n < 4; ++n) {
    corners[n] =
        clamp(corners[n], 0.f, static_cast<float>((n % 2 ? height_ : width_) - head_.clip_margin));
  }
}

void Decoder::keypoints(const Anchor& anchor, float* out) const {
  if (!head_.keypoints) return;
  const Level& level = level_of(anchor.level);
  const float* offsets = values(level.keypoints, anchor);
  Prior prior = prior_of(anchor);
  for (int n = 0; n < head_.keypoints; ++n) {
    *out++ = *offsets++ * prior.width + prior.x;
    *out++ = *offsets++ * prior.height + prior.y;
  }
  for (int n = 0; head_.has_keypoint_scores && n < head_.keypoints; ++n) {
    *out++ = sigmoid(values(level.keypoint_scores, anchor)[n]);
  }
}

void classify(const Network& network, float* scores) {
  const Head& head = network.table().head;
  const float* logits = network.values(head.logits, 0, 0);
  if (head.scoring == Scoring::kSoftmax) {
    float sum =
        softmax(logits, head.classes, [&](int label, float weight) { scores[label] = weight; });
    for (int label = 0; label < head.classes; ++label) scores[label] /= sum;
    return;
  }
  for (int label = 0; label < head.classes; ++label) {
    scores[label] = head.scoring == Scoring::kSigmoid ? sigmoid(logits[label]) : logits[label];
  }
}
