// One plane: it fetches the part that is in sight, no finer than the screen, and draws it.

import { getValues, oneAtATime, selection, single } from "./api.js";
import { clamp, element, formatNumber, freshContext, product, setText, unitSymbol } from "./dom.js";
import { getLabels } from "./overlay.js";
import { labelled, layoutOf, windowed } from "./paint.js";

const MOST_VALUES = 1 << 23; // In float64 this is the server's limit for a selection.
const THINNEST_PIXELS = 2; // A plane that was drawn any thinner would look like no data.

export class Plane {
  /** `across` and `down` are the axes on the screen. `through` is the third axis of space, if there is one. */
  constructor(view, [across, down, through], { signal, scale, measure }) {
    Object.assign(this, { view, across, down, through, signal, scale, measure });
    this.canvas = element("canvas", { tabIndex: 0 });
    this.title = element("p", { className: "title" });
    this.error = element("p", { className: "error" });
    this.scaleBar = element("p", { className: "scale" }, element("span"), element("i"));
    this.element = element("div", { className: "plane" }, this.canvas, this.title, this.scaleBar, this.error);
    this.element.style.setProperty("--colour", view.colour(through));
    this.fetchSoon = oneAtATime(() => this.fetch());
  }

  get visible() {
    return this.element.clientWidth > 0 && this.element.clientHeight > 0;
  }

  /** The pixels for each unit of length at which the whole plane just fits. */
  get fittingScale() {
    if (!this.visible) return Infinity;
    const { clientWidth: width, clientHeight: height } = this.element;
    return 0.97 * Math.min(width / this.view.length(this.across), height / this.view.length(this.down));
  }

  /** Along a screen axis, sample i begins at the pixel `offset + i * step`. */
  mapping(axis) {
    const { view, element } = this;
    const extent = axis === this.across ? element.clientWidth : element.clientHeight;
    const direction = axis === this.down && view.switches.upward ? -1 : 1;
    const step = direction * Math.max(this.scale(this) * view.spacing(axis), THINNEST_PIXELS / view.axes[axis].size);
    return { extent, step, offset: extent / 2 - view.centreOf(axis) * step };
  }

