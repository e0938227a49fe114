// The window's fields, the sliders and the switches. They change the view, and show whatever it then holds.

import { byId, clamp, element, formatNumber } from "./dom.js";
import { showHistogram } from "./histogram.js";

export function showControls(view, signal) {
  const refreshes = [windowFields(view), sliders(view), switches(view)];
  const refresh = () => refreshes.forEach((each) => each());
  byId("zoom-in").onclick = () => view.setZoom(view.zoom * 2);
  byId("zoom-out").onclick = () => view.setZoom(view.zoom / 2);
  byId("fit").onclick = () => view.fit();
  view.addEventListener("change", refresh, { signal });
  refresh();
  showHistogram(view, byId("histogram"), signal);
}

function windowFields(view) {
  const around = (level, width) => [level - width / 2, level + width / 2];
  const fields = {
    low: { read: (low) => low, write: (value, low, high) => [value, high] },
    high: { read: (low, high) => high, write: (value, low) => [low, value] },
    level: { read: (low, high) => (low + high) / 2, write: (value, low, high) => around(value, high - low) },
    width: { read: (low, high) => high - low, write: (value, low, high) => around((low + high) / 2, value) },
  };
  let typing;
  for (const [id, { write }] of Object.entries(fields)) {
    byId(id).oninput = () => (typing = id);
    byId(id).onchange = () => {
      typing = undefined;
      view.setWindow(write(byId(id).valueAsNumber, ...view.window()));
    };
  }
  byId("auto").onclick = () => view.setWindow(undefined);
  byId("full").onclick = () => {
    const { least, most } = view.tensor.channels[view.channel];
    view.setWindow([least, most]);
  };
  const menu = byId("channel");
  menu.replaceChildren(...view.tensor.channels.map(({ name }) => element("option", {}, name)));
  menu.hidden = menu.length < 2;
  menu.onchange = () => view.moveTo(view.channelAxis, menu.selectedIndex);

  return () => {
    menu.selectedIndex = view.channel;
    const [low, high] = view.window();
    for (const [id, { read }] of Object.entries(fields)) {
      // A narrow window far from zero needs more digits, or its two ends would read the same.
      const value = read(low, high);
      const digits = clamp(3 + Math.ceil(Math.log10(Math.abs(value) / (high - low))), 5, 17);
      if (id !== typing) byId(id).value = formatNumber(value, digits);
    }
  };
}

function sliders(view) {
  const rows = view.axes.map(({ name, kind }, axis) => {
    const input = element("input", { type: "range", ariaLabel: name, oninput: () => view.moveTo(axis, input.valueAsNumber) });
    const output = element("output");
    const label = element("label", {}, element("span", { title: name }, name), input, output);
    if (kind === "space") label.style.setProperty("--colour", view.colour(axis));
    label.hidden = kind === "space" && view.space.length < 3;
    return { label, input, output };
  });
  byId("sliders").replaceChildren(...rows.map(({ label }) => label));
  byId("sliders").previousElementSibling.hidden = rows.every(({ label }) => label.hidden);

  return () => rows.forEach(({ input, output }, axis) => {
    input.max = view.axes[axis].size - 1;
    input.value = view.position[axis];
    output.value = `${input.value} / ${input.max}`;
  });
}

function switches(view) {
  const isVolume = view.space.length === 3;
  const applies = { projection: isVolume, crosshair: isVolume, composite: view.tensor.channels.length > 1 };
  for (const name in view.switches) {
    byId(name).parentElement.hidden = applies[name] === false;
    byId(name).onchange = () => view.setSwitch(name, byId(name).checked);
  }
  return () => {
    for (const name in view.switches) byId(name).checked = view.switches[name];
  };
}
