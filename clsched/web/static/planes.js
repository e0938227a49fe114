// A view's planes: how they share the room, their scale, and the histograms that their windows follow.

import { getJson, oneAtATime } from "./api.js";
import { byId, clamp } from "./dom.js";
import { listen } from "./gestures.js";
import { Plane } from "./plane.js";
import { showReadout } from "./readout.js";

// By a volume's depth over its longer side. A thin one gives most of the room to its face, with its sides as strips.
// A long one would leave its face a speck if all had one scale.
const THIN = 0.5;
const LONG = 1.5;

/** Shows them until the signal aborts. Gives a function that tries again whatever has failed. */
export function showPlanes(view, signal, report) {
  const [x, y, z] = view.space;
  const depth = () => (z === undefined ? 1 : view.length(z) / Math.max(view.length(x), view.length(y)));
  const scale = (plane) => view.zoom * Math.min(...(depth() > LONG ? [plane] : planes).map((each) => each.fittingScale));
  const sizes = new ResizeObserver(refresh);
  const planes = [];
  const measuring = new Map();
  const measureSoon = oneAtATime(measure);
  let hover;

  const readSoon = showReadout(view, () => {
    const pointed = hover?.plane.visible ? hover.plane.pointed(hover.event) : [];
    const position = [...view.position];
    if (!pointed.length || pointed.some(([axis, at]) => at < 0 || at >= view.axes[axis].size)) return position;
    for (const [axis, at] of pointed) position[axis] = Math.floor(at);
    return view.isProjected ? position.with(hover.plane.through, null) : position;
  }, signal);

  /** All that ask for the same histograms share one request. */
  function measure() {
    const wanted = view.wantedHistograms;
    if (signal.aborted || view.hasHistograms) return undefined;
    if (!measuring.has(wanted.key)) measuring.set(wanted.key, getHistograms(wanted));
    return measuring.get(wanted.key);
  }

  async function getHistograms(wanted) {
    try {
      view.setHistograms(wanted, await getJson("histograms", wanted.query, signal));
      report();
    } catch (error) {
      if (!signal.aborted) report(error);
    }
    measuring.delete(wanted.key);
  }

  /** Along the axes that have no anchor of their own, the crosshair stays in its place if that is in sight. */
  function zoom(factor, pointed = []) {
    const anchors = view.space.filter((axis) => !view.isCentred(axis)).map((axis) => [axis, view.position[axis] + 0.5]);
    const inSight = ([axis, at]) => planes.some((plane) => {
      if (!plane.visible || axis === plane.through) return false;
      const { offset, step, extent } = plane.mapping(axis);
      return Math.abs(offset + at * step - extent / 2) <= extent / 2;
    });
    view.zoomBy(factor, new Map([...anchors.filter(inSight), ...pointed]));
  }

  /** A tensor that grows may outgrow its layout. */
  function arrange() {
    const isThin = depth() < THIN;
    const cuts = z === undefined ? [[x, y]] : [[x, y, z], [x, z, y], isThin ? [z, y, x] : [y, z, x]];
    cuts.forEach((axes, number) => {
      if (planes[number]?.across === axes[0]) return;
      const plane = new Plane(view, axes, { signal, scale, measure });
      const onHover = (event) => {
        hover = event && { plane, event };
        readSoon();
      };
      listen(plane, { number, zoom, onHover });
      if (planes[number]) planes[number].element.replaceWith(plane.element);
      else byId("planes").append(plane.element);
      sizes.observe((planes[number] = plane).element);
    });
    planes.forEach((plane, number) => plane.element.classList.toggle("enlarged", number === view.enlarged));
    byId("planes").classList.toggle("thin", isThin);
    byId("planes").style.setProperty("--depth", `${clamp(depth(), 0.25, 1)}fr`);
  }

  function refresh() {
    arrange();
    for (const plane of planes) plane.refresh();
    measureSoon();
    readSoon();
  }

  byId("zoom-in").onclick = () => zoom(2);
  byId("zoom-out").onclick = () => zoom(0.5);
  byId("fit").onclick = () => view.fit();
  view.addEventListener("change", refresh, { signal });
  addEventListener("resize", refresh, { signal }); // The size of the screen's pixels may have changed.
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    byId("planes").replaceChildren();
  });
  refresh();
  return () => (planes.some((plane) => plane.error.textContent) || !view.hasHistograms) && refresh();
}
