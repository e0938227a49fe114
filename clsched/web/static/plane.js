// One plane: it fetches the part that is in sight, no finer than the screen, and draws it.

import { getValues, oneAtATime } from "./api.js";
import { clamp, element, formatNumber, freshContext } from "./dom.js";
import { labelled, windowed } from "./paint.js";
import { unitSymbol } from "./view.js";

const MOST_VALUES = 1 << 23; // In float64 this is the server's limit for a selection.
const DRAG_PIXELS = 4;
const THINNEST_PIXELS = 2; // A plane that was drawn any thinner would look like no data.

export class Plane {
  /** `across` and `down` are the axes on the screen. `through` is the third axis of space, if there is one. */
  constructor(view, [across, down, through], { signal, scale, onHover }) {
    Object.assign(this, { view, across, down, through, signal, scale });
    this.canvas = element("canvas", { tabIndex: 0 });
    this.title = element("p", { className: "title" });
    this.error = element("p", { className: "error" });
    this.scaleBar = element("p", { className: "scale" });
    this.element = element("div", { className: "plane" }, this.canvas, this.title, this.scaleBar, this.error);
    this.element.style.setProperty("--colour", view.colour(through));
    this.picture = element("canvas");
    this.fetchSoon = oneAtATime(() => this.fetch());
    this.listen(onHover);
  }

  get visible() {
    return this.canvas.clientWidth > 0 && this.canvas.clientHeight > 0;
  }

  /** The pixels for each unit of length at which the whole plane just fits. */
  get fittingScale() {
    if (!this.visible) return Infinity;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    return 0.97 * Math.min(width / this.view.length(this.across), height / this.view.length(this.down));
  }

  /** Along a screen axis, sample i begins at the pixel `offset + i * step`. */
  mapping(axis) {
    const { view, canvas } = this;
    const extent = axis === this.across ? canvas.clientWidth : canvas.clientHeight;
    const { size } = view.axes[axis];
    const direction = axis === this.down && view.switches.upward ? -1 : 1;
    const step = direction * Math.max(this.scale() * view.spacing(axis), THINNEST_PIXELS / size);
    return { extent, step, offset: extent / 2 - view.centre[axis] * size * step };
  }

  refresh() {
    if (this.visible) {
      this.draw();
      this.fetchSoon();
    } else {
      this.element.ariaBusy = false;
    }
  }

  /** For each axis, the samples from `start` to `stop` that are wanted, and how many of them make one value. */
  wanted() {
    const { axes, position, switches, channelAxis } = this.view;
    const composite = switches.composite && !switches.labels;
    const spans = axes.map(({ size }, axis) => {
      if (axis === this.through && switches.projection) return { start: 0, stop: size, factor: size };
      if (axis === channelAxis && composite) return { start: 0, stop: size, factor: 1 };
      return { start: position[axis], stop: position[axis] + 1, factor: 1 };
    });
    for (let density = devicePixelRatio; ; density /= 2) {
      for (const axis of [this.across, this.down]) {
        const { extent, step, offset } = this.mapping(axis);
        const factor = 2 ** Math.max(0, Math.round(-Math.log2(Math.abs(step) * density)));
        const ends = [-offset / step / factor, (extent - offset) / step / factor];
        const start = clamp(Math.floor(Math.min(...ends)), 0, Math.ceil(axes[axis].size / factor) - 1) * factor;
        spans[axis] = { start, stop: clamp(Math.ceil(Math.max(...ends)) * factor, start + 1, axes[axis].size), factor };
      }
      const shape = spans.map(({ start, stop, factor }) => Math.ceil((stop - start) / factor));
      if (product(shape) <= MOST_VALUES) {
        const query = {
          name: this.view.tensor.name,
          index: spans.map(({ start, stop }) => `${start}:${stop}`).join(),
          downsample: spans.map(({ factor }) => factor).join(),
          method: switches.projection && this.through !== undefined ? "max" : switches.labels ? "stride" : "mean",
        };
        const key = JSON.stringify([query, this.view.tensor.version]);
        return { spans, shape, query, key, composite, channel: this.view.channel };
      }
    }
  }

  async fetch() {
    if (this.signal.aborted || !this.visible) return;
    const wanted = this.wanted();
    if (wanted.key === this.shown?.key) return;
    try {
      const values = await getValues(wanted.query, this.signal);
      if (values.length !== product(wanted.shape)) throw new Error("The tensor has changed its shape.");
      this.shown = { ...wanted, values };
      this.error.textContent = "";
    } catch (error) {
      // An old picture would pass for the plane that was asked for.
      this.shown = undefined;
      this.error.textContent = error.message;
    }
    if (!this.signal.aborted && this.visible) this.draw();
  }

  draw() {
    const { view, across, down, through } = this;
    const [x, y] = [this.mapping(across), this.mapping(down)];
    const context = freshContext(this.canvas);
    if (this.shown) {
      const [columns, rows] = [this.shown.spans[across], this.shown.spans[down]];
      this.paint();
      context.save();
      context.transform(x.step, 0, 0, y.step, x.offset, y.offset);
      // The last value of a ragged edge stands for fewer samples than the others.
      context.rect(0, 0, view.axes[across].size, view.axes[down].size);
      context.clip();
      context.imageSmoothingEnabled = false;
      const { width, height } = this.picture;
      context.drawImage(this.picture, columns.start, rows.start, width * columns.factor, height * rows.factor);
      context.restore();
    }
    if (view.switches.crosshair && through !== undefined) this.drawCrosshair(context, x, y);
    this.showScale(x);

    const name = (axis) => view.axes[axis].name;
    const cut = through === undefined ? "" : view.switches.projection
      ? ` · maximum along ${name(through)}` : ` · ${name(through)} = ${view.position[through]}`;
    this.title.textContent = `${name(across)} → ${name(down)} ${view.switches.upward ? "↑" : "↓"}${cut}`;
    this.element.ariaBusy = !this.error.textContent && this.shown?.key !== this.wanted().key;
  }

