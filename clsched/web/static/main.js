// Polls the server, and shows the tensor that the address names.

import { addressed, linkTo, showAddress } from "./address.js";
import { getJson, oneAtATime, poll } from "./api.js";
import { showControls } from "./controls.js";
import { byId, describe, formatSize, say, setText } from "./dom.js";
import { showLinks } from "./links.js";
import { fits } from "./overlay.js";
import { showPlanes } from "./planes.js";
import { showSeries } from "./series.js";
import { showDevices, showTensors } from "./sidebar.js";
import { View } from "./view.js";

const LIST_MILLISECONDS = 1500;
const TENSOR_MILLISECONDS = 400;
const LIVE_MILLISECONDS = 3000;
const PATIENCE_MILLISECONDS = 4000;

const problems = { tensor: "", list: "", values: "", overlay: "" };
let watching, view;

function report(source, error) {
  problems[source] = error?.message;
  say("problem", Object.values(problems).find(Boolean) ?? "");
}

const refreshSidebar = oneAtATime(async () => {
  const open = addressed().get("name") ?? "";
  try {
    const [list, devices] = await Promise.all([getJson("tensors", { filter: byId("filter").value, open }), getJson("devices")]);
    showDevices(devices);
    report("list");
    if ((addressed().get("name") ?? "") !== open) return;
    showTensors(list, open);
    if (view && view.overlay.offered.join("\0") !== list.overlays.join("\0")) view.setOverlay({ offered: list.overlays });
    byId("empty").hidden = Boolean(open || list.first);
    if (!open && list.first) {
      history.replaceState(null, "", linkTo(list.first)); // Going to the link would take the focus from the filter.
      choose();
    }
  } catch (error) {
    showTensors({ tensors: [] });
    showDevices([]);
    byId("empty").hidden = true;
    report("list", error);
  }
});

function showFacts(tensor) {
  const { madeFrom, attrs } = tensor;
  const origin = madeFrom ? ` · derived${madeFrom.length ? ` from ${madeFrom.join(", ")}` : ""}` : "";
  setText(byId("summary"), (byId("summary").title = `${describe(tensor)} · ${formatSize(tensor.nbytes)}${origin}`));
  setText(byId("attrs"), JSON.stringify(attrs, null, 2));
  byId("attributes").hidden = !Object.keys(attrs).length;
  byId("controls").hidden = false;
}

/** Shows whatever has the name, as it changes, until the signal aborts. */
function watch(name, signal) {
  let version, retry, showing, liveTimer, wasEmpty;

  function hide(notice) {
    showing?.abort();
    showing = version = undefined;
    byId("controls").hidden = byId("display").hidden = byId("live").hidden = true;
    setText(byId("summary"), "");
    say("notice", notice);
    for (const source of ["values", "overlay"]) report(source);
  }

  /** The view outlasts an outage, and a replacement that is laid out alike. */
  function show(tensor) {
    if (tensor.shape.includes(0)) {
      hide("This tensor is empty so far.");
      showLinks(tensor);
    } else if (view?.suits(tensor)) {
      view.update(tensor);
    } else {
      hide("");
      view = new View(tensor, view ? new URLSearchParams() : addressed());
      refreshSidebar();
    }
    if (wasEmpty && tensor.shape[0]) view?.hasGrown();
    wasEmpty = tensor.shape.includes(0);
    showFacts(tensor);
    if (showing || wasEmpty) return;
    showing = new AbortController();
    say("notice", "");
    showAddress(view, showing.signal);
    showControls(view, showing.signal);
    view.addEventListener("change", () => showLinks(view.tensor, view), { signal: showing.signal });
    showLinks(tensor, view);
    retry = (view.space.length ? showPlanes : showSeries)(view, showing.signal, (error) => report("values", error));
  }

  async function checkOverlay(own) {
    const { name, tensor: known } = own.overlay;
    let tensor, problem;
    try {
      tensor = name ? await getJson("tensor", { name }, signal) : undefined;
      if (tensor && !fits(tensor, own)) throw new Error(`The labels are ${describe(tensor)}, and do not fit the picture.`);
    } catch (error) {
      [tensor, problem] = [undefined, error];
    }
    if (signal.aborted || own !== view || name !== own.overlay.name) return;
    report("overlay", problem);
    if (tensor?.version !== known?.version) own.setOverlay({ tensor });
  }

  async function step() {
    const silence = setTimeout(() => signal.aborted || report("tensor", new Error("The web server does not answer.")), PATIENCE_MILLISECONDS);
    try {
      const tensor = await getJson("tensor", { name }, signal);
      if (signal.aborted) return;
      if (tensor.version !== version) {
        const isChange = Boolean(version);
        show(tensor);
        version = tensor.version;
        byId("live").hidden = !isChange;
        clearTimeout(liveTimer);
        liveTimer = setTimeout(() => (byId("live").hidden = true), LIVE_MILLISECONDS);
      } else if (showing) {
        retry();
      }
      report("tensor");
      if (showing) await checkOverlay(view);
    } catch (error) {
      if (signal.aborted) return;
      hide("");
      report("tensor", error);
    } finally {
      clearTimeout(silence);
    }
  }

  hide("Reading…");
  signal.addEventListener("abort", () => {
    clearTimeout(liveTimer);
    hide("");
    report("tensor");
  });
  poll(step, TENSOR_MILLISECONDS, signal);
}

function choose() {
  const name = addressed().get("name") ?? "";
  watching?.abort();
  [watching, view] = [new AbortController(), undefined];
  document.title = name ? `${name} · clsched` : "clsched";
  setText(byId("name"), name);
  byId("empty").hidden = true;
  if (name) watch(name, watching.signal);
  refreshSidebar();
}

byId("filter").oninput = refreshSidebar;
addEventListener("hashchange", choose);
choose();
poll(refreshSidebar, LIST_MILLISECONDS);
