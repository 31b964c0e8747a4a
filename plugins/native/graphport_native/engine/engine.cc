#include "engine.h"

#include "image.h"
#include "select.h"

namespace {

constexpr int kMostThreads = 256;

// All that a call changes. There is one for each of the calls that have run at the same time.
struct Workspace {
  Network network;
  Canvas canvas;
  Selector selector;
  Array<Workspace> next_idle;
};

}  // namespace

struct Engine {
  Table table;
  const Kernels* kernels;
  int threads;
  pthread_mutex_t mutex;
  // Arrays of one, which own what they hold.
  Array<Workspace> idle;
  Array<Engine> self;
};

namespace {

template <typename Work>
int with_workspace(Engine* engine, Work work) {
  if (!engine) return kBadArgument;
  Array<Workspace> own;
  pthread_mutex_lock(&engine->mutex);
  own.swap(engine->idle);
  if (own.size()) engine->idle.swap(own[0].next_idle);
  pthread_mutex_unlock(&engine->mutex);
  if (!own.size()) {
    if (!own.allocate(1)) return kNoMemory;
    if (Status status = own[0].network.start(engine->table, *engine->kernels, engine->threads))
      return status;
  }
  Status status = work(own[0]);
  pthread_mutex_lock(&engine->mutex);
  own[0].next_idle.swap(engine->idle);
  engine->idle.swap(own);
  pthread_mutex_unlock(&engine->mutex);
  return status;
}

void write_map(const Network& network, const View& view, float* to) {
  const Plane& plane = network.plane(view);
  ptrdiff_t cells = ptrdiff_t{plane.height} * plane.width;
  for (int y = 0; y < plane.height; ++y) {
    for (int x = 0; x < plane.width; ++x, ++to) {
      const float* values = network.values(view, y, x);
      for (int channel = 0; channel < view.channels; ++channel)
        to[channel * cells] = values[channel];
    }
  }
}

void write_decoded(const Table& table, const Decoder& decoder, float* to) {
  for (int level = 0; level < table.levels.size(); ++level) {
    decoder.for_each_anchor(level, true, [&](const Anchor& anchor) {
      decoder.box(anchor, to);
      float factor = to[4] = decoder.factor(anchor);
      to += 5;
      const float* values = decoder.class_values(anchor);
      for (int label = 0; label < table.head.classes; ++label)
        *to++ = decoder.class_score(values[label]) * factor;
      decoder.keypoints(anchor, to);
      to += table.head.row_words() - sizeof(Detection) / 4;
    });
  }
}

void to_original(Detection& detection, const Canvas& canvas, const Head& head) {
  auto move = [&](float* points, int count, bool clips) {
    for (int n = 0; n < 2 * count; ++n) {
      const Span& span = n % 2 ? canvas.rows : canvas.columns;
      points[n] = span.to_original(points[n]);
      if (clips) points[n] = clamp(points[n], 0.f, static_cast<float>(span.original));
    }
  };
  move(detection.box, 2, head.clip_to_image);
  move(detection.keypoints(), head.keypoints, head.clip_keypoints);
}

// With a canvas, the input is drawn first.
Status run(Workspace& workspace, const Input& input, const Canvas* canvas,
           const EngineResults& results) {
  Network& network = workspace.network;
  const Table& table = network.table();
  bool detects = table.head.task == Task::kDetection;
  if (((results.detections || results.decoded) && !detects) ||
      (results.detections && (!results.count || results.capacity < 0)) ||
      (results.scores && table.head.task != Task::kClassification)) {
    return kBadArgument;
  }
  if (Status status = network.resize(input.height, input.width)) return status;
  Team& team = network.team();
  team.run([&](int member) {
    if (canvas) {
      canvas->draw(network.kernels(), team.share(member, input.height),
                   team.share(member + 1, input.height), member);
      team.wait_for_all();
    }
    network.run(input, member);
  });

  for (int n = 0; results.maps && n < table.outputs.size(); ++n)
    write_map(network, table.outputs[n], results.maps[n]);
  if (results.scores) classify(network, results.scores);
  Decoder decoder(network, input.height, input.width);
  if (results.decoded) write_decoded(table, decoder, results.decoded);
  if (!results.detections) return kOk;
  Detections found = {results.detections, results.capacity, 0};
  Status status = workspace.selector.select(table, decoder, found);
  for (int n = 0; canvas && n < found.count; ++n)
    to_original(found.at(n, table.head), *canvas, table.head);
  *results.count = found.count;
  return status;
}

const Kernels* find_kernels(const char* name) {
  const Kernels* kernels = supported_kernels(0);
  for (int place = 1; kernels && name && strcmp(kernels->name, name) != 0; ++place)
    kernels = supported_kernels(place);
  return kernels;
}

}  // namespace

