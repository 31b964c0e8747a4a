// Runs the model on the images in self-test/, and compares its results with the expected ones.
import { loadModel, predict, readImage } from "./predict.js";
import { maskPixels } from "./runs.js";

const { limits, images } = await (await fetch("self-test/expected.json")).json();
const count = (items, test) => items.filter(test).length;
const places = ({ box = [], keypoints = [] }) => [...box, ...keypoints.flat()];

function sameMask(wanted, found) {
  const [ours, theirs] = [wanted, found].map(maskPixels);
  const both = count(ours, (inside, at) => inside && theirs[at]);
  const one = count(ours, (inside, at) => inside !== theirs[at]);
  return one <= 10 || both >= limits.mask * (both + one);
}

function sameRow(wanted, found) {
  const [left, top, right, bottom] = wanted.box ?? [0, 0, 0, 0];
  const reach = limits.pixels + limits.box * Math.max(Math.abs(right - left), Math.abs(bottom - top));
  const others = places(found);
  return (
    wanted.label === found.label &&
    Math.abs(wanted.score - found.score) <= limits.points + limits.score * Math.abs(wanted.score) &&
    places(wanted).every((value, at) => Math.abs(value - others[at]) <= reach) &&
    (!wanted.mask || sameMask(wanted.mask, found.mask))
  );
}

/** How many results agree, how many were compared, and whether that is enough. */
function compare(wanted, found) {
  if (wanted.mask) {
    const [ours, theirs] = [wanted.mask, found.mask].map(maskPixels);
    const agree = count(ours, (label, at) => label === theirs[at]);
    const compared = count(ours, (label) => label >= 0);
    return [agree, compared, agree >= limits.mask * compared];
  }
  const key = wanted.detections ? "detections" : "classes";
  const agree = count(wanted[key], (row) => found[key].some((other) => sameRow(row, other)));
  const enough = agree >= Math.round(limits.rows * wanted[key].length);
  const total = count(found[key], ({ score }) => score >= wanted.floor);
  return [agree, wanted[key].length, enough && total - 2 <= wanted.count / limits.rows];
}

async function test(report) {
  const model = await loadModel();
  let [total, failed] = [0, false];
  for (const wanted of images) {
    const image = await readImage(await (await fetch(`self-test/${wanted.image}`)).blob());
    const [agree, compared, passed] = compare(wanted, await predict(model, image));
    report.append(`${passed ? "passed" : "FAILED"}  ${wanted.image}: ${agree} of ${compared} agree\n`);
    [total, failed] = [total + compared, failed || !passed];
  }
  if (!total) report.append("There are no results to compare. Write the client again, with --images.");
  return failed ? "FAILED" : total ? "passed" : "not run";
}

const report = document.getElementById("report");
document.getElementById("verdict").textContent = await test(report).catch((error) => {
  report.append(String(error));
  return "FAILED";
});
