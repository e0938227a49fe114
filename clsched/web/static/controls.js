// The window's fields, the sliders and the switches. They change the view, and show whatever it then holds.

import { getJson } from "./api.js";
import { byId, clamp, element, formatNumber, say } from "./dom.js";
import { showHistogram } from "./histogram.js";

export function showControls(view, signal) {
  const isImage = view.space.length > 0;
  const refreshes = [sliders(view), switches(view), ...(isImage ? [windowFields(view, signal), overlay(view)] : [])];
  const refresh = () => refreshes.forEach((each) => each());
  for (const part of document.querySelectorAll(".for-images")) part.hidden = !isImage;
  byId("display").hidden = !view.tensor.shape.length;
  view.addEventListener("change", refresh, { signal });
  refresh();
  if (isImage) showHistogram(view, byId("histogram"), signal);
}

function windowFields(view, signal) {
  const around = (level, width) => [level - width / 2, level + width / 2];
  const fields = {
    low: { read: (low) => low, write: (value, low, high) => [value, high] },
    high: { read: (low, high) => high, write: (value, low) => [low, value] },
    level: { read: (low, high) => (low + high) / 2, write: (value, low, high) => around(value, high - low) },
    width: { read: (low, high) => high - low, write: (value, low, high) => around((low + high) / 2, value) },
  };
  let typing;
  for (const [id, { write }] of Object.entries(fields)) {
    // A field that ends with the text that it began with sends no "change".
    const finish = () => {
      if (typing !== id) return;
      typing = undefined;
      const value = byId(id).valueAsNumber;
      const limits = write(value, ...(view.window() ?? [0, 1]));
      if (view.setWindow(limits)) return;
      refresh();
      say("refusal", Number.isFinite(value) ? `Low must be below High, so ${value} was not taken.` : "That is not a number.");
    };
    byId(id).oninput = () => (typing = id);
    byId(id).onchange = byId(id).onblur = finish;
    byId(id).onkeydown = (event) => {
      if (event.key === "Enter") finish();
    };
  }
  byId("auto").onclick = () => view.setWindow(undefined);
  byId("full").disabled = false;
  byId("full").onclick = async () => {
    const { name, colours } = view.tensor;
    const slot = view.slot();
    const before = view.windows.get(slot);
    byId("full").disabled = true;
    try {
      const [least, most] = await getJson("extremes", { name, channel: slot, count: slot < colours ? colours : 1 }, signal);
      const isSet = view.windows.get(slot) !== before || view.setWindow([least, most], slot); // A later choice stands.
      say("refusal", isSet ? "" : least === null ? "It has no finite value." : `Every value is ${least}.`);
    } catch (error) {
      if (!signal.aborted) say("refusal", error.message);
    }
    if (!signal.aborted) byId("full").disabled = false;
  };
  const menu = byId("channel");
  menu.replaceChildren(...view.tensor.channels.map(({ name }) => element("option", {}, name)));
  menu.hidden = menu.length < 2;
  menu.onchange = () => view.moveTo([view.channelAxis, menu.selectedIndex]);

  let lastSet;
  function refresh() {
    const set = JSON.stringify([view.slot(), view.windows.get(view.slot())]);
    if (set !== lastSet) say("refusal", "");
    lastSet = set;
    menu.selectedIndex = view.channel;
    byId("auto").ariaPressed = !view.windows.has(view.slot());
    const limits = view.window();
    for (const [id, { read }] of Object.entries(fields)) {
      const text = limits ? shortest(read(...limits), limits) : "";
      if (id !== typing && byId(id).value !== text) byId(id).value = text;
    }
  }
  return refresh;
}

/** A narrow window far from zero needs more digits, or its two ends would read the same. */
function shortest(value, [low, high]) {
  return formatNumber(value, clamp(3 + Math.ceil(Math.log10(Math.abs(value) / (high - low))), 7, 17));
}

function sliders(view) {
  const rows = view.axes.slice(0, view.space.length ? undefined : view.tensor.shape.length).map(({ name }, axis) => {
    const input = element("input", { type: "range", ariaLabel: name });
    input.oninput = () => {
      view.moveTo([axis, input.valueAsNumber]);
      // In a lone plane, only the crosshair shows where these are.
      if (view.space.length === 2 && view.space.includes(axis)) view.setSwitch("crosshair", true);
    };
    const output = element("output");
    const label = element("label", {}, element("span", { title: name }, name), input, output);
    if (view.space.includes(axis)) label.style.setProperty("--colour", view.colour(axis));
    return { label, input, output };
  });
  byId("sliders").replaceChildren(...rows.map(({ label }) => label));

  return () => rows.forEach(({ input, output }, axis) => {
    input.max = view.axes[axis].size - 1;
    input.value = view.position[axis];
    output.value = `${view.position[axis]} / ${input.max}`;
  });
}

function switches(view) {
  const applies = { projection: view.space.length === 3, composite: view.canBlend, follow: view.channelAxis !== 0 };
  for (const name in view.switches) {
    byId(name).parentElement.hidden = !(applies[name] ?? view.space.length);
    byId(name).onchange = () => view.setSwitch(name, byId(name).checked);
  }
  return () => {
    for (const name in view.switches) byId(name).checked = view.switches[name];
  };
}

function overlay(view) {
  let listed;
  byId("overlay").onchange = () => view.setOverlay({ name: byId("overlay").value, tensor: undefined });
  byId("opacity").oninput = () => view.setOverlay({ opacity: byId("opacity").valueAsNumber });
  return () => {
    // The menu keeps the chosen one, even if that is no longer among those that the server offers.
    const names = [...new Set(["", ...view.overlay.offered, view.overlay.name])];
    if (listed !== JSON.stringify(names)) {
      listed = JSON.stringify(names);
      byId("overlay").replaceChildren(...names.map((value) => element("option", { value }, value || "None")));
    }
    byId("overlay").value = view.overlay.name;
    byId("opacity").value = view.overlay.opacity;
    byId("opacity").disabled = !view.overlay.name;
  };
}
