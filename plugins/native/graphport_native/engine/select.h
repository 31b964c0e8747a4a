// Thresholds and NMS.
#pragma once

#include "decode.h"

// The start of a row of results. Its keypoints follow.
struct Detection {
  float box[4];
  float score;
  int32_t label;

  float* keypoints() { return reinterpret_cast<float*>(this + 1); }
};

// Rows of `Head::row_words` words each.
struct Detections {
  void* rows;
  int capacity, count;

  Detection& at(int place, const Head& head) const {
    return *reinterpret_cast<Detection*>(static_cast<float*>(rows) +
                                         ptrdiff_t{place} * head.row_words());
  }
};

// It is valid when it is all zeros.
class Selector {
 public:
  // The best come first.
  Status select(const Table& table, const Decoder& decoder, Detections& found);

 private:
  struct Candidate {
    // What the list is sorted by, and then `order`.
    float rank;
    float score;
    int order, label;
    Anchor anchor;
  };

  bool admit(const Head& head, const Decoder& decoder, const Anchor& anchor);
  bool add(const Candidate& candidate);
  void sort(int first);
  void keep_best(int first, int limit);

  Array<Candidate> candidates_;
  int count_;
};
