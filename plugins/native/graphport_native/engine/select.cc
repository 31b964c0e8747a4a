#include "select.h"

namespace {

float overlap(const float* a, const float* b, float extent_offset) {
  auto area = [&](float x1, float y1, float x2, float y2) {
    return most(x2 - x1 + extent_offset, 0.f) * most(y2 - y1 + extent_offset, 0.f);
  };
  float shared = area(most(a[0], b[0]), most(a[1], b[1]), least(a[2], b[2]), least(a[3], b[3]));
  if (shared == 0) return 0;
  return shared / (area(a[0], a[1], a[2], a[3]) + area(b[0], b[1], b[2], b[3]) - shared);
}

bool is_suppressed(const Detection& detection, const Detections& kept, const Head& head) {
  for (int place = 0; place < kept.count; ++place) {
    const Detection& other = kept.at(place, head);
    if ((head.across_classes || other.label == detection.label) &&
        overlap(other.box, detection.box, static_cast<float>(head.extent_offset)) >
            head.iou_threshold) {
      return true;
    }
  }
  return false;
}

}  // namespace

Status Selector::select(const Table& table, const Decoder& decoder, Detections& found) {
  const Head& head = table.head;
  bool has_room = true;
  count_ = found.count = 0;
  for (int level = 0; level < table.levels.size(); ++level) {
    int first = count_;
    decoder.for_each_anchor(level, false, [&](const Anchor& anchor) {
      has_room = has_room && admit(head, decoder, anchor);
    });
    if (head.limit_per_level) keep_best(first, head.limit);
  }
  if (!has_room) return kNoMemory;
  if (!head.limit_per_level) keep_best(0, head.limit);
  for (int n = 0; n < count_; ++n) candidates_[n].rank = candidates_[n].score;
  sort(0);

  // A box is decoded only when its turn comes.
  int wanted = least(found.capacity, head.max_detections);
  int allowed = head.max_candidates ? head.max_candidates : count_;
  for (int n = 0; n < count_ && allowed && found.count < wanted; ++n) {
    const Candidate& candidate = candidates_[n];
    Detection detection = {{}, candidate.score, candidate.label};
    decoder.box(candidate.anchor, detection.box);
    const float* box = detection.box;
    if (head.drop_empty_boxes && !(box[0] < box[2] && box[1] < box[3])) continue;
    --allowed;
    if (is_suppressed(detection, found, head)) continue;
    Detection& kept = found.at(found.count++, head) = detection;
    decoder.keypoints(candidate.anchor, kept.keypoints());
  }
  return kOk;
}

bool Selector::admit(const Head& head, const Decoder& decoder, const Anchor& anchor) {
  float factor = decoder.factor(anchor), least_value = head.least_gate;
  if (factor < head.factor_threshold) return true;
  const float* values = decoder.class_values(anchor);
  float best = values[0];
  for (int label = 1; head.best_class_only && label < head.classes; ++label)
    best = most(best, values[label]);
  float least_score = head.best_class_only ? decoder.class_score(best) * factor : -__FLT_MAX__;
  for (int label = 0; label < head.classes; ++label) {
    if (!(values[label] > least_value)) continue;
    float own = decoder.class_score(values[label]), score = own * factor;
    float rank = head.before_factor ? own : score;
    bool passes = rank > head.score_threshold && score >= least_score;
    if (passes && !add({rank, score, 0, label, anchor})) return false;
  }
  return true;
}

bool Selector::add(const Candidate& candidate) {
  constexpr int kAtFirst = 1024, kMost = 1 << 26;
  if (count_ == candidates_.size()) {
    Array<Candidate> larger;
    if (count_ >= kMost || !larger.allocate(most(2 * count_, kAtFirst))) return false;
    if (count_) memcpy(larger.begin(), candidates_.begin(), count_ * sizeof(Candidate));
    candidates_.swap(larger);
  }
  candidates_[count_] = candidate;
  candidates_[count_].order = count_;
  ++count_;
  return true;
}

void Selector::sort(int first) {
  if (count_ - first < 2) return;
  qsort(&candidates_[first], count_ - first, sizeof(Candidate), [](const void* x, const void* y) {
    const auto *a = static_cast<const Candidate*>(x), *b = static_cast<const Candidate*>(y);
    return a->rank != b->rank ? (a->rank < b->rank ? 1 : -1) : a->order - b->order;
  });
}

// Those that tie with the last one stay too.
void Selector::keep_best(int first, int limit) {
  if (!limit || count_ - first <= limit) return;
  sort(first);
  int end = first + limit;
  while (end < count_ && candidates_[end].rank == candidates_[end - 1].rank) ++end;
  count_ = end;
}
