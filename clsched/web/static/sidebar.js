// The list of tensors, and the devices' load.

import { addressed, linkTo } from "./address.js";
import { byId, describe, element, formatSize, freshContext, say, setText } from "./dom.js";

const HISTORY_LENGTH = 60;

let lastList;

export function showTensors({ tensors, unlisted }, chosen) {
  // Making the list anew would take the focus, and a click that has begun, away from it.
  const list = JSON.stringify(tensors.map(({ name }) => name));
  if (list !== lastList) {
    lastList = list;
    byId("tensors").replaceChildren(...tensors.map(({ name }) => {
      const lines = [element("span", {}, name), element("span", { className: "faint" })];
      return element("li", {}, element("a", { href: linkTo({ name }) }, ...lines));
    }));
  }
  byId("tensors").querySelectorAll("a").forEach((link, n) => {
    link.ariaCurrent = tensors[n].name === chosen ? "true" : null;
    link.onclick = () => tensors[n].name !== chosen || addressed().get("name") !== chosen; // The open one keeps its view.
    setText(link.lastChild, describe(tensors[n]));
  });
  say("unlisted", unlisted ? `And ${unlisted} more. Use the filter to find them.` : "");
}

let earlier = new Map();

/** The server gives running counts, so each rate comes from two reports. */
export function showDevices(devices) {
  const time = performance.now() / 1000;
  const reports = new Map();
  byId("devices").replaceChildren();
  for (const device of devices) {
    const key = `${device.server}/${device.number}`;
    const before = earlier.get(key) ?? { device, time: time - 1, history: [] };
    const rate = (count) => Math.max(0, device[count] - before.device[count]) / (time - before.time);
    const busy = Math.min(1, rate("kernel_seconds"));
    const history = [...before.history, busy].slice(-HISTORY_LENGTH);
    reports.set(key, { device, time, history });

    const line = (text) => element("span", { className: "faint" }, text);
    const chart = element("canvas");
    byId("devices").append(element(
      "div",
      { className: "device" },
      element("b", { title: `${device.name}, ${key}` }, device.name),
      chart,
      line(device.lost ? "lost" : `${Math.round(100 * busy)}% busy · ${Math.round(rate("jobs"))} jobs/s · ${device.queued} queued`),
      element("progress", { max: device.memory_total, value: device.memory_used, ariaLabel: "Memory" }),
      line(`${formatSize(device.memory_used)} of ${formatSize(device.memory_total)}`),
    ));
    drawHistory(chart, history);
  }
  earlier = reports;
}

function drawHistory(canvas, history) {
  const context = freshContext(canvas);
  const width = canvas.clientWidth / HISTORY_LENGTH;
  context.fillStyle = "#7bd88f";
  history.forEach((busy, n) => {
    const left = canvas.clientWidth - (history.length - n) * width;
    context.fillRect(left, canvas.clientHeight, width - 1, -Math.max(1, busy * canvas.clientHeight));
  });
}
