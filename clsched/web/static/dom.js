// Small helpers for making elements and writing numbers. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** An element that says nothing takes no room. */
export function say(id, text) {
  setText(byId(id), text);
  byId(id).hidden = !text;
}

/** Writing the same text again would undo the user's selection of it. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Clears a canvas, and gives a context that draws in CSS pixels at the screen's resolution. */
export function freshContext(canvas, width = canvas.clientWidth, height = canvas.clientHeight) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

export const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

export function formatNumber(value, digits = 5) {
  return typeof value === "bigint" || Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(digits)));
}

/** One of an array's values, with all the digits that it has and no more. */
export function formatValue(values, at) {
  const value = values[at];
  if (!(values instanceof Float32Array) || !Number.isFinite(value)) return String(value);
  for (let digits = 1; ; digits++) {
    if (Math.fround(value.toPrecision(digits)) === value) return String(Number(value.toPrecision(digits)));
  }
}

const SYMBOLS = {
  kilometer: "km", meter: "m", inch: "in", centimeter: "cm", millimeter: "mm", micrometer: "µm", nanometer: "nm",
  angstrom: "Å", picometer: "pm", second: "s", millisecond: "ms", microsecond: "µs", minute: "min", hour: "h",
};

export const unitSymbol = ({ unit }) => (Object.hasOwn(SYMBOLS, unit) ? SYMBOLS[unit] : unit ?? "");

export const product = (sizes) => sizes.reduce((all, size) => all * size, 1);

export function formatSize(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${formatNumber(bytes / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const describe = ({ dtype, shape }) => `${dtype} ${shape.join("×")}`.trim();
