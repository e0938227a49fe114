// The histogram, with the window over it.

import { freshContext } from "./dom.js";

const MARGIN = 8;

export function showHistogram(view, canvas, signal) {
  let drag;

  /** The values at the two ends. They stay put during a drag, or the handle would run away from the pointer. */
  function range() {
    const { least, most } = view.tensor.channels[view.channel];
    const [low, high] = view.window();
    return drag?.range ?? [Math.min(least, low), Math.max(most, high)];
  }

  function pixelOf(value) {
    const [first, last] = range();
    return MARGIN + ((value - first) / (last - first)) * (canvas.clientWidth - 2 * MARGIN);
  }

  function draw() {
    const { counts, least, most, colour } = view.tensor.channels[view.channel];
    const [left, right] = view.window().map(pixelOf);
    const height = canvas.clientHeight;
    const context = freshContext(canvas);
    context.fillStyle = "#6cb6ff22";
    context.fillRect(left, 0, right - left, height);

    // The counts are on a logarithmic scale, since the background of an image outnumbers all else.
    const tallest = Math.log1p(Math.max(1, ...counts));
    const width = (pixelOf(most) - pixelOf(least)) / counts.length;
    counts.forEach((count, bin) => {
      context.rect(pixelOf(least) + bin * width, height, width, (-Math.log1p(count) / tallest) * (height - MARGIN));
    });
    context.fillStyle = `#${colour === "000000" ? "FFFFFF" : colour}88`;
    context.fill();

    context.fillStyle = context.strokeStyle = "#6cb6ff";
    context.stroke(new Path2D(`M${left} 0V${height}L${right} 0V${height}`));
    for (const edge of [left, right]) context.fillRect(edge - 3, height / 2 - 9, 6, 18);
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    const [left, right] = view.window().map(pixelOf);
    const x = event.offsetX;
    const inside = x > left + MARGIN && x < right - MARGIN;
    const moves = inside ? [true, true] : [x < (left + right) / 2, x >= (left + right) / 2];
    drag = { range: range(), window: view.window(), moves, from: inside ? x : moves[0] ? left : right };
    canvas.onpointermove(event);
  };
  canvas.onpointermove = (event) => {
    if (!drag) return;
    const shift = ((event.offsetX - drag.from) / (canvas.clientWidth - 2 * MARGIN)) * (drag.range[1] - drag.range[0]);
    view.setWindow(drag.window.map((limit, n) => limit + drag.moves[n] * shift));
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    drag = undefined;
    draw();
  };
  view.addEventListener("change", draw, { signal });
  addEventListener("resize", draw, { signal });
  draw();
}