const char* engine_kernels(int place) {
  const Kernels* kernels = place < 0 ? nullptr : supported_kernels(place);
  return kernels ? kernels->name : nullptr;
}

int engine_open(const void* table, size_t size, int threads, const char* name, Engine** opened) {
  if (!opened) return kBadArgument;
  *opened = nullptr;
  const Kernels* kernels = find_kernels(name);
  if (!table || !kernels || threads < 1 || threads > kMostThreads) return kBadArgument;
  Array<Engine> own;
  if (!own.allocate(1)) return kNoMemory;
  Engine& engine = own[0];
  if (Status status = read_table(table, size, engine.table)) return status;
  for (Layer& layer : engine.table.layers) {
    if (!pack(layer, engine.table, *kernels)) return kNoMemory;
  }
  engine.kernels = kernels;
  engine.threads = threads;
  pthread_mutex_init(&engine.mutex, nullptr);
  engine.self.swap(own);
  *opened = &engine;
  return kOk;
}

void engine_facts(const Engine* engine, EngineFacts* facts) {
  const Table& table = engine->table;
  const Head& head = table.head;
  *facts = {table.input_channels, table.outputs.size(),     head.classes,
            head.keypoints,       head.has_keypoint_scores, head.max_detections};
}

void engine_close(Engine* engine) {
  Array<Engine> own;
  if (engine) own.swap(engine->self);
}

int engine_run_image(Engine* engine, const uint8_t* pixels, int width, int height, size_t row_bytes,
                     const EngineResults* results) {
  return with_workspace(engine, [&](Workspace& workspace) {
    const Resizing& rule = engine->table.resizing;
    if (rule.filter == Filter::kNone) return kBadArgument;
    Canvas& canvas = workspace.canvas;
    Image image = {pixels, height, width, static_cast<ptrdiff_t>(row_bytes)};
    if (Status status = canvas.prepare(rule, image, engine->threads)) return status;
    return run(workspace, canvas.input(), &canvas, *results);
  });
}

int engine_run(Engine* engine, const void* input, int is_bytes, int width, int height,
               const EngineResults* results) {
  if (!input) return kBadArgument;
  return with_workspace(engine, [&](Workspace& workspace) {
    return run(workspace, {input, is_bytes != 0, height, width}, nullptr, *results);
  });
}

int engine_shapes(Engine* engine, int width, int height, int32_t* shapes, int64_t* anchors) {
  return with_workspace(engine, [&](Workspace& workspace) {
    Network& network = workspace.network;
    if (Status status = network.resize(height, width)) return status;
    for (const View& output : engine->table.outputs) {
      *shapes++ = output.channels;
      *shapes++ = network.plane(output).height;
      *shapes++ = network.plane(output).width;
    }
    *anchors = 0;
    for (const Level& level : engine->table.levels) {
      const Plane& gate = network.plane(level.gate);
      *anchors += int64_t{gate.height} * gate.width * level.prior_count;
    }
    return kOk;
  });
}
