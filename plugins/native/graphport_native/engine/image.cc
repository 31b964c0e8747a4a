#include "image.h"

namespace {

constexpr int kLongestImageSide = 1 << 16;
constexpr int kTapTotal = 2048, kPillowBits = 22;

// As Python's round does it: halves go to the even number.
int rounded(double value) {
  constexpr double kRounder = 3 * 0x1p51;
  return static_cast<int>(value + kRounder - kRounder);
}

// Each rule keeps its origin's order of operations: a rounding error moves a whole pixel.
void choose_size(const Resizing& rule, Span& rows, Span& columns) {
  double h = rows.original, w = columns.original;
  double goal_h = rule.multiple ? rows.input : rule.goal_height;
  double goal_w = rule.multiple ? columns.input : rule.goal_width;
  double zoom = least(goal_h / h, goal_w / w);
  auto set = [&](double height, double width) {
    rows.resized = most(1, static_cast<int>(height));
    columns.resized = most(1, static_cast<int>(width));
  };
  switch (rule.fit) {
    case Fit::kStretch:
      return set(goal_h, goal_w);
    case Fit::kTruncated:
      return h / w > goal_h / goal_w ? set(goal_h, goal_h / (h / w))
                                     : set(goal_w * (h / w), goal_w);
    case Fit::kScaled:
      return set(rounded(h * zoom), rounded(w * zoom));
    case Fit::kHalfUp:
      return set(h * zoom + 0.5, w * zoom + 0.5);
    case Fit::kDown:
      return set(h * zoom, w * zoom);
    default:
      break;
  }
  if (rule.fit == Fit::kCover && goal_h == goal_w) {
    double longer = goal_h * most(h, w) / least(h, w);
    return h > w ? set(longer, goal_w) : set(goal_h, longer);
  }
  double shrink =
      rule.fit == Fit::kCover ? least(h / goal_h, w / goal_w) : most(h / goal_h, w / goal_w);
  shrink < 1 && !rule.enlarges ? set(h, w) : set(rounded(h / shrink), rounded(w / shrink));
}

void place(Span& span, Placement placement) {
  int spare = span.input - span.resized;
  if (placement == Placement::kTopLeft) {
    span.start = 0;
  } else if (spare < 0) {
    span.start = placement == Placement::kCenterDown ? spare / 2 : rounded(spare / 2.0);
  } else {
    span.start = (spare + (placement == Placement::kCenterUp)) / 2;
  }
  span.offset = placement == Placement::kCenterHalf ? spare / 2.0 : span.start;
  span.scale = static_cast<double>(span.resized) / span.original;
}

// OpenCV's. Across a row it also moves the weight at an edge to the pixel that is there.
Tap tap_at(const Span& span, int input_place, bool across) {
  double shrink = 1 / (static_cast<double>(span.resized) / span.original);
  auto source = static_cast<float>((input_place - span.start + 0.5) * shrink - 0.5);
  int place = source < 0 ? -1 : static_cast<int>(source);
  float second = source - static_cast<float>(place);
  if (across && (place < 0 || place >= span.original - 1)) {
    place = clamp(place, 0, span.original - 1);
    second = 0;
  }
  return {place,
          {static_cast<int16_t>(rounded((1 - second) * kTapTotal)),
           static_cast<int16_t>(rounded(second * kTapTotal))}};
}

// With `whole`, each pixel has a weight of 1.
Cell cell_at(const Span& span, int input_place, bool whole) {
  constexpr double kSliver = 1e-3;
  double shrink = 1 / (static_cast<double>(span.resized) / span.original);
  double start = (input_place - span.start) * shrink, end = start + shrink;
  double size = whole ? 1 : least(shrink, span.original - start);
  int first = least(static_cast<int>(start + kSliver), span.original - 1);
  int last = clamp(static_cast<int>(end - kSliver), first, span.original - 1);
  auto weight = [&](double part) {
    return static_cast<float>((whole ? 1 : least(part, 1.0)) / size);
  };
  return {first, last, weight(start > first ? first + 1 - start : 1), weight(1),
          weight(end - last)};
}

double weight_at(double distance, Filter filter) {
  double x = __builtin_fabs(distance);
  if (filter == Filter::kPillowBilinear) return most(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

uint8_t level_of(int32_t sum) {
  return static_cast<uint8_t>(clamp((sum + (1 << (kPillowBits - 1))) >> kPillowBits, 0, 255));
}

}  // namespace

// Pillow widens its filter by as much as it shrinks the image.
bool Canvas::Smoothing::prepare(const Span& span, Filter filter) {
  double shrink = static_cast<double>(span.original) / span.resized, widening = most(shrink, 1.0);
  double reach = (filter == Filter::kPillowBicubic ? 2 : 1) * widening;
  most_weights = 2 * static_cast<size_t>(reach) + 3;
  size_t places = span.end() - span.first();
  if (!first.reserve(places) || !count.reserve(places) || !weights.reserve(places * most_weights))
    return false;
  for (size_t n = 0; n < places; ++n) {
    double centre = (static_cast<double>(n) + span.first() - span.start + 0.5) * shrink, total = 0;
    first[n] = most(static_cast<int>(centre - reach + 0.5), 0);
    count[n] = least(static_cast<int>(centre + reach + 0.5), span.original) - first[n];
    auto weight = [&](int k) {
      return weight_at((k + first[n] - centre + 0.5) * (1 / widening), filter);
    };
    for (int k = 0; k < count[n]; ++k) total += weight(k);
    for (int k = 0; k < count[n]; ++k) {
      double share = weight(k) / total * (1 << kPillowBits);
      weights[n * most_weights + k] = static_cast<int32_t>(share + (share < 0 ? -0.5 : 0.5));
    }
  }
  return true;
}

Status Canvas::prepare(const Resizing& rule, const Image& image, int members) {
  if (least(image.height, image.width) < 1 || most(image.height, image.width) > kLongestImageSide)
    return kBadSize;
  if (!image.pixels || image.pitch < ptrdiff_t{3} * image.width) return kBadArgument;
  rule_ = &rule;
  image_ = image;
  rows.original = image.height;
  columns.original = image.width;
  rows.input = rule.height;
  columns.input = rule.width;
  if (rule.multiple) {
    double zoom = least(1.0 * rule.height / image.height, 1.0 * rule.width / image.width);
    auto holding = [&](int side) {
      return round_up(static_cast<int>(side * zoom + (1 - 5e-7)), rule.multiple);
    };
    rows.input = clamp(holding(image.height), rule.least_height, rule.height);
    columns.input = clamp(holding(image.width), rule.least_width, rule.width);
  }
  choose_size(rule, rows, columns);
  place(rows, rule.placement);
  place(columns, rule.placement);
  if (rule.fit == Fit::kTruncated) columns.scale = rows.scale;

  size_t shown = columns.end() - columns.first(), kept_rows = 2;
  bool enlarges = rows.resized > rows.original || columns.resized > columns.original;
  filter_ = rule.filter == Filter::kOpenCvArea && enlarges ? Filter::kOpenCvBilinear : rule.filter;
  if (filter_ == Filter::kOpenCvArea) {
    if (!cells_.reserve(shown) || !sums_.reserve((3 * shown + kApart) * members)) return kNoMemory;
    for (int x = columns.first(); x < columns.end(); ++x)
      cells_[x - columns.first()] = cell_at(columns, x, shrinks_by_whole_factors());
  } else if (filter_ == Filter::kOpenCvBilinear) {
    if (!taps_.reserve(shown)) return kNoMemory;
    for (int x = columns.first(); x < columns.end(); ++x)
      taps_[x - columns.first()] = tap_at(columns, x, true);
  } else {
    if (!down_.prepare(rows, rule.filter) || !across_.prepare(columns, rule.filter))
      return kNoMemory;
    kept_rows = down_.most_weights;
  }
  scratch_size_ = kept_rows * round_up<size_t>(3 * shown + 1, kCacheLine);
  bool has_room = scratch_.reserve((scratch_size_ + kApart) * members) &&
                  pixels_.reserve(size_t{3} * rule.height * rule.width);
  return has_room ? kOk : kNoMemory;
}

void Canvas::draw(const Kernels& kernels, int top, int bottom, int member) const {
  auto pad = [&](int y, int left, int right) {
    uint8_t* start = row(y, left);
    ptrdiff_t size = ptrdiff_t{3} * (right - left);
    for (int n = 0; n < least<ptrdiff_t>(size, 3); ++n)
      start[n] = static_cast<uint8_t>(rule_->padding[n]);
    for (ptrdiff_t done = 3; done < size; done *= 2)
      memcpy(start + done, start, least(done, size - done));
  };
  for (int y = top; y < bottom; ++y) {
    bool shows_image = y >= rows.first() && y < rows.end();
    pad(y, 0, shows_image ? columns.first() : columns.input);
    if (shows_image) pad(y, columns.end(), columns.input);
  }
  top = most(top, rows.first());
  bottom = least(bottom, rows.end());
  if (rows.resized == rows.original && columns.resized == columns.original) {
    for (int y = top; y < bottom; ++y) {
      const uint8_t* from =
          source(y - rows.start) + ptrdiff_t{3} * (columns.first() - columns.start);
      memcpy(row(y, columns.first()), from, size_t{3} * (columns.end() - columns.first()));
    }
  } else if (filter_ == Filter::kOpenCvBilinear) {
    blend(kernels, top, bottom, member);
  } else if (filter_ == Filter::kOpenCvArea) {
    average(top, bottom, member);
  } else {
    smooth(top, bottom, member);
  }
}

void Canvas::blend(const Kernels& kernels, int top, int bottom, int member) const {
  int shown = columns.end() - columns.first(), held[2] = {-1, -1};
  auto blended = [&](int y) {
    y = clamp(y, 0, image_.height - 1);
    int16_t* kept = &scratch_[member * (scratch_size_ + kApart) + y % 2 * scratch_size_ / 2];
    if (held[y % 2] != y)
      kernels.blend_columns(source(y), image_.width, taps_.begin(), shown, kept);
    held[y % 2] = y;
    return kept;
  };
  for (int y = top; y < bottom; ++y) {
    Tap tap = tap_at(rows, y, false);
    kernels.blend_rows(blended(tap.place), blended(tap.place + 1), tap, 3 * shown,
                       row(y, columns.first()));
  }
}

// OpenCV adds whole pixels up before it divides, and rounds halves up only in cells of 2 x 2.
void Canvas::average(int top, int bottom, int member) const {
  ptrdiff_t shown = columns.end() - columns.first();
  bool whole = shrinks_by_whole_factors();
  int tall = rows.original / rows.resized, wide = columns.original / columns.resized;
  float share = whole ? 1 / (static_cast<float>(tall) * static_cast<float>(wide)) : 1;
  float nudge = whole && tall == 2 && wide == 2 ? 0.125f : 0;
  float* sums = &sums_[(3 * shown + kApart) * member];
  for (int y = top; y < bottom; ++y) {
    memset(sums, 0, 3 * shown * sizeof(float));
    Cell down = cell_at(rows, y, whole);
    for (int line = down.first; line <= down.last; ++line) {
      for (ptrdiff_t x = 0; x < shown; ++x) {
        const Cell& across = cells_[x];
        const uint8_t* pixel = source(line) + ptrdiff_t{3} * across.first;
        float colour[3] = {};
        for (int place = across.first; place <= across.last; ++place) {
          for (float& sum : colour) sum += *pixel++ * across.weight(place);
        }
        for (int n = 0; n < 3; ++n) sums[3 * x + n] += down.weight(line) * colour[n];
      }
    }
    uint8_t* out = row(y, columns.first());
    for (ptrdiff_t n = 0; n < 3 * shown; ++n)
      out[n] = static_cast<uint8_t>(least(rounded(sums[n] * share + nudge), 255));
  }
}

void Canvas::smooth(int top, int bottom, int member) const {
  ptrdiff_t shown = columns.end() - columns.first();
  size_t kept_rows = down_.most_weights;
  auto kept = [&](int y) {
    return &scratch_[member * (scratch_size_ + kApart) +
                     y % kept_rows * (scratch_size_ / kept_rows)];
  };
  auto smooth_across = [&](const uint8_t* pixels, int16_t* out) {
    for (ptrdiff_t x = 0; x < shown; ++x) {
      const uint8_t* pixel = pixels + ptrdiff_t{3} * across_.first[x];
      int32_t sums[3] = {};
      for (int k = 0; k < across_.count[x]; ++k) {
        for (int32_t& sum : sums) sum += *pixel++ * across_.weights[x * across_.most_weights + k];
      }
      for (int32_t sum : sums) *out++ = level_of(sum);
    }
  };
  for (int y = top, next = 0; y < bottom; ++y) {
    int n = y - rows.first(), first = down_.first[n], count = down_.count[n];
    for (next = most(next, first); next < first + count; ++next)
      smooth_across(source(next), kept(next));
    // In pieces, so that the sums can lie on the stack.
    constexpr ptrdiff_t kPiece = 256;
    for (ptrdiff_t start = 0; start < 3 * shown; start += kPiece) {
      ptrdiff_t size = least(kPiece, 3 * shown - start);
      int32_t sums[kPiece] = {};
      for (int k = 0; k < count; ++k) {
        const int16_t* levels = kept(first + k) + start;
        for (ptrdiff_t m = 0; m < size; ++m)
          sums[m] += levels[m] * down_.weights[n * kept_rows + k];
      }
      uint8_t* out = row(y, columns.first()) + start;
      for (ptrdiff_t m = 0; m < size; ++m) out[m] = level_of(sums[m]);
    }
  }
}
