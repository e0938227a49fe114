// Turns a plane's values into pixels. It runs here, so that changing the window needs no request.

import { element, product } from "./dom.js";

/** Where the values of a selection lie, if `across` and `down` are the axes on the screen. */
export function layoutOf(shape, across, down, channelAxis) {
  const [columnStep, rowStep, channelStep] = [across, down, channelAxis].map((axis) => product(shape.slice(axis + 1)));
  return { width: shape[across], height: shape[down], columnStep, rowStep, channelStep };
}

/** Each layer is a channel, with a `window` and a `colour`. Their light adds up. One with no colour is the opacity. */
export function windowed(values, { width, height, columnStep, rowStep, channelStep }, layers) {
  const sums = new Float32Array(4 * width * height);
  for (let at = 3; at < sums.length; at += 4) sums[at] = 255;
  layers.forEach(({ window: [low, high], colour }, number) => {
    const [red, green, blue] = [0, 2, 4].map((at) => parseInt(colour?.slice(at, at + 2), 16) / 255);
    const scale = 255 / 2 / (high / 2 - low / 2); // Halves have a difference that cannot overflow.
    for (let row = 0, at = 0; row < height; row++) {
      for (let column = 0; column < width; column++, at += 4) {
        const value = Number(values[number * channelStep + row * rowStep + column * columnStep]);
        const light = Math.min(255, (value - low) * scale);
        if (!colour) {
          sums[at + 3] = light;
        } else if (light > 0) {
          sums[at] += light * red;
          sums[at + 1] += light * green;
          sums[at + 2] += light * blue;
        }
      }
    }
  });
  return canvasOf(new ImageData(new Uint8ClampedArray(sums), width, height));
}

/** Any value but zero has a colour of its own, unlike those of the values near it. Zero is black, or else clear. */
export function labelled(values, { width, height, columnStep, rowStep }, { clear }) {
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let row = 0, at = 0; row < height; row++) {
    for (let column = 0; column < width; column++, at++) {
      const value = values[row * rowStep + column * columnStep];
      const bits = typeof value === "bigint" ? Number(BigInt.asUintN(32, value ^ (value >> 32n))) : value;
      pixels[at] = value ? (Math.imul(bits, 0x9e3779b1) >>> 8) | 0xff303030 : clear ? 0 : 0xff000000;
    }
  }
  return canvasOf(image);
}

function canvasOf(image) {
  const canvas = element("canvas", { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
