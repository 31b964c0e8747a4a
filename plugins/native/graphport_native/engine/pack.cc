// Laying weights out in the order in which the kernels read them.
#include "kernels.h"

namespace {

// Calls visit(run, view, values, place) for each run of a convolution's input, where `place` is
// that of its first weight within a filter.
template <typename Visit>
void for_each_run(const Layer& layer, const Table& table, Visit visit) {
  int value_bytes = layer.is_int8() ? 1 : 4, place = 0;
  const Window& columns = layer.columns;
  for (int row = 0; row < layer.rows.size; ++row) {
    for (int n = 0; n < layer.source_count; ++n) {
      const View& view = layer.sources[n];
      int pixel = table.layers[view.layer].pixel_bytes(view.bytes);
      bool adjoin = pixel == view.channels * value_bytes && columns.dilation == 1;
      int joined = adjoin ? columns.size : 1, values = joined * view.channels;
      for (int column = 0; column < columns.size; column += joined, place += values) {
        ptrdiff_t offset = ptrdiff_t{column * columns.dilation} * pixel + view.first * value_bytes;
        visit(Run{view.plane(), row * layer.rows.dilation, values * value_bytes, offset}, view,
              values, place);
      }
    }
  }
}

// Blocks are about equally wide, and a split one comes last.
int choose_blocks(const Layer& layer, const Kernels& kernels, Block* blocks) {
  int steps = 0, split_steps = 0, lanes = kernels.lanes;
  for (const Run& run : layer.runs) {
    steps += (run.bytes + 3) / 4;
    split_steps += (run.bytes + 7) / 8;
  }
  int vectors = round_up(layer.channels, lanes) / lanes, split_vectors = vectors > 1 ? 3 : 1;
  int replaced = (split_vectors + 1) / 2, count = 0;
  bool splits = layer.is_int8() && lanes == kMostLanes &&
                layer.channels <= vectors * lanes - lanes / 2 &&
                split_vectors * split_steps < replaced * steps;
  int channel = 0;
  for (int left = vectors - splits * replaced; left;) {
    int rest = round_up(left, kernels.widest_block) / kernels.widest_block,
        width = (left + rest - 1) / rest;
    blocks[count++] = {channel, width, false, 0};
    channel += width * lanes;
    left -= width;
  }
  if (splits) blocks[count++] = {channel, split_vectors, true, 0};
  return count;
}

// A block's weights become [step][output][the step's bytes]. Returns the end of them.
size_t pack_block(Layer& layer, const Table& table, const Block& block, const Kernels& kernels,
                  size_t filter_size) {
  size_t value_bytes = layer.is_int8() ? 1 : 4, step_bytes = block.split ? 8 : 4;
  size_t pitch = size_t{4} * kernels.lanes * block.vectors, end = block.first_weight;
  int outputs = least(static_cast<int>(pitch / step_bytes), layer.channels - block.channel);
  for_each_run(layer, table, [&](const Run& run, const View& view, int values, int place) {
    const float* zeros = &table.layers[view.layer].zero[view.first];
    for (int output = 0; output < outputs; ++output) {
      const int8_t* stored = static_cast<const int8_t*>(layer.stored_weights) +
                             ((block.channel + output) * filter_size + place) * value_bytes;
      for (size_t done = 0, size = run.bytes; done < size; done += step_bytes) {
        memcpy(&layer.weights[end + done / step_bytes * pitch + output * step_bytes], stored + done,
               least(step_bytes, size - done));
      }
      int32_t& first_sum = layer.first_sums[block.channel + (block.split ? 2 * output : output)];
      for (int n = 0; view.bytes && n < values; ++n)
        first_sum -= stored[n] * (static_cast<int>(zeros[n % view.channels]) - kernels.flip);
    }
    end += round_up<size_t>(run.bytes, step_bytes) / step_bytes * pitch;
  });
  return end;
}

bool pack_convolution(Layer& layer, const Table& table, const Kernels& kernels) {
  size_t runs = 0, filter_size = 0, longest = 0;
  for_each_run(layer, table, [&](const Run& run, const View&, int values, int) {
    ++runs;
    filter_size += values;
    longest += round_up(run.bytes, 8);
  });
  size_t padded = round_up(layer.channels, kernels.lanes);
  Array<Block> blocks;
  if (!layer.runs.allocate(runs) || !layer.first_sums.allocate(padded + kernels.lanes) ||
      !layer.weights.allocate(padded * longest) || !blocks.allocate(padded / kernels.lanes)) {
    return false;
  }
  Run* next = layer.runs.begin();
  for_each_run(layer, table, [&](const Run& run, const View&, int, int) { *next++ = run; });
  if (!layer.blocks.allocate(choose_blocks(layer, kernels, blocks.begin()))) return false;
  size_t end = 0;
  for (int n = 0; n < layer.blocks.size(); ++n) {
    blocks[n].first_weight = end;
    end = pack_block(layer, table, layer.blocks[n] = blocks[n], kernels, filter_size);
  }
  return true;
}

// The weights become [vector][row][column][lane].
bool pack_depthwise(Layer& layer, const Kernels& kernels) {
  size_t taps = size_t{1} * layer.rows.size * layer.columns.size, lanes = kernels.lanes;
  if (!layer.weights.allocate(4 * taps * round_up(layer.channels, kernels.lanes))) return false;
  const auto* stored = static_cast<const float*>(layer.stored_weights);
  auto* packed = reinterpret_cast<float*>(layer.weights.begin());
  for (size_t tap = 0; tap < taps; ++tap) {
    for (int channel = 0; channel < layer.channels; ++channel) {
      packed[(channel / lanes * taps + tap) * lanes + channel % lanes] = *stored++;
    }
  }
  return true;
}

}  // namespace

bool pack(Layer& layer, const Table& table, const Kernels& kernels) {
  if (layer.kind == Kind::kConvolution) return pack_convolution(layer, table, kernels);
  return layer.kind != Kind::kDepthwise || pack_depthwise(layer, kernels);
}
