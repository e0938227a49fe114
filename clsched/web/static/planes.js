// A view's planes, at one scale, and the value under the pointer.

import { getValues, oneAtATime } from "./api.js";
import { byId, clamp, formatNumber } from "./dom.js";
import { Plane } from "./plane.js";
import { unitSymbol } from "./view.js";

/** Shows them until the signal aborts. Gives a function that tries again whatever has failed. */
export function showPlanes(view, signal) {
  const [x, y, z] = view.space;
  let pointer;
  const options = {
    signal,
    scale: () => view.zoom * Math.min(...planes.map((plane) => plane.fittingScale)),
    onHover(locate) {
      pointer = locate;
      readSoon();
    },
  };
  // A thin stack gives most of the room to its face, with its two sides as strips below it and beside it.
  const depth = () => view.length(z) / Math.max(view.length(x), view.length(y));
  const isThin = z !== undefined && depth() < 0.5;
  const cuts = z === undefined ? [[x, y]] : [[x, y, z], [x, z, y], isThin ? [z, y, x] : [y, z, x]];
  const planes = cuts.map((axes) => new Plane(view, axes, options));

  // The picture may hold means, so the value is read from the tensor itself.
  let lastRead;
  const readSoon = oneAtATime(async () => {
    const position = pointer?.() ?? [...view.position];
    const key = JSON.stringify([position, view.tensor.version, view.switches.composite]);
    if (signal.aborted || key === lastRead) return;
    const text = await readout(view, position, signal).catch(() => "");
    lastRead = text && key;
    if (!signal.aborted) byId("readout").value = text;
  });

  function refresh() {
    if (isThin) byId("planes").style.setProperty("--depth", `${clamp(depth(), 0.25, 1)}fr`);
    for (const plane of planes) plane.refresh();
    readSoon();
  }

  const sizes = new ResizeObserver(refresh);
  for (const plane of planes) sizes.observe(plane.element);
  view.addEventListener("change", refresh, { signal });
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    byId("planes").replaceChildren();
    byId("readout").value = "";
  });
  byId("planes").classList.toggle("thin", isThin);
  byId("planes").replaceChildren(...planes.map((plane) => plane.element));
  refresh();
  return () => planes.some((plane) => plane.error.textContent) && refresh();
}

async function readout({ tensor, axes, space, channelAxis, switches }, position, signal) {
  const whole = (axis) => position[axis] === null || (axis === channelAxis && switches.composite);
  const query = {
    name: tensor.name,
    index: position.map((at, axis) => (whole(axis) ? ":" : `${at}:${at + 1}`)).join(),
    downsample: position.map((at, axis) => (at === null ? axes[axis].size : 1)).join(),
    method: "max",
  };
  const values = await getValues(query, signal);
  const index = position.map((at, axis) => (whole(axis) ? ":" : at)).join(", ");
  const places = space.filter((axis) => axes[axis].unit && !whole(axis)).map((axis) => {
    const { name, origin, spacing } = axes[axis];
    return `${name} ${formatNumber(origin + position[axis] * spacing)} ${unitSymbol(axes[axis])}   `;
  });
  const shown = Array.from(values, (value) => formatNumber(value, values instanceof Float64Array ? 15 : 7)).join(", ");
  return `${places.join("")}${position.includes(null) ? "max " : ""}[${index}] = ${shown}`;
}