  /** Where a point of the window is along each screen axis, as pairs of the axis and a number of samples. */
  pointed({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect();
    return [[this.across, clientX - box.left], [this.down, clientY - box.top]].map(([axis, pixel]) => {
      const { offset, step } = this.mapping(axis);
      return [axis, (pixel - offset) / step];
    });
  }

  refresh() {
    if (this.visible) {
      this.draw();
      this.fetchSoon();
    } else {
      this.element.ariaBusy = false;
    }
  }

  /** Each value gets a pixel of the screen or more, since drawing would drop some of any finer ones. */
  wanted() {
    const { view, across, down, through } = this;
    const { axes, position, switches, channelAxis, isBlended, isProjected } = view;
    const spans = axes.map(({ size }, axis) => {
      if (axis === through && isProjected) return { start: 0, stop: size, factor: size };
      return axis === channelAxis && isBlended ? { start: 0, stop: size, factor: 1 } : single(position[axis]);
    });
    for (let density = devicePixelRatio; ; density /= 2) {
      for (const axis of [across, down]) {
        const { extent, step, offset } = this.mapping(axis);
        const factor = 2 ** Math.max(0, Math.ceil(-Math.log2(Math.abs(step) * density)));
        const ends = [-offset / step / factor, (extent - offset) / step / factor];
        const start = clamp(Math.floor(Math.min(...ends)), 0, Math.ceil(axes[axis].size / factor) - 1) * factor;
        spans[axis] = { start, stop: clamp(Math.ceil(Math.max(...ends)) * factor, start + 1, axes[axis].size), factor };
      }
      const shape = spans.map(({ start, stop, factor }) => Math.ceil((stop - start) / factor));
      if (product(shape) <= MOST_VALUES) {
        const query = selection(view.tensor.name, spans, isProjected ? "max" : switches.labels ? "stride" : "mean");
        const key = JSON.stringify([query, switches.labels, view.tensor.version, view.overlay.tensor?.version]);
        return { spans, shape, query, key, id: view.tensor.id, cut: this.cut(), isBlended, isLabels: switches.labels, channel: view.channel };
      }
    }
  }

  /** In words, where the plane lies along the axes that are not on the screen. */
  cut() {
    const { axes, position, channelAxis, isBlended, isProjected, tensor } = this.view;
    return axes.map(({ name }, axis) => {
      if (axis === this.across || axis === this.down || (axis === channelAxis && isBlended)) return "";
      if (axis === this.through && isProjected) return ` · maximum along ${name}`;
      return ` · ${(axis === channelAxis && tensor.channels[position[axis]]?.name) || `${name} = ${position[axis]}`}`;
    }).join("");
  }

  async fetch() {
    if (this.signal.aborted || !this.visible) return;
    const wanted = this.wanted();
    if (wanted.key === this.shown?.key) return;
    try {
      const answers = [getValues(wanted.query, this.signal), getLabels(this.view, wanted.spans, this.signal)];
      // A brighter frame would flash white in the window of the one before it.
      const [{ shape, values }, labels] = await Promise.all([...answers, this.view.windows.size || this.measure()]);
      if (shape.join() !== wanted.shape.join()) throw new Error("The tensor has changed its shape.");
      this.shown = { ...wanted, values, overlayName: labels?.name };
      if (labels) this.shown.overlay = labelled(labels.values, layoutOf(labels.shape, this.across, this.down), { clear: true });
      this.error.textContent = "";
    } catch (error) {
      // An old picture would pass for the plane that was asked for.
      this.shown = undefined;
      this.error.textContent = error.message;
    }
    if (!this.signal.aborted && this.visible) this.draw();
  }

  draw() {
    const { view, across, down, shown, canvas } = this;
    const [x, y] = [this.mapping(across), this.mapping(down)];
    // The browser would resample a canvas that was not a whole number of the screen's pixels.
    const whole = (extent) => `${Math.round(extent * devicePixelRatio) / devicePixelRatio}px`;
    Object.assign(canvas.style, { width: whole(x.extent), height: whole(y.extent) });
    const context = freshContext(canvas, x.extent, y.extent);
    const picture = shown && this.picture();
    if (picture) {
      context.save();
      context.clip(this.outline(x, y));
      context.transform(x.step, 0, 0, y.step, x.offset, y.offset);
      context.imageSmoothingEnabled = false;
      const [columns, rows] = [shown.spans[across], shown.spans[down]];
      context.drawImage(picture, columns.start, rows.start, picture.width * columns.factor, picture.height * rows.factor);
      context.restore();
    }
    if (view.switches.crosshair) this.drawCrosshair(context, x, y);
    this.showScale(x);

    // The title is that of the pixels, which may be older than the controls.
    const wanted = this.wanted();
    const isStale = Boolean(shown) && (shown.cut !== wanted.cut || shown.id !== wanted.id);
    const directions = `${view.axes[across].name} → ${view.axes[down].name} ${view.switches.upward ? "↑" : "↓"}`;
    setText(this.title, `${directions}${(shown ?? wanted).cut}${isStale ? " · loading" : ""}`);
    canvas.ariaLabel = this.title.textContent;
    this.element.classList.toggle("stale", isStale);
    this.element.ariaBusy = !this.error.textContent && (shown?.key !== wanted.key || !view.hasHistograms);
  }

  /** The tensor's box on the screen. The last value of a ragged edge stands for fewer samples, but gets a pixel too. */
  outline(x, y) {
    const [[left, right], [top, bottom]] = [[this.across, x], [this.down, y]].map(([axis, { step, offset }]) => {
      const ends = [offset, offset + step * this.view.axes[axis].size].map((end) => end * devicePixelRatio);
      const { factor } = this.shown.spans[axis];
      const last = offset * devicePixelRatio + Math.floor((this.view.axes[axis].size - 1) / factor) * factor * step * devicePixelRatio;
      ends.push(last + Math.sign(step));
      return [Math.min(...ends), Math.max(...ends)].map((end) => clamp(Math.round(end), -1, 1e5) / devicePixelRatio);
    });
    const path = new Path2D();
    path.rect(left, top, right - left, bottom - top);
    return path;
  }

  /** The values under the present windows and the overlay, unless the windows are yet to come. */
  picture() {
    const { view, shown } = this;
    const { channels, colours, isInk, attrs } = view.tensor;
    const layers = shown.isBlended
      ? channels.map(({ colour }, n) => ({ window: view.window(n), colour: colours && n === colours ? null : colour }))
      : [{ window: view.window(shown.channel), colour: channels.length === 1 ? channels[0].colour : "FFFFFF" }];
    const opacity = view.overlay.tensor && shown.overlayName === view.overlay.name ? view.overlay.opacity : 0;
    const style = JSON.stringify([shown.isLabels || layers, opacity]);
    if (style !== shown.style && (shown.isLabels || layers.every(({ window }) => window))) {
      const layout = layoutOf(shown.shape, this.across, this.down, view.channelAxis);
      const palette = attrs.photometric === "palette" && Array.isArray(attrs.palette) ? attrs.palette : [];
      shown.picture = shown.isLabels ? labelled(shown.values, layout, { palette }) : windowed(shown.values, layout, layers, isInk);
      if (opacity) Object.assign(shown.picture.getContext("2d"), { globalAlpha: opacity }).drawImage(shown.overlay, 0, 0);
      shown.style = style;
    }
    return shown.picture;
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
    const most = Math.min(100, x.extent / 2) / pixelsPerUnit;
    const length = [5, 2, 1].map((digit) => digit * 10 ** Math.floor(Math.log10(most))).find((each) => each <= most) ?? most;
    this.scaleBar.lastChild.style.width = `${length * pixelsPerUnit}px`;
    setText(this.scaleBar.firstChild, `${formatNumber(length, 2)} ${unitSymbol(axis)}`);
  }
}
