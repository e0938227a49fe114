// The histogram, with the window over it.

import { clamp, freshContext } from "./dom.js";

const MARGIN = 8;
const REACH = 0.5; // The axis follows the window up to this share of the bins' range beyond them.

export function showHistogram(view, canvas, signal) {
  let drag;
  const histogram = () => view.histograms.get(view.channel);

  /** The values at the two ends. They stay put during a drag, or the handle would run away from the pointer. */
  function range() {
    const { first, last } = histogram();
    const [low, high] = view.window();
    const reach = REACH * (last - first);
    return drag?.range ?? [clamp(low, first - reach, first), clamp(high, last, last + reach)];
  }

  function pixelOf(value) {
    const [first, last] = range();
    return MARGIN + ((value - first) / (last - first)) * (canvas.clientWidth - 2 * MARGIN);
  }

  function valueAt(pixel) {
    const [first, last] = range();
    return first + ((pixel - MARGIN) / (canvas.clientWidth - 2 * MARGIN)) * (last - first);
  }

  /** A limit that lies beyond an end has its handle there. */
  const handles = () => view.window().map((limit) => clamp(pixelOf(limit), MARGIN / 2, canvas.clientWidth - MARGIN / 2));

  function draw() {
    const context = freshContext(canvas);
    if (!histogram()) return;
    const { counts, first, last } = histogram();
    const [left, right] = handles();
    const height = canvas.clientHeight;
    context.fillStyle = "#6cb6ff22";
    context.fillRect(left, 0, right - left, height);

    // The counts are on a logarithmic scale, since the background of an image outnumbers all else.
    const tallest = Math.log1p(Math.max(1, ...counts));
    const width = (pixelOf(last) - pixelOf(first)) / counts.length;
    counts.forEach((count, bin) => {
      context.rect(pixelOf(first) + bin * width, height, width, (-Math.log1p(count) / tallest) * (height - MARGIN));
    });
    context.fillStyle = `#${view.tensor.colours ? "FFFFFF" : view.tensor.channels[view.channel]?.colour ?? "FFFFFF"}88`;
    context.fill();

    context.fillStyle = context.strokeStyle = "#6cb6ff";
    context.stroke(new Path2D(`M${left} 0V${height}L${right} 0V${height}`));
    for (const edge of [left, right]) context.fillRect(edge - 3, height / 2 - 9, 6, 18);
  }

  canvas.onpointerdown = (event) => {
    if (!histogram()) return;
    canvas.setPointerCapture(event.pointerId);
    const [left, right] = handles();
    const x = event.offsetX;
    const edge = x > left + MARGIN && x < right - MARGIN ? undefined : Number(x >= (left + right) / 2);
    drag = { range: range(), window: view.window(), edge, from: valueAt(x) };
    if (edge !== undefined) canvas.onpointermove(event);
  };
  canvas.onpointermove = (event) => {
    if (!drag) return;
    const value = valueAt(event.offsetX);
    view.setWindow(drag.edge === undefined ? drag.window.map((limit) => limit + value - drag.from) : drag.window.with(drag.edge, value));
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    drag = undefined;
    draw();
  };
  view.addEventListener("change", draw, { signal });
  addEventListener("resize", draw, { signal });
  draw();
}
