// What is being looked at: the tensor, the position in it, the zoom and the windows. It touches no element.

import { clamp } from "./dom.js";

const METERS = {
  kilometer: 1e3, meter: 1, inch: 0.0254, centimeter: 1e-2, millimeter: 1e-3,
  micrometer: 1e-6, nanometer: 1e-9, angstrom: 1e-10, picometer: 1e-12,
};
const SYMBOLS = {
  kilometer: "km", meter: "m", inch: "in", centimeter: "cm", millimeter: "mm", micrometer: "µm", nanometer: "nm",
  angstrom: "Å", picometer: "pm", second: "s", millisecond: "ms", microsecond: "µs", minute: "min", hour: "h",
};
const COLOURS = ["#f4877d", "#7bd88f", "#6cb6ff"];
const MOST_RATIO = 1e9; // Between two spacings. It keeps every length finite.

export const unitSymbol = ({ unit }) => (Object.hasOwn(SYMBOLS, unit) ? SYMBOLS[unit] : unit ?? "");

export class View extends EventTarget {
  constructor(tensor) {
    super();
    const { axes } = tensor;
    const space = axes.flatMap(({ kind }, axis) => (kind === "space" ? [axis] : []));
    const named = [..."xyz"].slice(0, space.length).map((name) => space.find((axis) => axes[axis].name === name));

    this.tensor = tensor;
    /** The axes of space, as x, y and perhaps z. */
    this.space = named.includes(undefined) ? space.reverse() : named;
    this.channelAxis = axes.findIndex(({ kind }) => kind === "channel");
    this.position = axes.map(({ kind, size }) => (kind === "space" ? Math.floor(size / 2) : 0));
    /** For each axis, the point at the middle of the planes, as a share of the axis. */
    this.centre = axes.map(() => 0.5);
    this.zoom = 1;
    /** The [low, high] that the user has set for each channel. The others follow the data. */
    this.windows = [];
    this.switches = {
      projection: false,
      composite: tensor.channels.length > 1 && tensor.channels.length <= 6 && !tensor.dtype.startsWith("complex"),
      labels: false,
      crosshair: true,
      // Volumes that are stored as x, y, z come from medical scanners, whose y and z point up.
      upward: this.space.length === 3 && this.space[0] < this.space[1] && this.space[1] < this.space[2],
      follow: true,
    };
  }

  get axes() {
    return this.tensor.axes;
  }

  /** Whether another version of the tensor differs only as an append or a write could make it. */
  suits(tensor) {
    const layout = ({ dtype, shape, axes, channels }) =>
      JSON.stringify([dtype, shape.slice(1), channels.length, axes.map(({ name, kind }) => [name, kind])]);
    return layout(tensor) === layout(this.tensor);
  }

  update(tensor) {
    const last = tensor.axes[0].size - 1;
    const follows = this.switches.follow && last >= this.axes[0].size;
    this.position[0] = follows ? last : Math.min(this.position[0], last);
    this.grown ||= last >= this.axes[0].size;
    this.tensor = tensor;
    this.changed();
  }

  moveTo(axis, position) {
    this.position[axis] = clamp(position, 0, this.axes[axis].size - 1);
    // Someone who steps back through a growing tensor wants to stay there.
    if (axis === 0 && this.grown) this.switches.follow = this.position[0] === this.axes[0].size - 1;
    this.changed();
  }

  setSwitch(name, on) {
    this.switches[name] = on;
    if (name === "follow" && on) this.position[0] = this.axes[0].size - 1;
    this.changed();
  }

  setZoom(zoom) {
    this.zoom = clamp(zoom, 0.25, Math.max(4, ...this.space.map((axis) => this.axes[axis].size / 2)));
    this.changed();
  }

  fit() {
    this.centre.fill(0.5);
    this.setZoom(1);
  }

  /** The channel whose window the controls show. */
  get channel() {
    return this.tensor.channels.length > 1 ? this.position[this.channelAxis] : 0;
  }

  window(channel = this.channel) {
    const { low, high } = this.tensor.channels[channel];
    return this.windows[channel] ?? [low, high];
  }

  /** With no limits, the window follows the data again. Limits that are out of order change nothing. */
  setWindow(limits) {
    if (!limits || (limits.every(Number.isFinite) && limits[0] < limits[1])) this.windows[this.channel] = limits;
    this.changed();
  }

  /**
   * The length of one sample, where that of x is 1. Only axes with comparable units have proportions, so each is measured
   * against the first that it can be compared with. Seconds against micrometers then give square samples.
   */
  spacing(axis) {
    const own = this.axes[axis];
    const conversion = ({ unit }) => (unit === own.unit ? 1 : METERS[own.unit] / METERS[unit]);
    const first = this.space.map((other) => this.axes[other]).find(conversion);
    return clamp(Math.abs(own.spacing / first.spacing) * conversion(first), 1 / MOST_RATIO, MOST_RATIO);
  }

  length(axis) {
    return this.axes[axis].size * this.spacing(axis);
  }

  colour(axis) {
    return COLOURS[this.space.indexOf(axis)] ?? COLOURS[2];
  }

  changed() {
    this.dispatchEvent(new Event("change"));
  }
}
