// What the mouse, fingers and keys do in a plane.

import { getJson, selection, single } from "./api.js";
import { clamp } from "./dom.js";

const DRAG_PIXELS = 4;
const PAN_PIXELS = 40;
const STEPS = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10 };
const PANS = { ArrowUp: [0, -1], ArrowRight: [1, 0], ArrowDown: [0, 1], ArrowLeft: [-1, 0] };

/** `zoom` takes a factor and perhaps some anchors. `onHover` gets the pointer's event, or nothing when it leaves. */
export function listen(plane, { number, zoom, onHover }) {
  const { canvas, view } = plane;
  const pointers = new Map();
  const isInSight = (axis) => view.space.includes(axis) || (axis === view.channelAxis && view.isBlended);
  const steppedAxis = () => plane.through ?? view.axes.findIndex((_, axis) => !isInSight(axis));
  const step = (count, axis = steppedAxis()) => axis >= 0 && view.moveTo([axis, view.position[axis] + count]);
  let press;

  /** The middle of the fingers that are down, and how far apart the first two are. */
  function grip() {
    const [first, second = first] = pointers.values();
    const [clientX, clientY] = ["clientX", "clientY"].map((key) => (first[key] + second[key]) / 2);
    return { clientX, clientY, span: Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY) };
  }

  function drag(before, after) {
    const [held, now] = [plane.pointed(before), plane.pointed(after)];
    view.pan(held.map(([axis, at], n) => [axis, at - now[n][1]]));
    if (before.span && after.span) zoom(after.span / before.span, plane.pointed(after));
  }

  canvas.onpointerdown = (event) => {
    if (event.button === 2) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    press = pointers.size === 1 ? event : undefined;
  };
  canvas.onpointermove = (event) => {
    if (press && Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) > DRAG_PIXELS) press = undefined;
    if (pointers.has(event.pointerId) && !press) {
      const before = grip();
      pointers.set(event.pointerId, event);
      drag(before, grip());
    }
    onHover(event);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    if (press && event.type === "pointerup") click(plane, press);
    pointers.delete(event.pointerId);
    press = undefined;
  };
  canvas.onpointerleave = () => onHover();
  canvas.ondblclick = () => view.toggleEnlarged(number);
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (event.shiftKey) return step(Math.sign(event.deltaY || event.deltaX));
    // A touchpad's pinch comes as small turns of the wheel, with the control key.
    zoom(2 ** clamp(-event.deltaY / (event.deltaMode ? 10 : event.ctrlKey ? 100 : 400), -1, 1), plane.pointed(event));
  };
  canvas.onkeydown = (event) => {
    const { key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key in PANS && (event.shiftKey || steppedAxis() < 0)) {
      view.pan([plane.across, plane.down].map((axis, n) => [axis, (PANS[key][n] * PAN_PIXELS) / plane.mapping(axis).step]));
    } else if (key in STEPS) step(STEPS[key]);
    else if (["+", "=", "-"].includes(key)) zoom(key === "-" ? 0.5 : 2);
    else if (key === "0") view.fit();
    else if (key === "Enter") view.toggleEnlarged(number);
    else return;
    event.preventDefault();
  };
}

/** In a projection the crosshair goes to the very sample that gave the pixel, in whichever channel is the brightest. */
async function click(plane, event) {
  const { view, shown, signal } = plane;
  view.moveTo(...plane.pointed(event).map(([axis, at]) => [axis, Math.floor(at)]));
  if (!view.isProjected || !shown) return;
  const clicked = view.position.join();
  const spans = view.position.map((at, axis) => {
    if (!view.space.includes(axis)) return single(at);
    const factor = axis === plane.through ? view.axes[axis].size : shown.spans[axis].factor;
    return { start: at - (at % factor), stop: at - (at % factor) + factor };
  });
  const channels = view.isBlended ? [...Array(view.tensor.colours || view.channelCount).keys()] : [view.channel];
  const peaks = channels.map(async (channel) => {
    const { name, index } = selection(view.tensor.name, spans.map((span, axis) => (axis === view.channelAxis ? single(channel) : span)));
    const { at, value } = await getJson("peak", { name, index }, signal);
    const [low, high] = view.window(channel) ?? [0, 1];
    return { at, light: value === null ? -Infinity : (value - low) / (high - low) };
  });
  // If a request fails, so does the plane's own, which says why.
  const [peak] = (await Promise.all(peaks).catch(() => [])).sort((a, b) => b.light - a.light);
  if (peak && view.position.join() === clicked) view.moveTo(...view.space.map((axis) => [axis, spans[axis].start + peak.at[axis]]));
}
