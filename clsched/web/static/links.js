// URLs and lines of code that open a tensor in other programs.

import { byId, element, product, setText } from "./dom.js";

const MOST_BYTES = 64 << 20; // Of one selection.

/** An empty tensor has no view. */
export function showLinks(tensor, view) {
  const { name, axes, shape } = tensor;
  // What is left unescaped is safe between quotes, in Python and in a shell.
  const path = encodeURIComponent(name).replace(/[!'()*]/g, (c) => `%${c.charCodeAt(0).toString(16)}`);
  const url = (route, end) => new URL(`${route}/${path}${end}`, location.href).href;
  const [zarr, ome] = [url("zarr", ".zarr"), url(view?.switches.labels ? "ome-stride" : "ome", ".zarr")];
  const forImages = [
    ["OME-Zarr", ome],
    ["napari", `napari --plugin napari-ome-zarr "${ome}"`],
    ["neuroglancer", `zarr3://${ome}`],
  ];
  const lines = [
    ...(shape.length >= 2 && axes.length <= 5 ? forImages : []),
    ["Zarr", zarr],
    ["zarr-python", `zarr.open_group("${zarr}", mode="r")["data"]`],
    ["xarray", `xarray.open_zarr("${zarr}")["data"]`],
    ["TensorStore", `tensorstore.open({"driver": "zarr3", "kvstore": "${zarr}/data/"}).result()`],
    ["curl", `curl -fo part.npy "${url("npy", view?.tensor.shape.length ? `?index=${faceIndex(view)}` : "")}"`],
  ];
  // The rows stay while their text changes, or a click that has begun on a button would be lost.
  const list = byId("links");
  if (list.children.length !== 3 * lines.length) {
    list.replaceChildren(...lines.flatMap(([label]) => {
      const code = element("code");
      return [element("span", {}, label), code, element("button", { onclick: (event) => copy(code, event.target) }, "Copy")];
    }));
  }
  list.querySelectorAll("code").forEach((code, n) => setText(code, (code.title = lines[n][1])));
}

/** The first plane as it is shown, with a photograph's colours, and with steps if it would be too large. */
function faceIndex({ tensor, space, position, channelAxis, isBlended }) {
  const isOnScreen = (axis) => tensor.shape.length === 1 || space.slice(0, 2).includes(axis);
  const isWhole = (axis) => isOnScreen(axis) || (axis === channelAxis && isBlended);
  const itemBytes = tensor.dtype.includes("bfloat") || tensor.dtype.includes("float8") ? 4 : tensor.nbytes / product(tensor.shape);
  const counts = (step) => tensor.shape.map((size, axis) => (isOnScreen(axis) ? Math.ceil(size / step) : isWhole(axis) ? size : 1));
  let step = 1;
  while (itemBytes * product(counts(step)) > MOST_BYTES) step *= 2;
  return tensor.shape.map((_, axis) => (isOnScreen(axis) && step > 1 ? `::${step}` : isWhole(axis) ? ":" : position[axis])).join();
}

/** The clipboard's own API is missing on a page that came over plain HTTP from another host. */
function copy(code, button) {
  getSelection().selectAllChildren(code);
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1200);
}