  /** Brings `picture` up to date with the values and the windows. */
  paint() {
    const { view, shown } = this;
    const { shape, values, composite } = shown;
    const step = (axis) => product(shape.slice(axis + 1));
    const layers = composite
      ? view.tensor.channels.map(({ colour }, n) => ({ start: n * step(view.channelAxis), window: view.window(n), colour }))
      : [{ start: 0, window: view.window(shown.channel), colour: "FFFFFF" }];
    const style = JSON.stringify([layers, view.switches.labels]);
    if (style === shown.style) return;
    shown.style = style;
    const [width, height] = [shape[this.across], shape[this.down]];
    const layout = { width, height, columnStep: step(this.across), rowStep: step(this.down) };
    const image = view.switches.labels ? labelled(values, layout) : windowed(values, layout, layers);
    Object.assign(this.picture, { width, height }).getContext("2d").putImageData(image, 0, 0);
  }

  /** It leaves a gap, so that the sample that it marks can be seen. */
  drawCrosshair(context, x, y) {
    const { view, across, down } = this;
    const left = Math.floor(x.offset + (view.position[across] + 0.5) * x.step);
    const top = Math.floor(y.offset + (view.position[down] + 0.5) * y.step);
    context.fillStyle = `${view.colour(across)}99`;
    context.fillRect(left, 0, 1, top - 8);
    context.fillRect(left, top + 9, 1, y.extent - top);
    context.fillStyle = `${view.colour(down)}99`;
    context.fillRect(0, top, left - 8, 1);
    context.fillRect(left + 9, top, x.extent - left, 1);
  }

  showScale(x) {
    const axis = this.view.axes[this.across];
    const pixelsPerUnit = x.step / Math.abs(axis.spacing);
    const most = 100 / pixelsPerUnit;
    const length = [5, 2, 1].map((digit) => digit * 10 ** Math.floor(Math.log10(most))).find((each) => each <= most) ?? most;
    this.scaleBar.style.width = `${length * pixelsPerUnit}px`;
    this.scaleBar.textContent = `${formatNumber(length, 2)} ${unitSymbol(axis)}`;
  }

  /** Where the pointer is along each screen axis, in samples. */
  pointed(event) {
    const box = this.canvas.getBoundingClientRect();
    return [[this.across, event.clientX - box.left], [this.down, event.clientY - box.top]].map(([axis, pixel]) => {
      const { offset, step } = this.mapping(axis);
      return { axis, at: (pixel - offset) / step };
    });
  }

  /** Pans so that points which `pointed` gave earlier lie under the pointer. */
  hold(points, event) {
    const { centre, axes } = this.view;
    this.pointed(event).forEach(({ axis, at }, n) => {
      centre[axis] = clamp(centre[axis] + (points[n].at - at) / axes[axis].size, 0, 1);
    });
    this.view.changed();
  }

  /** The position under the pointer, with null along a projection; or nothing if the pointer is outside the tensor. */
  hovered(event) {
    const { view } = this;
    const position = view.position.map((at, axis) => (axis === this.through && view.switches.projection ? null : at));
    for (const { axis, at } of this.pointed(event)) {
      if (at < 0 || at >= view.axes[axis].size) return undefined;
      position[axis] = Math.floor(at);
    }
    return position;
  }

  step(count) {
    const axis = this.through ?? this.view.axes.findIndex(({ kind }) => kind !== "space");
    if (axis >= 0) this.view.moveTo(axis, this.view.position[axis] + count);
  }

  listen(onHover) {
    const { canvas, view } = this;
    let press;
    canvas.onpointerdown = (event) => {
      if (event.button === 2) return;
      canvas.setPointerCapture(event.pointerId);
      press = { x: event.clientX, y: event.clientY, points: this.pointed(event) };
    };
    canvas.onpointermove = (event) => {
      if (press) press.dragged ||= Math.hypot(event.clientX - press.x, event.clientY - press.y) > DRAG_PIXELS;
      if (press?.dragged) this.hold(press.points, event);
      else onHover(() => this.hovered(event));
    };
    canvas.onpointerup = () => {
      if (press && !press.dragged) for (const { axis, at } of press.points) view.moveTo(axis, Math.floor(at));
      press = undefined;
    };
    canvas.onpointercancel = () => (press = undefined);
    canvas.onpointerleave = () => onHover(undefined);
    canvas.ondblclick = () => this.element.classList.toggle("enlarged");
    canvas.onwheel = (event) => {
      event.preventDefault();
      if (event.shiftKey) return this.step(Math.sign(event.deltaY || event.deltaX));
      const points = this.pointed(event);
      view.setZoom(view.zoom * 2 ** clamp(-event.deltaY / (event.deltaMode ? 10 : 400), -1, 1));
      this.hold(points, event);
    };
    canvas.onkeydown = (event) => {
      const count = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10 }[event.key];
      if (!count) return;
      event.preventDefault();
      this.step(count);
    };
  }
}

const product = (sizes) => sizes.reduce((all, size) => all * size, 1);
