// From the values of the last maps to scores, boxes and keypoints, in the input's pixels.
#pragma once

#include "network.h"

// One prior at one cell.
struct Anchor {
  int level, y, x, prior;
};

class Decoder {
 public:
  Decoder(const Network& network, int height, int width)
      : network_(network), head_(network.table().head), height_(height), width_(width) {}

  // One value for each class, before any activation.
  const float* class_values(const Anchor& anchor) const;
  float class_score(float value) const;
  // Objectness or centredness. It is 1 for a model that has none.
  float factor(const Anchor& anchor) const;
  void box(const Anchor& anchor, float* corners) const;
  // Their places, and then any scores.
  void keypoints(const Anchor& anchor, float* values) const;

  // Calls visit(anchor) for all anchors of a level, or only those in cells that hold candidates.
  template <typename Visit>
  void for_each_anchor(int level, bool every_cell, Visit visit) const {
    const Plane& gate = network_.plane(level_of(level).gate);
    const uint8_t* passes = network_.candidates(level);
    for (int y = 0; y < gate.height; ++y) {
      for (int x = 0; x < gate.width; ++x) {
        if (!*passes++ && !every_cell) continue;
        for (int prior = 0; prior < level_of(level).prior_count; ++prior)
          visit(Anchor{level, y, x, prior});
      }
    }
  }

 private:
  const Level& level_of(int level) const { return network_.table().levels[level]; }
  const float* values(const View& map, const Anchor& anchor) const;
  Prior prior_of(const Anchor& anchor) const;

  const Network& network_;
  const Head& head_;
  int height_, width_;
};

// A classifier's score for each class.
void classify(const Network& network, float* scores);
