// The one owner of what is being looked at. The address, the controls and the picture all follow its "change" event.
// It touches no element, and makes no request.

import { clamp } from "./dom.js";

const METERS = {
  kilometer: 1e3, meter: 1, inch: 0.0254, centimeter: 1e-2, millimeter: 1e-3,
  micrometer: 1e-6, nanometer: 1e-9, angstrom: 1e-10, picometer: 1e-12,
};
const COLOURS = ["#f4877d", "#7bd88f", "#6cb6ff"];
const MOST_RATIO = 1e9; // Between two spacings. It keeps every length finite.
const MOST_BLENDED = 16;
const USUAL_OPACITY = 0.5;

export class View extends EventTarget {
  /** `saved` is what an earlier view's `parameters` gave, or anything that a user has typed. */
  constructor(tensor, saved) {
    super();
    const { axes } = tensor;
    const isImage = tensor.shape.length > 1;
    const space = axes.flatMap(({ kind }, axis) => (isImage && kind === "space" ? [axis] : []));
    const named = [..."xyz"].slice(0, space.length).map((name) => space.find((axis) => axes[axis].name === name));

    this.tensor = tensor;
    /** The axes of space, as x, y and perhaps z. A tensor of rank 0 or 1 has none. */
    this.space = named.includes(undefined) ? space.reverse() : named;
    this.channelAxis = isImage ? axes.findIndex(({ kind }) => kind === "channel") : -1;
    this.position = axes.map((_, axis) => this.#middle(axis));
    /** For each axis, the point at the middle of the planes, in samples. Null stands for the axis's own middle. */
    this.centre = axes.map(() => null);
    this.zoom = 1;
    /** The number of the plane that is shown alone, if any. */
    this.enlarged = null;
    /** The [low, high] that the user has set, by `slot`. The other channels follow their histograms. */
    this.windows = new Map();
    this.histograms = new Map();
    this.histogramsKey = undefined;
    this.overlay = { name: "", offered: [], tensor: undefined, opacity: USUAL_OPACITY };
    this.grown = saved.has("live");
    this.switches = this.#usualSwitches();
    this.#restore(saved);
  }

  get axes() {
    return this.tensor.axes;
  }

  /** Whether it differs only as an append or a write could make it. Only the same tensor may have other rows. */
  suits(tensor) {
    const layout = ({ dtype, shape, axes, channels, isLabels, isInk }) =>
      JSON.stringify([dtype, shape.length, shape.slice(1), channels, isLabels, isInk, axes.map((axis) => ({ ...axis, size: 0 }))]);
    return layout(tensor) === layout(this.tensor) && (tensor.id === this.tensor.id || tensor.shape[0] === this.tensor.shape[0]);
  }

  update(tensor) {
    const grows = tensor.shape[0] > this.tensor.shape[0];
    this.tensor = tensor;
    if (grows) return this.hasGrown();
    this.#follow();
    this.#changed();
  }

  hasGrown() {
    this.grown = true;
    this.switches.follow ??= true;
    this.#follow();
    this.#changed();
  }

  /** `moves` has pairs of an axis and a position. Someone who steps back along axis 0 wants to stay there. */
  moveTo(...moves) {
    for (const [axis, wanted] of moves) {
      const last = this.axes[axis].size - 1;
      const position = clamp(wanted, 0, last);
      if (axis === 0 && position !== this.position[0]) this.switches.follow = position < last ? false : this.grown || undefined;
      this.position[axis] = position;
    }
    this.#changed();
  }

  setSwitch(name, on) {
    this.switches[name] = on;
    if (name === "follow") this.#follow();
    this.#changed();
  }

  centreOf(axis) {
    return this.centre[axis] ?? this.axes[axis].size / 2;
  }

  /** `shifts` has pairs of an axis and a number of samples. The tensor's edge stops at the middle. */
  pan(shifts) {
    for (const [axis, shift] of shifts) {
      const now = this.centreOf(axis);
      this.centre[axis] = clamp(now + shift, Math.min(0, now), Math.max(this.axes[axis].size, now));
    }
    this.#changed();
  }

  /** `anchors` has pairs of an axis and a point, in samples, that is to stay where it is on the screen. */
  zoomBy(factor, anchors) {
    const before = this.zoom;
    this.zoom = this.#allowed(before * factor);
    for (const [axis, point] of anchors) {
      const anchor = clamp(point, 0, this.axes[axis].size);
      this.centre[axis] = anchor + ((this.centreOf(axis) - anchor) * before) / this.zoom;
    }
    this.#changed();
  }

  /** Whether neither the crosshair nor the picture has been moved along an axis. */
  isCentred(axis) {
    return this.centre[axis] === null && this.position[axis] === this.#middle(axis);
  }

  fit() {
    this.centre.fill(null);
    this.zoom = 1;
    this.#changed();
  }

  toggleEnlarged(number) {
    this.enlarged = this.enlarged === null && this.space.length === 3 ? number : null;
    this.#changed();
  }

  get channelCount() {
    return this.axes[this.channelAxis]?.size ?? 1;
  }

  /** The channel whose window the controls show. */
  get channel() {
    return this.position[this.channelAxis] ?? 0;
  }

  get canBlend() {
    return this.channelCount > 1 && this.channelCount <= MOST_BLENDED;
  }

  get isBlended() {
    return this.canBlend && this.switches.composite && !this.switches.labels;
  }

  get isProjected() {
    return this.space.length === 3 && this.switches.projection;
  }

  /** The first channel that has the same window. A photograph's colours share one, or its hues would change. */
  slot(channel = this.channel) {
    return channel < this.tensor.colours ? 0 : channel;
  }

  /** It is undefined until there is a histogram. */
  window(channel = this.channel) {
    const histogram = this.histograms.get(channel);
    return this.windows.get(this.slot(channel)) ?? (histogram && [histogram.low, histogram.high]);
  }

  /** With no limits, the window follows the data again. Gives false, and changes nothing, if they are out of order. */
  setWindow(limits, slot = this.slot()) {
    if (limits && !isWindow(limits)) return false;
    if (limits) this.windows.set(slot, limits);
    else this.windows.delete(slot);
    this.#changed();
    return true;
  }

  /** What the windows are to follow. In an acquisition that is the frame in sight, and in a projection its maxima. */
  get wantedHistograms() {
    const channels = this.canBlend ? { channel: 0, count: this.channelCount } : { channel: this.channel, count: 1 };
    const hasFrames = this.channelAxis !== 0 && !this.space.slice(0, 2).includes(0) && !(this.isProjected && this.space[2] === 0);
    const frame = hasFrames && (this.grown || this.switches.follow) ? { row: this.position[0] } : {};
    const query = { name: this.tensor.name, ...channels, ...frame, ...(this.isProjected ? { projected: this.space[2] } : {}) };
    return { query, key: JSON.stringify([query, this.tensor.version]) };
  }

  get hasHistograms() {
    return this.histogramsKey === this.wantedHistograms.key;
  }

  setHistograms({ query, key }, histograms) {
    histograms.forEach((histogram, n) => this.histograms.set(query.channel + n, histogram));
    this.histogramsKey = key;
    this.#changed();
  }

  setOverlay(changes) {
    Object.assign(this.overlay, changes);
    this.#changed();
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

  /** All in which it differs from a new view. */
  parameters() {
    const usual = this.#usualSwitches();
    const { name, opacity } = this.overlay;
    const entries = {
      name: this.tensor.name,
      at: this.position.some((at, axis) => at !== this.#middle(axis)) && this.position.join("_"),
      zoom: this.zoom !== 1 && this.zoom,
      centre: this.centre.some((at) => at !== null) && this.centre.join("_"),
      enlarged: this.enlarged !== null && this.enlarged,
      ...Object.fromEntries(Array.from(this.windows, ([slot, limits]) => [`window${slot}`, limits.join("_")])),
      ...Object.fromEntries(Object.entries(this.switches).map(([key, on]) => [key, on !== usual[key] && Number(on)])),
      live: this.grown && 1,
      overlay: name || false,
      opacity: opacity !== USUAL_OPACITY && opacity,
    };
    return new URLSearchParams(Object.entries(entries).filter(([, value]) => value !== false));
  }

  #restore(saved) {
    const numbers = (key) => (saved.get(key) ?? "").split("_").map((text) => (text && Number.isFinite(+text) ? +text : null));
    const [at, centre, [enlarged]] = ["at", "centre", "enlarged"].map(numbers);
    this.axes.forEach(({ size }, axis) => {
      this.position[axis] = clamp(Math.round(at[axis] ?? this.position[axis]), 0, size - 1);
      if (typeof centre[axis] === "number") this.centre[axis] = clamp(centre[axis], -4 * size, 5 * size);
    });
    this.zoom = this.#allowed(numbers("zoom")[0] ?? 1);
    if (this.space.length === 3 && [0, 1, 2].includes(enlarged)) this.enlarged = enlarged;
    for (const key of saved.keys()) {
      if (/^window\d+$/.test(key) && isWindow(numbers(key))) this.windows.set(Number(key.slice(6)), numbers(key));
      if (Object.hasOwn(this.switches, key)) this.switches[key] = saved.get(key) === "1";
    }
    this.overlay.name = saved.get("overlay") ?? "";
    this.overlay.opacity = clamp(numbers("opacity")[0] ?? USUAL_OPACITY, 0, 1);
    this.#follow();
  }

  #usualSwitches() {
    const [x, y, z] = this.space;
    return {
      projection: false,
      composite: this.channelCount <= 6 && !this.tensor.dtype.startsWith("complex"),
      labels: this.tensor.isLabels,
      crosshair: z !== undefined,
      // Volumes that are stored as x, y, z come from medical scanners, whose y and z point up.
      upward: x < y && y < z,
      // Until the user has chosen, it begins when the tensor first grows.
      follow: undefined,
    };
  }

  #follow() {
    if (!this.tensor.shape.length) return;
    const last = this.axes[0].size - 1;
    const position = this.switches.follow ? last : Math.min(this.position[0], last);
    // A picture that has been moved goes along, unless the frames are its own rows.
    if (this.centre[0] !== null && this.space[2] === 0) this.centre[0] += position - this.position[0];
    this.position[0] = position;
  }

  #middle(axis) {
    return this.space.includes(axis) ? Math.floor(this.axes[axis].size / 2) : 0;
  }

  #allowed(zoom) {
    return clamp(zoom, 0.25, Math.max(4, ...this.space.map((axis) => this.axes[axis].size / 2)));
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

const isWindow = (limits) => limits.length === 2 && limits.every(Number.isFinite) && limits[0] < limits[1];
