// A tensor of rank 0 or 1: its values around the position, and a plot of them all.

import { getValues, oneAtATime, selection } from "./api.js";
import { byId, clamp, element, formatNumber, formatValue, freshContext, setText } from "./dom.js";
import { places } from "./readout.js";

const LISTED = 100;
const LISTED_BEFORE = 5;
const MOST_COLUMNS = 1024;
const MARGIN = 20;

/** Shows it until the signal aborts. Gives a function that tries again whatever has failed. */
export function showSeries(view, signal, report) {
  const rank = view.tensor.shape.length;
  const parts = view.axes.length > rank ? 2 : 1; // A complex number has two.
  const canvas = element("canvas", { hidden: !rank });
  const list = element("pre");
  let shown, plotted;

  const length = () => view.tensor.shape[0] ?? 1;
  const read = async (span, method) => {
    const spans = [...(rank ? [span] : []), ...(parts > 1 ? [{ start: 0, stop: 2, factor: 1 }] : [])];
    return (await getValues(selection(view.tensor.name, spans, method), signal)).values;
  };

  const refresh = oneAtATime(async () => {
    const { version } = view.tensor;
    const at = rank ? view.position[0] : 0;
    if (signal.aborted || shown === `${version} ${at}`) return;
    try {
      const start = Math.max(0, at - LISTED_BEFORE);
      const values = await read({ start, stop: start + LISTED, factor: 1 }, "stride");
      if (rank && plotted?.version !== version) {
        // Each column of the plot reaches from its least value to its greatest, so no spike is lost.
        const span = { start: 0, stop: length(), factor: Math.ceil(length() / MOST_COLUMNS) };
        plotted = { version, factor: span.factor, least: await read(span, "min"), most: await read(span, "max") };
      }
      const value = (n) => Array.from({ length: parts }, (_, part) => formatValue(values, n * parts + part)).join(", ");
      const line = (n) => `${rank ? `[${start + n}] = ` : ""}${value(n)}`;
      setText(list, Array.from({ length: values.length / parts }, (_, n) => `${line(n)}${rank && start + n === at ? "  ◂" : ""}`).join("\n"));
      byId("readout").value = [...(rank ? places(view, view.position) : []), line(at - start)].join("   ");
      shown = `${version} ${at}`;
      draw();
      report();
    } catch (error) {
      if (signal.aborted) return;
      shown = plotted = undefined;
      list.textContent = byId("readout").value = "";
      draw();
      report(error);
    }
  });

  function draw() {
    const context = freshContext(canvas);
    if (!plotted) return;
    const { least, most, factor } = plotted;
    const finite = [...least, ...most].map(Number).filter(Number.isFinite);
    const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 1];
    const left = (at) => ((at + 0.5) / length()) * canvas.clientWidth;
    const top = (value) => MARGIN + (high > low ? (high - clamp(Number(value), low, high)) / (high - low) : 0.5) * (canvas.clientHeight - 2 * MARGIN);
    ["#6cb6ff", "#f4877d"].slice(0, parts).forEach((colour, part) => {
      context.strokeStyle = context.fillStyle = colour;
      context.beginPath();
      for (let n = part, isBroken = true; n < least.length; n += parts) {
        const [x, from, to] = [left(Math.floor(n / parts) * factor), top(least[n]), top(most[n])];
        if (!isBroken) context.lineTo(x, from);
        context.moveTo(x, to);
        context.fillRect(x - 1, to - 1, 2, from - to + 2);
        isBroken = !Number.isFinite(from + to);
      }
      context.stroke();
    });
    context.fillStyle = "#929cab";
    context.fillRect(left(view.position[0]), 0, 1, canvas.clientHeight);
    context.font = "12px system-ui";
    context.fillText(formatNumber(high, 7), 6, 14);
    context.fillText(formatNumber(low, 7), 6, canvas.clientHeight - 5);
  }

  canvas.onpointerdown = canvas.onpointermove = (event) => {
    if (event.buttons) view.moveTo([0, Math.floor(clamp(event.offsetX / canvas.clientWidth, 0, 1) * length())]);
  };
  view.addEventListener("change", refresh, { signal });
  addEventListener("resize", draw, { signal });
  signal.addEventListener("abort", () => {
    byId("planes").replaceChildren();
    byId("readout").value = "";
  });
  byId("planes").replaceChildren(element("div", { className: "series" }, canvas, list));
  refresh();
  return refresh;
}
