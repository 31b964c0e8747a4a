// Running the layers. One of these serves one call at a time.
#pragma once

#include "layout.h"
#include "team.h"

// It is valid when it is all zeros, once it has been started.
class Network {
 public:
  Status start(const Table& table, const Kernels& kernels, int threads);
  Status resize(int height, int width);
  // Each member of the team calls this, once the input of that size is there.
  void run(const Input& input, int member);

  Team& team() { return team_; }
  const Table& table() const { return *table_; }
  const Kernels& kernels() const { return *kernels_; }
  const Plane& plane(const View& view) const { return layout_.plane(view); }
  const float* values(const View& view, int y, int x) const {
    return plane(view).floats(y, x, view.first);
  }

  // For each cell of a level, whether it can hold a candidate. Only those have their other maps.
  const uint8_t* candidates(int level) const { return cells_[level].passes.begin(); }

 private:
  struct Cells {
    Array<uint8_t> passes;
    // To the nearest cell that passes, along the axis on which that is farther.
    Array<uint8_t> distance;
    int radius;
  };

  Job job_for(int layer, const Input& input, int member) const;
  void compute(int layer, Job job, int member);
  void compute_near_candidates(int layer, Job job);
  void find_candidates(int member);
  int* next_rows(int member) const {
    return &next_rows_[member * (table_->layers.size() + kApart)];
  }

  const Table* table_;
  const Kernels* kernels_;
  Team team_;
  Layout layout_;
  Array<Cells> cells_;
  // For each member and each streamed layer, the first row that it has not computed.
  Array<int> next_rows_;
};
