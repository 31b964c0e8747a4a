// Runs the model on the images in self-test/, and compares its results with the expected ones.
import { loadModel, predict, readImage } from "./predict.js";
import { maskPixels } from "./runs.js";

const { limits, images } = await (await fetch("self-test/expected.json")).json();
const count = (items, test) => items.filter(test).length;
const places = ({ box = [], keypoints = [] }) => [...box, ...keypoints.flat()];
const scores = (row) => [row.score, ...(row.keypoint_scores ?? [])];
const sameScore = (wanted, found) =>
  Math.abs(wanted - found) <= Math.min(limits.points + limits.score * Math.abs(wanted), limits.most);
const FEW_PIXELS = 10;

function sameMask(wanted, found) {
  const [ours, theirs] = [wanted, found].map(maskPixels);
  const both = count(ours, (inside, at) => inside && theirs[at]);
  const one = count(ours, (inside, at) => inside !== theirs[at]);
  return one <= FEW_PIXELS || both >= limits.mask * (both + one);
}

function sameRow(wanted, found) {
  const [left, top, right, bottom] = wanted.box ?? [0, 0, 0, 0];
  const reach = limits.pixels + limits.box * Math.max(Math.abs(right - left), Math.abs(bottom - top));
  const others = places(found);
  return (
    wanted.label === found.label &&
    wanted.name === found.name &&
    scores(wanted).every((score, at) => sameScore(score, scores(found)[at])) &&
    places(wanted).every((value, at) => Math.abs(value - others[at]) <= reach) &&
    (!wanted.mask || sameMask(wanted.mask, found.mask))
  );
}

/** How many results agree, how many were compared, and whether that is enough. */
function compare(wanted, found) {
  if (wanted.mask) {
    const [ours, theirs] = [wanted.mask, found.mask].map(maskPixels);
    const labels = [...new Set(wanted.mask.labels)].filter((label) => label >= 0);
    const agree = count(labels, (label) => {
      const both = count(ours, (each, at) => each === label && theirs[at] === label);
      return both + FEW_PIXELS >= limits.mask * count(ours, (each) => each === label);
    });
    return [agree, labels.length, agree === labels.length];
  }
  const key = wanted.detections ? "detections" : "classes";
  const agree = count(wanted[key], (row) => found[key].some((other) => sameRow(row, other)));
  const enough = agree >= Math.round(limits.rows * wanted[key].length);
  const total = count(found[key], ({ score }) => score >= wanted.floor);
  return [agree, wanted[key].length, enough && total - 2 <= wanted.count / limits.rows];
}

async function test(report) {
  const model = await loadModel();
  const shows = images.some((each) => each.count);
  let failed = false;
  for (const wanted of images) {
    const image = await readImage(await (await fetch(`self-test/${wanted.image}`)).blob());
    const [agree, compared, passed] = compare(wanted, await predict(model, image));
    report.append(`${passed ? "passed" : "FAILED"}  ${wanted.image}: ${agree} of ${compared} agree\n`);
    failed ||= !passed;
  }
  if (!shows) report.append("There are no results to compare. Write the client again, with --images.");
  return failed ? "FAILED" : shows ? "passed" : "not run";
}

const report = document.getElementById("report");
document.getElementById("verdict").textContent = await test(report).catch((error) => {
  report.append(String(error));
  return "FAILED";
});
