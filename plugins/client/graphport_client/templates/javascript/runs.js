// Masks are given as runs of one value, since that is far shorter.

/** A mask's value at each pixel, row by row: a label, or 1 inside an object and 0 outside. */
export function maskPixels({ size: [height, width], labels, lengths, counts }) {
  const pixels = new Int32Array(height * width);
  let start = 0;
  if (labels) {
    lengths.forEach((length, run) => pixels.fill(labels[run], start, (start += length)));
    return pixels;
  }
  // COCO's compressed form, whose runs go down the columns.
  const runs = [];
  let [value, shift] = [0, 0];
  for (const letter of counts) {
    const bits = letter.charCodeAt(0) - 48;
    value += (bits & 31) * 2 ** shift;
    shift += 5;
    if (bits & 32) continue;
    runs.push(value - (bits & 16 ? 2 ** shift : 0) + (runs.length > 2 ? runs.at(-2) : 0));
    [value, shift] = [0, 0];
  }
  runs.forEach((length, run) => {
    for (const end = start + length; start < end; start++) {
      pixels[(start % height) * width + Math.floor(start / height)] = run % 2;
    }
  });
  return pixels;
}
