// The page: it takes a photo, and draws the results.
import { loadModel, predict, readImage } from "./predict.js";
import { maskPixels } from "./runs.js";

const element = (id) => document.getElementById(id);
const say = (text) => (element("status").textContent = text);
const colourOf = (label) =>
  [0, 2, 4].map((turn) => Math.round(165 + 90 * Math.cos(2.4 * label + turn + 4)));
let last;

function tint(image, mask, colourAt) {
  maskPixels(mask).forEach((value, pixel) => {
    colourAt(value)?.forEach((level, channel) => {
      image.data[4 * pixel + channel] = (image.data[4 * pixel + channel] + level) / 2;
    });
  });
}

function draw(original, result) {
  const { width, height } = original;
  const lowest = element("lowest").valueAsNumber || 0;
  const shown = (result.detections ?? result.classes).filter(({ score = 1 }) => score >= lowest);
  const image = new ImageData(original.data.slice(), width, height);
  if (result.mask) {
    const colours = new Map(shown.map(({ label }) => [label, colourOf(label)]));
    tint(image, result.mask, (label) => colours.get(label));
  }
  for (const { mask, label } of shown) {
    const colour = colourOf(label);
    if (mask) tint(image, mask, (inside) => (inside ? colour : null));
  }
  const pen = Object.assign(element("picture"), { width, height }).getContext("2d");
  const unit = Math.max(width, height, 400) / 400;
  pen.putImageData(image, 0, 0);
  Object.assign(pen, { lineWidth: unit, font: `${11 * unit}px sans-serif` });
  for (const { box, label, name, score, keypoints = [] } of shown.filter((each) => each.box)) {
    pen.strokeStyle = pen.fillStyle = `rgb(${colourOf(label)})`;
    pen.strokeRect(box[0], box[1], box[2] - box[0], box[3] - box[1]);
    pen.fillText(`${name} ${score.toFixed(2)}`, box[0], Math.max(box[1] - 3 * unit, 11 * unit));
    for (const [x, y] of keypoints) pen.fillRect(x - unit, y - unit, 2 * unit, 2 * unit);
  }
  const lines = shown.map(({ name, score, pixels }) => {
    const amount = score?.toFixed(3) ?? `${((100 * pixels) / (width * height)).toFixed(1)}%`;
    return Object.assign(document.createElement("li"), { textContent: `${amount} ${name}` });
  });
  element("found").replaceChildren(...lines);
}

async function show(file) {
  say("Running the model.");
  element("results").textContent = "";
  const image = await readImage(file);
  const result = await predict(await model, image);
  if (file !== element("photo").files[0]) return; // another one was chosen meanwhile
  last = [image, result];
  draw(...last);
  element("results").textContent = JSON.stringify({ image: file.name, ...result });
  say("Done.");
}

say("Choose a photo. It stays on this device.");
const model = loadModel();
model.catch((error) => say(`The model cannot be loaded: ${error.message}`));
element("lowest").onchange = () => last && draw(...last);
element("photo").onchange = ({ target: { files } }) => {
  if (files.length) show(files[0]).catch((error) => say(`That failed: ${error.message}`));
};
