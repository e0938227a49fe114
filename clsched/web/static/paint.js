// Turns a plane's values into pixels. It runs here, so that changing the window needs no request.

import { clamp, element, product } from "./dom.js";

const HUES = 256;
const TONES = [[0, 255], [0, 170], [90, 255], [20, 215], [50, 140], [110, 210]]; // The least and most of a colour's parts.
const FLOAT = new Float64Array(1);
const FLOAT_BITS = new Uint32Array(FLOAT.buffer);

const packed = ([red, green, blue, alpha = 255]) => red | (green << 8) | (blue << 16) | (alpha << 24);
const WHEEL = Uint32Array.from({ length: TONES.length * HUES }, (_, n) => {
  const [least, most] = TONES[Math.floor(n / HUES)];
  const part = (shift) => clamp(Math.abs(((6 * (n / HUES) + shift) % 6) - 3) - 1, 0, 1);
  return packed([0, 4, 2].map((shift) => least + part(shift) * (most - least)));
});

/** Where the values of a selection lie, if `across` and `down` are the axes on the screen. */
export function layoutOf(shape, across, down, channelAxis) {
  const [columnStep, rowStep, channelStep] = [across, down, channelAxis].map((axis) => product(shape.slice(axis + 1)));
  return { width: shape[across], height: shape[down], columnStep, rowStep, channelStep };
}

/**
 * Each layer is a channel, with a `window` and a `colour`. Their light adds up, but ink takes its colour away from white.
 * One with no colour is the opacity.
 */
export function windowed(values, { width, height, columnStep, rowStep, channelStep }, layers, isInk) {
  const sums = new Float32Array(4 * width * height).fill(isInk ? 255 : 0);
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
          sums[at] += light * red * (isInk ? -sums[at] / 255 : 1);
          sums[at + 1] += light * green * (isInk ? -sums[at + 1] / 255 : 1);
          sums[at + 2] += light * blue * (isInk ? -sums[at + 2] / 255 : 1);
        }
      }
    }
  });
  return canvasOf(new ImageData(new Uint8ClampedArray(sums), width, height));
}

/** A value has its colour in the palette, or else one unlike those of the values near it. Zero is black, or else clear. */
export function labelled(values, { width, height, columnStep, rowStep }, { clear = false, palette = [] }) {
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const given = Uint32Array.from(palette, (colour) => packed(Array.from(colour ?? [])));
  for (let row = 0, at = 0; row < height; row++) {
    for (let column = 0; column < width; column++, at++) {
      const value = values[row * rowStep + column * columnStep];
      pixels[at] = given[Number(value)] ?? (value ? labelColour(value) : clear ? 0 : 0xff000000);
    }
  }
  return canvasOf(image);
}

/** Steps of the golden angle keep the hues of a run of numbers apart, and the tones tell those that come close. */
function labelColour(value) {
  let bits = typeof value === "bigint" ? Number(BigInt.asUintN(32, value ^ (value >> 32n))) : value;
  if (bits !== (bits | 0) && bits !== bits >>> 0) {
    FLOAT[0] = bits;
    bits = FLOAT_BITS[0] ^ FLOAT_BITS[1];
  }
  return WHEEL[((bits >>> 0) % TONES.length) * HUES + (Math.imul(bits, 0x9e3779b9) >>> 24)];
}

function canvasOf(image) {
  const canvas = element("canvas", { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
