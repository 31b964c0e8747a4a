#include "network.h"

Status Network::start(const Table& table, const Kernels& kernels, int threads) {
  table_ = &table;
  kernels_ = &kernels;
  if (!team_.start(threads) || !cells_.allocate(table.levels.size()) ||
      !next_rows_.allocate(threads * (table.layers.size() + kApart))) {
    return kNoMemory;
  }
  for (const Layer& layer : table.layers) {
    if (layer.level >= 0)
      cells_[layer.level].radius = most(cells_[layer.level].radius, layer.radius);
  }
  return kOk;
}

Status Network::resize(int height, int width) {
  if (Status status = layout_.arrange(*table_, *kernels_, team_.size(), height, width))
    return status;
  for (int level = 0; level < cells_.size(); ++level) {
    const Plane& gate = plane(table_->levels[level].gate);
    size_t count = size_t{1} * gate.height * gate.width;
    if (!cells_[level].passes.reserve(count) || !cells_[level].distance.reserve(count))
      return kNoMemory;
  }
  return kOk;
}

void Network::run(const Input& input, int member) {
  int count = table_->layers.size();
  memset(next_rows(member), 0, count * sizeof(int));
  bool has_candidates = false;
  for (int layer = 0; layer < count; ++layer) {
    if (layout_.is_streamed(layer)) continue;
    Job job = job_for(layer, input, member);
    if (job.layer->level < 0) {
      compute(layer, job, member);
    } else {
      if (!has_candidates) find_candidates(member);
      has_candidates = true;
      compute_near_candidates(layer, job);
    }
    team_.wait_for_all();
  }
  if (!has_candidates) find_candidates(member);
}

// A member's share of the layer's rows.
Job Network::job_for(int layer, const Input& input, int member) const {
  const Plane *planes = layout_.planes(member), *own = planes + ptrdiff_t{2} * layer;
  int top = team_.share(member, own->height), bottom = team_.share(member + 1, own->height);
  return {&table_->layers[layer],  planes, own,    own + 1, &input,
          layout_.scratch(member), top,    bottom, 0,       own->width};
}

void Network::compute(int layer, Job job, int member) {
  bool pulls = layout_.is_streamed(layer - 1);
  for (int end = job.bottom; job.top < end; job.top = job.bottom) {
    if (pulls) {
      job.bottom = job.top + 1;
      const Window& rows = job.layer->rows;
      int& next = next_rows(member)[layer - 1];
      Job source = job_for(layer - 1, *job.input, member);
      source.top = most(next, rows.start(job.top));
      source.bottom = next = clamp(rows.start(job.top) + rows.span(), 0, source.floats->height);
      compute(layer - 1, source, member);
    }
    kernels_->compute(job);
    layout_.pad_rows(job.planes, layer, job.top, job.bottom);
  }
}

void Network::compute_near_candidates(int layer, Job job) {
  // A gap of a few cells costs less than two short tiles.
  constexpr int kWidestGap = 2;
  layout_.pad_rows(job.planes, layer, job.top, job.bottom);
  int width = job.right, radius = job.layer->radius;
  for (int end = job.bottom; job.top < end; ++job.top) {
    job.bottom = job.top + 1;
    const uint8_t* distance = &cells_[job.layer->level].distance[size_t{1} * job.top * width];
    for (int x = 0; x < width; ++x) {
      if (distance[x] > radius) continue;
      for (job.left = job.right = x; x < width && x <= job.right + kWidestGap; ++x) {
        if (distance[x] <= radius) job.right = x + 1;
      }
      --x;
      kernels_->compute(job);
    }
  }
}

void Network::find_candidates(int member) {
  auto for_own_rows = [&](auto visit) {
    for (int level = 0; level < cells_.size(); ++level) {
      const View& gate = table_->levels[level].gate;
      int height = plane(gate).height, width = plane(gate).width;
      for (int y = team_.share(member, height); y < team_.share(member + 1, height); ++y) {
        visit(cells_[level], gate, y, height, ptrdiff_t{width});
      }
    }
  };
  for_own_rows([&](Cells& cells, const View& gate, int y, int, ptrdiff_t width) {
    kernels_->any_above(values(gate, y, 0), plane(gate).pixel / 4, gate.channels,
                        static_cast<int>(width), table_->head.least_gate, &cells.passes[y * width]);
  });
  team_.wait_for_all();
  for_own_rows([&](Cells& cells, const View&, int y, int height, ptrdiff_t width) {
    int radius = cells.radius;
    uint8_t* distance = &cells.distance[y * width];
    memset(distance, UINT8_MAX, width);
    for (int row = most(y - radius, 0); row <= least(y + radius, height - 1); ++row) {
      const uint8_t* passes = &cells.passes[row * width];
      for (int x = 0; x < width; ++x) {
        for (int near = most(x - radius, 0); passes[x] && near <= x + radius && near < width;
             ++near) {
          distance[near] = least<int>(distance[near], most(abs(near - x), abs(row - y)));
        }
      }
    }
  });
}
