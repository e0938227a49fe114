// Turns a plane's values into pixels. It runs here, so that changing the window needs no request.

/** `layers` has a `start` in the values, a `window` and a `colour` for each channel. The channels' light adds up. */
export function windowed(values, { width, height, columnStep, rowStep }, layers) {
  const image = new ImageData(width, height);
  const pixels = image.data;
  for (const { start, window: [low, high], colour } of layers) {
    const [red, green, blue] = [0, 2, 4].map((at) => parseInt(colour.slice(at, at + 2), 16) / 255);
    const scale = 255 / (high - low);
    for (let row = 0, at = 0; row < height; row++) {
      for (let column = 0; column < width; column++, at += 4) {
        const light = Math.min(255, (Number(values[start + row * rowStep + column * columnStep]) - low) * scale);
        pixels[at + 3] = 255;
        if (light > 0) {
          pixels[at] += light * red;
          pixels[at + 1] += light * green;
          pixels[at + 2] += light * blue;
        }
      }
    }
  }
  return image;
}

/** Zero is black. Any other value has a colour of its own, unlike those of the values near it. */
export function labelled(values, { width, height, columnStep, rowStep }) {
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let row = 0, at = 0; row < height; row++) {
    for (let column = 0; column < width; column++, at++) {
      const value = values[row * rowStep + column * columnStep];
      const bits = typeof value === "bigint" ? Number(BigInt.asUintN(32, value ^ (value >> 32n))) : value;
      pixels[at] = value ? (Math.imul(bits, 0x9e3779b1) >>> 8) | 0xff303030 : 0xff000000;
    }
  }
  return image;
}
