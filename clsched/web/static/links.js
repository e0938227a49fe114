// URLs and lines of code that open a tensor in other programs.

import { byId, element } from "./dom.js";

export function showLinks({ name, axes, shape }, asLabels) {
  // What is left unescaped is safe between quotes, in Python and in a shell.
  const path = encodeURIComponent(name).replace(/[!'()*]/g, (c) => `%${c.charCodeAt(0).toString(16)}`);
  const url = (route, end) => new URL(`${route}/${path}${end}`, location.href).href;
  const [zarr, ome] = [url("zarr", ".zarr"), url(asLabels ? "ome-stride" : "ome", ".zarr")];
  const forImages = [
    ["OME-Zarr", ome],
    ["napari", `napari --plugin napari-ome-zarr "${ome}"`],
    ["neuroglancer", `zarr3://${ome}`],
  ];
  const index = shape.map((size, axis) => (axis < shape.length - 2 ? Math.floor(size / 2) : ":")).join();
  const lines = [
    ...(shape.length >= 2 && axes.length <= 5 ? forImages : []),
    ["Zarr", zarr],
    ["zarr-python", `zarr.open_group("${zarr}", mode="r")["data"]`],
    ["xarray", `xarray.open_zarr("${zarr}")["data"]`],
    ["TensorStore", `tensorstore.open({"driver": "zarr3", "kvstore": "${zarr}/data/"}).result()`],
    ["curl", `curl -fo part.npy "${url("npy", `?index=${index}`)}"`],
  ];
  const rows = lines.flatMap(([label, text]) => {
    const code = element("code", { title: text }, text);
    return [element("span", {}, label), code, element("button", { onclick: (event) => copy(code, event.target) }, "Copy")];
  });
  const text = (nodes) => Array.from(nodes, (node) => node.title).join();
  if (text(rows) !== text(byId("links").children)) byId("links").replaceChildren(...rows);
}

/** The clipboard's own API is missing on a page that came over plain HTTP from another host. */
function copy(code, button) {
  getSelection().selectAllChildren(code);
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1200);
}
