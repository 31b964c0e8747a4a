// The size of each map for one size of input, and its place in memory.
#pragma once

#include "kernels.h"

class Layout {
 public:
  // Does nothing if the size is that of the last call.
  Status arrange(const Table& table, const Kernels& kernels, int members, int height, int width);

  // Two for each layer, as a member of the team sees them.
  const Plane* planes(int member) const { return &planes_[size_t{1} * member * maps_.size()]; }
  const Plane& plane(const View& view) const { return planes_[view.plane()]; }
  float* scratch(int member) const { return &scratch_[member * scratch_size_]; }

  // Whether the next layer alone reads this one, and asks for each row as it needs it. A large
  // map then never leaves the cache. Each member keeps the few rows that it works on.
  bool is_streamed(int layer) const { return layer >= 0 && streamed_[layer]; }

  // Writes the padding on both sides of these rows of a layer's output.
  void pad_rows(const Plane* planes, int layer, int top, int bottom) const;

 private:
  struct Map {
    int margin;  // pixels of padding on each side
    int reads, last_reader;
    int slot;
    size_t offset, padding_offset;
  };

  Status measure(const Table& table, int height, int width);
  void find_readers(const Table& table);
  void choose_streams(const Table& table);
  bool assign_slots(const Table& table, int members, size_t& size);
  Status place(const Table& table, const Kernels& kernels, int members);
  size_t bytes_of(int plane) const { return planes_[plane].kept_rows * planes_[plane].pitch; }

  int height_, width_;
  Array<Map> maps_;
  Array<Plane> planes_;
  Array<bool> streamed_;
  Array<uint8_t> memory_;
  Array<float> scratch_;
  size_t scratch_size_;
};
