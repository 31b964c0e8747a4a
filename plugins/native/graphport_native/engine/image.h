// From an image of any size to the network's input, pixel for pixel as graphport makes it.
#pragma once

#include "kernels.h"

// Blue, green and red bytes.
struct Image {
  const uint8_t* pixels;
  int height, width;
  ptrdiff_t pitch;
};

// Along one axis.
struct Span {
  int original, resized, input;
  // Where the resized image starts in the input. It is negative if the image is cropped.
  int start;
  // These take a point of the image to the input.
  double scale, offset;

  int first() const { return most(start, 0); }
  int end() const { return least(start + resized, input); }
  float to_original(float point) const { return static_cast<float>((point - offset) / scale); }
};

// The pixels that OpenCV averages for one place, along one axis. The outer two may count less.
struct Cell {
  int first, last;
  float first_weight, inner_weight, last_weight;

  float weight(int place) const {
    return place == first ? first_weight : place == last ? last_weight : inner_weight;
  }
};

// It is valid when it is all zeros.
class Canvas {
 public:
  Status prepare(const Resizing& rule, const Image& image, int members);
  // Writes these rows of the input. Members of a team may do so at the same time.
  void draw(const Kernels& kernels, int top, int bottom, int member) const;

  Input input() const { return {pixels_.begin(), true, rows.input, columns.input}; }

  Span rows, columns;

 private:
  // For each place of the input that shows the image: its first source, and Pillow's weights.
  struct Smoothing {
    Array<int> first, count;
    Array<int32_t> weights;
    size_t most_weights;

    bool prepare(const Span& span, Filter filter);
  };

  void blend(const Kernels& kernels, int top, int bottom, int member) const;
  void average(int top, int bottom, int member) const;
  void smooth(int top, int bottom, int member) const;
  bool shrinks_by_whole_factors() const {
    return rows.original % rows.resized == 0 && columns.original % columns.resized == 0;
  }
  uint8_t* row(int y, int x) const { return &pixels_[3 * (size_t{1} * y * columns.input + x)]; }
  const uint8_t* source(int y) const { return image_.pixels + y * image_.pitch; }

  const Resizing* rule_;
  Filter filter_;  // for this image
  Image image_;
  Array<uint8_t> pixels_;
  Array<Tap> taps_;
  Array<Cell> cells_;
  // A row of areas, for each member.
  Array<float> sums_;
  Smoothing down_, across_;
  // Rows that have been resized across, for each member.
  Array<int16_t> scratch_;
  size_t scratch_size_;
};
