// Polls the server, and shows the tensor that the address names.

import { getJson, oneAtATime, poll } from "./api.js";
import { showControls } from "./controls.js";
import { byId, describe, formatSize, setText } from "./dom.js";
import { showLinks } from "./links.js";
import { showPlanes } from "./planes.js";
import { linkTo, showDevices, showTensors } from "./sidebar.js";
import { View } from "./view.js";

const LIST_MILLISECONDS = 1500;
const TENSOR_MILLISECONDS = 400;
const LIVE_MILLISECONDS = 5000;

const chosenName = () => new URLSearchParams(location.hash.slice(1)).get("name");
const problems = {};

function report(source, error) {
  problems[source] = error?.message;
  setText(byId("problem"), problems.tensor ?? problems.list ?? "");
  byId("problem").hidden = !byId("problem").textContent;
}

const refreshSidebar = oneAtATime(async () => {
  try {
    const [list, devices] = await Promise.all([getJson("tensors", { filter: byId("filter").value }), getJson("devices")]);
    if (!chosenName() && list.tensors.length) location.replace(linkTo(list.tensors[0].name));
    showTensors(list, chosenName());
    showDevices(devices);
    report("list");
  } catch (error) {
    showDevices([]);
    report("list", error);
  }
});

/** Shows whatever has the name, as it changes, until the signal aborts. */
function watch(name, signal) {
  let view, version, changedAt, retry, showing;

  function hide(notice) {
    showing?.abort();
    showing = version = undefined;
    byId("display").hidden = true;
    byId("notice").textContent = notice;
  }

  function show(tensor) {
    byId("controls").hidden = false;
    byId("summary").textContent = `${describe(tensor)} · ${formatSize(tensor.nbytes)}`;
    setText(byId("attrs"), JSON.stringify(tensor.attrs, null, 2));
    byId("attributes").hidden = !Object.keys(tensor.attrs).length;
    showLinks(tensor, false);
    if (tensor.shape.length < 2) return hide("A picture needs two axes or more.");
    if (tensor.shape.includes(0)) return hide("This tensor is empty so far.");

    // The view outlasts an outage, so that the position and the windows are still there afterwards.
    if (view?.suits(tensor)) {
      view.update(tensor);
    } else {
      hide("");
      view = new View(tensor);
      view.addEventListener("change", () => showLinks(view.tensor, view.switches.labels));
    }
    if (!showing) {
      showing = new AbortController();
      byId("display").hidden = false;
      byId("notice").textContent = "";
      showControls(view, showing.signal);
      retry = showPlanes(view, showing.signal);
    }
  }

  async function step() {
    try {
      const tensor = await getJson("tensor", { name }, signal);
      if (signal.aborted) return;
      if (tensor.version !== version) {
        if (version) changedAt = performance.now();
        show(tensor);
        version = tensor.version;
      } else if (showing) {
        retry();
      }
      report("tensor");
    } catch (error) {
      if (signal.aborted) return;
      hide("");
      report("tensor", error);
    }
    byId("live").hidden = !(performance.now() - changedAt < LIVE_MILLISECONDS);
  }

  document.title = `${name} · clsched`;
  byId("name").textContent = name;
  byId("summary").textContent = "";
  byId("controls").hidden = byId("live").hidden = true;
  report("tensor");
  hide("Reading…");
  signal.addEventListener("abort", () => hide(""));
  poll(step, TENSOR_MILLISECONDS, signal);
}

let watching;

function choose() {
  watching?.abort();
  watching = new AbortController();
  if (chosenName()) watch(chosenName(), watching.signal);
  refreshSidebar();
}

byId("filter").oninput = refreshSidebar;
addEventListener("hashchange", choose);
choose();
poll(refreshSidebar, LIST_MILLISECONDS);
