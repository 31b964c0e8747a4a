// What goes into a model, and what comes out of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

// The first axis is the batch. The values are floats, whatever type the model has for them.
struct Tensor {
  std::vector<int64_t> shape;
  std::vector<float> values;

  // The values of the first image at that place of the second axis.
  const float* row(size_t index) const {
    return values.data() + index * (values.size() / shape[0] / shape[1]);
  }
};

using Tensors = std::map<std::string, Tensor>;
