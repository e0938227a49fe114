// The place and the value under the pointer, or else under the crosshair.

import { getValues, oneAtATime, selection, single } from "./api.js";
import { byId, clamp, formatValue, unitSymbol } from "./dom.js";
import { getLabels } from "./overlay.js";

/** `locate` gives a position, with null along a projection. This gives a function that brings the text up to date. */
export function showReadout(view, locate, signal) {
  let lastRead;
  const refresh = oneAtATime(async () => {
    const position = locate();
    const key = JSON.stringify([position, view.tensor.version, view.isBlended, view.overlay.tensor?.version]);
    if (signal.aborted || key === lastRead) return;
    const text = await read(view, position, signal).catch(() => "");
    lastRead = text && key;
    if (!signal.aborted) byId("readout").value = text;
  });
  signal.addEventListener("abort", () => (byId("readout").value = ""));
  return refresh;
}

/** The picture may hold means, so the value is read from the tensor itself. */
async function read(view, position, signal) {
  const { tensor, axes, channelAxis, isBlended } = view;
  const whole = (axis) => position[axis] === null || (axis === channelAxis && isBlended);
  const spans = axes.map(({ size }, axis) => (whole(axis) ? { start: 0, stop: size, factor: position[axis] === null ? size : 1 } : single(position[axis])));
  const [{ values }, labels] = await Promise.all([getValues(selection(tensor.name, spans, "max"), signal), getLabels(view, spans, signal)]);
  const index = position.map((at, axis) => (whole(axis) ? ":" : at)).join(", ");
  const value = `${position.includes(null) ? "max " : ""}[${index}] = ${Array.from(values, (_, n) => formatValue(values, n)).join(", ")}`;
  return [...places(view, position), value, ...(labels ? [`label ${formatValue(labels.values, 0)}`] : [])].join("   ");
}

/** An affine takes the indices along x, y and z, in the order in which those axes stand, to a place in the world. */
export function places({ axes, space, tensor, channelAxis }, position) {
  const { affine } = tensor.attrs;
  const xyz = axes.flatMap(({ name, placed }, axis) => (placed && ["x", "y", "z"].includes(name) ? [axis] : []));
  const isRow = (row) => Array.isArray(row) && row.length === 4 && row.every(Number.isFinite);
  const isFlat = xyz.length === 2 && axes.every(({ name }) => name !== "z");
  const inWorld = (xyz.length === 3 || isFlat) && Array.isArray(affine) && affine.length === 4 && affine.every(isRow);
  const indices = [...xyz.map((axis) => position[axis]), ...(isFlat ? [0] : []), 1];
  const world = !inWorld || indices.includes(null) ? [] : [..."xyz"].map((name, n) => {
    const at = affine[n].reduce((sum, term, column) => sum + term * indices[column], 0);
    return place({ ...axes[xyz[0]], name: n ? name : "world x", spacing: Math.hypot(...affine[n].slice(0, 3)) }, at);
  });
  const others = [...new Set([...space, ...axes.keys()])].filter((axis) => {
    const { unit, spacing, origin } = axes[axis];
    return (unit || spacing !== 1 || origin) && position[axis] !== null && axis !== channelAxis && !(inWorld && xyz.includes(axis));
  });
  return [...world, ...others.map((axis) => place(axes[axis], axes[axis].origin + position[axis] * axes[axis].spacing))];
}

/** It has the digits to tell a hundred-thousandth of a sample. */
function place(axis, at) {
  const decimals = clamp(5 - Math.floor(Math.log10(Math.abs(axis.spacing))), 0, 100);
  return `${axis.name} ${Number(Number(at.toPrecision(15)).toFixed(decimals))} ${unitSymbol(axis)}`.trim();
}
